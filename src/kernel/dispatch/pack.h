/* SPDX-License-Identifier: MIT */
/* The sender's side of a dispatch: its headers, and its tokens' way into the send buffers. */
#ifndef FERRY_KERNEL_DISPATCH_PACK_H
#define FERRY_KERNEL_DISPATCH_PACK_H

#include "kernel/batch.h"
#include "kernel/counts.h"
#include "kernel/dispatch/count.h"
#include "kernel/dispatch/microscale.h"
#include "kernel/dispatch/offer.h"
#include "kernel/dispatch/row.h"
#include "kernel/rows.h"
#include "kernel/weights.h"

/* With a new route's counts. */
DEV_INLINE void dispatch_headers_write(const struct coop *coop, struct node_span span)
{
	const struct kernel_args *args = coop->args;
	const struct divisor columns = args->route.header_columns;

	headers_begin(coop, span);
	coop_for (p, args->call.new_route ? comm_of(args)->ranks * columns.n : 0) {
		const struct division at = divide(p, columns);
		const struct rank_place place = place_of(comm_of(args), at.quotient);
		uint32_t *counts;

		if (!span_has_node(comm_of(args), span, place.node))
			continue;
		counts = (uint32_t *)(header_for(&args->transport, place.node) + 1);
		counts[place.local_rank * columns.n + at.remainder] =
			own_count(coop, at.quotient, at.remainder);
	}
}

/*
 * Headers: tell every node what this call is, even with no tokens. Those that ride with the first
 * chunk are left to its packs.
 *
 * Waits for  the buffers' credit, and a new route's counts
 * Writes     the start of the send buffers, with those counts, and their signals
 */
DEV_INLINE bool dispatch_headers_send(struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct node_span span = {args->schedule.headers_ride ? comm->nodes - 1 : 0,
				       comm->nodes};

	if (!await_room(coop, 0) || !await_counts(coop))
		return false;
	dispatch_headers_write(coop, span);
	if (is_in_place(args) && is_last_thread())
		offer_make(args, offer_of(args, comm->rank));
	headers_send(coop, span,
		     args->call.new_route ? args->chunk.offer_at : sizeof(struct header));
	if (makes_own_route(args))
		own_tile_keep(coop);
	return true;
}

/*
 * One thread: a slot of an own token, with any weight that the call brings, which the route keeps.
 */
DEV_INLINE struct send_entry entry_send(const struct coop *coop, uint32_t token, uint32_t slot)
{
	const struct kernel_args *args = coop->args;
	struct send_entry *kept =
		&args->route.send_entries[(size_t)token * args->route.topk + slot];
	float weight = 1;
	struct send_entry entry;

	if (IN_FULL(args->call.late_ids))
		weight = own_weight(args, token, slot);
	else if (args->call.weights)
		weight = given_weight(args, token, slot);
	entry = own_entry(coop, token, slot);
	if (args->call.weights)
		entry.weight = weight;
	if (makes_own_route(args))
		*kept = entry;
	else if (args->call.weights)
		kept->weight = weight;
	return entry;
}

/* A slot on its way out. */
struct departure {
	struct send_entry entry;
	uint32_t of_node; /* a bit for each of its token's slots that go to the same */
	uint32_t row;	  /* in that node's slot */
	uint32_t *head;	  /* of that slot */
	char *at;
};

DEV_INLINE uint32_t *send_head(const struct kernel_args *args, uint32_t node, uint32_t chunk)
{
	return chunk_head(args, buffer_for_node(&args->transport, node, SEND_BUFFER),
			  chunk_buf_slot(&args->chunk, chunk));
}

/* Returns a bit for each token's first slot on each node. What crosses a wire is packed. */
DEV_INLINE uint32_t departures_find(const struct coop *coop, uint32_t chunk, struct slice s,
				    struct batch b, struct departure *departures)
{
	const struct dev_comm *comm = comm_of(coop->args);
	uint32_t keys[LANE_TURNS] = {0}, same[LANE_TURNS], firsts = 0;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct departure *d = &departures[lane_turn(p)];

		d->entry = entry_send(coop, s.token + slot.i, slot.k);
		d->row = s.offset + slot.i;
		d->head = send_head(coop->args, comm->node, chunk);
		if (d->entry.node != NOBODY && d->entry.node != comm->node) {
			d->row = bits_before(chunk_token_bits(coop, chunk, d->entry.node), d->row);
			d->head = send_head(coop->args, d->entry.node, chunk);
		}
		d->at = (char *)d->head + CHUNK_HEAD_BYTES +
			(size_t)(d->row * coop->args->row.bytes);
		keys[lane_turn(p)] = slot_key(slot, d->entry.node);
	}
	warp_match(keys, b.slots, same);
	slot_for (p, b) {
		struct departure *d = &departures[lane_turn(p)];

		d->of_node = same[lane_turn(p)];
		firsts |= vote(d->entry.node != NOBODY && !(d->of_node & bits_below(p)), p);
	}
	return warp_bits(firsts);
}

