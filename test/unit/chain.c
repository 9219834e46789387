/* SPDX-License-Identifier: MIT */
/* Which chain a call gets, whether its rows are in place, and whether a combine is direct. */
#include "kernel/shmem.h"
#include "test/unit/cluster.h"
#include "util/names.h"
#include <criterion/criterion.h>

TestSuite(chain, .timeout = 60);

static const enum call_kind kinds[] = {CALL_ROUTE_AND_DISPATCH, CALL_DISPATCH, CALL_COMBINE};

static struct cluster even_cluster(uint32_t ranks, uint32_t per_node)
{
	static char nodes[FERRY_MAX_RANKS + 1];

	for (uint32_t rank = 0; rank < ranks; rank++)
		nodes[rank] = (char)('0' + rank / per_node);
	nodes[ranks] = 0;
	return (struct cluster){.nodes = nodes};
}

/* DeepSeek-V3's shape, on an H100. */
static struct paper_call deepseek(enum call_kind kind, uint32_t tokens)
{
	return (struct paper_call){kind,
				   HALF_BOTH,
				   tokens,
				   7168,
				   8,
				   .device = {132, 4, 50 << 20, PAPER_IN_PLACE},
				   .max_tokens = tokens};
}

static struct kernel_args args_of(struct cluster cluster, struct paper_call call)
{
	static struct rank_map map;

	cluster_map(cluster, 0, &map);
	return cluster_call(cluster, &map, call);
}

/* Rank 0's chain for each of `kinds`, with a + if it is in place. */
static const char *choices(struct cluster cluster, struct paper_call call)
{
	static const char *const names[] = {
		[CHAIN_LONG] = "long", [CHAIN_SHORT] = "short", [CHAIN_LONE] = "lone"};
	static char text[64];

	*text = 0;
	for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++) {
		struct schedule s;

		call.kind = kinds[i];
		s = args_of(cluster, call).schedule;
		text_add(text, sizeof(text), " %s%s", names[s.chain], s.in_place ? "+" : "");
	}
	return text + 1;
}

#define CHOOSES(cluster, call, want)                                                               \
	cr_expect_str_eq(choices(cluster, call), want, "found '%s'", choices(cluster, call))

Test(chain, a_decode_is_short_and_a_prefill_long)
{
	static const uint32_t tokens[] = {1, 8, 128, 256, 4096};
	static const struct {
		uint32_t ranks, per_node;
		const char *few, *many,
			*prefill; /* of 1 and 8 tokens, of 128 and 256, and of 4096 */
	} cases[] = {
		{4, 4, "short short short", "short+ short+ short+", "long+ long+ long+"},
		{8, 8, "short short short", "short+ short+ short+", "long+ long+ long+"},
		{8, 4, "short short short", "short short short+", "long long long+"},
		{16, 4, "short short short", "short short short+", "long long long+"},
		{16, 8, "short short short", "short short short+", "long long long+"},
		{64, 4, "short short short", "short short short+", "long long long+"},
		{64, 8, "short short short", "short short short+", "long long long+"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		struct cluster cluster = even_cluster(cases[i].ranks, cases[i].per_node);
		const char *const registered[] = {cases[i].few, cases[i].few, cases[i].many,
						  cases[i].many, cases[i].prefill};

		for (size_t n = 0; n < ARRAY_LENGTH(tokens); n++) {
			struct paper_call call = deepseek(CALL_DISPATCH, tokens[n]);
			const char *plain =
				tokens[n] == 4096 ? "long long long" : "short short short";

			cluster.max_tokens = tokens[n];
			cluster.hidden = call.hidden;
			cr_expect_str_eq(choices(cluster, call), plain, "case %zu, %u tokens: %s",
					 i, tokens[n], choices(cluster, call));
			call.registered = true;
			cr_expect_str_eq(choices(cluster, call), registered[n],
					 "case %zu, %u tokens: %s", i, tokens[n],
					 choices(cluster, call));
		}
	}
}

/* Its own arrays need not be registered, and it has nobody to lend to. */
Test(chain, a_lone_rank_has_its_own_chain_for_whole_decodes_and_otherwise_packs_in_place)
{
	const struct cluster cluster = {.nodes = "a"};
	struct paper_call call = deepseek(CALL_DISPATCH, 8);

	CHOOSES(cluster, deepseek(CALL_DISPATCH, 1), "lone short lone");
	CHOOSES(cluster, deepseek(CALL_DISPATCH, 8), "lone short lone");
	CHOOSES(cluster, deepseek(CALL_DISPATCH, 128), "lone short+ lone");
	CHOOSES(cluster, deepseek(CALL_DISPATCH, 256), "lone short+ lone");
	CHOOSES(cluster, deepseek(CALL_DISPATCH, 4096), "long+ long+ long");
	call.unaligned = true;
	CHOOSES(cluster, call, "short short short");
	call.unaligned = false;
	call.halves = HALF_SEND;
	CHOOSES(cluster, call, "short short short");
}

Test(chain, uneven_nodes_take_the_long_chain_and_masks_nothing_in_place)
{
	static const struct {
		struct cluster cluster;
		const char *choices;
	} cases[] = {
		{{"a", .masks = true}, "short short short"},
		{{"aaaa", .masks = true}, "short short short"},
		{{"aaaabbbb", .masks = true}, "short short short"},
		{{.nodes = "aaaabbb"}, "long long long+"},
		{{.nodes = "abab"}, "long long long+"},
		{{.nodes = "abbb"}, "long long long"},
	};
	struct paper_call call = deepseek(CALL_DISPATCH, 128);

	call.registered = true;
	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
		cr_expect_str_eq(choices(cases[i].cluster, call), cases[i].choices, "case %zu: %s",
				 i, choices(cases[i].cluster, call));
}

Test(chain, the_short_chain_needs_a_bound_that_rules_out_rounds)
{
	const struct cluster cluster = {.nodes = "aabb"};
	struct paper_call call = deepseek(CALL_DISPATCH, 8);

	for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++) {
		const struct chunk_layout chunk = args_of(cluster, deepseek(kinds[i], 8)).chunk;

		call.kind = kinds[i];
		call.max_tokens = chunk.buf_slots.n * chunk.tokens;
		cr_expect_eq(args_of(cluster, call).schedule.chain, CHAIN_SHORT, "kind %zu", i);
		call.max_tokens++;
		cr_expect_eq(args_of(cluster, call).schedule.chain, CHAIN_LONG, "kind %zu", i);
	}
	call.max_tokens = 0;
	CHOOSES(cluster, call, "long long long");
}

