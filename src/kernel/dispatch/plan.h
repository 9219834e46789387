/* SPDX-License-Identifier: MIT */
/* The receiver's side of a route: makes its plan from the counts in the headers. */
#ifndef FERRY_KERNEL_DISPATCH_PLAN_H
#define FERRY_KERNEL_DISPATCH_PLAN_H

#include "kernel/counts.h"
#include "kernel/dispatch/sums.h"
#include "kernel/header.h"

enum {
	COUNTS_IN_FLIGHT = IS_SHORT_OF_REGISTERS ? 2 : 8,
	FEW_SOURCES = 32, /* whose counts one thread sums sooner than a warp */
};

/* Where a source's count lies until it is summed. */
DEV_INLINE uint32_t *plan_unsummed(const struct route *route, uint32_t *plan, uint32_t source,
				   uint32_t column)
{
	return plan + (route->offsets_at + (source + 1) * route->columns.n + column);
}

/*
 * Copies what the headers say of this rank. Unless it `has_headers`, each warp first waits for
 * those that it reads. Each thread has its own result, and a barrier must follow.
 */
DEV_INLINE bool plan_collect(const struct coop *coop, bool has_headers)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	const uint32_t n = comm->ranks * route->columns.n;
	uint32_t *plan = plan_of(coop);
	bool ok = true;

	warp_for (nth, DIV_UP(n, LANES)) {
		const uint32_t p = nth * LANES + lane();
		const struct division at = divide(p, route->columns);
		const uint32_t source = at.quotient, column = at.remainder;
		uint32_t count = 0, tokens = 0;

		if (!has_headers && p < n && (!column || !lane()))
			ok = ok && header_wait(coop, source);
		warp_sync();
		if (p >= n)
			continue;
		if (!is_masked(comm, source)) {
			const struct header *header = header_from(&args->transport, source);
			const uint32_t *counts = (const uint32_t *)(header + 1);

			count = counts[comm->local_rank * route->header_columns.n + column];
			tokens = header->tokens;
		}
		*plan_unsummed(route, plan, source, column) = count;
		if (!column)
			plan[source] = tokens;
		if (IN_LONG(!column && args->schedule.plan_words))
			coop->shmem->own.plan[source] = tokens;
	}
	return ok;
}

/* One thread: sums a run of a column's counts on from `sum`. It saturates, so that none can pass
 * for one that fits. */
DEV_INLINE void counts_sum(uint32_t *at, uint32_t columns, uint32_t sources, uint32_t sum)
{
	ROLLED
	for (uint32_t left = sources; left; left -= MIN(left, (uint32_t)COUNTS_IN_FLIGHT)) {
		uint32_t n[COUNTS_IN_FLIGHT];

		UNROLL
		for (uint32_t u = 0; u < COUNTS_IN_FLIGHT && u < left; u++)
			n[u] = at[(size_t)(u * columns)];
		UNROLL
		for (uint32_t u = 0; u < COUNTS_IN_FLIGHT && u < left; u++) {
			sum += MIN(n[u], UINT32_MAX - sum);
			*at = sum;
			at += columns;
		}
	}
}

/* For a warp: sums a column over many sources, a run of them to a lane. */
DEV_INLINE void column_sum_by_runs(const struct route *route, uint32_t *plan, uint32_t ranks,
				   uint32_t column)
{
	const uint32_t each = DIV_UP(ranks, LANES), n = count_within(ranks, lane() * each, each);
	uint32_t *at = plan_unsummed(route, plan, MIN(lane() * each, ranks), column);
	uint64_t own = 0, earlier;

	thread_for (i, 0, n)
		own += at[(size_t)(i * route->columns.n)];
	earlier = warp_sum_through(own) - own;
	counts_sum(at, route->columns.n, n, (uint32_t)MIN(earlier, UINT32_MAX));
}

/* Lays the sections end to end, a run of them to a thread. */
DEV_INLINE void sections_pack(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const struct run_of_thread run = thread_run_of(route->sections);
	uint32_t *plan = plan_of(coop), *starts = plan + route->starts_at;
	uint64_t row = 0;

	thread_for (i, run.first, run.end)
		row += rows_aligned(plan_section_rows(route, plan, i), route->align);
	row = coop_sum_before(coop->shmem, row);
	thread_for (i, run.first, run.end) {
		starts[i] = (uint32_t)row;
		row += rows_aligned(plan_section_rows(route, plan, i), route->align);
	}
	if (is_last_thread()) {
		coop->shmem->rows_needed = row;
		starts[route->sections] = (uint32_t)row;
	}
}

/*
 * Makes the plan from what was collected. That fixes every row's place: by source, then token. A
 * barrier must follow.
 */
DEV_INLINE void plan_sum(struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const uint32_t ranks = comm_of(coop->args)->ranks;
	uint32_t *plan = plan_of(coop);

	coop_for_from_last (column, route->columns.n)
		plan[route->offsets_at + column] = 0;
	if (ranks > FEW_SOURCES)
		warp_for (column, route->columns.n)
			column_sum_by_runs(route, plan, ranks, column);
	else
		coop_for (column, route->columns.n)
			counts_sum(plan_unsummed(route, plan, 0, column), route->columns.n, ranks,
				   0);
	if (route->stride) {
		coop_for_from_middle (i, route->sections + 1)
			plan[route->starts_at + i] = i * route->stride;
	} else {
		coop_sync();
		sections_pack(coop);
	}
	coop->state |= HAS_PLAN;
}

/* Waits for the coop that has the plan item. */
DEV_INLINE bool plan_share(struct coop *coop)
{
	const struct transport *t = transport_of(coop);
	struct shmem *shmem = coop->shmem;

	if (is_first_thread()) {
		const struct wait_result seen =
			wait_value(t, &own_channel(t)->planned, shmem->seq + SEQ_PER_CALL,
				   FAULT_WAIT_SELF, t->comm.rank);

		shmem->planned = seen.outcome == WAIT_DONE;
		shmem->most_tokens = (uint32_t)(seen.value % SEQ_PER_CALL);
	}
	coop_sync();
	coop->state |= HAS_PLAN;
	if (coop->args->call.new_route && shmem->planned) {
		plan_copy(coop);
		coop_sync();
	}
	return shmem->planned;
}

/*
 * Gives a coop of the short chain the plan. Nobody has checked that yet, so the coop keeps within
 * the caller's arrays whatever it says.
 */
DEV_INLINE bool await_plan(struct coop *coop)
{
	if (coop->state & HAS_PLAN)
		return true;
	headers_gather(coop, false);
	if (!coop_all(plan_collect(coop, false)))
		return false;
	plan_sum(coop);
	coop_sync();
	return true;
}

#endif
