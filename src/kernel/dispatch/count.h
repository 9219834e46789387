/* SPDX-License-Identifier: MIT */
/* The sender's side of a route: which of its tokens go where, and in what position. */
#ifndef FERRY_KERNEL_DISPATCH_COUNT_H
#define FERRY_KERNEL_DISPATCH_COUNT_H

#include "kernel/transport/wait.h"

enum {
	TALLIES_IN_FLIGHT = 8
};

STEP uint32_t expert_owner(const struct route *r, uint32_t expert)
{
	return expert < r->extra * (r->share + 1) ? split(expert, r->by_share[1]).whole
						  : split(expert - r->extra, r->by_share[0]).whole;
}

/* The tokens of a span that name an expert, or one that shares its mark. */
STEP uint32_t *expert_mark(const struct call *k, struct desk *d, uint32_t expert)
{
	return &d->count.tokens[k->view.ranks + (expert & k->route.expert_mask)];
}

/*
 * Reads a span's ids, and marks the tokens of each rank and expert. True if the marks count every
 * slot: no experts share one, and no token repeats an expert. A bad id marks nothing; with `ok`, it
 * also clears that lane's and fails the group.
 */
STEP bool span_mark(const struct call *k, struct desk *d, uint32_t token, uint32_t slots, bool *ok)
{
	const struct route *r = &k->route;
	struct split at = split(lane(), r->by_topk);
	int64_t id = lane() < slots ? route_id(r, k->ids, token + at.whole, at.rest) : -1;
	bool exact = r->experts - 1 <= r->expert_mask;

	lanes_clear(d->count.tokens, k->view.ranks + MIN(r->experts - 1, r->expert_mask) + 1);
	crew_sync();
	each_lane (p, slots) {
		uint32_t i = split(p, r->by_topk).whole, bit = 1U << i, expert;

		if (p >= LANES)
			id = route_id(r, k->ids, token + i, p - i * r->topk);
		expert = (uint64_t)id < r->experts ? (uint32_t)id : (uint32_t)SEAT_NONE;
		d->count.expert[p] = (uint16_t)expert;
		if (expert != SEAT_NONE) {
			lanes_or(&d->count.tokens[expert_owner(r, expert)], bit);
			exact &= !(lanes_or(expert_mark(k, d, expert), bit) & bit);
		} else if (id != -1 && ok) {
			*ok = fail(&k->view, FAULT_ID, token + i, 0, id, r->experts);
		}
	}
	return crew_all(exact);
}

/* One lane: how many of the span's slots before slot p name the same expert, among these tokens. */
RARE uint32_t span_earlier(const struct desk *d, uint32_t p, uint32_t topk, uint32_t tokens)
{
	uint32_t earlier = 0;

	ROLLED
	for (; tokens; tokens &= tokens - 1) {
		uint32_t first = lowest_bit(tokens) * topk;

		each_in (q, first, MIN(first + topk, p))
			earlier += d->count.expert[q] == d->count.expert[p];
	}
	return earlier;
}

/* Gives each slot of a marked span its seat, after those in `tally`, if there is one. */
STEP void span_seat(const struct call *k, struct desk *d, uint32_t token, uint32_t slots,
		    bool exact, const uint32_t *tally)
{
	const struct view *v = &k->view;
	const struct route *r = &k->route;

	each_lane (p, slots) {
		uint32_t expert = d->count.expert[p], i = split(p, r->by_topk).whole;
		struct pick pick = {SEAT_NONE, 1, NOBODY, NOBODY};

		if (expert != SEAT_NONE) {
			uint32_t rank = expert_owner(r, expert),
				 tokens = *expert_mark(k, d, expert);
			uint64_t in_rank = tally ? tally[rank] : 0;
			uint64_t in_expert = tally ? tally[v->ranks + expert] : 0;

			pick.rank = (uint16_t)rank;
			pick.node = v->nodes > 1 ? v->places[rank].node : 0;
			in_rank += bit_count(d->count.tokens[rank] & bits_below(i));
			in_expert +=
				exact ? bit_count(tokens & bits_below(i))
				      : span_earlier(d, p, r->topk, tokens & bits_below(i + 1));
			pick.seat = expert | in_rank << SEAT_RANK_SHIFT |
				    in_expert << SEAT_EXPERT_SHIFT;
		}
		r->picks[(size_t)token * r->topk + p] = pick;
	}
}

