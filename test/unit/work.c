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
	RANKS = 20,
	CHUNKS = 160,
	STEPS = CHUNKS * RANKS,
	DIRECT_TOKENS = DIRECT_BATCHES * GROUP_TOKENS,
};

/* What a rank has finished. Most of these count the parts of a chunk or of a step. */
struct rank {
	struct kernel_args args;
	uint64_t ticket;
	uint32_t counted, rounds_credited;
	uint32_t packed[CHUNKS], pulled[CHUNKS], summed[CHUNKS];
	uint32_t reduced[RANKS][STEPS]; /* by forwarder */
	uint32_t taken[RANKS][CHUNKS];	/* by source: the pulls that found a chunk there */
	uint32_t sent[RANKS];		/* by run of nodes: the parts of a direct send */
	uint32_t shares[DIRECT_TOKENS]; /* a bit for each */
	uint32_t agreements;		/* with all */
	struct rank_map map;
	uint16_t sources[RANKS * RANKS];
	bool header_sent[RANKS]; /* by node */
	bool ended, planned, went_on, returned_loans;
};

static struct rank ranks[RANKS];
static uint32_t most_tokens, chunks; /* of any rank */

static bool is_direct(const struct kernel_args *args)
{
	return kind_of(args) == CALL_COMBINE && most_tokens <= args->chunk.direct_tokens;
}

static struct dispatch_item dispatch_item_find(const struct kernel_args *args, uint64_t ticket)
{
	return dispatch_item_at(args, args->call.halves,
				has_long_chain(args) ? chunks : args->schedule.pull_chunks, ticket);
}

static struct combine_item combine_item_find(const struct kernel_args *args, uint64_t ticket)
{
	if (is_direct(args))
		return direct_item_at(args, args->call.halves, most_tokens, (uint32_t)ticket);
	return combine_item_at(args, args->call.halves, chunks, ticket);
}

/* ---- The order ---- */

static const char *list_text(const struct kernel_args *args)
{
	static const char *const dispatch_forms[] = {"-",	  "count%u",	 "headers",
						     "plan",	  "pack%.0u%u",	 "fill%u",
						     "pull%u.%u", "credit%.0u%u"};
	static const char *const combine_forms[] = {"-",	"headers%u",   "agree",
						    "all",	"reduce%u.%u", "final%u",
						    "credit%u", "send%u.%u",   "sum%u"};
	static char text[1024];

	*text = 0;
	for (uint64_t ticket = 0;; ticket++) {
		struct dispatch_item d = {DISPATCH_END, 0, 0, 0};
		struct combine_item c = {COMBINE_END, 0, 0, 0};

		if (kind_of(args) == CALL_COMBINE)
			c = combine_item_find(args, ticket);
		else
			d = dispatch_item_find(args, ticket);
		if (!c.action && !d.action)
			return text + 1;
		text_add(text, sizeof(text), " ");
		if (c.action)
			text_add(text, sizeof(text), combine_forms[lowest_bit(c.action)], c.index,
				 is_direct(args) ? c.part : (uint32_t)c.step);
		else
			text_add(text, sizeof(text), dispatch_forms[lowest_bit(d.action)], d.index,
				 d.chunk);
	}
}

static void list_check(const char *nodes, struct paper_call call, const char *list)
{
	const struct cluster cluster = {.nodes = nodes};
	struct kernel_args args;

	call.hidden = OR_DEFAULT(call.hidden, 64);
	call.topk = OR_DEFAULT(call.topk, 2);
	call.device = (struct device_share){1, 1, 16 << 20, PAPER_IN_PLACE};
	cluster_map(cluster, 0, &ranks->map);
	args = cluster_call(cluster, &ranks->map, call);
	most_tokens = MAX(call.tokens, call.max_tokens);
	chunks = 2;
	cr_assert_str_eq(list_text(&args), list, "expected '%s', found '%s'", list,
			 list_text(&args));
}

