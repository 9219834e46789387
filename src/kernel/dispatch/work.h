/* SPDX-License-Identifier: MIT */
/*
 * The work list of a dispatch, as a pure function of a ticket. A route or a barrier is a dispatch
 * without rows.
 *
 *   early  count each tile; a header for each node;
 *          in either order: { pack the first chunks } and { plan }
 *   late   fill; then for each chunk i:
 *          pull i from every source; credit; pack i + pack_lead
 *
 * The send half has the counts, the headers and the early packs, and the complete half the rest.
 * The late items need the plan, since only that tells how many chunks the other ranks have.
 *
 * An item waits only for items that come earlier in this order, on this rank or another. So the
 * call ends with any number of resident coops, one included.
 */
#ifndef FERRY_KERNEL_DISPATCH_WORK_H
#define FERRY_KERNEL_DISPATCH_WORK_H

#include "kernel/chunk.h"

/* Each is a bit: a switch would become a jump table, whose load costs a GPU a trip to memory. */
enum dispatch_action {
	DISPATCH_END,
	DISPATCH_SKIP = 1 << 0,
	DISPATCH_COUNT = 1 << 1,       /* `index` is a tile */
	DISPATCH_SEND_HEADER = 1 << 2, /* a node */
	DISPATCH_PLAN = 1 << 3,
	DISPATCH_PACK = 1 << 4,
	DISPATCH_FILL = 1 << 5, /* which of the fills */
	DISPATCH_PULL = 1 << 6, /* a rank */
	DISPATCH_CREDIT = 1 << 7,
};

struct dispatch_item {
	enum dispatch_action action;
	uint32_t index, chunk, part;
};

/* How many early items a launch has of each sort. */
struct dispatch_list {
	uint32_t counts, headers, packs, plans;
};

DEV_INLINE struct dispatch_item dispatch_item(enum dispatch_action action, uint32_t index,
					      uint32_t chunk, uint32_t part)
{
	struct dispatch_item item = {action, index, chunk, part};

	return item;
}

DEV_INLINE uint32_t dispatch_own_chunks(const struct kernel_args *args)
{
	return args->call.moves ? chunks_of(&args->chunk, args->route.tokens) : 0;
}

/*
 * As many as the buffers hold. A whole call on one node has fewer, so that pulls find them cached.
 */
DEV_INLINE uint32_t dispatch_early_chunks(const struct kernel_args *args)
{
	bool whole = (args->call.halves & HALF_BOTH) == HALF_BOTH;

	if (whole && comm_of(args)->nodes == 1)
		return args->schedule.pack_lead;
	return args->chunk.buf_slots.n;
}

DEV_INLINE struct dispatch_list dispatch_list(const struct kernel_args *args)
{
	const uint32_t halves = args->call.halves;
	struct dispatch_list list = {0, 0, 0, 0};

	if (halves & HALF_SEND) {
		if (args->call.new_route)
			list.counts = args->route.tiles;
		if (!(halves & HALF_RESUME))
			list.headers = comm_of(args)->nodes;
		list.packs = MIN(dispatch_own_chunks(args), dispatch_early_chunks(args)) *
			     args->schedule.pack_parts.n;
	}
	if (halves & HALF_COMPLETE)
		list.plans = 1;
	return list;
}

DEV_INLINE uint32_t dispatch_early_items(struct dispatch_list list)
{
	return list.counts + list.headers + list.packs + list.plans;
}

DEV_INLINE struct dispatch_item dispatch_early_item(const struct kernel_args *args,
						    struct dispatch_list list, uint32_t nth)
{
	uint32_t first_plan = list.packs, first_pack = 0;
	struct division pack;

	if (nth < list.counts)
		return dispatch_item(DISPATCH_COUNT, nth, 0, 0);
	nth -= list.counts;
	if (nth < list.headers)
		return dispatch_item(DISPATCH_SEND_HEADER, nth, 0, 0);
	nth -= list.headers;

	/* No pack waits for the plan, nor the plan for a pack. */
	if (args->schedule.plan_first) {
		first_plan = 0;
		first_pack = list.plans;
	}
	if (nth - first_plan < list.plans)
		return dispatch_item(DISPATCH_PLAN, 0, 0, 0);
	pack = divide(nth - first_pack, args->schedule.pack_parts);
	return dispatch_item(DISPATCH_PACK, 0, pack.quotient, pack.remainder);
}

/* The items that read each chunk. */
DEV_INLINE uint32_t dispatch_pulls(const struct kernel_args *args)
{
	return comm_of(args)->ranks * args->schedule.pull_parts.n;
}

/* `chunks` is the most that any rank has. */
DEV_INLINE struct dispatch_item dispatch_late_item(const struct kernel_args *args, uint32_t chunks,
						   uint64_t late)
{
	const struct dev_comm *comm = comm_of(args);
	const struct schedule *schedule = &args->schedule;
	bool in_rounds = chunks > args->chunk.buf_slots.n;
	struct divisor each = in_rounds ? schedule->chunk_items_in_rounds : schedule->chunk_items;
	struct division at;
	uint32_t chunk, nth;

	if (late < schedule->fills)
		return dispatch_item(DISPATCH_FILL, (uint32_t)late, 0, 0);
	late -= schedule->fills;
	if (late >= (uint64_t)chunks * each.n)
		return dispatch_item(DISPATCH_END, 0, 0, 0);
	at = divide_long(late, each);
	chunk = at.quotient;
	nth = at.remainder;

	if (nth < dispatch_pulls(args)) {
		at = divide(nth, schedule->pull_parts);
		return dispatch_item(DISPATCH_PULL, rotate(comm->rank, at.quotient, comm->ranks),
				     chunk, at.remainder);
	}
	nth -= dispatch_pulls(args);
	if (in_rounds) {
		if (nth == 0)
			return dispatch_item(DISPATCH_CREDIT, 0, chunk, 0);
		nth--;
	}
	chunk += schedule->pack_lead;
	if (chunk < dispatch_early_chunks(args) || chunk >= dispatch_own_chunks(args))
		return dispatch_item(DISPATCH_SKIP, 0, 0, 0);
	return dispatch_item(DISPATCH_PACK, 0, chunk, nth);
}

#endif
