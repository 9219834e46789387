/* SPDX-License-Identifier: MIT */
/*
 * The work list of a dispatch, as a pure function of a ticket. A route or a barrier is a dispatch
 * without rows.
 *
 *   early  count each tile; the headers;
 *          in either order: { pack the first chunks } and { plan }
 *   late   fill; then for each chunk i: pull i from each run of sources; credit; pack i + pack_lead
 *
 * The send half has the counts, the headers and the early packs, and the complete half the rest.
 * Only the plan tells how many chunks the other ranks have, but each has at least one. The short
 * chain has no count items, and all of its packs are early. Its list has pulls for as many chunks
 * as this rank expects, and those go on to any others.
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
	DISPATCH_COUNT = 1 << 1, /* `index` is a tile */
	DISPATCH_SEND_HEADERS = 1 << 2,
	DISPATCH_PLAN = 1 << 3,
	DISPATCH_PACK = 1 << 4,
	DISPATCH_FILL = 1 << 5, /* which of the fills */
	DISPATCH_PULL = 1 << 6, /* the first source, by its number for pull_source() */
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
	return args->call.moves ? chunks_of(&args->chunk, MAX(args->route.tokens, 1U)) : 0;
}

DEV_INLINE struct dispatch_list dispatch_list(const struct kernel_args *args, uint32_t halves)
{
	struct dispatch_list list = {0, 0, 0, 0};

	if (halves & HALF_SEND) {
		if (has_long_chain(args) && args->call.new_route)
			list.counts = args->route.tiles;
		if (!(halves & HALF_RESUME))
			list.headers = 1;
		list.packs = args->schedule.early_packs;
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
		return dispatch_item(DISPATCH_SEND_HEADERS, 0, 0, 0);
	nth -= list.headers;

	/* The plan waits for packs only if headers ride, and only a pack in place for a plan. */
	if (args->schedule.plan_first) {
		first_plan = 0;
		first_pack = list.plans;
	}
	if (nth - first_plan < list.plans)
		return dispatch_item(DISPATCH_PLAN, 0, 0, 0);
	pack = divide(nth - first_pack, args->schedule.pack_parts);
	return dispatch_item(DISPATCH_PACK, 0, pack.quotient, pack.remainder);
}

/* The sources in the order in which their chunks come: this node, and then those before it. */
DEV_INLINE uint32_t pull_source(const struct dev_comm *comm, uint32_t nth)
{
	const uint32_t first = comm->nodes > 1
				       ? comm->rank - comm->local_rank + comm->local_ranks - 1
				       : comm->rank;

	return rotate(first, comm->ranks - nth, comm->ranks);
}

DEV_INLINE struct dispatch_item dispatch_late_item(const struct kernel_args *args, uint32_t chunks,
						   uint64_t late)
{
	const struct schedule *schedule = &args->schedule;
	bool in_rounds = has_long_chain(args) && chunks > args->chunk.buf_slots.n;
	struct divisor each = in_rounds ? schedule->chunk_items_in_rounds : schedule->chunk_items;
	struct division at;
	uint32_t chunk, nth;

	if (late < schedule->fills)
		return dispatch_item(DISPATCH_FILL, (uint32_t)late, 0, 0);
	late = narrowed(late - schedule->fills);
	if (!args->call.moves || late >= narrowed((uint64_t)MAX(chunks, 1U) * each.n))
		return dispatch_item(DISPATCH_END, 0, 0, 0);
	at = divide_long(late, each);
	chunk = at.quotient;
	nth = at.remainder;

	if (!has_long_chain(args) || nth < schedule->chunk_pulls) {
		at = divide(nth, schedule->pull_parts);
		return dispatch_item(DISPATCH_PULL, at.quotient * schedule->pull_sources, chunk,
				     at.remainder);
	}
	nth -= schedule->chunk_pulls;
	if (in_rounds) {
		if (nth == 0)
			return dispatch_item(DISPATCH_CREDIT, 0, chunk, 0);
		nth--;
	}
	chunk += schedule->pack_lead;
	if (chunk * schedule->pack_parts.n < schedule->early_packs ||
	    chunk >= dispatch_own_chunks(args))
		return dispatch_item(DISPATCH_SKIP, 0, 0, 0);
	return dispatch_item(DISPATCH_PACK, 0, chunk, nth);
}

/*
 * `chunks` is the most that any rank has, or the short chain's `pull_chunks`. Only late items need
 * it.
 */
DEV_INLINE struct dispatch_item dispatch_item_at(const struct kernel_args *args, uint32_t halves,
						 uint32_t chunks, uint64_t ticket)
{
	const struct dispatch_list list = dispatch_list(args, halves);

	if (ticket < dispatch_early_items(list))
		return dispatch_early_item(args, list, (uint32_t)ticket);
	if (!(halves & HALF_COMPLETE))
		return dispatch_item(DISPATCH_END, 0, 0, 0);
	return dispatch_late_item(args, chunks, ticket - dispatch_early_items(list));
}

#endif
