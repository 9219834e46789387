/* SPDX-License-Identifier: MIT */
/* What a caller may ask of a new route beside its counts: running sums, totals and its own ids. */
#ifndef FERRY_KERNEL_DISPATCH_SUMS_H
#define FERRY_KERNEL_DISPATCH_SUMS_H

#include "kernel/tile.h"

/* The offsets are running sums already, so each period of ranks adds the difference of two. */
DEV_INLINE void rank_sums_write(const struct route *route, const uint32_t *plan, uint32_t ranks)
{
	coop_for_from_last (i, route->rank_period) {
		uint32_t sum = 0;

		ROLLED
		for (uint32_t first = 0; first < ranks; first += route->rank_period)
			sum += *plan_offsets(route, plan, first + i + 1) -
			       *plan_offsets(route, plan, first);
		route->out_rank_sums[i] = (int32_t)sum;
	}
}

DEV_INLINE uint64_t rows_aligned(uint32_t rows, uint32_t align)
{
	if (align > 1 && rows % align)
		return (uint64_t)rows + (align - rows % align);
	return rows;
}

/* A thread's share of n things, if each takes a run of them. */
struct run_of_thread {
	uint32_t first, end;
};

DEV_INLINE struct run_of_thread thread_run_of(uint32_t n)
{
	const uint32_t each =
		n > COOP_THREADS ? divide_slowly(n + COOP_THREADS - 1, COOP_THREADS) : 1;
	const struct run_of_thread run = {MIN(tid() * each, n), MIN((tid() + 1) * each, n)};

	return run;
}

DEV_INLINE void expert_ends_write(const struct route *route, const uint32_t *plan,
				  struct shmem *shmem)
{
	const uint32_t *rows = plan_expert_rows(route, plan);
	const struct run_of_thread run = thread_run_of(route->local_experts);
	uint64_t end = 0;

	if (route->per_expert) {
		coop_for (i, route->local_experts)
			route->out_expert_ends[i] =
				(int32_t)(plan_starts(route, plan)[i] + rows[i]);
		return;
	}
	thread_for (i, run.first, run.end)
		end += rows_aligned(rows[i], route->expert_align);
	end = coop_sum_before(shmem, end);
	thread_for (i, run.first, run.end) {
		end += rows_aligned(rows[i], route->expert_align);
		route->out_expert_ends[i] = (int32_t)end;
	}
}

/* For the coop that reports a new route's counts. */
DEV_INLINE void sums_write(const struct coop *coop)
{
	const struct route *route = &coop->args->route;

	if (route->out_rank_sums)
		rank_sums_write(route, plan_of(coop), comm_of(coop->args)->ranks);
	if (route->out_expert_ends)
		expert_ends_write(route, plan_of(coop), coop->shmem);
}

DEV_INLINE bool adds_totals(const struct kernel_args *args)
{
	return args->route.out_expert_totals &&
	       (args->call.new_route || args->call.halves & HALF_RESUME);
}

/* For the coop that ends a call well. Any earlier, and a failure would have to take them back. */
DEV_INLINE void totals_add(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	if (RARELY(adds_totals(args)))
		coop_for_from_last (i, route->local_experts)
			((uint32_t *)route->out_expert_totals)[i] +=
				plan_expert_rows(route, route->plan)[i];
}

/* Puts a tile's ids into the caller's copy, if there is one. */
DEV_INLINE void ids_copy(const struct route *route, struct tile tile)
{
	if (!route->out_ids_copy)
		return;
	coop_for (p, tile.tokens * route->own_topk)
		number_store(route->out_ids_copy, route->id_bytes,
			     (size_t)tile.token * route->own_topk + p,
			     tile.expert[p] == DST_NO_EXPERT ? -1 : tile.expert[p]);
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
			number_store(route->out_ids_copy, route->id_bytes, p, -1);
}

#endif
