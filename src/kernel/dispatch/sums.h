/* SPDX-License-Identifier: MIT */
/* What a caller may ask of a new route beside its counts: running sums, totals and its own ids. */
#ifndef FERRY_KERNEL_DISPATCH_SUMS_H
#define FERRY_KERNEL_DISPATCH_SUMS_H

#include "kernel/arch.h"
#include "proto/kernel_args.h"

enum {
	SUM_RUN = 16 /* numbers that one thread loads at once */
};

/* One thread: adds n numbers that lie `step` apart, each rounded up to a multiple of `align`. */
DEV_INLINE uint32_t numbers_sum(const uint32_t *numbers, uint32_t step, uint32_t n, uint32_t align)
{
	uint32_t sum = 0;

	ROLLED
	for (uint32_t first = 0; first < n; first += SUM_RUN) {
		uint32_t run[SUM_RUN];

		UNROLL
		for (uint32_t u = 0; u < SUM_RUN; u++)
			run[u] = first + u < n ? numbers[(size_t)(first + u) * step] : 0;
		UNROLL
		for (uint32_t u = 0; u < SUM_RUN; u++)
			sum += ROUND_UP(run[u], align);
	}
	return sum;
}

/* [local experts] the slots that name each. */
DEV_INLINE const uint32_t *expert_rows_of(const struct route *route, uint32_t ranks)
{
	return &route->offsets[ranks * route->columns.n + 1];
}

/* The offsets are running sums already, so each period of ranks adds the difference of two. */
DEV_INLINE void rank_sums_write(const struct route *route, uint32_t ranks)
{
	const uint32_t columns = route->columns.n, period = route->rank_period;

	coop_for_from_last (i, period) {
		const uint32_t *ends = &route->offsets[(size_t)(i + 1) * columns];
		uint32_t sum = 0;

		for (uint32_t first = 0; first < ranks; first += period)
			sum += ends[first * columns] - route->offsets[first * columns];
		route->out_rank_sums[i] = (int32_t)sum;
	}
}

/*
 * Where no sections follow the experts. The last place of each run first takes that run's sum.
 * Results then replace those from the end, since a place needs only the runs before it.
 */
DEV_INLINE void expert_ends_scan(const struct route *route, const uint32_t *rows)
{
	const uint32_t n = route->local_experts, align = route->expert_align;
	uint32_t *ends = (uint32_t *)route->out_expert_ends;

	coop_for (run, n / SUM_RUN)
		ends[run * SUM_RUN + SUM_RUN - 1] =
			numbers_sum(&rows[(size_t)run * SUM_RUN], 1, SUM_RUN, align);
	coop_sync();
	ROLLED
	for (uint32_t done = 0; done < n; done += COOP_THREADS) {
		const bool has_place = done + tid() < n;
		const uint32_t i = n - 1 - done - tid(), runs = i / SUM_RUN;
		uint32_t end = 0;

		if (has_place && runs)
			end = numbers_sum(&ends[SUM_RUN - 1], SUM_RUN, runs, 1);
		if (has_place)
			end += numbers_sum(&rows[(size_t)runs * SUM_RUN], 1, i % SUM_RUN + 1,
					   align);
		coop_sync();
		if (has_place)
			ends[i] = end;
	}
}

DEV_NOINLINE void sums_make(const struct route *route, uint32_t ranks)
{
	const uint32_t *rows = expert_rows_of(route, ranks);

	if (route->out_rank_sums)
		rank_sums_write(route, ranks);
	if (!route->out_expert_ends)
		return;
	if (!route->per_expert) {
		expert_ends_scan(route, rows);
		return;
	}
	coop_for (i, route->local_experts)
		route->out_expert_ends[i] = (int32_t)(route->starts[i] + rows[i]);
}

/*
 * Sums: for the coop that has made a route, after a barrier. No other waits for them.
 *
 * Reads      the route's offsets and starts
 * Writes     the caller's rank_sums and expert_ends
 */
DEV_INLINE void sums_write(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	if (args->call.new_route && (route->out_rank_sums || route->out_expert_ends))
		sums_make(route, comm_of(args)->ranks);
}

/* For the coop that ends a call well. Any earlier, and a failure would have to take them back. */
DEV_INLINE void totals_add(const struct kernel_args *args)
{
	const struct route *route = &args->route;
	const bool made_route = args->call.new_route || args->call.halves & HALF_RESUME;

	if (!made_route || !route->out_expert_totals)
		return;
	coop_for_from_last (i, route->local_experts)
		((uint32_t *)route->out_expert_totals)[i] +=
			expert_rows_of(route, comm_of(args)->ranks)[i];
}

/* One thread: puts a slot's id into the caller's copy, if there is one. */
DEV_INLINE void id_copy(const struct route *route, uint32_t token, uint32_t slot, int64_t id)
{
	const size_t at = (size_t)token * route->own_topk + slot;

	if (!route->out_ids_copy || slot >= route->own_topk)
		return;
	if (route->id_bytes == 4)
		((int32_t *)route->out_ids_copy)[at] = (int32_t)id;
	else
		((int64_t *)route->out_ids_copy)[at] = id;
}

/* What a failed call leaves of a new route's. */
DEV_INLINE void sums_clear(const struct route *route)
{
	if (route->out_rank_sums)
		coop_for (i, route->rank_period)
			route->out_rank_sums[i] = 0;
	if (route->out_expert_ends)
		coop_for (i, route->local_experts)
			route->out_expert_ends[i] = 0;
	if (route->out_ids_copy)
		coop_for (p, route->tokens * route->own_topk)
			id_copy(route, p / route->own_topk, p % route->own_topk, -1);
}

#endif
