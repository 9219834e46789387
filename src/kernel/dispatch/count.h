/* SPDX-License-Identifier: MIT */
/* The sender's side of a route: which of its tokens go where, and in what position. */
#ifndef FERRY_KERNEL_DISPATCH_COUNT_H
#define FERRY_KERNEL_DISPATCH_COUNT_H

#include "kernel/transport/wait.h"

enum {
	TALLIES_IN_FLIGHT = 8
};

DEV_INLINE uint32_t expert_owner(const struct route *r, uint32_t expert)
{
	return expert < r->extra * (r->share + 1) ? split(expert, r->by_share[1]).whole
						  : split(expert - r->extra, r->by_share[0]).whole;
}

/* The tokens of a span that name an expert, or one that shares its mark. */
DEV_INLINE uint32_t *expert_mark(const struct kernel_args *k, struct shmem *d, uint32_t expert)
{
	return &d->count.tokens[k->view.ranks + (expert & k->route.expert_mask)];
}

/*
 * Reads a span's ids, and marks the tokens of each rank and expert. True if the marks count every
 * slot: no experts share one, and no token repeats an expert. A bad id marks nothing; with `ok`, it
 * also clears that thread's and fails the group.
 */
DEV_INLINE bool span_mark(const struct kernel_args *k, struct shmem *d, uint32_t token,
			  uint32_t slots, bool *ok)
{
	const struct route *r = &k->route;
	struct split at = split(tid(), r->by_topk);
	int64_t id = tid() < slots ? route_id(r, k->ids, token + at.whole, at.rest) : -1;
	bool exact = r->experts - 1 <= r->expert_mask;

	coop_clear(d->count.tokens, k->view.ranks + MIN(r->experts - 1, r->expert_mask) + 1);
	coop_sync();
	coop_for (p, slots) {
		uint32_t i = split(p, r->by_topk).whole, bit = 1U << i, expert;

		if (p >= COOP_THREADS)
			id = route_id(r, k->ids, token + i, p - i * r->topk);
		expert = (uint64_t)id < r->experts ? (uint32_t)id : (uint32_t)SEAT_NONE;
		d->count.expert[p] = (uint16_t)expert;
		if (expert != SEAT_NONE) {
			coop_atomic_or(&d->count.tokens[expert_owner(r, expert)], bit);
			exact &= !(coop_atomic_or(expert_mark(k, d, expert), bit) & bit);
		} else if (id != -1 && ok) {
			*ok = fail(&k->view, FAULT_ID, token + i, 0, id, r->experts);
		}
	}
	return coop_all(exact);
}

/* One thread: how many of the span's slots before slot p name the same expert, among these tokens.
 */
DEV_NOINLINE uint32_t span_earlier(const struct shmem *d, uint32_t p, uint32_t topk,
				   uint32_t tokens)
{
	uint32_t earlier = 0;

	ROLLED
	for (; tokens; tokens &= tokens - 1) {
		uint32_t first = lowest_bit(tokens) * topk;

		thread_for (q, first, MIN(first + topk, p))
			earlier += d->count.expert[q] == d->count.expert[p];
	}
	return earlier;
}

/* Gives each slot of a marked span its seat, after those in `tally`, if there is one. */
DEV_INLINE void span_seat(const struct kernel_args *k, struct shmem *d, uint32_t token,
			  uint32_t slots, bool exact, const uint32_t *tally)
{
	const struct dev_comm *v = &k->view;
	const struct route *r = &k->route;

	coop_for (p, slots) {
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
DEV_INLINE void span_tally(const struct kernel_args *k, const struct shmem *d, uint32_t slots,
			   bool exact, uint32_t *by_rank, uint32_t *by_expert)
{
	uint32_t ranks = k->view.ranks;

	coop_for_from_last (i, ranks + (exact ? k->route.experts : 0))
		if (d->count.tokens[i])
			coop_atomic_add(i < ranks ? &by_rank[i] : &by_expert[i - ranks],
					bit_count(d->count.tokens[i]));
	coop_for (p, exact ? 0 : slots)
		if (d->count.expert[p] != SEAT_NONE)
			coop_atomic_add(&by_expert[d->count.expert[p]], 1);
}

/* One thread: the tokens of a marked span that go to a node. */
DEV_INLINE uint32_t span_mask(const struct dev_comm *v, const struct shmem *d, uint32_t node)
{
	uint32_t mask = 0;

	if (v->nodes == 1) {
		thread_for (rank, 0, v->ranks)
			mask |= d->count.tokens[rank];
		return mask;
	}
	for (uint32_t i = 0, first = v->node_at[node].first; i < v->node_at[node].size; i++)
		mask |= d->count.tokens[v->members[first + i]];
	return mask;
}

/* Counts one tile. Atomics only add and mark here; no position depends on their order. */
DEV_INLINE bool count(const struct coop *c, uint32_t tile)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	const struct route *r = &k->route;
	uint32_t bins = v->ranks + r->experts, *tally = r->tally + (size_t)tile * bins;
	uint32_t first = tile * r->tile_tokens.n, end = MIN(first + r->tile_tokens.n, r->tokens);

	coop_for_from_last (i, bins)
		tally[i] = 0;
	ROLLED
	for (uint32_t token = first; token < end; token += r->span.n) {
		uint32_t slots = MIN(r->span.n, end - token) * r->topk;
		bool ok = true, exact = span_mark(k, c->shmem, token, slots, &ok);

		span_seat(k, c->shmem, token, slots, exact, token > first ? tally : NULL);
		coop_for_from_last (node, v->nodes)
			r->masks[(size_t)split(token, r->span).whole * v->nodes + node] =
				span_mask(v, c->shmem, node);
		if (token > first)
			coop_sync();
		span_tally(k, c->shmem, slots, exact, tally, tally + v->ranks);
		if (!coop_all(ok))
			return false;
	}
	if (!tid())
		add_acq_rel_gpu(&channel_of(k)->counted, 1);
	return true;
}

DEV_INLINE bool await_counts(struct coop *c)
{
	if (!c->counted)
		c->counted = coop_wait(c, &channel_of(c->call)->counted, c->call->route.tiles,
				       FAULT_WAIT_SELF, 0);
	return c->counted;
}

/* One thread: a bin's count over the first `tiles` tiles. Ranks' bins come before experts'. */
DEV_INLINE uint32_t tally_of(const struct kernel_args *k, uint32_t bin, uint32_t tiles)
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

/* One thread: the tokens of an own chunk that go to a node. */
DEV_INLINE uint32_t chunk_mask(const struct kernel_args *k, uint32_t chunk, uint32_t node)
{
	struct split at = split(chunk * k->chunk_tokens, k->route.span);

	return k->route.masks[(size_t)at.whole * k->view.nodes + node] >> at.rest &
	       bits_below(k->chunk_tokens);
}

#endif
