/* SPDX-License-Identifier: MIT */
/*
 * The kernels, as each coop runs them. src/gpu and src/cpu include this, and nothing else
 * does.
 */
#ifndef FERRY_KERNEL_KERNEL_H
#define FERRY_KERNEL_KERNEL_H

#include "kernel/combine/combine.h"
#include "kernel/combine/lone.h"
#include "kernel/combine/stamped.h"
#include "kernel/combine/weigh.h"
#include "kernel/dispatch/dispatch.h"
#include "kernel/dispatch/lone.h"
#include "kernel/dispatch/stamped.h"
#include "kernel/dispatch/tally.h"
#include "kernel/launch.h"
#include "kernel/masks.h"

/* `stamps` is a constant, so other calls jump over none of that code. True to run it again. */
DEV_INLINE bool dispatch_pass(const struct kernel_args *args, struct shmem *shmem,
			      struct coop_place place, bool stamps, bool redoes)
{
	struct coop coop = coop_of(args, shmem, false, stamps, redoes);
	const bool counts = stamps || (makes_own_route(args) && halves_of(&coop) & HALF_SEND);
	struct ids_in_flight ids = {{0}};
	bool has_credits;

	if (stamps)
		stamped_dispatch_begin(&coop);
	if (counts)
		own_tile_clear(&coop);
	if (!redoes)
		launch_begin(args, place);
	if (counts)
		ids = own_ids_load(args);
	has_credits = coop_load(&coop);
	if (counts)
		own_tile_fill(&coop, ids);
	if (coop_begin(&coop, has_credits)) {
		if (stamps && stamped_dispatch(&coop, place))
			return coop_end(&coop, 0, 0);
		dispatch_items_run(&coop);
	}
	return coop_end(&coop, call_chunks(&coop), 0);
}

DEV_INLINE void dispatch_run(const struct kernel_args *args, struct shmem *shmem,
			     struct coop_place place, bool stamps)
{
	for (bool redoes = false; dispatch_pass(args, shmem, place, stamps, redoes);)
		redoes = true;
}

DEV_INLINE bool combine_pass(const struct kernel_args *args, struct shmem *shmem,
			     struct coop_place place, bool stamps, bool redoes)
{
	struct coop coop = coop_of(args, shmem, true, stamps, redoes);
	uint32_t chunks;

	if (!redoes)
		launch_begin(args, place);
	if (stamps)
		box_sums_begin(&coop);
	if (coop_begin(&coop, coop_load(&coop))) {
		if (stamps && stamped_combine(&coop, place))
			return coop_end(&coop, 0, 0);
		combine_items_run(&coop);
	}
	chunks = is_direct(&coop) ? 0 : call_chunks(&coop);
	return coop_end(&coop, combine_buffered_chunks(args, chunks), combine_steps(args, chunks));
}

DEV_INLINE void combine_run(const struct kernel_args *args, struct shmem *shmem,
			    struct coop_place place, bool stamps)
{
	for (bool redoes = false; combine_pass(args, shmem, place, stamps, redoes);)
		redoes = true;
}

/*
 * A lone rank waits for nobody, so the next launch may start at once. If the group has failed, its
 * coops work all the same, and the last to leave spoils what they have written.
 */
DEV_INLINE void lone_run(const struct kernel_args *args, struct shmem *shmem,
			 struct coop_place place, bool combines)
{
	struct coop coop = coop_of(args, shmem, false, false, false);

	if (!combines)
		own_tile_clear(&coop);
	launch_begin(args, place);
	stream_release();
	if (combines)
		lone_combine(&coop, place);
	else
		lone_dispatch(&coop, place);
	coop_end(&coop, 0, 0);
}

/* Whatever involves no other rank. Only a tally and a weighing have more than one coop. */
DEV_INLINE void local_run(const struct kernel_args *args, struct shmem *shmem, uint32_t coop_index)
{
	if (args->call.halves & HALF_SPOIL)
		failure_deliver(args);
	else if (kind_of(args) == CALL_TALLY)
		tally_run(args, shmem, coop_index);
	else if (kind_of(args) == CALL_WEIGH)
		weigh_run(args, coop_index);
	else if (kind_of(args) == CALL_MASK_SET)
		mask_set(comm_of(args), args->mask.rank);
	else if (kind_of(args) == CALL_MASK_QUERY)
		masks_query(comm_of(args), &args->mask);
	else if (kind_of(args) == CALL_MASK_RESET)
		masks_reset(comm_of(args));
	else
		view_mend(comm_of(args), shmem, true);
}

#endif
