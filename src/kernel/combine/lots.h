/* SPDX-License-Identifier: MIT */
/* A combine's side of a roster: what the route holds of a lot, and the terms of listed tokens. */
#ifndef FERRY_KERNEL_COMBINE_LOTS_H
#define FERRY_KERNEL_COMBINE_LOTS_H

#include "kernel/combine/sum.h"
#include "kernel/roster.h"

enum {
	PROBES = 32,
	ENTRIES_IN_FLIGHT = 12,
};

/* For a warp: how many of n rising tokens come before this one. */
DEV_INLINE uint32_t tokens_before(const uint32_t *tokens, uint32_t n, uint32_t token)
{
	uint32_t low = 0, step = 1;

	while (step * PROBES <= n)
		step *= PROBES;
	ROLLED
	for (; step; step /= PROBES) {
		uint32_t earlier = 0;

		lane_for (i, PROBES) {
			const uint32_t at = low + (i + 1) * step - 1;

			earlier |= vote(at < n && tokens[at] < token, i);
		}
		low += step * bit_count(warp_bits(earlier));
	}
	return low;
}

/* For a warp: fills in a lot of n tokens, and lists none. */
DEV_INLINE void lot_locate(const struct coop *coop, uint32_t source, uint32_t token, uint32_t n,
			   struct lot *to)
{
	const struct route *route = &coop->args->route;
	const struct lot lot = {source, token, 0, IN_LONG(!route->dense_tokens) ? 0 : bits_below(n),
				source * route->dense_tokens + token};

	if (!lane())
		*to = lot;
	warp_sync();
	if (IN_LONG(!route->dense_tokens) && n) {
		const struct places places = places_of(coop, source);
		const uint32_t *tokens = route->recv_tokens + places.first;
		const uint32_t first = tokens_before(tokens, places.n, token);

		lane_for (i, count_within(places.n, first, n))
			if (tokens[first + i] - token < n)
				coop_atomic_or(&to->held, 1U << (tokens[first + i] - token));
		if (!lane())
			to->place = places.first + first;
		warp_sync();
	}
}

/* One thread, as is the next: the term of a slot of a lot's token i. */
DEV_INLINE struct term lot_term(const struct kernel_args *args, const struct lot *lot, uint32_t i,
				uint32_t slot)
{
	return term_load(args, has_bit(lot->held, i), lot->place + bits_before(lot->held, i), slot);
}

/* Whether this rank has a row of that token. */
DEV_INLINE bool lot_has_row(const struct route *route, const struct lot *lot, uint32_t i)
{
	const size_t first = (size_t)(lot->place + bits_before(lot->held, i)) * route->topk;
	uint32_t least = UINT32_MAX;

	if (!has_bit(lot->held, i))
		return false;
	ROLLED
	for (uint32_t slot = 0; slot < route->topk; slot += ENTRIES_IN_FLIGHT) {
		UNROLL
		for (uint32_t k = slot; k < slot + ENTRIES_IN_FLIGHT; k++) {
			const uint32_t row =
				(uint32_t)route->recv_entries[first + MIN(k, route->topk - 1)].row;

			least = MIN(least, row);
		}
	}
	return least < route_row_limit(route);
}

/* Takes a run from a part. The rest stays in shared memory, since a sum needs every register. */
DEV_INLINE struct slice sum_run_take(const struct coop *coop, struct slice part)
{
	const struct slice s = run_from(&coop->args->route, part, part.token);

	if (s.n && is_first_thread())
		coop->shmem->part = slice_at(s.token + s.n, part.n - s.n);
	return s;
}

DEV_INLINE struct slice sum_run_next(const struct coop *coop)
{
	const struct slice rest = coop->shmem->part;

	if (rest.n)
		coop_sync();
	return sum_run_take(coop, rest);
}

/* As run_for(), with a barrier between runs. Each must have one too, as rows_sum() does. */
#define sum_run_for(s, coop, part)                                                                 \
	ROLLED                                                                                     \
	for (struct slice s = sum_run_take(coop, part); (s).n; (s) = sum_run_next(coop))

/* For a warp: begins the terms of a batch of a run of the listed tokens. */
DEV_INLINE void terms_pick(const struct coop *coop, struct slice s, struct batch b,
			   struct pick *picks, struct term *terms)
{
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct pick pick = roster_pick(coop, s.token + slot.i);

		picks[lane_turn(p)] = pick;
		terms[lane_turn(p)] =
			lot_term(coop->args, &coop->shmem->roster[pick.lot], pick.i, slot.k);
	}
}

/* For a warp: as terms_list(), where each lane has placed its token's sum. */
DEV_INLINE void terms_list_to(const struct coop *coop, struct slice s, struct batch b,
			      struct term *terms, const struct sum *places)
{
	terms_list(coop, s, b, terms, TO_STAGING, coop->args->transport.buffers);
	slot_for (p, b) {
		struct sum *sum = &coop->shmem->sum.sum[slot_of(b, p).i];

		if (slot_of(b, p).k == 0)
			sum->to = places[lane_turn(p)].to;
		if (slot_of(b, p).k == 0 && IN_CONVERTING(places[lane_turn(p)].kind & SUM_TO_FP8))
			sum->kind |= SUM_TO_FP8;
	}
}

#endif