/* One thread: lists a slot's copy, if it is among the `firsts` that have one. */
DEV_INLINE void copy_list(const struct coop *coop, struct slot slot, uint32_t firsts,
			  struct row_ref copy)
{
	struct moves *moves = &coop->shmem->pack.moves;
	const uint32_t p = slot.shift + slot.k;

	firsts &= slot.siblings;
	if (has_bit(firsts, p))
		moves->copy[slot.i * coop->args->route.topk + bits_before(firsts, p)] = copy;
	if (slot.k == 0)
		moves->copies[slot.i] = (uint8_t)bit_count(firsts);
}

/*
 * On one node every token goes to its own row of the buffer, so its rows need not await its slots.
 */
DEV_INLINE void copies_list_on_node(const struct coop *coop, uint32_t chunk, struct slice s)
{
	const struct kernel_args *args = coop->args;
	struct moves *moves = &coop->shmem->pack.moves;
	char *rows = (char *)send_head(args, comm_of(args)->node, chunk) + CHUNK_HEAD_BYTES;

	coop_for (i, s.n) {
		moves->copy[(size_t)i * args->route.topk] =
			buffer_row(args, rows + (size_t)((s.offset + i) * args->row.bytes));
		moves->copies[i] = 1;
	}
	coop_sync();
}

/* On one node, a token has a copy for each row that was offered, and one for all other ranks. */
DEV_INLINE void copies_list_by_offers(const struct coop *coop, struct batch b,
				      const struct departure *departures)
{
	const struct kernel_args *args = coop->args;
	struct row_ref copies[LANE_TURNS] = {{NULL, NULL, 0}};
	uint32_t keys[LANE_TURNS] = {0}, same[LANE_TURNS], firsts = 0;

	slot_for (p, b) {
		const struct departure d = departures[lane_turn(p)];
		uint32_t what = d.entry.node == NOBODY ? 0 : 1;

		if (what && has_offered(coop, d.entry.rank)) {
			struct offer *offer = offer_from(coop, d.entry.rank);

			copies[lane_turn(p)] = offered_row(args, offer, d.entry);
			what = 2 + d.entry.rank + (offer->per_expert ? p * IN_PLACE_RANKS : 0);
		} else if (what) {
			copies[lane_turn(p)] = buffer_row(args, d.at);
		}
		keys[lane_turn(p)] = slot_key(slot_of(b, p), what);
	}
	warp_match(keys, b.slots, same);
	slot_for (p, b)
		firsts |=
			vote(copies[lane_turn(p)].row && !(same[lane_turn(p)] & bits_below(p)), p);
	firsts = warp_bits(firsts);
	slot_for (p, b)
		copy_list(coop, slot_of(b, p), firsts, copies[lane_turn(p)]);
}

/*
 * One thread: says at every `step`-th node from `first` that it does not want the chunk's token i.
 */
DEV_INLINE void heads_clear(const struct kernel_args *args, uint32_t chunk, uint32_t i,
			    uint32_t first, uint32_t step)
{
	ROLLED
	for (uint32_t node = first; node < comm_of(args)->nodes; node += step)
		send_head(args, node, chunk)[i] = 0;
}

/* No node wants a token beyond the last. */
DEV_INLINE void head_ends_clear(const struct kernel_args *args, uint32_t chunk, uint32_t tokens)
{
	const uint32_t node_threads = 4;

	coop_for_from_middle (p, comm_of(args)->nodes * node_threads) {
		uint32_t *head = send_head(args, p / node_threads, chunk);

		ROLLED
		for (uint32_t i = tokens + p % node_threads; i < args->chunk.tokens;
		     i += node_threads)
			head[i] = 0;
	}
}

/* One thread, for a token's first slot on a node. `targets` are the batch's. */
DEV_INLINE uint32_t head_word(const struct kernel_args *args, struct departure d,
			      const struct slot_target *targets)
{
	uint32_t word = is_in_place(args) ? (uint32_t)HEAD_IN_PLACE : 0;

	ROLLED
	for (uint32_t rest = d.of_node; rest; rest &= rest - 1)
		word |= head_rank_bit(targets[lowest_bit(rest)].local_rank);
	return word;
}

