/* SPDX-License-Identifier: MIT */
/*
 * The profile's share of a launch. A decode has no time to spare, so it falls to coops that nobody
 * waits for. One takes the launch's start from the entry's time, and the last adds its end.
 */
#ifndef FERRY_KERNEL_COUNTERS_H
#define FERRY_KERNEL_COUNTERS_H

#include "kernel/flow.h"
#include "kernel/transport/windows.h"

/* The first and last threads are busy as a coop begins and ends. */
DEV_INLINE bool thread_keeps_counters(const struct dev_comm *comm)
{
	return PROFILED(comm) && tid() == COOP_THREADS / 2;
}

DEV_INLINE uint64_t counters_clock(const struct dev_comm *comm)
{
	return thread_keeps_counters(comm) ? COUNTERS_EPOCH + clock_ns() : 0;
}

/* One that has only halted goes on. */
DEV_INLINE bool has_failed(const struct kernel_args *args)
{
	return load_relaxed_gpu(&own_channel(&args->transport)->exited) & EXITED_FAILED;
}

/* For the coop that starts first. New weights that went first are part of their combine. */
DEV_INLINE void counters_begin(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	struct ferry_calls *entry = args->transport.profile;
	uint64_t began = counters_clock(comm);
	bool ends_call = args->call.halves & HALF_COMPLETE && kind_of(args) != CALL_WEIGHTS;

	if (!thread_keeps_counters(comm) || has_failed(args))
		return;
	store_after_reads_sys(&comm->counters->began, began);
	store_after_reads_sys(&comm->counters->longest_wait_ns, 0);
	add_relaxed_gpu(&entry->ns, -began);
	if (ends_call) {
		add_relaxed_gpu(&entry->calls, 1);
		add_relaxed_gpu(&entry->bytes,
				(uint64_t)args->route.tokens * token_bytes(&args->row));
	}
}

/* For the coop that has made a dispatch's plan, once the others can go on. */
DEV_INLINE void counters_add_rows(const struct kernel_args *args, const uint32_t *plan)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	const uint32_t *totals = plan_expert_rows(route, plan);

	coop_for (i, route->local_experts)
		add_relaxed_gpu(&comm->counters->expert_rows[route->first_expert + i], totals[i]);
	coop_for_from_last (source, comm->ranks) {
		uint64_t rows = plan_count(route, plan, source, 0);

		add_relaxed_gpu(&comm->counters->peer_rows[source], rows);
		add_relaxed_gpu(&comm->counters->peer_bytes[source],
				rows * token_bytes(&args->row));
	}
}

/* For the last coop, with a counters_clock() that it read while it learnt that it was the last. */
DEV_INLINE void counters_end(const struct transport *t, uint64_t ended)
{
	if (thread_keeps_counters(&t->comm))
		add_relaxed_gpu(&t->profile->ns, ended);
}

#endif
