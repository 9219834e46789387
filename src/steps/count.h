/* SPDX-License-Identifier: MIT */
/* The sender's side of a route: which of its tokens go where, and in what position. */
#ifndef FERRY_STEPS_COUNT_H
#define FERRY_STEPS_COUNT_H

#include "steps/crew.h"

enum {
	TALLIES_IN_FLIGHT = 4
};

STEP uint32_t expert_owner(const struct route *r, uint32_t expert)
{
	uint32_t wide = r->extra * (r->share + 1);

	return (expert < wide ? expert : expert - r->extra) / (r->share + (expert < wide));
}

/* Reads a span's ids, and marks the tokens of each rank and of each bucket of experts. */
STEP bool span_mark(const struct crew *c, uint32_t token, uint32_t slots)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct desk *d = c->desk;
	bool ok = true;

	each_lane (i, k->view.ranks)
		d->count.rank_tokens[i] = 0;
	each_lane (i, EXPERT_BUCKETS)
		d->count.bucket_tokens[i] = 0;
	crew_sync();
	each_lane (p, slots) {
		int64_t id = route_id(r, k->ids, (size_t)token * r->topk + p);
		uint32_t bit = 1U << p / r->topk;

		d->count.expert[p] = id < 0 ? (uint16_t)SEAT_NONE : (uint16_t)id;
		if (id < -1 || id >= r->experts) {
			ok = fail(&k->view, FAULT_ID, token + p / r->topk, 0, id, r->experts);
		} else if (id >= 0) {
			lanes_or(&d->count.rank_tokens[expert_owner(r, (uint32_t)id)], bit);
			lanes_or(&d->count.bucket_tokens[id % EXPERT_BUCKETS], bit);
		}
	}
	return crew_all(ok);
}

/* One lane: how many of the span's slots before slot p name the same expert. */
STEP uint32_t span_earlier(const struct desk *d, uint32_t p, uint32_t topk)
{
	uint32_t expert = d->count.expert[p], earlier = 0;
	uint32_t tokens = d->count.bucket_tokens[expert % EXPERT_BUCKETS];

	ROLLED
	for (tokens &= bits_below(p / topk + 1); tokens; tokens &= tokens - 1) {
		uint32_t first = lowest_bit(tokens) * topk;

		each_in (q, first, MIN(first + topk, p))
			earlier += d->count.expert[q] == expert;
	}
	return earlier;
}

/* Gives each slot of a marked span its seat, after those that the tile has tallied so far. */
STEP void span_seat(const struct crew *c, uint32_t token, uint32_t slots, const uint32_t *tally)
{
	const struct view *v = &c->call->view;
	const struct route *r = &c->call->route;
	const struct desk *d = c->desk;

	each_lane (p, slots) {
		uint32_t expert = d->count.expert[p];
		struct pick pick = {SEAT_NONE, 1, NOBODY, NOBODY};

		if (expert != SEAT_NONE) {
			uint32_t rank = expert_owner(r, expert);
			uint64_t in_rank = tally[rank], in_expert = tally[v->ranks + expert];

			pick.rank = (uint16_t)rank;
			pick.node = v->places[rank].node;
			in_rank += bit_count(d->count.rank_tokens[rank] & bits_below(p / r->topk));
			in_expert += span_earlier(d, p, r->topk);
			pick.seat = expert | in_rank << SEAT_RANK_SHIFT |
				    in_expert << SEAT_EXPERT_SHIFT;
		}
		r->picks[(size_t)token * r->topk + p] = pick;
	}
}

STEP void span_tally(const struct crew *c, uint32_t token, uint32_t slots, uint32_t *tally)
{
	const struct view *v = &c->call->view;
	const struct route *r = &c->call->route;
	const struct desk *d = c->desk;

	each_lane (p, slots)
		if (d->count.expert[p] != SEAT_NONE)
			lanes_add(&tally[v->ranks + d->count.expert[p]], 1);
	each_lane (rank, v->ranks) {
		lanes_add(&tally[rank], bit_count(d->count.rank_tokens[rank]));
		lanes_or(&r->masks[(size_t)(token / r->span) * v->nodes + v->places[rank].node],
			 d->count.rank_tokens[rank]);
	}
}

/* Counts one tile. Atomics only add and mark here; no position depends on their order. */
STEP bool count(const struct crew *c, uint32_t tile)
{
	const struct view *v = &c->call->view;
	const struct route *r = &c->call->route;
	uint32_t bins = v->ranks + r->experts, *tally = r->tally + (size_t)tile * bins;
	uint32_t end = MIN((tile + 1) * r->tile_tokens, r->tokens);

	each_lane (i, bins)
		tally[i] = 0;
	for (uint32_t token = tile * r->tile_tokens; token < end; token += r->span) {
		uint32_t slots = MIN(r->span, end - token) * r->topk;

		each_lane (node, v->nodes)
			r->masks[(size_t)(token / r->span) * v->nodes + node] = 0;
		if (!span_mark(c, token, slots))
			return false;
		span_seat(c, token, slots, tally);
		crew_sync();
		span_tally(c, token, slots, tally);
		crew_sync();
	}
	if (!lane())
		counter_add(&c->channel->counted, 1);
	return true;
}

STEP bool await_counts(struct crew *c)
{
	if (!c->counted)
		c->counted = crew_wait(c, &c->channel->counted, c->call->route.tiles,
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
			if (first + u < tiles)
				sum += k->route.tally[(first + u) * bins + bin];
	}
	return sum;
}

/* One lane: the tokens of an own chunk that go to a node. */
STEP uint32_t chunk_mask(const struct call *k, uint32_t chunk, uint32_t node)
{
	uint32_t token = chunk * k->chunk_tokens, span = k->route.span;

	return k->route.masks[(size_t)(token / span) * k->view.nodes + node] >> token % span &
	       bits_below(k->chunk_tokens);
}

#endif
