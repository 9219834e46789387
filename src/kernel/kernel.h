/* SPDX-License-Identifier: MIT */
/*
 * The three kernels, as each coop runs them. src/gpu and src/cpu include this, and nothing else
 * does.
 */
#ifndef FERRY_KERNEL_KERNEL_H
#define FERRY_KERNEL_KERNEL_H

#include "kernel/combine/combine.h"
#include "kernel/dispatch/dispatch.h"
#include "kernel/dispatch/tally.h"
#include "kernel/launch.h"

/* Whether a coop is the first of its launch, and whether the last. */
struct coop_place {
	bool first, last;
};

DEV_INLINE void launch_begin(const struct kernel_args *args, struct coop_place place)
{
	if (place.first)
		counters_begin(args);
	/* Reading host memory takes a microsecond, in which others draw the first tickets. */
	if (place.last)
		host_state_take_up(comm_of(args));
}

DEV_INLINE void dispatch_run(const struct kernel_args *args, struct shmem *shmem,
			     struct coop_place place)
{
	struct coop coop;

	launch_begin(args, place);
	if (coop_begin(&coop, args, shmem))
		dispatch_items_run(&coop);
	coop_end(&coop, coop.chunks, 0);
}

DEV_INLINE void combine_run(const struct kernel_args *args, struct shmem *shmem,
			    struct coop_place place)
{
	struct coop coop;

	launch_begin(args, place);
	if (coop_begin(&coop, args, shmem))
		combine_items_run(&coop);
	coop_end(&coop, combine_buffered_chunks(args, coop.chunks),
		 combine_steps(args, coop.chunks));
}

/* Whatever involves no other rank. Only a tally has more than one coop. */
DEV_INLINE void local_run(const struct kernel_args *args, struct shmem *shmem, uint32_t coop_index)
{
	if (args->call.halves & HALF_SPOIL)
		failure_deliver(args);
	else if (kind_of(args) == CALL_TALLY)
		tally_run(args, shmem, coop_index);
	else if (kind_of(args) == CALL_MASK_SET)
		mask_set(comm_of(args), args->mask.rank);
	else if (kind_of(args) == CALL_MASK_QUERY)
		masks_query(comm_of(args), &args->mask);
	else if (kind_of(args) == CALL_MASK_RESET)
		masks_reset(comm_of(args));
	else
		rejoin(&args->transport);
}

#endif
