/* SPDX-License-Identifier: MIT */
/*
 * The profile's share of a launch. A decode has no time to spare, so it falls to coops that nobody
 * waits for. One takes the launch's start from the entry's time, and the last adds its end.
 */
#ifndef FERRY_KERNEL_COUNTERS_H
#define FERRY_KERNEL_COUNTERS_H

#include "kernel/coop.h"

/* The first and last threads are busy as a coop begins and ends. */
DEV_INLINE bool lane_keeps_counters(const struct kernel_args *k)
{
	return PROFILED(&k->view) && tid() == COOP_THREADS / 2;
}

DEV_INLINE uint64_t counters_clock(const struct kernel_args *k)
{
	return lane_keeps_counters(k) ? COUNTERS_EPOCH + clock_ns() : 0;
}

/* For the coop that starts first. New weights that went first are part of their combine. */
DEV_INLINE void counters_begin(const struct kernel_args *k)
{
	const struct dev_comm *v = &k->view;
	uint64_t began = counters_clock(k);
	bool ends = k->halves & HALF_COMPLETE && k->shape[SHAPE_KIND] != CALL_WEIGHTS;

	if (!lane_keeps_counters(k) || load_relaxed_gpu(&control_of(v, v->local)->failed))
		return;
	store_relaxed_sys(&v->counters->began, began);
	store_relaxed_sys(&v->counters->longest_wait_ns, 0);
	add_relaxed_gpu(&k->entry->ns, -began);
	add_relaxed_gpu(&k->entry->calls, ends);
	add_relaxed_gpu(&k->entry->bytes, ends ? (uint64_t)k->route.tokens * k->token_bytes : 0);
}

/* For the coop that has made a dispatch's plan, once the others can go on. */
DEV_INLINE void counters_rows(const struct kernel_args *k)
{
	const struct route *r = &k->route;
	struct counters *counters = k->view.counters;

	coop_for (i, r->local_experts)
		add_relaxed_gpu(&counters->expert_rows[r->first_expert + i],
				r->before[k->view.ranks * r->columns.n + 1 + i]);
	coop_for_from_last (source, k->view.ranks) {
		uint64_t rows = r->counts[(size_t)source * r->columns.n];

		add_relaxed_gpu(&counters->peer_rows[source], rows);
		add_relaxed_gpu(&counters->peer_bytes[source], rows * k->token_bytes);
	}
}

/* For the last coop, with a counters_clock() that it read while it learnt that it was the last. */
DEV_INLINE void counters_end(const struct kernel_args *k, uint64_t ended)
{
	if (lane_keeps_counters(k))
		add_relaxed_gpu(&k->entry->ns, ended);
}

#endif
