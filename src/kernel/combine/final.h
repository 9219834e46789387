/* SPDX-License-Identifier: MIT */
/* The last level of a combine among several nodes: the sum at the token's own rank. */
#ifndef FERRY_KERNEL_COMBINE_FINAL_H
#define FERRY_KERNEL_COMBINE_FINAL_H

#include "kernel/combine/forward.h"

/*
 * Lists where the partials of a slice's tokens will be. The route tells, so they need not be there.
 */
DEV_INLINE void final_list_partials(const struct coop *coop, uint32_t chunk, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const uint32_t topk = args->route.topk, buf_slot = chunk_buf_slot(&args->chunk, chunk);

	coop_for (p, s.n * topk) {
		struct division at = divide(p, args->route.by_topk);
		const struct send_entry *entries =
			args->route.send_entries + (size_t)(s.token + at.quotient) * topk;
		uint32_t i = s.offset + at.quotient, slot = at.remainder, node = entries[slot].node;
		uint32_t slot_bits = 0, row;

		for (uint32_t other = 0; other < topk; other++)
			slot_bits |= bit_if(entries[other].node == node, other);
		if (node == NOBODY)
			continue;
		if (args->chunk.forwards)
			slot_bits = position_slot_bits(args, chunk, i * topk + slot);
		if (slot_bits >> slot != 1)
			continue; /* the thread of its last slot lists it */
		if (args->chunk.forwards)
			row = position_row(args, chunk, i * topk + slot);
		else
			row = bits_before(chunk_token_bits(args, chunk, node), i);
		operands_add_partial(coop, i, slot_bits,
				     buffer_for_node(&args->transport, node, RECV_BUFFER) +
					     row_at(args, buf_slot, row));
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

/* Takes masked ranks' partials out of a slice's sums. A token loses all of a rank's or none. */
DEV_NOINLINE void masked_partials_drop(const struct kernel_args *args, struct shmem *shmem,
				       struct slice s)
{
	const uint32_t topk = args->route.topk;
	const struct send_entry *entries = args->route.send_entries + (size_t)s.token * topk;

	coop_for (p, s.n * topk) {
		struct division at = divide(p, args->route.by_topk);
		uint32_t i = s.offset + at.quotient, rank = entries[p].rank;

		if (rank == NOBODY || !is_masked(comm_of(args), rank))
			continue;
		/* The mask may be new, and other threads may have missed it. */
		thread_for (slot, 0, topk)
			if (entries[p - at.remainder + slot].rank == rank)
				coop_atomic_or(&shmem->rows.dropped_slots[i], 1U << slot);
	}
	coop_sync();
	coop_for (p, s.n * topk) {
		struct division at = divide(p, args->route.by_topk);
		uint32_t i = s.offset + at.quotient, slot = at.remainder;

		if (!has_bit(shmem->rows.dropped_slots[i], slot))
			continue;
		coop_atomic_and(&shmem->rows.partial_slots[i], ~(1U << slot));
		shmem->rows.batch.partials[i * topk + slot] = NULL;
	}
	coop_sync();
}

/*
 * Final sum: adds up what the nodes have sent for a part of one of this rank's chunks.
 *
 * Waits for  the chunk's signal from each node that has one of these tokens
 * Reads      the route's send entries, the receive buffers and the biases
 * Writes     the caller's rows and gradients
 */
DEV_INLINE bool reduce_final(const struct coop *coop, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct slice s =
		slice_of(&args->chunk, chunk, part, args->schedule.final_parts, args->route.tokens);
	bool ok = true;

	if (!s.n)
		return true;
	operands_reset(coop);
	coop_sync();
	final_list_partials(coop, chunk, s);
	coop_for_from_last (node, comm->nodes) {
		bool has_tokens = chunk_token_bits(args, chunk, node) >> s.offset & bits_below(s.n);

		/* With masks, a node is a rank. */
		if (ok && has_tokens && !is_masked(comm, node))
			ok = node_sums_wait(coop, chunk, node);
	}
	if (!coop_all(ok))
		return false;
	if (IN_FULL(comm->masks))
		masked_partials_drop(args, coop->shmem, s);
	operands_deliver(coop, s, TO_OUTPUT, NULL);
	return true;
}

#endif
