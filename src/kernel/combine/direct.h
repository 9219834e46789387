/* SPDX-License-Identifier: MIT */
/*
 * A direct combine, for calls in which no rank has more than a few tokens. Nothing is staged: a
 * rank sends its sums straight to their tokens' nodes, as a dispatch sends tokens. The token's own
 * rank then rounds as the node sums would have. With new weights even the rank sums are left to it,
 * and each slot's row travels as it is, so that no row waits for its weight.
 *
 * A buffer has a slot for each batch of each rank of its node, whose rows are packed.
 * This file has the sending side, and direct_sum.h the other.
 */
#ifndef FERRY_KERNEL_COMBINE_DIRECT_H
#define FERRY_KERNEL_COMBINE_DIRECT_H

#include "kernel/combine/sum.h"
#include "kernel/slices.h"

DEV_INLINE bool is_direct(const struct coop *coop)
{
	const bool direct = coop->shmem->most_tokens - 1 < coop->args->chunk.direct_tokens;

	return BUILD == BUILD_LONG ? RARELY(direct) : direct;
}

/* It is also the number of the slot's signal. */
DEV_INLINE uint32_t direct_slot(const struct kernel_args *args, uint32_t local_rank, uint32_t batch)
{
	return local_rank * args->chunk.direct_batches + batch;
}

DEV_INLINE uint32_t direct_slot_at(const struct kernel_args *args, uint32_t slot)
{
	return args->chunk.header_bytes + slot * args->chunk.direct_slot_bytes;
}

/* Of a rank that has `tokens` in all. */
DEV_INLINE struct slice direct_slice(const struct route *route, uint32_t batch, uint32_t tokens)
{
	const uint32_t token = batch * route->batch_tokens;

	return slice_at(token, count_within(tokens, token, route->batch_tokens));
}

/* For a warp: makes each row a sum of its own. The head has a bit for each that was dropped. */
DEV_INLINE void rows_list_raw(const struct coop *coop, struct batch b, const struct term *terms,
			      char *head)
{
	struct sum_tables *tables = &coop->shmem->sum;
	uint32_t own = 0, dropped = 0;

	slot_for (p, b) {
		own |= vote(terms[lane_turn(p)].kind != TERM_NONE, p);
		dropped |= vote(terms[lane_turn(p)].kind == TERM_DROPPED, p);
	}
	own = warp_bits(own) & bits_below(b.slots);
	dropped = warp_bits(dropped);
	slot_for (p, b) {
		const uint32_t nth = bits_before(own, p);
		const struct operand operand = {terms[lane_turn(p)].row, 1, ENDS_GROUP};
		const struct sum sum = {head + CHUNK_HEAD_BYTES +
						(size_t)(nth * coop->args->row.bytes),
					nth, !has_bit(dropped, p), SUM_PLAIN};

		if (has_bit(own, p)) {
			tables->operand[nth] = operand;
			tables->sum[nth] = sum;
		}
	}
	if (!lane()) {
		tables->rows_packed = bit_count(own);
		*(uint32_t *)head = dropped;
	}
}

/* One thread. Only the source reads the slot. */
DEV_INLINE void direct_signal(const struct coop *coop)
{
	const uint32_t source = coop->shmem->step.source, slot = coop->shmem->step.ring_slot;
	const uint32_t rows = coop->shmem->sum.rows_packed;
	const struct transport *t = transport_of(coop);
	const struct rank_place place = place_of(&t->comm, source);

	if (place.node == t->comm.node)
		signal_local_rank(t, place.local_rank, slot, header_seq(coop));
	else
		put_signal(t, node_info_of(&t->comm, place.node).link, slot, header_seq(coop),
			   direct_slot_at(coop->args, slot),
			   CHUNK_HEAD_BYTES + rows * coop->args->row.bytes);
}

/*
 * Send: what this rank has for one batch of a source's tokens, if anything.
 *
 * Waits for  the buffer's credit
 * Reads      the route's receive part, and the experts' rows
 * Writes     the slot in the send buffer for the source's node, and its signal
 */
DEV_INLINE bool direct_send(struct coop *coop, uint32_t source, uint32_t batch)
{
	const struct kernel_args *args = coop->args;
	const struct rank_place place = place_of(comm_of(args), source);
	const struct slice s = direct_slice(&args->route, batch, source_tokens(coop, source));
	const struct batch b = batch_first(&args->route, 0, s.n);
	const uint32_t slot = direct_slot(args, place.local_rank, batch);
	const struct sum_tables *tables = &coop->shmem->sum;
	char *head = buffer_for_node(&args->transport, place.node, SEND_BUFFER) +
		     direct_slot_at(args, slot);

	if (!await_room(coop, 0))
		return false;
	if (!s.n)
		return true;
	if (is_first_thread()) {
		coop->shmem->step.source = source;
		coop->shmem->step.ring_slot = slot;
	}
	if (IN_LONG(!args->route.dense_tokens))
		places_find(coop, places_of(coop, source), source_tokens(coop, source), s);
	if (b.slots) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_load(coop, source, s, b, terms);
		terms_add_own(args, b, terms);
		if (args->chunk.header_weights)
			rows_list_raw(coop, b, terms, head);
		else
			terms_list(coop, s, b, terms, TO_BUFFER, head + CHUNK_HEAD_BYTES);
	}
	coop_sync();
	if (!args->chunk.header_weights)
		sums_pack(coop, s.n, head + CHUNK_HEAD_BYTES);
	if (!tables->rows_packed)
		return true;
	rows_sum(flow_of(args, args->chunk.header_weights ? tables->rows_packed : s.n, FROM_CALLER),
		 tables->operand, tables->sum, whole_rows());
	coop_sync();
	if (is_first_thread())
		direct_signal(coop);
	return true;
}

/* Once all headers have come: gives the route their weights, for later calls. */
DEV_INLINE void direct_weights_keep(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t shift = bits_to_count(coop->shmem->most_tokens * route->topk);

	coop_for (p, comm_of(args)->ranks << shift) {
		const uint32_t source = p >> shift;
		const struct division at = divide(p & bits_below(shift), route->by_topk);
		struct places places = {source * route->dense_tokens, source_tokens(coop, source)};
		uint32_t token = at.quotient, place;

		if (IN_LONG(!route->dense_tokens))
			places = places_of(coop, source);
		if (at.quotient >= places.n)
			continue;
		place = places.first + at.quotient;
		if (IN_LONG(!route->dense_tokens))
			token = route->recv_tokens[place];
		route->recv_entries[(size_t)place * route->topk + at.remainder].weight =
			new_weight(args, source, token, at.remainder);
	}
}

#endif
