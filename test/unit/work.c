/* SPDX-License-Identifier: MIT */
/*
 * The work lists. Tables pin their order. Then whole groups run on paper, with one coop a rank that
 * takes its items strictly in turn: that ends only if no item awaits a later one.
 */
#include "kernel/combine/work.h"
#include "kernel/dispatch/work.h"
#include "test/unit/cluster.h"
#include "util/names.h"
#include <criterion/criterion.h>
#include <string.h>

TestSuite(work, .timeout = 120);

enum {
	RANKS = 8,
	CHUNKS = 64,
	STEPS = CHUNKS * RANKS,
};

/* What a rank has finished. Most of these count the parts of a chunk or of a step. */
struct rank {
	struct kernel_args args;
	uint64_t ticket;
	uint32_t counted, rounds_credited;
	uint32_t packed[CHUNKS], pulled[CHUNKS], summed[CHUNKS];
	uint32_t reduced[RANKS][STEPS]; /* by forwarder */
	struct rank_map map;
	uint16_t sources[RANKS * RANKS];
	bool header_sent[RANKS]; /* by node */
	bool ended, planned;
};

static struct rank ranks[RANKS];
static uint32_t chunks; /* the most of any rank */

static struct dispatch_item dispatch_item_at(const struct kernel_args *args, uint64_t ticket)
{
	const struct dispatch_list list = dispatch_list(args);

	if (ticket < dispatch_early_items(list))
		return dispatch_early_item(args, list, (uint32_t)ticket);
	if (args->call.halves & HALF_COMPLETE)
		return dispatch_late_item(args, chunks, ticket - dispatch_early_items(list));
	return dispatch_item(DISPATCH_END, 0, 0, 0);
}

/* ---- The order ---- */

static const char *list_text(const struct kernel_args *args)
{
	static const char *const dispatch_forms[] = {"-",	  "count%u",	 "header%u",
						     "plan",	  "pack%.0u%u",	 "fill%u",
						     "pull%u.%u", "credit%.0u%u"};
	static const char *const combine_forms[] = {"-",	   "header%u", "agree",	  "all",
						    "reduce%u.%u", "final%u",  "credit%u"};
	static char text[1024];

	*text = 0;
	for (uint64_t ticket = 0;; ticket++) {
		struct dispatch_item d = {DISPATCH_END, 0, 0, 0};
		struct combine_item c = {COMBINE_END, 0, 0, 0};

		if (kind_of(args) == CALL_COMBINE)
			c = combine_item_at(args, chunks, ticket);
		else
			d = dispatch_item_at(args, ticket);
		if (!c.action && !d.action)
			return text + 1;
		text_add(text, sizeof(text), " ");
		if (c.action)
			text_add(text, sizeof(text), combine_forms[lowest_bit(c.action)], c.index,
				 (uint32_t)c.step);
		else
			text_add(text, sizeof(text), dispatch_forms[lowest_bit(d.action)], d.index,
				 d.chunk);
	}
}

Test(work, lists_are_in_the_order_that_their_headers_give)
{
	static const struct {
		const char *nodes;
		enum call_kind kind;
		uint32_t halves;
		const char *list; /* of rank 0, for two chunks */
	} cases[] = {
		{"aa", CALL_ROUTE_AND_DISPATCH, HALF_BOTH,
		 "count0 count1 header0 pack0 pack1 plan pull0.0 pull1.0 pull0.1 pull1.1"},
		{"ab", CALL_DISPATCH, HALF_SEND, "header0 header1 pack0 pack1"},
		{"ab", CALL_DISPATCH, HALF_COMPLETE, "plan pull0.0 pull1.0 pull0.1 pull1.1"},
		{"a", CALL_DISPATCH, HALF_BOTH | HALF_RESUME, "pack0 pack1 plan pull0.0 pull0.1"},
		{"a", CALL_COMBINE, HALF_BOTH, "reduce0.0 reduce0.1"},
		{"aa", CALL_COMBINE, HALF_BOTH,
		 "header0 agree reduce1.0 reduce1.1 reduce0.0 reduce0.1"},
		{"ab", CALL_COMBINE, HALF_SEND,
		 "header0 header1 reduce0.0 reduce0.1 reduce0.2 reduce0.3"},
		{"ab", CALL_COMBINE, HALF_COMPLETE, "all final0 final1"},
	};

	chunks = 2;
	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct cluster cluster = {.nodes = cases[i].nodes};
		const struct paper_call call = {cases[i].kind,	 cases[i].halves, 64, 64, 2,
						{1, 1, 16 << 20}};
		struct kernel_args args;

		cluster_map(cluster, 0, &ranks->map);
		args = cluster_call(cluster, &ranks->map, call);
		cr_assert_str_eq(list_text(&args), cases[i].list, "case %zu: %s", i,
				 list_text(&args));
	}
}

/* ---- What items wait for. Each of these says whether that has happened. ---- */

static struct rank *local_peer(const struct rank *r, uint32_t local_rank)
{
	return &ranks[r->map.members[r->map.node_infos[r->map.node].first + local_rank]];
}