/*
 * For a warp: lists a batch's moves, and gives each of its rows its slots and its word in the head.
 */
DEV_INLINE void pack_batch(const struct coop *coop, uint32_t chunk, struct slice s, struct batch b)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	char **tails = &coop->shmem->pack.tail[(size_t)b.first * route->topk];
	struct slot_target *targets = &coop->shmem->pack.target[(size_t)b.first * route->topk];
	struct departure departures[LANE_TURNS] = {{{0, 0, 0, 0}, 0, 0, NULL, NULL}};
	const uint32_t firsts = departures_find(coop, chunk, s, b, departures);

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct departure d = departures[lane_turn(p)];

		tails[p] = d.at;
		targets[p].first_expert = (uint16_t)node_first_expert(args, d.entry.node);
		if (!IN_MASKED(d.entry.node == NOBODY))
			targets[p].local_rank =
				(uint16_t)local_rank_of(comm_of(args), d.entry.rank);
		if (comm_of(args)->nodes > 1)
			copy_list(coop, slot, firsts, buffer_row(args, d.at));
		heads_clear(args, chunk, s.offset + slot.i, slot.k, route->topk);
	}
	if (is_in_place(args))
		copies_list_by_offers(coop, b, departures);
	warp_sync();
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct departure d = departures[lane_turn(p)];

		ROLLED
		for (uint32_t rest = firsts & slot.siblings; rest; rest &= rest - 1) {
			char *row = tails[lowest_bit(rest)];

			row_dst_indices(args, row)[slot.k] =
				d.entry.dst_index - targets[lowest_bit(rest)].first_expert;
			row_weights(args, row)[slot.k] = d.entry.weight;
		}
		if (has_bit(firsts, p))
			d.head[s.offset + slot.i] = head_word(args, d, targets);
	}
}

/* An empty chunk is sent too: the receiver cannot know that it is empty. */
DEV_INLINE void chunk_send(const struct coop *coop, uint32_t chunk)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);
	const bool has_header = args->schedule.headers_ride;
	const uint32_t from = has_header ? 0 : buf_slot_at(&args->chunk, buf_slot);

	put_for (i, t->comm.nodes - 1) {
		const uint32_t node = header_node(&t->comm, i);
		const uint32_t rows = bit_count(chunk_token_bits(coop, chunk, node));

		put_signal(t, node_info_of(&t->comm, node).link,
			   has_header ? (uint32_t)SIGNAL_HEADER_AND_FIRST : buf_slot,
			   chunk_seq(coop, chunk), from, row_at(args, buf_slot, rows) - from);
	}
	signal_local_after(t, t->comm.nodes - 1, buf_slot, chunk_seq(coop, chunk));
}

/*
 * Pack: reads each token of a part of a chunk once, and writes it once for each node that wants it,
 * or for each row that a rank has offered. The coop that finishes the chunk's last part sends it.
 *
 * Waits for  the slot's credit, a new route's counts, and in place the node's offers
 * Reads      the caller's rows, scales and weights, and the route's send entries
 * Writes     the chunk's slot in every send buffer, any headers that ride with it, and then their
 * signals
 */
DEV_INLINE bool pack(struct coop *coop, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct divisor parts = args->schedule.pack_parts;
	const struct slice s = slice_of(&args->chunk, chunk, part, parts, args->route.tokens);
	const struct array from = array_from(args->in, s.token);
	const uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);
	struct flow flow = flow_of_tokens(args, s.n, is_in_place(args) ? TO_CALLER : 0);

	if (!await_room(coop, chunk) || !await_counts(coop) || !await_offers(coop))
		return false;
	flow.is_listed = comm_of(args)->nodes == 1 && !is_in_place(args);
	if (flow.is_listed)
		copies_list_on_node(coop, chunk, s);
	batch_for (b, &args->route, 0, s.n)
		pack_batch(coop, chunk, s, b);
	if (args->schedule.headers_ride)
		dispatch_headers_write(coop, nodes_part(comm_of(args)->nodes - 1, part, parts));
	if (part == 0 && s.chunk_n < args->chunk.tokens)
		head_ends_clear(args, chunk, s.chunk_n);
	if (IN_FULL(args->row.payload_bytes &&
		    format_is_microscaled(args->call.shape[SHAPE_FORMAT])))
		tokens_microscale(args, s.token, s.n, &coop->shmem->pack.moves);
	else
		rows_move(flow, &from, NULL, &coop->shmem->pack.moves, args->route.topk);
	if (coop_finishes(&own_channel(&args->transport)->parts_done[buf_slot], parts.n))
		chunk_send(coop, chunk);
	return true;
}

#endif