Test(chain, a_short_combine_needs_a_place_for_every_token)
{
	const struct cluster cluster = {.nodes = "aabb"};
	struct paper_call call = deepseek(CALL_DISPATCH, 8);

	call.rows = 4 * 8 - 1;
	CHOOSES(cluster, call, "short short long");
}

/* ---- In place ---- */

static struct paper_call registered(uint32_t tokens, uint32_t halves)
{
	struct paper_call call = deepseek(CALL_DISPATCH, tokens);

	call.halves = halves;
	call.registered = true;
	return call;
}

Test(chain, rows_are_in_place_from_the_devices_threshold_if_they_are_aligned)
{
	const struct cluster cluster = {.nodes = "aaaa"};
	struct paper_call call = registered(128, HALF_BOTH);

	call.hidden = 1024;
	CHOOSES(cluster, call, "short+ short+ short+");
	call.unaligned = true;
	CHOOSES(cluster, call, "short short short");
	call.unaligned = false;
	call.tokens--;
	CHOOSES(cluster, call, "short short short");
	call.device.in_place.loan = call.tokens * call.hidden * BF16_BYTES;
	CHOOSES(cluster, call, "short short short+");
	call.device.in_place.offer = call.device.in_place.loan;
	CHOOSES(cluster, call, "short+ short+ short+");
}

Test(chain, a_node_in_place_has_a_bit_for_each_rank)
{
	const struct paper_call call = registered(32, HALF_BOTH);

	cr_expect_leq(IN_PLACE_RANKS, 8 * sizeof(((struct shmem *)NULL)->in_place_peers));
	CHOOSES(even_cluster(IN_PLACE_RANKS, IN_PLACE_RANKS), call, "short+ short+ short+");
	CHOOSES(even_cluster(IN_PLACE_RANKS + 1, IN_PLACE_RANKS + 1), call, "short short short");
}

Test(chain, only_a_whole_dispatch_offers_and_a_send_half_lends_if_it_has_all_steps)
{
	const struct cluster one = {.nodes = "aaaa"}, two = {.nodes = "aabb"};

	CHOOSES(one, registered(128, HALF_SEND), "short short short+");
	CHOOSES(one, registered(4096, HALF_SEND), "long long long+");
	CHOOSES(two, registered(128, HALF_SEND), "short short short+");
	CHOOSES(two, registered(4096, HALF_SEND), "long long long");
	cr_expect(!args_of(one, registered(4096, HALF_BOTH | HALF_RESUME)).schedule.in_place);
}

Test(chain, a_combine_lends_only_for_node_sums_and_if_a_row_can_hold_its_loans)
{
	const struct cluster cluster = {.nodes = "aabb"};
	struct paper_call call = registered(8192, HALF_BOTH), other;

	call.kind = CALL_COMBINE;
	call.hidden = call.topk * sizeof(struct loan) / BF16_BYTES;
	cr_expect(args_of(cluster, call).schedule.in_place);
	other = call;
	other.topk++;
	cr_expect(!args_of(cluster, other).schedule.in_place);
	other = call;
	other.flags = FERRY_GRADS;
	cr_expect(!args_of(cluster, other).schedule.in_place);
	other = call;
	other.no_node_sum = true;
	cr_expect(!args_of(cluster, other).schedule.in_place);
}