static uint32_t source_of(const struct rank *r, uint32_t forwarder, uint32_t nth)
{
	return r->sources[forwarder * r->map.steps_per_chunk + nth];
}

static bool has_chunk(uint32_t rank, uint32_t chunk)
{
	return rank != NOBODY &&
	       chunk < chunks_of(&ranks[rank].args.chunk, ranks[rank].args.route.tokens);
}

/* A credit speaks for a whole node, so this asks for every rank's. */
static bool has_room(const struct rank *r, uint32_t chunk)
{
	for (uint32_t rank = 0; rank < r->map.ranks; rank++)
		if (ranks[rank].rounds_credited + ROUNDS <= chunk_round(&r->args.chunk, chunk))
			return false;
	return true;
}

static bool has_headers(const struct rank *r, bool of_all)
{
	for (uint32_t source = 0; source < r->map.ranks; source++)
		if ((of_all || r->map.places[source].node == r->map.node) &&
		    !ranks[source].header_sent[r->map.node])
			return false;
	return true;
}

static bool is_packed(uint32_t source, uint32_t chunk)
{
	return ranks[source].packed[chunk] == ranks[source].args.schedule.pack_parts.n;
}

static bool is_reduced(const struct rank *r, uint32_t forwarder, uint64_t step)
{
	const struct schedule *s = &r->args.schedule;

	return r->reduced[forwarder][step] ==
	       (forwarder == r->map.local_rank ? s->node_parts.n : s->rank_parts.n);
}

static bool node_has_summed(const struct rank *r, uint32_t node, uint32_t chunk)
{
	const struct rank *forwarder = &ranks[r->map.node_infos[node].forwarder];
	uint32_t nth = 0;

	while (source_of(forwarder, forwarder->map.local_rank, nth) != r->map.rank)
		nth++;
	return is_reduced(forwarder, forwarder->map.local_rank,
			  (uint64_t)chunk * forwarder->map.steps_per_chunk + nth);
}

/* ---- Items. Each of these does one, or returns false if it must wait. ---- */

static bool round_is_needed_again(const struct rank *r, uint32_t chunk)
{
	const struct chunk_layout *layout = &r->args.chunk;

	return (chunk_round(layout, chunk) + ROUNDS) * layout->round_chunks.n < chunks;
}

static bool consume(const struct rank *r, uint32_t *readers, uint32_t chunk)
{
	if (round_is_needed_again(r, chunk) && !has_room(r, chunk))
		return false;
	readers[chunk]++;
	return true;
}

static bool credit(struct rank *r, uint32_t at_chunk, const uint32_t *read, uint32_t readers)
{
	const uint32_t each = r->args.chunk.round_chunks.n, first = r->rounds_credited * each;

	if (at_chunk != first + each - 1 + each / 2 || !round_is_needed_again(r, first))
		return true;
	for (uint32_t chunk = first; chunk < first + each; chunk++)
		if (read[chunk] != readers)
			return false;
	r->rounds_credited++;
	return true;
}

static bool dispatch_try(struct rank *r, struct dispatch_item item)
{
	const bool counted = r->counted == r->args.route.tiles;

	switch (item.action) {
	case DISPATCH_COUNT:
		r->counted++;
		return true;
	case DISPATCH_SEND_HEADER:
		return r->header_sent[item.index] = counted;
	case DISPATCH_PLAN:
		return r->planned = has_headers(r, true);
	case DISPATCH_PACK:
		if (!counted || !has_room(r, item.chunk))
			return false;
		r->packed[item.chunk]++;
		return true;
	case DISPATCH_PULL:
		if (!r->planned ||
		    (has_chunk(item.index, item.chunk) && !is_packed(item.index, item.chunk)))
			return false;
		return consume(r, r->pulled, item.chunk);
	case DISPATCH_CREDIT:
		return credit(r, item.chunk, r->pulled, dispatch_pulls(&r->args));
	default:
		return true;
	}
}

static bool reduce_try(struct rank *r, uint32_t forwarder, uint64_t step)
{
	const uint32_t ring_slots = r->args.chunk.buf_slots.n,
		       chunk = (uint32_t)(step / r->map.steps_per_chunk);
	const uint32_t source = source_of(r, forwarder, step % r->map.steps_per_chunk);

	if (step >= ring_slots &&
	    !is_reduced(local_peer(r, forwarder), forwarder, step - ring_slots))
		return false;
	if (forwarder == r->map.local_rank) {
		if (r->map.nodes > 1 && has_chunk(source, chunk) && !has_room(r, chunk))
			return false;
		for (uint32_t i = 0; i < r->map.local_ranks; i++)
			if (i != forwarder && !is_reduced(local_peer(r, i), forwarder, step))
				return false;
	}
	r->reduced[forwarder][step]++;
	return true;
}

