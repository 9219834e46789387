/* SPDX-License-Identifier: MIT */
/* The counts that a large job's times rest on, for DeepSeek-V3's tokens on 16 to 2,048 ranks. */
#include "kernel/combine/work.h"
#include "kernel/dispatch/work.h"
#include "test/unit/cluster.h"
#include "tools/forecast.h"
#include <criterion/criterion.h>

TestSuite(scale, .timeout = 120);

enum {
	HIDDEN = 7168,
	TOPK = 8,
	SMS = 16,
	DECODE_TOKENS = 128,
	PREFILL_TOKENS = 4096,
	USUAL_RANKS = 256, /* the most */
};

#define each_size(ranks, node_ranks)                                                               \
	for (uint32_t node_ranks = 4; (node_ranks) <= 8; (node_ranks) *= 2)                        \
		for (uint32_t ranks = 16; (ranks) <= FERRY_MAX_RANKS; (ranks) *= 2)

static struct rank_map map;

static void map_make(uint32_t ranks, uint32_t node_ranks, bool masks)
{
	uint16_t node_of[FERRY_MAX_RANKS];

	for (uint32_t rank = 0; rank < ranks; rank++)
		node_of[rank] = (uint16_t)(rank / node_ranks);
	rank_map_make(&map, 0, ranks, node_of, masks);
}

/* In a group that was told of its shape. */
static struct kernel_args call_of(enum call_kind kind, uint32_t tokens, bool no_node_sum)
{
	const struct cluster cluster = {
		.masks = map.masks, .max_tokens = tokens, .hidden = HIDDEN, .topk = TOPK};

	return cluster_call(cluster, &map,
			    (struct paper_call){kind, HALF_BOTH, tokens, HIDDEN, TOPK,
						.device = {SMS, 4, 48 << 20, PAPER_IN_PLACE},
						.max_tokens = tokens, .no_node_sum = no_node_sum,
						.experts = MAX(map.ranks, 256)});
}

static uint64_t items_of(const struct kernel_args *args)
{
	const uint32_t chunks = chunks_of(&args->chunk, args->route.tokens);
	uint64_t n = 0;

	if (kind_of(args) != CALL_COMBINE)
		while (dispatch_item_at(args, args->call.halves, chunks, n).action != DISPATCH_END)
			n++;
	else if (args->route.tokens <= args->chunk.direct_tokens)
		while (direct_item_at(args, args->call.halves, args->route.tokens, (uint32_t)n)
			       .action != COMBINE_END)
			n++;
	else
		while (combine_item_at(args, args->call.halves, chunks, n).action != COMBINE_END)
			n++;
	return n;
}

static struct forecast forecast_of(uint32_t tokens)
{
	const struct question q = {.nodes = map.nodes,
				   .node_ranks = map.local_ranks,
				   .tokens = tokens,
				   .hidden = HIDDEN,
				   .experts = MAX(map.ranks, 256),
				   .topk = TOPK,
				   .fp8 = true,
				   .masks = map.masks};
	struct forecast f;

	cr_assert_eq(forecast_make(&q, &f), 0, "%s", ferry_last_error());
	return f;
}

static uint64_t laps_of(const struct kernel_args *args)
{
	return DIV_UP(combine_steps(args, chunks_of(&args->chunk, args->route.tokens)),
		      args->chunk.ring_steps.n);
}

/* An item has up to 16 sources, so beyond the usual sizes their number grows with the ranks. */
Test(scale, a_round_trips_items_and_laps_follow_its_tokens_and_not_the_ranks)
{
	static const struct {
		uint32_t tokens, items, laps;
	} most[] = {
		{1, 45, 1}, {32, 180, 3}, {DECODE_TOKENS, 620, 4}, {PREFILL_TOKENS, 31000, 128}};

	each_size (ranks, node_ranks) {
		const uint64_t growth = ranks <= USUAL_RANKS ? 1 : ranks / USUAL_RANKS;

		map_make(ranks, node_ranks, false);
		for (size_t i = 0; i < ARRAY_LENGTH(most); i++) {
			const struct kernel_args out =
				call_of(CALL_ROUTE_AND_DISPATCH, most[i].tokens, false);
			const struct kernel_args back =
				call_of(CALL_COMBINE, most[i].tokens, false);

			cr_assert_leq(items_of(&out) + items_of(&back), most[i].items * growth,
				      "%u ranks, %u tokens", ranks, most[i].tokens);
			cr_assert_leq(laps_of(&back), most[i].laps * growth * growth,
				      "%u ranks, %u tokens", ranks, most[i].tokens);
		}
	}
}