/* ---- Direct combines ---- */

/* Returns the most tokens that are direct, once it has checked that their rows fit. */
static uint32_t direct_tokens(struct cluster cluster, struct paper_call call)
{
	static struct rank_map map;
	const struct kernel_args args = args_of(cluster, call);
	const struct chunk_layout *chunk = &args.chunk;
	const uint32_t rows = chunk->direct_tokens * (chunk->header_weights ? call.topk : 1);
	struct window_plan window;

	if (!chunk->direct_tokens)
		return 0;
	cluster_map(cluster, 0, &map);
	cr_assert_eq(cluster_window(cluster, &map, &window), 0);
	cr_expect_leq(map.most_local_ranks * DIV_UP(chunk->direct_tokens, args.route.batch_tokens),
		      ROSTER_LOTS);
	cr_expect_leq(chunk->direct_tokens, DIRECT_BATCHES * args.route.batch_tokens);
	cr_expect_lt(chunk->direct_rows_at + map.most_local_ranks * rows * args.row.bytes,
		     MIN(window.host.buffer_bytes, 8 << 20));
	return chunk->direct_tokens;
}

Test(chain, a_combine_of_a_few_tokens_is_direct_as_far_as_its_rows_fit)
{
	static const struct {
		uint32_t ranks, per_node;
		uint32_t sums, raw_rows; /* the most tokens without new weights, and with them */
	} cases[] = {
		{4, 4, 8, 8},  {8, 8, 8, 8},  {8, 4, 8, 8},   {16, 4, 8, 8},  {16, 8, 8, 8},
		{64, 4, 8, 7}, {64, 8, 8, 6}, {256, 4, 8, 1}, {256, 8, 8, 1},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct cluster cluster = even_cluster(cases[i].ranks, cases[i].per_node);
		struct paper_call call = deepseek(CALL_COMBINE, 128);
		uint32_t sums = direct_tokens(cluster, call), raw_rows;

		call.new_weights = true;
		raw_rows = direct_tokens(cluster, call);
		cr_expect(sums == cases[i].sums && raw_rows == cases[i].raw_rows,
			  "%u ranks in nodes of %u: %u and %u", cases[i].ranks, cases[i].per_node,
			  sums, raw_rows);
	}
}

Test(chain, a_direct_combine_stays_within_soft_roces_largest_write)
{
	struct paper_call call = deepseek(CALL_COMBINE, 128);
	struct cluster cluster = even_cluster(16, 8);

	cluster.window_bytes = 1 << 30;
	call.new_weights = true;
	call.hidden = 8192;
	cr_expect_eq(direct_tokens(cluster, call), 7);
}

Test(chain, a_decode_is_stamped_in_a_whole_call_on_one_node_with_a_roomy_window)
{
	static const struct {
		struct cluster cluster;
		uint32_t tokens, halves;
		bool is_stamped;
	} cases[] = {
		{{.nodes = "aa"}, 1, HALF_BOTH, true},
		{{.nodes = "aaaaaaaa"}, BOX_TOKENS, HALF_BOTH, true},
		{{"aaaa", .window_bytes = 70 << 20}, 1, HALF_BOTH, true},
		{{"aaaa", .window_bytes = 64 << 20}, 1, HALF_BOTH, false},
		{{.nodes = "aaaaaaaa"}, TAGGED_TOKENS, HALF_BOTH, true},
		{{.nodes = "aaaa"}, TAGGED_TOKENS + 1, HALF_BOTH, false},
		{{.nodes = "aaaa"}, 1, HALF_SEND, false},
		{{.nodes = "a"}, 1, HALF_BOTH, false},
		{{.nodes = "aaaaaaaaa"}, 1, HALF_BOTH, false},
		{{.nodes = "aabb"}, 1, HALF_BOTH, false},
		{{"aaaa", .masks = true}, 1, HALF_BOTH, false},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		for (size_t n = 0; n < ARRAY_LENGTH(kinds); n++) {
			struct paper_call call = deepseek(kinds[n], cases[i].tokens);

			call.halves = cases[i].halves;
			cr_expect_eq(args_of(cases[i].cluster, call).schedule.stamped_sends > 0,
				     cases[i].is_stamped && kinds[n] != CALL_DISPATCH,
				     "case %zu, kind %zu", i, n);
		}
	}
}

