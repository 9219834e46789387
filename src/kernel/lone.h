/* SPDX-License-Identifier: MIT */
/*
 * How the coops of a lone rank share a short call. None waits for another, so they draw no tickets.
 * The last sees to the route and the checks, and has no rows unless it is the only one.
 */
#ifndef FERRY_KERNEL_LONE_H
#define FERRY_KERNEL_LONE_H

#include "kernel/chunk.h"

/* For the thread that has nothing else to load: what any coop needs if it is the last to leave. */
DEV_INLINE void lone_load(const struct coop *coop, bool takes_up_route)
{
	const struct channel *channel = own_channel(transport_of(coop));
	uint64_t seq, reduce_steps;

	if (tid() != COOP_THREADS / 2)
		return;
	seq = channel->seq;
	reduce_steps = channel->reduce_steps;
	if (takes_up_route)
		route_take_up(coop->args, coop->shmem);
	coop->shmem->seq = seq;
	coop->shmem->reduce_steps = reduce_steps;
}

/* The slice that has the n-th share of the work. */
DEV_INLINE struct slice lone_slice(const struct kernel_args *args, uint32_t nth)
{
	const uint32_t each = args->schedule.lone_tokens;
	const uint32_t token = divide(nth, args->schedule.lone_shares).quotient * each;
	const uint32_t n = MIN(args->route.tokens - token, each);
	const struct slice s = {token, 0, n, n};

	return s;
}

/* A coop's shares, with a barrier after each. */
#define lone_for(nth, args, place)                                                                 \
	ROLLED                                                                                     \
	for (uint32_t nth = (place).index < (args)->schedule.lone_workers ? (place).index          \
									  : UINT32_MAX;            \
	     (nth) < (args)->schedule.lone_items;                                                  \
	     (nth) += (args)->schedule.lone_workers, coop_sync())

#endif
