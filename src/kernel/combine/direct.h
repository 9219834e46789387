/* SPDX-License-Identifier: MIT */
/*
 * A direct combine, for calls in which no rank has more than a few tokens. Nothing is staged: a
 * rank sends its sums straight to their tokens' nodes, as a dispatch sends tokens. The token's own
 * rank then rounds as the node sums would have. With new weights even the rank sums are left to it,
 * and each slot's row travels as it is, so that no row waits for its weight.
 *
 * A node gets one write, with a lot for each batch of each of its ranks:
 *
 *   header | new weights | struct direct_lot [ranks][batches] | the lots' rows, packed
 *
 * This file has the sending side, and direct_sum.h the other.
 */
#ifndef FERRY_KERNEL_COMBINE_DIRECT_H
#define FERRY_KERNEL_COMBINE_DIRECT_H

#include "kernel/combine/headers.h"
#include "kernel/combine/lots.h"
#include "kernel/combine/work.h"

DEV_INLINE bool is_direct(const struct coop *coop)
{
	const bool direct = coop->shmem->most_tokens - 1 < coop->args->chunk.direct_tokens;

	return BUILD == BUILD_LONG ? RARELY(direct) : direct;
}

/* 1 if each rank has a second batch. */
DEV_INLINE uint32_t direct_batch_bits(const struct coop *coop)
{
	return coop->shmem->most_tokens > coop->args->route.batch_tokens;
}

DEV_INLINE struct direct_lot *direct_lots(const struct kernel_args *args, char *buffer)
{
	return (struct direct_lot *)(buffer + args->chunk.direct_rows_at) - ROSTER_LOTS;
}

DEV_INLINE char *direct_row(const struct kernel_args *args, char *buffer, uint32_t row)
{
	return buffer + (args->chunk.direct_rows_at + row * args->row.bytes);
}

/* Of a rank that has `tokens` in all. */
DEV_INLINE struct slice direct_slice(const struct route *route, uint32_t batch, uint32_t tokens)
{
	const uint32_t token = batch * route->batch_tokens;

	return slice_at(token, count_within(tokens, token, route->batch_tokens));
}

/* The nodes of the n-th send. */
DEV_INLINE struct node_span direct_span(const struct coop *coop, uint32_t nth)
{
	const uint32_t bits = direct_node_bits(coop->args, coop->shmem->most_tokens);
	const struct node_span span = {nth << bits,
				       MIN((nth + 1) << bits, comm_of(coop->args)->nodes)};

	return span;
}

/* The lots of so many nodes. */
DEV_INLINE uint32_t lots_of_nodes(const struct coop *coop, uint32_t nodes)
{
	return nodes * coop->args->chunk.direct_ranks.n << direct_batch_bits(coop);
}

/* Where one of a send's lots belongs. */
struct lot_place {
	uint32_t node, local_rank, batch;
	uint32_t nth; /* among its node's */
};

DEV_INLINE struct lot_place lot_place_of(const struct coop *coop, struct node_span span,
					 uint32_t lot)
{
	const uint32_t bits = direct_batch_bits(coop);
	const struct division at = divide(lot >> bits, coop->args->chunk.direct_ranks);
	const struct lot_place place = {header_node(comm_of(coop->args), span.first + at.quotient),
					at.remainder, lot & bits,
					at.remainder << bits | (lot & bits)};

	return place;
}

DEV_INLINE char *lot_buffer(const struct coop *coop, struct lot_place place)
{
	return buffer_for_node(transport_of(coop), place.node, SEND_BUFFER);
}

/* For a warp: lists the tokens that this rank has rows of, or with new weights those slots. */
DEV_INLINE void direct_lot_list(const struct coop *coop, struct node_span span, uint32_t nth,
				bool is_first_part)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const struct lot_place place = lot_place_of(coop, span, nth);
	const struct node_info node = node_info_of(comm_of(args), place.node);
	const bool exists = !IN_MASKED(place.local_rank >= node.size);
	const uint32_t source = rank_in_node(comm_of(args), node, exists ? place.local_rank : 0);
	const struct slice s =
		direct_slice(route, place.batch, exists ? source_tokens(coop, source) : 0);
	const struct batch b = batch_at(route, 0, s.n);
	struct lot *lot = &coop->shmem->roster[nth];
	uint32_t slots = 0, dropped = 0, tokens = 0;

	lot_locate(coop, source, s.token, s.n, lot);
	lane_for (p, b.slots) {
		const uint32_t row =
			(uint32_t)lot_term(args, lot, slot_of(b, p).i, slot_of(b, p).k).own_row;

		slots |= vote(row < route_row_limit(route), p);
		dropped |=
			vote(IN_FULL(row - route->rows < route_row_limit(route) - route->rows), p);
	}
	slots = warp_bits(slots);
	dropped = warp_bits(dropped);
	lane_for (i, s.n)
		tokens |= vote(slots >> i * route->topk & bits_below(route->topk), i);
	tokens = warp_bits(tokens);
	if (!lane())
		lot->listed = args->chunk.header_weights ? slots : tokens;
	if (!lane() && is_first_part)
		direct_lots(args, lot_buffer(coop, place))[place.nth].dropped = dropped;
}

