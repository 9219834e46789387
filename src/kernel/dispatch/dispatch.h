/* SPDX-License-Identifier: MIT */
/* Runs the items of a dispatch's work list. */
#ifndef FERRY_KERNEL_DISPATCH_DISPATCH_H
#define FERRY_KERNEL_DISPATCH_DISPATCH_H

#include "kernel/dispatch/count.h"
#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/plan.h"
#include "kernel/dispatch/pull.h"
#include "kernel/dispatch/work.h"

/* False when the coop has nothing more to do. Each test jumps far, so a decode's own come first. */
DEV_INLINE bool dispatch_item_run(struct coop *coop, struct dispatch_item item)
{
	if (item.action == DISPATCH_END)
		return false;
	if (item.action & DISPATCH_COUNT)
		return count_tile(coop, item.index);
	if (item.action & DISPATCH_PULL)
		return pull(coop, item.index, item.chunk, item.part) &&
		       chunk_consume(coop, item.chunk);
	if (item.action & DISPATCH_PACK)
		return pack(coop, item.chunk, item.part);
	if (item.action & DISPATCH_SEND_HEADER)
		return header_send(coop, item.index, 0);
	if (item.action & DISPATCH_PLAN)
		return plan(coop);
	if (item.action & DISPATCH_CREDIT)
		return round_credit(coop, item.chunk, dispatch_pulls(coop->args));
	if (item.action & DISPATCH_FILL)
		padding_fill(coop->args, item.index);
	return true;
}

DEV_INLINE void dispatch_items_run(struct coop *coop)
{
	const struct kernel_args *args = coop->args;

	for (;; coop_next(coop)) {
		const struct dispatch_list list = dispatch_list(args);
		const uint32_t early = dispatch_early_items(list);
		uint64_t ticket = coop_ticket(coop);
		struct dispatch_item item;

		if (ticket < early)
			item = dispatch_early_item(args, list, (uint32_t)ticket);
		else if (args->call.halves & HALF_COMPLETE && await_plan(coop))
			item = dispatch_late_item(args, coop->chunks, ticket - early);
		else
			return;
		if (!dispatch_item_run(coop, item))
			return;
	}
}

#endif
