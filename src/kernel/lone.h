/* SPDX-License-Identifier: MIT */
/*
 * The coops of a lone rank wait for no other, so they draw no tickets. The last sees to the route
 * and the checks, and has no rows unless it is the only one.
 */
#ifndef FERRY_KERNEL_LONE_H
#define FERRY_KERNEL_LONE_H

#include "kernel/slices.h"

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

#endif