/* One thread: where the row of a listed token or slot goes. */
DEV_INLINE char *pick_row(const struct coop *coop, struct pick pick)
{
	const struct lot_place place = lot_place_of(coop, coop->shmem->nodes, pick.lot);

	return direct_row(coop->args, lot_buffer(coop, place),
			  roster_count(coop, pick.lot - place.nth, pick.lot) + pick.nth);
}

/* Makes the row of each of a run of listed slots a sum of its own. */
DEV_INLINE void rows_list_raw(const struct coop *coop, struct slice s)
{
	const struct kernel_args *args = coop->args;

	coop_for_from_last (i, s.n) {
		const struct pick pick = roster_pick(coop, s.token + i);
		const struct division at = divide(pick.i, args->route.by_topk);
		const uint32_t row = (uint32_t)lot_term(args, &coop->shmem->roster[pick.lot],
							at.quotient, at.remainder)
					     .own_row;
		const struct operand operand = {args->in.rows + row * args->in.row_step, 1,
						ENDS_GROUP};
		const struct sum sum = {pick_row(coop, pick), i, row < args->route.rows, SUM_PLAIN};

		coop->shmem->sum.operand[i] = operand;
		coop->shmem->sum.sum[i] = sum;
		answer_await(args, row);
	}
}

DEV_INLINE void rank_sums_list_direct(const struct coop *coop, struct slice s)
{
	batch_for (b, &coop->args->route, 0, s.n) {
		struct pick picks[LANE_TURNS] = {{0, 0, 0}};
		struct term terms[LANE_TURNS] = {no_term()};
		struct sum places[LANE_TURNS] = {{NULL, 0, 0, 0}};

		terms_pick(coop, s, b, picks, terms);
		slot_for (p, b)
			places[lane_turn(p)].to = pick_row(coop, picks[lane_turn(p)]);
		terms_add_own(coop->args, b, terms);
		terms_list_to(coop, s, b, terms, places);
	}
}

DEV_INLINE void direct_lots_write(const struct coop *coop, uint32_t lots)
{
	coop_for_from_middle (lot, lots) {
		const struct lot_place place = lot_place_of(coop, coop->shmem->nodes, lot);

		direct_lots(coop->args, lot_buffer(coop, place))[place.nth].first_row =
			roster_count(coop, lot - place.nth, lot);
	}
}

/* Once all parts are done. */
DEV_INLINE void direct_signal(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const struct node_span span = coop->shmem->nodes;
	const uint32_t each = lots_of_nodes(coop, 1);

	put_for (i, span_puts(&t->comm, span))
		put_signal(t, node_info_of(&t->comm, header_node(&t->comm, span.first + i)).link,
			   SIGNAL_HEADER, header_seq(coop), 0,
			   args->chunk.direct_rows_at +
				   roster_count(coop, i * each, (i + 1) * each) * args->row.bytes);
	if (span.end == t->comm.nodes)
		signal_local_after(t, span_puts(&t->comm, span), SIGNAL_HEADER, header_seq(coop));
	header_weights_keep(args, span);
}

/*
 * Send: a part of what this rank has for the n-th run of nodes. The first part has their headers.
 *
 * Waits for  the buffers' credit
 * Reads      the route's receive part, and the experts' rows
 * Writes     the send buffers for those nodes, and then their headers' signals
 */
DEV_INLINE bool direct_send(struct coop *coop, uint32_t nth, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct node_span span = direct_span(coop, nth);
	const uint32_t lots = lots_of_nodes(coop, span.end - span.first);
	struct shmem *shmem = coop->shmem;

	if (!await_room(coop, 0))
		return false;
	if (is_first_thread())
		shmem->nodes = span;
	warp_for_from_last (lot, lots)
		direct_lot_list(coop, span, lot, !part);
	if (!part)
		combine_headers_write(coop, span);
	coop_sync();
	if (!part)
		direct_lots_write(coop, lots);
	sum_run_for (s, coop, roster_part(coop, lots, part, args->schedule.direct_parts)) {
		if (args->chunk.header_weights)
			rows_list_raw(coop, s);
		else
			rank_sums_list_direct(coop, s);
		rows_sum(flow_of(args, s.n, FROM_CALLER), shmem->sum.operand, shmem->sum.sum,
			 whole_rows());
	}
	if (is_gated(args) && coop_any(gate_has_failed(args)))
		return false;
	if (coop_finishes(
		    &own_channel(&args->transport)->parts_done[shmem->nodes.first % MAX_BUF_SLOTS],
		    args->schedule.direct_parts.n))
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