/* These lists are rank 0's, in calls of two chunks. Without max_tokens, the chain is long. */
Test(work, lists_are_in_the_order_that_their_headers_give)
{
	static const struct {
		const char *nodes;
		enum call_kind kind;
		uint32_t halves;
		const char *list;
	} cases[] = {
		{"aa", CALL_ROUTE_AND_DISPATCH, HALF_BOTH,
		 "count0 count1 headers pack0 pack1 plan pull0.0 pull1.0 pull0.1 pull1.1"},
		{"ab", CALL_DISPATCH, HALF_SEND, "headers pack0 pack1"},
		{"ab", CALL_DISPATCH, HALF_COMPLETE, "plan pull0.0 pull1.0 pull0.1 pull1.1"},
		{"a", CALL_DISPATCH, HALF_BOTH | HALF_RESUME, "pack0 pack1 plan pull0.0 pull0.1"},
		{"a", CALL_COMBINE, HALF_BOTH, "headers0 reduce0.0 reduce0.1"},
		{"aa", CALL_COMBINE, HALF_BOTH,
		 "headers0 agree reduce1.0 reduce1.1 reduce0.0 reduce0.1"},
		{"ab", CALL_COMBINE, HALF_SEND, "headers0 reduce0.0 reduce0.1 reduce0.2 reduce0.3"},
		{"ab", CALL_COMBINE, HALF_COMPLETE, "all final0 final1"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
		list_check(cases[i].nodes,
			   (struct paper_call){cases[i].kind, cases[i].halves, .tokens = 64},
			   cases[i].list);
}

Test(work, the_short_chain_has_no_count_items)
{
	const struct paper_call call = {CALL_ROUTE_AND_DISPATCH, HALF_BOTH, 64, .max_tokens = 64};

	list_check("aa", call, "headers pack0 pack1 plan pull0.0 pull1.0 pull0.1 pull1.1");
}

Test(work, the_short_chain_lists_pulls_for_as_many_chunks_as_its_rank_expects)
{
	struct paper_call call = {CALL_ROUTE_AND_DISPATCH, HALF_COMPLETE, 1, .max_tokens = 96};

	list_check("ab", call, "plan pull0.0"); /* of both sources */
	call.tokens = 0;
	list_check("ab", call, "plan pull0.0 pull1.0 pull0.1 pull1.1 pull0.2 pull1.2");
}

/* Rank 0 has two tokens. With top-8, a batch is four. */
Test(work, a_direct_combine_sends_no_headers_apart_and_agrees_early_for_new_weights)
{
	static const struct {
		const char *nodes;
		uint32_t halves, most_tokens;
		bool new_weights;
		const char *list;
	} cases[] = {
		{"aabb", HALF_BOTH, 4, false, "send0.0 all sum0 sum1"},
		{"aabb", HALF_SEND, 4, false, "send0.0"},
		{"aabb", HALF_COMPLETE, 4, false, "all sum0 sum1"},
		{"aabb", HALF_SEND, 4, true, "send0.0 all"},
		{"aabb", HALF_COMPLETE, 4, true, "sum0 sum1"},
		{"aa", HALF_BOTH, 5, true, "send0.0 all sum0 sum1"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
		list_check(cases[i].nodes,
			   (struct paper_call){CALL_COMBINE, cases[i].halves, 2, .topk = 8,
					       .max_tokens = cases[i].most_tokens,
					       .new_weights = cases[i].new_weights},
			   cases[i].list);
}

Test(work, a_rank_without_tokens_packs_a_first_chunk)
{
	struct paper_call call = {CALL_ROUTE_AND_DISPATCH, HALF_SEND, .tokens = 0};

	list_check("abc", call, "headers pack0");
	call.max_tokens = 64;
	list_check("abc", call, "headers pack0");
}

Test(work, a_rank_that_offers_its_arrays_plans_before_it_packs)
{
	const struct paper_call call = {CALL_DISPATCH, HALF_BOTH,	 64,
					2048,	       .max_tokens = 64, .registered = true};

	list_check("aa", call, "headers plan pack0 pack1 pull0.0 pull1.0 pull0.1 pull1.1");
}

/* ---- What items wait for. Each of these says whether that has happened. ---- */

static struct rank *local_peer(const struct rank *r, uint32_t local_rank)
{
	return &ranks[r->map.members[r->map.node_infos[r->map.node].first + local_rank]];
}

static uint32_t source_of(const struct rank *r, uint32_t forwarder, uint32_t nth)
{
	if (nth >= r->map.most_sources)
		return NOBODY;
	return r->sources[forwarder * r->map.most_sources + nth];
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

static bool sends_chunk(uint32_t rank, uint32_t chunk)
{
	return chunk == 0 || has_chunk(rank, chunk);
}

static bool needs_grant(const struct rank *r)
{
	return r->args.schedule.in_place && (r->args.route.per_expert || !r->args.route.stride);
}

static bool has_offers(const struct rank *r)
{
	for (uint32_t rank = 0; rank < r->map.ranks; rank++)
		if (needs_grant(&ranks[rank]) && !ranks[rank].planned)
			return false;
	return has_headers(r, true);
}

static bool has_loans_back(const struct rank *r)
{
	for (uint32_t i = 0; i < r->map.local_ranks; i++)
		if (i != r->map.local_rank && !local_peer(r, i)->returned_loans)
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
			  combine_steps(&forwarder->args, chunk) +
				  nth / forwarder->args.chunk.step_sources);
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

static bool can_place_rows(const struct rank *r, uint32_t source)
{
	if (has_long_chain(&r->args))
		return r->planned;
	if (r->args.schedule.fixed_sections)
		return ranks[source].header_sent[r->map.node];
	return has_headers(r, true);
}

/* A pull that goes on holds its coop until the last of its chunks has come. */
static bool pull_try(struct rank *r, uint32_t first_source, uint32_t first)
{
	const uint32_t step = has_long_chain(&r->args) ? CHUNKS : r->args.schedule.pull_chunks;
	const uint32_t end = MIN(first_source + r->args.schedule.pull_sources, r->map.ranks);

	for (uint32_t nth = first_source; nth < end; nth++) {
		const uint32_t source = pull_source(comm_of(&r->args), nth);

		if (!can_place_rows(r, source))
			return false;
		for (uint32_t chunk = first; sends_chunk(source, chunk); chunk += step)
			if (!is_packed(source, chunk))
				return false;
	}
	if (!consume(r, r->pulled, first))
		return false;
	for (uint32_t nth = first_source; nth < end; nth++) {
		const uint32_t source = pull_source(comm_of(&r->args), nth);

		for (uint32_t chunk = first; sends_chunk(source, chunk); chunk += step) {
			r->taken[source][chunk]++;
			r->went_on |= chunk != first;
		}
	}
	return true;
}

/* By their numbers for header_node(). */
static bool headers_send(struct rank *r, uint32_t first, uint32_t end)
{
	for (uint32_t nth = first; nth < MIN(end, r->map.nodes); nth++) {
		cr_assert_not(r->header_sent[header_node(comm_of(&r->args), nth)]);
		r->header_sent[header_node(comm_of(&r->args), nth)] = true;
	}
	return true;
}

static bool dispatch_try(struct rank *r, struct dispatch_item item)
{
	const bool counted = !has_long_chain(&r->args) || r->counted == r->args.route.tiles;

	switch (item.action) {
	case DISPATCH_COUNT:
		r->counted++;
		return true;
	case DISPATCH_SEND_HEADERS:
		return counted &&
		       headers_send(r, r->args.schedule.headers_ride ? r->map.nodes - 1 : 0, RANKS);
	case DISPATCH_PLAN:
		return r->planned = has_headers(r, true);
	case DISPATCH_PACK:
		if (!counted || !has_room(r, item.chunk))
			return false;
		if (r->args.schedule.in_place && !has_offers(r))
			return false;
		r->packed[item.chunk]++;
		if (!item.chunk && is_packed(r->map.rank, 0) && r->args.schedule.headers_ride)
			headers_send(r, 0, r->map.nodes - 1);
		return true;
	case DISPATCH_PULL:
		return pull_try(r, item.index, item.chunk);
	case DISPATCH_CREDIT:
		return credit(r, item.chunk, r->pulled, r->args.schedule.chunk_pulls);
	default:
		return true;
	}
}

static bool reduce_try(struct rank *r, uint32_t forwarder, uint64_t step)
{
	const struct chunk_layout *layout = &r->args.chunk;
	const uint32_t ring_steps = layout->ring_steps.n,
		       chunk = (uint32_t)(step / layout->chunk_steps.n);
	const uint32_t first = step % layout->chunk_steps.n * layout->step_sources;
	bool has_rows = layout->step_sources > 1;

	if (step >= ring_steps &&
	    !is_reduced(local_peer(r, forwarder), forwarder, step - ring_steps))
		return false;
	for (uint32_t nth = first; nth < first + layout->step_sources; nth++) {
		const uint32_t source = source_of(r, forwarder, nth);

		has_rows |= has_chunk(source, chunk);
		if (layout->header_weights && has_chunk(source, chunk) &&
		    !ranks[source].header_sent[r->map.node])
			return false;
	}
	if (forwarder == r->map.local_rank) {
		if (r->map.nodes > 1 && has_rows && !has_room(r, chunk))
			return false;
		for (uint32_t i = 0; i < r->map.local_ranks; i++)
			if (i != forwarder && !is_reduced(local_peer(r, i), forwarder, step))
				return false;
	}
	r->reduced[forwarder][step]++;
	if (r->args.schedule.headers_ride && !chunk && forwarder == r->map.local_rank &&
	    is_reduced(r, forwarder, step))
		headers_send(r, first, MIN(first + layout->step_sources, r->map.nodes - 1));
	return true;
}

/* Any rank may have a row of the token. */
static bool direct_sum_try(struct rank *r, uint32_t token, uint32_t part)
{
	const uint32_t share = 1U << part % r->args.schedule.direct_shares.n;

	if (!has_headers(r, true))
		return false;
	cr_assert(token < r->args.route.tokens && !(r->shares[token] & share));
	r->shares[token] |= share;
	return true;
}

static bool direct_send_try(struct rank *r, uint32_t run)
{
	const uint32_t bits = direct_node_bits(&r->args, most_tokens);
	const uint32_t batches = DIV_UP(most_tokens, r->args.route.batch_tokens);

	cr_assert_leq(r->map.most_local_ranks * batches << bits, ROSTER_LOTS);
	if (++r->sent[run] == r->args.schedule.direct_parts.n)
		headers_send(r, run << bits, (run + 1) << bits);
	return true;
}

static bool combine_try(struct rank *r, struct combine_item item)
{
	const uint32_t nodes = r->map.nodes, parts = r->args.schedule.header_parts.n;

	switch (item.action) {
	case COMBINE_SEND_HEADERS:
		if (r->args.schedule.headers_ride)
			return headers_send(r, nodes - 1, nodes);
		return headers_send(r, item.index * nodes / parts,
				    (item.index + 1) * nodes / parts);
	case COMBINE_AGREE_NODE:
		return has_headers(r, false);
	case COMBINE_AGREE_ALL:
		if (!has_headers(r, true))
			return false;
		r->agreements++;
		return true;
	case COMBINE_DIRECT_SEND:
		return direct_send_try(r, item.index);
	case COMBINE_DIRECT_SUM:
		return direct_sum_try(r, item.index, item.part);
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

/* What the last coop does. A return of loans is a step of its own, since a wait may follow. */
static bool launch_end_try(struct rank *r)
{
	struct call *call = &r->args.call;

	if (kind_of(&r->args) == CALL_COMBINE) {
		const bool has_summed_all =
			call->halves & HALF_COMPLETE || !combine_has_rounds(&r->args, chunks);

		if (has_summed_all && !r->returned_loans)
			return r->returned_loans = true;
		if (r->args.schedule.in_place && call->halves & HALF_SEND && !has_loans_back(r))
			return false;
	}
	r->ended = call->halves & HALF_COMPLETE;
	call->halves = HALF_COMPLETE;
	r->ticket = 0;
	return true;
}

static bool rank_advance(struct rank *r)
{
	bool done;

	if (kind_of(&r->args) == CALL_COMBINE) {
		struct combine_item item = combine_item_find(&r->args, r->ticket);

		if (item.action == COMBINE_END)
			return launch_end_try(r);
		done = combine_try(r, item);
	} else {
		struct dispatch_item item = dispatch_item_find(&r->args, r->ticket);

		if (item.action == DISPATCH_END)
			return launch_end_try(r);
		done = dispatch_try(r, item);
	}
	if (done)
		r->ticket++;
	return done;
}

static void dispatch_check(const struct rank *r)
{
	const struct schedule *s = &r->args.schedule;

	for (uint32_t chunk = 0; chunk < chunks; chunk++) {
		if (r->packed[chunk] != (sends_chunk(r->map.rank, chunk) ? s->pack_parts.n : 0))
			cr_assert_fail("rank %u, pack %u", r->map.rank, chunk);
		if (has_long_chain(&r->args) && r->pulled[chunk] != r->args.schedule.chunk_pulls)
			cr_assert_fail("rank %u, the readers of chunk %u", r->map.rank, chunk);
		for (uint32_t source = 0; source < r->map.ranks; source++)
			if (r->taken[source][chunk] !=
			    (sends_chunk(source, chunk) ? s->pull_parts.n : 0))
				cr_assert_fail("rank %u, pull %u.%u", r->map.rank, source, chunk);
	}
}

static void staged_check(const struct rank *r)
{
	for (uint32_t step = 0; step < combine_steps(&r->args, chunks); step++)
		for (uint32_t forwarder = 0; forwarder < r->map.local_ranks; forwarder++)
			if (!is_reduced(r, forwarder, step))
				cr_assert_fail("rank %u, step %u", r->map.rank, step);
	for (uint32_t chunk = 0; r->map.nodes > 1 && chunk < chunks; chunk++)
		if (r->summed[chunk] != r->args.schedule.final_parts.n)
			cr_assert_fail("rank %u, final sum %u", r->map.rank, chunk);
}

static void direct_check(const struct rank *r)
{
	cr_assert_eq(r->agreements, 1);
	for (uint32_t run = 0; run < r->map.nodes; run++)
		if (r->sent[run] % r->args.schedule.direct_parts.n)
			cr_assert_fail("rank %u, send %u", r->map.rank, run);
	for (uint32_t token = 0; token < r->args.route.tokens; token++)
		if (r->shares[token] != bits_below(r->args.schedule.direct_shares.n))
			cr_assert_fail("rank %u, sum %u", r->map.rank, token);
}

/* Each part must have run once: the counts would show one that was left out, or repeated. */
static void rank_check(const struct rank *r)
{
	cr_assert(r->ended, "rank %u is stuck at ticket %lu", r->map.rank, r->ticket);
	if (kind_of(&r->args) != CALL_COMBINE)
		dispatch_check(r);
	else if (is_direct(&r->args))
		direct_check(r);
	else
		staged_check(r);
}

/* How many calls had each of these. The first two are of a dispatch, and of a combine. */
static struct {
	uint32_t mixed_chains[2], in_place[2];
	uint32_t rounds, grants, loans_in_halves;
	uint32_t sparse_steps[2]; /* without rounds, and with them */
	/* These count ranks. */
	uint32_t shared_pulls;
	uint32_t pulls_that_go_on[2]; /* without fixed sections, and with them */
	struct {
		uint32_t whole, in_halves, two_batches, shared_sums;
	} direct[2]; /* of sums, and of raw rows */
} seen;

static void direct_note(const struct kernel_args *args)
{
	const uint32_t raw = args->chunk.header_weights;

	if (args->call.halves == HALF_BOTH)
		seen.direct[raw].whole++;
	else
		seen.direct[raw].in_halves++;
	if (most_tokens > args->route.batch_tokens)
		seen.direct[raw].two_batches++;
	if (args->schedule.direct_shares.n > 1)
		seen.direct[raw].shared_sums++;
}

static void call_note(uint32_t n)
{
	const bool combines = kind_of(&ranks->args) == CALL_COMBINE;
	uint32_t long_chains = 0, in_place = 0, grants = 0, loans_in_halves = 0;

	for (const struct rank *r = ranks; r < ranks + n; r++) {
		if (has_long_chain(&r->args))
			long_chains++;
		if (is_direct(&r->args))
			direct_note(&r->args);
		if (!r->args.schedule.in_place)
			continue;
		in_place++;
		if (!combines && needs_grant(r))
			grants++;
		if (combines && r->args.call.halves == HALF_SEND)
			loans_in_halves++;
	}
	if (long_chains && long_chains < n)
		seen.mixed_chains[combines]++;
	if (in_place > 1 && in_place < n)
		seen.in_place[combines]++;
	if (grants > 1)
		seen.grants++;
	if (loans_in_halves > 1)
		seen.loans_in_halves++;
}

/* Ranks differ in their tokens, down to none, and in all that each chooses for itself. */
static struct paper_call rank_call(struct paper_call call, uint32_t rank, uint32_t n, uint32_t seed)
{
	static const uint32_t sms[] = {1, 3, 16, 132};
	const uint32_t halves[] = {HALF_BOTH, HALF_SEND, rank % 3 ? HALF_BOTH : HALF_SEND};

	if (rank != seed % n)
		call.tokens = call.tokens * ((rank + seed / 3) % 3) / 2;
	call.halves = halves[seed % ARRAY_LENGTH(halves)];
	call.registered = (rank + seed) % 5 != 0;
	call.stride = (rank + seed) % 7 < 2 ? call.max_tokens : 0;
	call.device = (struct device_share){sms[(rank + seed) % ARRAY_LENGTH(sms)], 4,
					    1 << (18 + seed % 8), PAPER_IN_PLACE};
	return call;
}

static void group_run(struct cluster cluster, struct paper_call call, uint32_t seed)
{
	const uint32_t n = (uint32_t)strlen(cluster.nodes);
	bool advanced = true;

	memset(ranks, 0, sizeof(ranks));
	for (uint32_t rank = 0; rank < n; rank++) {
		struct rank *r = &ranks[rank];

		cluster_map(cluster, rank, &r->map);
		rank_map_sources(&r->map, r->sources);
		r->args = cluster_call(cluster, &r->map, rank_call(call, rank, n, seed));
	}
	if (ranks->args.schedule.chain == CHAIN_LONE)
		return; /* it has no list */
	most_tokens = call.tokens;
	chunks = chunks_of(&ranks->args.chunk, call.tokens);
	cr_assert_leq(chunks, CHUNKS);
	call_note(n);
	while (advanced) {
		advanced = false;
		for (uint32_t rank = 0; rank < n; rank++)
			while (!ranks[rank].ended && rank_advance(&ranks[rank]))
				advanced = true;
	}
	for (uint32_t rank = 0; rank < n; rank++) {
		rank_check(&ranks[rank]);
		seen.shared_pulls += ranks[rank].args.schedule.pull_sources > 1;
		if (ranks[rank].went_on)
			seen.pulls_that_go_on[ranks[rank].args.schedule.fixed_sections]++;
	}
	if (ranks->rounds_credited)
		seen.rounds++;
	if (call.kind == CALL_COMBINE && !is_direct(&ranks->args) &&
	    ranks->args.chunk.step_sources > 1)
		seen.sparse_steps[ranks->rounds_credited > 0]++;
}

Test(work, an_item_awaits_only_earlier_ones_and_each_runs_once)
{
	static const char *const layouts[] = {"a",
					      "aaaa",
					      "ab",
					      "aabb",
					      "aaab",
					      "abcabca",
					      "aabbccdd",
					      "aabbccddeeffgghhiijj",
					      "abcdefghijaab"};
	/* From 64 tokens a rank may be in place, and beyond SHORT_TOKENS its chain is long. */
	static const struct {
		uint32_t tokens, max_tokens, window_mib;
	} loads[] = {{1, 0, 1},	   {1, 1, 1},	{7, 7, 2},     {23, 0, 1},   {23, 23, 2},
		     {23, 23, 64}, {60, 60, 1}, {140, 140, 2}, {140, 0, 64}, {300, 300, 64}};

	for (size_t i = 0; i < ARRAY_LENGTH(layouts) * ARRAY_LENGTH(loads); i++) {
		const size_t load = i % ARRAY_LENGTH(loads);
		const char *nodes = layouts[i / ARRAY_LENGTH(loads)];
		const uint64_t window_mib = loads[load].window_mib * DIV_UP(strlen(nodes), 8);
		const struct cluster cluster = {nodes, .window_bytes = window_mib << 20};
		struct paper_call call = {.tokens = loads[load].tokens,
					  .hidden = 2048,
					  .topk = 2,
					  .max_tokens = loads[load].max_tokens};

		for (uint32_t seed = 0; seed < 96; seed++) {
			call.kind = seed % 2 ? CALL_COMBINE : CALL_ROUTE_AND_DISPATCH;
			call.new_weights = call.kind == CALL_COMBINE && seed >= 48;
			group_run(cluster, call, seed / 2);
		}
	}
	for (int combines = 0; combines < 2; combines++) {
		cr_assert_gt(seen.mixed_chains[combines], 40);
		cr_assert_gt(seen.in_place[combines], 20);
	}
	for (int raw = 0; raw < 2; raw++) {
		cr_assert_gt(seen.direct[raw].whole, 100);
		cr_assert_gt(seen.direct[raw].in_halves, 100);
		cr_assert_gt(seen.direct[raw].two_batches, 100);
		cr_assert_gt(seen.direct[raw].shared_sums, 100);
	}
	for (int fixed = 0; fixed < 2; fixed++)
		cr_assert_gt(seen.pulls_that_go_on[fixed], 40);
	cr_assert_gt(seen.shared_pulls, 200);
	for (int rounds = 0; rounds < 2; rounds++)
		cr_assert_gt(seen.sparse_steps[rounds], 100);
	cr_assert_gt(seen.rounds, 200);
	cr_assert_gt(seen.grants, 20);
	cr_assert_gt(seen.loans_in_halves, 20);
}
