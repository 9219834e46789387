/* SPDX-License-Identifier: MIT */
/* Runs the items of a combine's work list. */
#ifndef FERRY_KERNEL_COMBINE_COMBINE_H
#define FERRY_KERNEL_COMBINE_COMBINE_H

#include "kernel/combine/final.h"
#include "kernel/combine/reduce.h"
#include "kernel/combine/work.h"

/* The new weights that follow each of this rank's headers. */
DEV_INLINE uint32_t weights_in_header(const struct kernel_args *args)
{
	return args->chunk.header_weights ? args->route.tokens * args->route.topk : 0;
}

/* As dispatch_item_run(). */
DEV_INLINE bool combine_item_run(struct coop *coop, struct combine_item item)
{
	if (item.action == COMBINE_END)
		return false;
	if (item.action & COMBINE_REDUCE)
		return reduce(coop, reduce_step_of(coop, item.step, item.index), item.part);
	if (item.action & COMBINE_SEND_HEADER)
		return header_send(coop, item.index, weights_in_header(coop->args));
	if (item.action & COMBINE_REDUCE_FINAL)
		return reduce_final(coop, item.index, item.part) && chunk_consume(coop, item.index);
	if (item.action & COMBINE_AGREE_NODE)
		return headers_agree(coop, HEADERS_OF_NODE);
	if (item.action & COMBINE_AGREE_ALL)
		return headers_agree(coop, HEADERS_OF_ALL);
	if (item.action & COMBINE_CREDIT)
		return round_credit(coop, item.index, coop->args->schedule.final_parts.n);
	return true;
}

DEV_INLINE void combine_items_run(struct coop *coop)
{
	while (combine_item_run(coop, combine_item_at(coop->args, coop->chunks, coop_ticket(coop))))
		coop_next(coop);
}

#endif
