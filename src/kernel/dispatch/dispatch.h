/* SPDX-License-Identifier: MIT */
/* Runs the items of a dispatch's work list. */
#ifndef FERRY_KERNEL_DISPATCH_DISPATCH_H
#define FERRY_KERNEL_DISPATCH_DISPATCH_H

#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/pull.h"
#include "kernel/dispatch/report.h"
#include "kernel/dispatch/work.h"

/* Each test jumps far, so a decode's own come first. */
DEV_INLINE bool dispatch_item_run(struct coop *coop, struct dispatch_item item)
{
	if (item.action & DISPATCH_PACK)
		return pack(coop, item.chunk, item.part);
	if (item.action & DISPATCH_PULL)
		return pull(coop, item.index, item.chunk, item.part) &&
		       chunk_consume(coop, item.chunk);
	if (item.action & DISPATCH_SEND_HEADERS)
		return dispatch_headers_send(coop);
	if (item.action & DISPATCH_PLAN)
		return plan(coop);
	if (item.action & DISPATCH_FILL) {
		if (!await_plan(coop))
			return false;
		padding_fill(coop, item.index);
	}
	if (IN_LONG(item.action & DISPATCH_COUNT))
		count_tile(coop, item.index);
	if (IN_LONG(item.action & DISPATCH_CREDIT))
		return round_credit(coop, item.chunk, coop->args->schedule.chunk_pulls);
	return true;
}

/* The item of the coop's ticket. It waits for the plan if only that can tell. */
DEV_INLINE struct dispatch_item dispatch_item_find(struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const uint64_t ticket = coop_ticket(coop);

	if (!has_long_chain(args))
		return dispatch_item_at(args, halves_of(coop), args->schedule.pull_chunks, ticket);
	if (ticket >= dispatch_early_items(dispatch_list(args, halves_of(coop))) &&
	    args->call.halves & HALF_COMPLETE && !(coop->state & HAS_PLAN) && !plan_share(coop))
		return dispatch_item(DISPATCH_END, 0, 0, 0);
	return dispatch_item_at(args, halves_of(coop), call_chunks(coop), ticket);
}

DEV_INLINE void dispatch_items_run(struct coop *coop)
{
	const struct kernel_args *args = coop->args;

	do {
		const struct dispatch_item item = dispatch_item_find(coop);

		if (item.action == DISPATCH_END)
			return;
		if (ticket_draw_early(coop))
			last_item_note(coop, dispatch_item_at(args, halves_of(coop),
							      args->schedule.pull_chunks,
							      coop_ticket(coop))
							     .action == DISPATCH_END);
		if (!dispatch_item_run(coop, item))
			return;
	} while (coop_next(coop));
}

#endif
