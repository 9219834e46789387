/* SPDX-License-Identifier: MIT */
/* Takes the tokens that a roster lists out of the node's buffers, and into the caller's arrays. */
#ifndef FERRY_KERNEL_DISPATCH_ARRIVALS_H
#define FERRY_KERNEL_DISPATCH_ARRIVALS_H

#include "kernel/dispatch/deliver.h"
#include "kernel/dispatch/row.h"
#include "kernel/roster.h"
#include "kernel/transport/buffers.h"

/* The tokens in hand lie at offsets from this, in any window. */
DEV_INLINE struct array rows_in_hand(const struct kernel_args *args)
{
	return buffer_rows(args, args->transport.buffers);
}

/* One thread: takes a lot's token i in hand as the n-th. `rows` is the first that it holds. */
DEV_INLINE void token_take(const struct coop *coop, uint32_t nth, struct lot lot, uint32_t i,
			   const char *rows)
{
	struct pull_tables *tables = &coop->shmem->pull;

	tables->source[nth] = lot.source;
	tables->token[nth] = lot.token + i;
	tables->at[nth] = (uintptr_t)rows - (uintptr_t)rows_in_hand(coop->args).rows +
			  (uint64_t)(bits_before(lot.held, i) * coop->args->row.bytes);
}

/* For a warp. A route with a place for every token must say which of a lot's n have not come. */
DEV_INLINE void absent_record(const struct route *route, struct lot lot, uint32_t n)
{
	const uint32_t slots = count_within(route->dense_tokens, lot.token, n) * route->topk;
	const struct recv_entry absent = {-1, 0};
	struct recv_entry *entries =
		route->recv_entries +
		((size_t)lot.source * route->dense_tokens + lot.token) * route->topk;

	ROLLED
	for (uint32_t p = lane(); p < slots; p += LANES)
		if (!has_bit(lot.listed, divide(p, route->by_topk).quotient))
			entries[p] = absent;
}

/*
 * One thread, for a token that has no seat. Its source is at fault only if the plan item finds
 * nothing wrong, which in the short chain it may have yet to do.
 */
DEV_NOINLINE void token_refuse(const struct transport *t, uint64_t seq, uint32_t source)
{
	if (wait_for(t, &own_channel(t)->planned, seq + SEQ_PER_CALL, FAULT_WAIT_SELF,
		     t->comm.rank))
		fail(&t->comm, FAULT_GARBLED, source);
}

/* For a warp. */
DEV_INLINE void arrivals_load(const struct coop *coop, struct batch b, struct arrival *arrivals)
{
	const struct kernel_args *args = coop->args;
	const struct pull_tables *tables = &coop->shmem->pull;
	const struct array rows = rows_in_hand(args);

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		char *row = array_row_at(&rows, tables->at[slot.i]).row;
		const struct arrival a = {row_dst_indices(args, row)[slot.k],
					  row_weights(args, row)[slot.k], tables->source[slot.i],
					  tables->token[slot.i]};

		arrivals[lane_turn(p)] = a;
	}
}

/*
 * A narrow coop's warps have several batches each, so they load the next while they deliver one.
 * Unless it `refuses` a token without a seat, it only leaves its batch out.
 */
DEV_INLINE void batches_deliver(const struct coop *coop, uint32_t n, bool refuses)
{
	const struct route *route = &coop->args->route;
	const bool looks_ahead = BUILD == BUILD_LONG; /* the others lack the registers */
	struct arrival arrivals[LANE_TURNS] = {{0, 0, 0, 0}}, next[LANE_TURNS] = {{0, 0, 0, 0}};
	struct batch b = batch_first(route, 0, n);

	if (looks_ahead && b.slots)
		arrivals_load(coop, b, arrivals);
	ROLLED
	while (b.slots) {
		const struct batch after = batch_next(route, b, n);
		uint32_t lost;

		if (!looks_ahead)
			arrivals_load(coop, b, arrivals);
		else if (after.slots)
			arrivals_load(coop, after, next);
		lost = deliver(coop, b, arrivals);
		if (refuses && RARELY(lost) && !lane())
			token_refuse(transport_of(coop), coop->shmem->seq,
				     coop->shmem->pull.source[slot_of(b, lowest_bit(lost)).i]);
		b = after;
		slot_for (p, b)
			arrivals[lane_turn(p)] = next[lane_turn(p)];
	}
}

/* Copies the rows of so many tokens in hand. It has a barrier. */
DEV_INLINE void arrivals_move(const struct coop *coop, uint32_t n)
{
	const struct array from = rows_in_hand(coop->args);
	const struct pull_tables *tables = &coop->shmem->pull;

	rows_move(flow_of(coop->args, n, TO_CALLER), &from, tables->at, &tables->moves,
		  coop->args->route.topk);
}

#endif