Test(scale, a_link_has_one_post_for_a_token_and_nine_at_most_for_a_decode)
{
	each_size (ranks, node_ranks) {
		struct forecast one, decode;

		map_make(ranks, node_ranks, false);
		one = forecast_of(1);
		decode = forecast_of(DECODE_TOKENS);
		cr_assert_eq(one.dispatch.writes + one.dispatch.credit_messages, map.nodes - 1);
		cr_assert_eq(one.combine.writes + one.combine.credit_messages, map.nodes - 1);
		cr_assert_leq(decode.dispatch.writes, (map.nodes < 8 ? 9 : 5) * (map.nodes - 1));
		cr_assert_leq(decode.combine.writes, (map.nodes < 8 ? 9 : 4) * (map.nodes - 1));
	}
}

Test(scale, an_announced_decode_has_no_round_that_waits_for_a_credit_even_with_masks)
{
	static const uint32_t tokens[] = {1, 100, DECODE_TOKENS, 129, 1024};

	each_size (ranks, node_ranks) {
		for (size_t i = 0; i < 2 * ARRAY_LENGTH(tokens); i++) {
			struct forecast f;

			map_make(ranks, node_ranks, i % 2);
			f = forecast_of(tokens[i / 2]);
			cr_assert_eq(f.dispatch.rounds + f.combine.rounds, 0, "%u ranks, case %zu",
				     ranks, i);
		}
	}
}

Test(scale, an_announced_prefill_has_rounds_of_several_chunks_within_1410_mib)
{
	each_size (ranks, node_ranks) {
		struct forecast f;

		map_make(ranks, node_ranks, false);
		f = forecast_of(PREFILL_TOKENS);
		cr_assert_leq(f.window_bytes, 1410 << 20);
		if (ranks <= USUAL_RANKS)
			cr_assert_lt(f.combine.rounds, PREFILL_TOKENS / GROUP_TOKENS / 2);
	}
}

Test(scale, an_announced_shape_has_room_for_masks_and_for_sums_at_home)
{
	each_size (ranks, node_ranks) {
		for (uint32_t masks = 0; masks < 2; masks++) {
			map_make(ranks, node_ranks, masks);
			cr_assert_geq(call_of(CALL_COMBINE, 1, true).chunk.buf_slots.n, ROUNDS);
			cr_assert_geq(call_of(CALL_COMBINE, PREFILL_TOKENS, true).chunk.buf_slots.n,
				      ROUNDS);
		}
	}
}

Test(scale, without_a_shape_128_ranks_have_room_for_masks_and_for_sums_at_home)
{
	const struct paper_call call = {CALL_COMBINE,
					HALF_BOTH,
					DECODE_TOKENS,
					HIDDEN,
					TOPK,
					.device = {SMS, 4, .cache_bytes = 48 << 20},
					.no_node_sum = true};

	map_make(128, 4, true);
	cr_assert_geq(cluster_call((struct cluster){.masks = true}, &map, call).chunk.buf_slots.n,
		      ROUNDS);
}

Test(scale, without_a_shape_the_window_stays_within_256_mib)
{
	struct window_plan window;

	each_size (ranks, node_ranks) {
		for (uint32_t masks = 0; masks < 2; masks++) {
			map_make(ranks, node_ranks, masks);
			cr_assert_eq(cluster_window((struct cluster){0}, &map, &window), 0);
			cr_assert_leq(window_plan_bytes(&window), 256 << 20);
		}
	}
}

/* A proxy may have been told of the call before, of any round, or of a round still to come. */
Test(scale, immediate_data_names_its_round_wherever_the_proxy_takes_its_node_to_be)
{
	static const uint64_t calls[] = {1, 2, 511, 512, UINT64_C(1) << 30};

	for (size_t i = 0; i < ARRAY_LENGTH(calls); i++) {
		const uint64_t start = calls[i] * SEQ_PER_CALL;

		for (uint64_t round = 1; round < 3 * (uint64_t)IMM_ROUNDS; round++) {
			const uint32_t imm_data =
				imm_make(FERRY_MAX_RANKS - 1, 1, 7, start + round);

			cr_assert(imm_seq(imm_data, start + round - MIN(round, ROUNDS + ROUNDS)) ==
					  (int64_t)(start + round) &&
				  imm_seq(imm_data, start + round + ROUNDS) ==
					  (int64_t)(start + round));
			if (round <= ROUNDS)
				cr_assert_eq(imm_seq(imm_data, start - SEQ_PER_CALL + 777),
					     start + round);
		}
	}
}
