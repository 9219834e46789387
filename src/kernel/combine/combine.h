/* SPDX-License-Identifier: MIT */
/* Runs the items of a combine's work list. */
#ifndef FERRY_KERNEL_COMBINE_COMBINE_H
#define FERRY_KERNEL_COMBINE_COMBINE_H

#include "kernel/combine/direct_sum.h"
#include "kernel/combine/final.h"
#include "kernel/combine/reduce.h"
#include "kernel/combine/work.h"

/*
 * Header: as a dispatch's, with any new weights that fit. The route keeps those, for later calls.
 */
DEV_INLINE bool combine_header_send(struct coop *coop, uint32_t node)
{
	const struct kernel_args *args = coop->args;
	const uint32_t n = args->chunk.header_weights ? args->route.tokens * args->route.topk : 0;
	float *weights;

	if (!await_room(coop, 0))
		return false;
	if (node_is_masked(comm_of(args), node))
		return true;
	weights = (float *)header_begin(coop, node);
	weights_copy(args, weights, n);
	header_end(coop, node, n);
	if (node == comm_of(args)->node)
		coop_for_from_middle (p, n)
			args->route.send_entries[p].weight = weights[p];
	return true;
}

/*
 * Agree: makes sure that other ranks are in the same combine.
 *
 * Waits for  their headers
 * Writes     the new weights of a direct combine into the route
 */
DEV_INLINE bool headers_agree(const struct coop *coop, enum header_scope scope)
{
	if (!headers_await(coop, scope) || !coop_all(headers_check(coop, scope)))
		return false;
	if (is_direct(coop) && coop->args->chunk.header_weights)
		direct_weights_keep(coop);
	if (scope == HEADERS_OF_ALL)
		credits_copy(transport_of(coop));
	return true;
}

/* As dispatch_item_run(). */
DEV_INLINE bool combine_item_run(struct coop *coop, struct combine_item item)
{
	if (item.action & COMBINE_DIRECT_SEND)
		return direct_send(coop, item.index, item.part);
	if (item.action & COMBINE_DIRECT_SUM)
		return direct_sum(coop, item.index,
				  share_of(item.part, coop->args->schedule.direct_shares));
	if (item.action & COMBINE_REDUCE)
		return reduce(coop, reduce_step_of(coop, item.step, item.index), item.part);
	if (item.action & COMBINE_SEND_HEADER)
		return combine_header_send(coop, item.index);
	if (item.action & COMBINE_REDUCE_FINAL)
		return reduce_final(coop, item.index, item.part) && chunk_consume(coop, item.index);
	if (item.action & (COMBINE_AGREE_NODE | COMBINE_AGREE_ALL))
		return headers_agree(coop, item.action & COMBINE_AGREE_ALL ? HEADERS_OF_ALL
									   : HEADERS_OF_NODE);
	if (IN_LONG(item.action & COMBINE_CREDIT))
		return round_credit(coop, item.index, coop->args->schedule.final_parts.n);
	return true;
}

DEV_INLINE struct combine_item combine_item_find(const struct coop *coop)
{
	if (is_direct(coop))
		return direct_item_at(coop->args, coop->shmem->most_tokens,
				      (uint32_t)coop_ticket(coop));
	return combine_item_at(coop->args, call_chunks(coop), coop_ticket(coop));
}

DEV_INLINE void combine_items_run(struct coop *coop)
{
	do {
		const struct combine_item item = combine_item_find(coop);

		if (item.action == COMBINE_END)
			return;
		if (ticket_draw_early(coop))
			last_item_note(coop, combine_item_find(coop).action == COMBINE_END);
		if (!combine_item_run(coop, item))
			return;
	} while (coop_next(coop));
}

#endif