static bool combine_try(struct rank *r, struct combine_item item)
{
	switch (item.action) {
	case COMBINE_SEND_HEADER:
		return r->header_sent[item.index] = true;
	case COMBINE_AGREE_NODE:
	case COMBINE_AGREE_ALL:
		return has_headers(r, item.action == COMBINE_AGREE_ALL);
	case COMBINE_REDUCE:
		return reduce_try(r, item.index, item.step);
	case COMBINE_REDUCE_FINAL:
		for (uint32_t node = 0; node < r->map.nodes; node++)
			if (has_chunk(r->map.rank, item.index) &&
			    !node_has_summed(r, node, item.index))
				return false;
		return consume(r, r->summed, item.index);
	case COMBINE_CREDIT:
		return credit(r, item.index, r->summed, r->args.schedule.final_parts.n);
	default:
		return true;
	}
}

/* ---- Whole groups ---- */

static bool rank_advance(struct rank *r)
{
	bool done;

	if (kind_of(&r->args) == CALL_COMBINE) {
		struct combine_item item = combine_item_at(&r->args, chunks, r->ticket);

		r->ended = item.action == COMBINE_END;
		done = combine_try(r, item);
	} else {
		struct dispatch_item item = dispatch_item_at(&r->args, r->ticket);

		r->ended = item.action == DISPATCH_END;
		done = dispatch_try(r, item);
	}
	if (done)
		r->ticket++;
	if (r->ended && r->args.call.halves == HALF_SEND) {
		r->args.call.halves = HALF_COMPLETE;
		r->ticket = 0;
		r->ended = false;
	}
	return done;
}

/* Each part must have run once: the counts would show one that was left out, or repeated. */
static void rank_check(const struct rank *r)
{
	const bool combines = kind_of(&r->args) == CALL_COMBINE;

	cr_assert(r->ended, "rank %u is stuck at ticket %lu", r->map.rank, r->ticket);
	for (uint32_t chunk = 0; !combines && chunk < chunks; chunk++)
		if (r->pulled[chunk] != dispatch_pulls(&r->args) ||
		    r->packed[chunk] !=
			    (has_chunk(r->map.rank, chunk) ? r->args.schedule.pack_parts.n : 0))
			cr_assert_fail("rank %u, chunk %u", r->map.rank, chunk);
	for (uint32_t step = 0; combines && step < chunks * r->map.steps_per_chunk; step++)
		for (uint32_t forwarder = 0; forwarder < r->map.local_ranks; forwarder++)
			if (!is_reduced(r, forwarder, step))
				cr_assert_fail("rank %u, step %u", r->map.rank, step);
	for (uint32_t chunk = 0; combines && r->map.nodes > 1 && chunk < chunks; chunk++)
		if (r->summed[chunk] != r->args.schedule.final_parts.n)
			cr_assert_fail("rank %u, final sum %u", r->map.rank, chunk);
}

/* Ranks differ in their tokens, down to none, and in their SMs. Returns whether it took rounds. */
static bool group_run(struct cluster cluster, struct paper_call call, uint32_t seed)
{
	static const uint32_t sms[] = {1, 3, 16, 132};
	const uint32_t n = (uint32_t)strlen(cluster.nodes), most_tokens = call.tokens;
	bool advanced = true;

	memset(ranks, 0, sizeof(ranks));
	for (uint32_t rank = 0; rank < n; rank++) {
		struct rank *r = &ranks[rank];

		call.tokens =
			rank == seed % n ? most_tokens : most_tokens * ((rank + seed) % 3) / 2;
		call.device = (struct device_share){sms[(rank + seed) % ARRAY_LENGTH(sms)], 4,
						    1 << (18 + seed % 8)};
		cluster_map(cluster, rank, &r->map);
		rank_map_sources(&r->map, r->sources);
		r->args = cluster_call(cluster, &r->map, call);
	}
	chunks = chunks_of(&ranks->args.chunk, most_tokens);
	cr_assert_leq(chunks, CHUNKS);
	while (advanced) {
		advanced = false;
		for (uint32_t rank = 0; rank < n; rank++)
			while (!ranks[rank].ended && rank_advance(&ranks[rank]))
				advanced = true;
	}
	for (uint32_t rank = 0; rank < n; rank++)
		rank_check(&ranks[rank]);
	return ranks->rounds_credited > 0;
}

Test(work, an_item_awaits_only_earlier_ones_and_each_runs_once)
{
	static const char *const layouts[] = {"a",    "aaaa",	 "ab",	    "aabb",
					      "aaab", "abcabca", "aabbccdd"};
	static const enum call_kind kinds[] = {CALL_ROUTE_AND_DISPATCH, CALL_COMBINE};
	static const uint32_t halves[] = {HALF_BOTH, HALF_SEND}, tokens[] = {1, 7, 23, 60};
	uint32_t in_rounds = 0;

	for (size_t layout = 0; layout < ARRAY_LENGTH(layouts); layout++) {
		for (uint32_t seed = 0; seed < 64; seed++) {
			const struct cluster cluster = {layouts[layout],
							.window_bytes = (seed / 32 + 1) << 20};
			const struct paper_call call = {kinds[seed % 2], halves[seed / 2 % 2],
							tokens[seed / 4 % 4], .hidden = 2048,
							.topk = 2};

			if (group_run(cluster, call, seed / 2))
				in_rounds++;
		}
	}
	cr_assert_gt(in_rounds, 40, "only %u calls took rounds", in_rounds);
}
