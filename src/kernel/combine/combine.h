/* SPDX-License-Identifier: MIT */
/* Runs the items of a combine's work list. */
#ifndef FERRY_KERNEL_COMBINE_COMBINE_H
#define FERRY_KERNEL_COMBINE_COMBINE_H

#include "kernel/combine/direct_sum.h"
#include "kernel/combine/final.h"
#include "kernel/combine/sparse.h"

/*
 * Agree: makes sure that other ranks are in the same combine.
 *
 * Waits for  their headers
 * Writes     the new weights of a direct combine into the route
 */
DEV_INLINE bool headers_agree(struct coop *coop, enum header_scope scope)
{
	bool ok;

	if (!headers_await(coop, scope))
		return false;
	ok = headers_check(coop, scope);
	/* A header's credit holds whatever call it is of. */
	if (scope == HEADERS_OF_ALL)
		credits_take(transport_of(coop));
	if (!coop_all(ok))
		return false;
	if (is_direct(coop) && coop->args->chunk.header_weights)
		direct_weights_keep(coop);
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
	if (item.action & COMBINE_REDUCE && is_sparse(coop->args))
		return reduce_sparse(coop, reduce_step_of(coop, item.step, item.index), item.part);
	if (item.action & COMBINE_REDUCE)
		return reduce(coop, reduce_step_of(coop, item.step, item.index), item.part);
	if (item.action & COMBINE_SEND_HEADERS)
		return combine_headers_send(coop, item.index);
	if (item.action & COMBINE_REDUCE_FINAL)
		return reduce_final(coop, item.index, item.part);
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
		return direct_item_at(coop->args, halves_of(coop), coop->shmem->most_tokens,
				      (uint32_t)coop_ticket(coop));
	return combine_item_at(coop->args, halves_of(coop), call_chunks(coop), coop_ticket(coop));
}

/*
 * With masks, a rank stages nothing for a seat that it holds. The item of its own node sum runs
 * once for each of them first, and so waits for nothing that its own would not.
 */
DEV_INLINE void reduce_item_seat(struct coop *coop, struct combine_item *item)
{
	const struct dev_comm *comm = comm_of(coop->args);
	const struct seat_info seat =
		TABLE(comm, view)->seats[coop->inherited ? coop->inherited - 1 : item->index];

	if (item->index != comm->local_rank) {
		if (seat.holder == comm->local_rank || seat.holder == NOBODY)
			item->action = COMBINE_SKIP;
	} else if (seat.next == NOBODY) {
		coop->inherited = 0;
	} else {
		item->index = seat.next;
		coop->inherited = seat.next + 1U;
	}
}

DEV_INLINE bool combine_item_next(struct coop *coop)
{
	if (!IN_MASKED(coop->inherited))
		return coop_next(coop);
	coop_sync();
	return true;
}

DEV_INLINE void combine_items_run(struct coop *coop)
{
	do {
		struct combine_item item = combine_item_find(coop);

		if (item.action == COMBINE_END)
			return;
		if (IN_MASKED(comm_of(coop->args)->view) && item.action & COMBINE_REDUCE)
			reduce_item_seat(coop, &item);
		if (!IN_MASKED(coop->inherited) && ticket_draw_early(coop))
			last_item_note(coop, combine_item_find(coop).action == COMBINE_END);
		if (!combine_item_run(coop, item))
			return;
	} while (combine_item_next(coop));
}

#endif
