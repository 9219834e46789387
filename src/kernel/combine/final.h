/* SPDX-License-Identifier: MIT */
/* The last level of a combine among several nodes: the sum at the token's own rank. */
#ifndef FERRY_KERNEL_COMBINE_FINAL_H
#define FERRY_KERNEL_COMBINE_FINAL_H

#include "kernel/combine/sum.h"
#include "kernel/counts.h"

/* For a warp that has a whole chunk without node sums: each node's rows are packed by position. */
DEV_INLINE void rows_forwarded(struct batch b, const struct term *terms, const uint32_t *nodes,
			       uint32_t *rows)
{
	uint32_t of_node[LANE_TURNS], ends = 0;

	warp_match(nodes, b.slots, of_node);
	slot_for (p, b)
		ends |= vote(terms[lane_turn(p)].last == slot_of(b, p).k, p);
	ends = warp_bits(ends);
	slot_for (p, b)
		rows[lane_turn(p)] = bits_before(ends & of_node[lane_turn(p)],
						 slot_of(b, p).shift + terms[lane_turn(p)].last);
}

/* For a warp. The route tells where the partial sums will be, so they need not be there. */
DEV_INLINE void terms_of_nodes(const struct coop *coop, uint32_t chunk, struct slice s,
			       struct batch b, struct term *terms)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const bool forwards = IN_FULL(args->chunk.forwards);
	uint32_t nodes[LANE_TURNS] = {0}, rows[LANE_TURNS] = {0}, keys[LANE_TURNS] = {0},
		 same[LANE_TURNS];

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct send_entry entry = sent_entry(route, s, slot);

		nodes[lane_turn(p)] = entry.node;
		keys[lane_turn(p)] = slot_key(slot, forwards ? entry.rank : entry.node);
		if (entry.node != NOBODY && !forwards)
			rows[lane_turn(p)] =
				bits_before(chunk_token_bits(coop, chunk, entry.node), slot.i);
	}
	warp_match(keys, b.slots, same);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);

		terms[lane_turn(p)].last = IN_FULL(args->chunk.slots_apart)
						   ? slot.k
						   : highest_bit(same[lane_turn(p)]) - slot.shift;
	}
	if (forwards)
		rows_forwarded(b, terms, nodes, rows);
	slot_for (p, b) {
		struct term *term = &terms[lane_turn(p)];
		const uint32_t node = nodes[lane_turn(p)];
		const bool is_fp8 = crosses_in_fp8(args, node != comm_of(args)->node);
		const uint32_t at = row_at(args, chunk_buf_slot(&args->chunk, chunk), 0) +
				    rows[lane_turn(p)] * sum_layout(args, is_fp8)->bytes;

		if (node != NOBODY)
			term_make_partial(slot_of(b, p), term->last,
					  buffer_for_node(&args->transport, node, RECV_BUFFER) + at,
					  term);
		if (is_fp8)
			term->fp8 = IS_FP8;
	}
}

DEV_INLINE void final_list(const struct coop *coop, uint32_t chunk, struct slice s)
{
	const bool lists_all = IN_FULL(coop->args->chunk.forwards);

	batch_for (b, &coop->args->route, lists_all ? 0 : s.offset,
		   lists_all ? s.chunk_n : s.offset + s.n) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_of_nodes(coop, chunk, s, b, terms);
		terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
	}
}

/* Any one thread: waits for a node's sums of a chunk. */
DEV_INLINE bool node_sums_wait(const struct coop *coop, uint32_t chunk, uint32_t node)
{
	const struct transport *t = transport_of(coop);
	const struct dev_comm *comm = &t->comm;
	uint32_t buf_slot = chunk_buf_slot(&coop->args->chunk, chunk);

	if (node == comm->node)
		return source_wait(t, comm->rank, buf_slot, chunk_seq(coop, chunk),
				   FAULT_WAIT_SELF);
	return link_wait(t, node_info_of(comm, node).link, buf_slot, chunk_seq(coop, chunk),
			 FAULT_WAIT_SUMS);
}

DEV_INLINE bool node_sums_await(const struct coop *coop, uint32_t chunk, struct slice s)
{
	const struct dev_comm *comm = comm_of(coop->args);
	/* Any token that is listed may be read for its gradients. */
	const uint32_t tokens =
		IN_FULL(coop->args->chunk.forwards) ? ~0U : bits_below(s.n) << s.offset;
	bool ok = true;

	coop_for (node, comm->nodes)
		if (ok && chunk_token_bits(coop, chunk, node) & tokens)
			ok = node_sums_wait(coop, chunk, node);
	return coop_all(ok);
}

/*
 * Final sum: adds up what the nodes have sent for a part of one of this rank's chunks.
 *
 * Waits for  the chunk's signal from each node that has one of these tokens
 * Reads      the route's send entries, the receive buffers and the biases
 * Writes     the caller's rows and gradients
 */
DEV_INLINE bool reduce_final(struct coop *coop, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct slice s =
		slice_of(&args->chunk, chunk, divide(part, args->schedule.final_shares).quotient,
			 args->schedule.final_slices, args->route.tokens);
	const bool foresees = !IN_FULL(args->call.flags & FERRY_GRADS);

	if (!s.n)
		return chunk_consume(coop, chunk);
	if (IN_LONG(is_first_thread()))
		coop->shmem->step.chunk = chunk;
	if (!foresees && !node_sums_await(coop, chunk, s))
		return false;
	final_list(coop, chunk, s);
	if (!foresees)
		coop_sync();
	else if (!node_sums_await(coop, chunk, s))
		return false;
	sums_run(coop, s, TO_OUTPUT, NULL, share_of(part, args->schedule.final_shares));
	return chunk_consume(coop, coop->shmem->step.chunk);
}

#endif