/* Adds a marked span to the counts of the ranks and of the experts. */
STEP void span_tally(const struct call *k, const struct desk *d, uint32_t slots, bool exact,
		     uint32_t *by_rank, uint32_t *by_expert)
{
	uint32_t ranks = k->view.ranks;

	each_last_lane (i, ranks + (exact ? k->route.experts : 0))
		if (d->count.tokens[i])
			lanes_add(i < ranks ? &by_rank[i] : &by_expert[i - ranks],
				  bit_count(d->count.tokens[i]));
	each_lane (p, exact ? 0 : slots)
		if (d->count.expert[p] != SEAT_NONE)
			lanes_add(&by_expert[d->count.expert[p]], 1);
}

/* One lane: the tokens of a marked span that go to a node. */
STEP uint32_t span_mask(const struct view *v, const struct desk *d, uint32_t node)
{
	uint32_t mask = 0;

	if (v->nodes == 1) {
		each_in (rank, 0, v->ranks)
			mask |= d->count.tokens[rank];
		return mask;
	}
	for (uint32_t i = 0, first = v->node_at[node].first; i < v->node_at[node].size; i++)
		mask |= d->count.tokens[v->members[first + i]];
	return mask;
}

/* Counts one tile. Atomics only add and mark here; no position depends on their order. */
STEP bool count(const struct crew *c, uint32_t tile)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	const struct route *r = &k->route;
	uint32_t bins = v->ranks + r->experts, *tally = r->tally + (size_t)tile * bins;
	uint32_t first = tile * r->tile_tokens.n, end = MIN(first + r->tile_tokens.n, r->tokens);

	each_last_lane (i, bins)
		tally[i] = 0;
	ROLLED
	for (uint32_t token = first; token < end; token += r->span.n) {
		uint32_t slots = MIN(r->span.n, end - token) * r->topk;
		bool ok = true, exact = span_mark(k, c->desk, token, slots, &ok);

		span_seat(k, c->desk, token, slots, exact, token > first ? tally : NULL);
		each_last_lane (node, v->nodes)
			r->masks[(size_t)split(token, r->span).whole * v->nodes + node] =
				span_mask(v, c->desk, node);
		if (token > first)
			crew_sync();
		span_tally(k, c->desk, slots, exact, tally, tally + v->ranks);
		if (!crew_all(ok))
			return false;
	}
	if (!lane())
		counter_add(&channel_of(k)->counted, 1);
	return true;
}

STEP bool await_counts(struct crew *c)
{
	if (!c->counted)
		c->counted = crew_wait(c, &channel_of(c->call)->counted, c->call->route.tiles,
				       FAULT_WAIT_SELF, 0);
	return c->counted;
}

/* One lane: a bin's count over the first `tiles` tiles. Ranks' bins come before experts'. */
STEP uint32_t tally_of(const struct call *k, uint32_t bin, uint32_t tiles)
{
	uint32_t bins = k->view.ranks + k->route.experts, sum = 0;

	ROLLED
	for (uint32_t first = 0; first < tiles; first += TALLIES_IN_FLIGHT) {
		UNROLL
		for (uint32_t u = 0; u < TALLIES_IN_FLIGHT; u++)
			sum += first + u < tiles ? k->route.tally[(first + u) * bins + bin] : 0;
	}
	return sum;
}

/* One lane: the tokens of an own chunk that go to a node. */
STEP uint32_t chunk_mask(const struct call *k, uint32_t chunk, uint32_t node)
{
	struct split at = split(chunk * k->chunk_tokens, k->route.span);

	return k->route.masks[(size_t)at.whole * k->view.nodes + node] >> at.rest &
	       bits_below(k->chunk_tokens);
}

#endif