/* With short rows the buffers have room, and a roster sets the limit. */
Test(chain, a_large_node_is_direct_with_one_batch_of_each_rank_or_not_at_all)
{
	const uint32_t most = ROSTER_LOTS / DIRECT_BATCHES;
	struct paper_call call = deepseek(CALL_COMBINE, 8);

	call.hidden = 16;
	cr_expect_eq(direct_tokens(even_cluster(2 * most, most), call), 8);
	cr_expect_eq(direct_tokens(even_cluster(2 * most + 2, most + 1), call), 4);
	cr_expect_eq(direct_tokens(even_cluster(ROSTER_LOTS + 1, ROSTER_LOTS + 1), call), 0);
}

Test(chain, a_combine_is_direct_on_any_nodes_but_not_on_one_rank)
{
	const struct paper_call call = deepseek(CALL_COMBINE, 8);

	cr_expect_eq(direct_tokens((struct cluster){.nodes = "abcd"}, call), 8);
	cr_expect_eq(direct_tokens((struct cluster){.nodes = "abbc"}, call), 8);
	cr_expect_eq(direct_tokens((struct cluster){.nodes = "a"}, call), 0);
	cr_expect_eq(direct_tokens((struct cluster){"aabb", .masks = true}, call), 8);
}

/* ---- The bounds of the short chain ---- */

enum bound {
	RANKS,
	TOKENS,
	SLOTS,
	BINS,
	PLAN_WORDS,
	BOUNDS,
};

extern const struct shmem shmem; /* only its sizes are used */

static const uint32_t room[BOUNDS] = {
	[RANKS] = SHORT_RANKS,
	[TOKENS] = SHORT_TOKENS,
	[SLOTS] = ARRAY_LENGTH(shmem.own.expert),
	[BINS] = ARRAY_LENGTH(shmem.own.bins),
	[PLAN_WORDS] = ARRAY_LENGTH(shmem.own.plan),
};

static uint32_t used(const struct kernel_args *args, enum bound bound)
{
	const struct route *route = &args->route;
	const uint32_t amounts[BOUNDS] = {
		[RANKS] = comm_of(args)->ranks,
		[TOKENS] = route->tokens,
		[SLOTS] = route->tokens * route->own_topk,
		[BINS] = DIV_UP(route->tokens, route->group_tokens.n) * route->bins,
		[PLAN_WORDS] = route->plan_words,
	};

	return amounts[bound];
}

Test(chain, each_bound_of_the_short_chain_is_refused_just_past_it)
{
	static const struct {
		enum bound bound;
		uint32_t past; /* by so many. No other bound is passed. */
		uint32_t ranks, per_node, tokens, topk, experts;
		bool per_expert;
		const char *choices; /* the last three bounds matter only to a new route */
	} cases[] = {
		{RANKS, 0, 256, 8, 8, 8, 256, false, "short short short"},
		{RANKS, 3, 259, 7, 8, 8, 256, false, "long long long"},
		{TOKENS, 0, 4, 4, 256, 2, 256, false, "short short short"},
		{TOKENS, 1, 4, 4, 257, 2, 256, false, "long long long"},
		{SLOTS, 0, 4, 4, 256, 11, 256, false, "short short short"},
		{SLOTS, 4, 4, 4, 235, 12, 256, false, "long short short"},
		{BINS, 0, 4, 4, 256, 8, 508, false, "short short short"},
		{BINS, 8, 4, 4, 256, 8, 509, false, "long short short"},
		{PLAN_WORDS, 0, 1, 1, 8, 8, 852, true, "lone short lone"},
		{PLAN_WORDS, 1, 1, 1, 8, 8, 1278, false, "long short lone"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct cluster cluster = even_cluster(cases[i].ranks, cases[i].per_node);
		struct paper_call call = deepseek(CALL_ROUTE_AND_DISPATCH, cases[i].tokens);
		struct kernel_args args;

		call.hidden = 64;
		call.topk = cases[i].topk;
		call.experts = cases[i].experts;
		call.per_expert = cases[i].per_expert;
		args = args_of(cluster, call);
		for (enum bound bound = 0; bound < BOUNDS; bound++) {
			if (bound == cases[i].bound)
				cr_expect_eq(used(&args, bound), room[bound] + cases[i].past,
					     "case %zu: %u", i, used(&args, bound));
			else
				cr_expect_leq(used(&args, bound), room[bound], "case %zu, bound %u",
					      i, bound);
		}
		cr_expect_str_eq(choices(cluster, call), cases[i].choices, "case %zu: %s", i,
				 choices(cluster, call));
	}
}

/* Only such a coop has room for a route of its own, and can run the smaller builds. */
Test(chain, a_coop_of_the_short_chain_has_its_sm_to_itself)
{
	const struct cluster cluster = {.nodes = "aaaaaaaa"};
	struct paper_call call = deepseek(CALL_DISPATCH, 256);

	call.device.sms = 4;
	cr_expect_eq(args_of(cluster, call).schedule.coops, 4);
	call.max_tokens = 0;
	cr_expect_eq(args_of(cluster, call).schedule.coops, 16);
}
