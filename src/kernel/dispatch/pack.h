/* SPDX-License-Identifier: MIT */
/* The sender's copy: from the caller's tokens into the send buffers. */
#ifndef FERRY_KERNEL_DISPATCH_PACK_H
#define FERRY_KERNEL_DISPATCH_PACK_H

#include "kernel/dispatch/row.h"
#include "kernel/header.h"
#include "kernel/rows.h"

/*
 * Lists each token's copies. A chunk holds only the tokens that its node wants, after their bits.
 */
DEV_INLINE void pack_list_copies(const struct coop *coop, uint32_t chunk, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct batch *batch = &coop->shmem->rows.batch;
	uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk),
		 shift = bits_to_count(MAX(s.n, 1U));

	coop_for_from_last (p, comm->nodes << shift) {
		uint32_t i = p & bits_below(shift), node = p >> shift, in_chunk = s.offset + i;
		uint32_t token_bits;
		char *buffer;

		if (i >= s.n || is_masked(comm, node))
			continue;
		token_bits = chunk_token_bits(args, chunk, node);
		buffer = buffer_for_node(&args->transport, node, SEND_BUFFER);
		if (in_chunk == 0)
			*(uint32_t *)(buffer + buf_slot_at(&args->chunk, buf_slot)) = token_bits;
		if (has_bit(token_bits, in_chunk)) {
			uint32_t j = i * args->route.topk + coop_atomic_add(&batch->count[i], 1);

			batch->many[j] =
				buffer + row_at(args, buf_slot, bits_before(token_bits, in_chunk));
			batch->many_scales[j] = batch->many[j] + args->row.scales_at;
		}
	}
}

/* Gives each copy its token's weights, and dst_indices that count from the rank's first token. */
DEV_INLINE void pack_slots(const struct coop *coop, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const struct batch *batch = &coop->shmem->rows.batch;
	uint32_t tile = divide(s.token, route->tile_tokens).quotient, ranks = comm_of(args)->ranks;

	coop_for_from_last (p, s.n * route->topk) {
		struct send_entry *kept = &route->send_entries[(size_t)s.token * route->topk + p];
		struct send_entry entry = *kept;
		struct division at = divide(p, route->by_topk);
		uint32_t i = at.quotient, slot = at.remainder;

		if (args->call.weights) {
			if (IN_FULL(args->call.late_ids))
				entry.weight = own_weight(args, s.token + i, slot);
			else
				entry.weight = given_weight(args, s.token + i, slot);
			kept->weight = entry.weight;
		}
		if (entry.rank != NOBODY) {
			uint32_t bin = ranks + dst_expert(entry.dst_index);
			uint64_t in_rank = count_in_tiles(route, ranks, entry.rank, tile);
			uint64_t in_expert = count_in_tiles(route, ranks, bin, tile);

			entry.dst_index +=
				(in_rank << DST_RANK_SHIFT) + (in_expert << DST_EXPERT_SHIFT);
		}
		thread_for (j, p - slot, p - slot + batch->count[i]) {
			row_dst_indices(args, batch->many[j])[slot] = entry.dst_index;
			row_weights(args, batch->many[j])[slot] = entry.weight;
		}
	}
}

/* An empty chunk is sent too: the receiver cannot know that it is empty. */
DEV_INLINE void chunk_send(const struct coop *coop, uint32_t chunk)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);

	coop_for_from_last (i, t->comm.nodes - 1) {
		uint32_t node = rotate(t->comm.node, i + 1, t->comm.nodes);
		uint32_t rows = bit_count(chunk_token_bits(args, chunk, node));

		put_signal(t, t->comm.node_infos[node].link, buf_slot, chunk_seq(coop, chunk),
			   buf_slot_at(&args->chunk, buf_slot),
			   CHUNK_HEAD_BYTES + rows * args->row.bytes);
	}
	signal_local(t, buf_slot, chunk_seq(coop, chunk));
}

/*
 * Pack: reads each token of a part of a chunk once, and writes it once for each node that wants it.
 * The coop that finishes the chunk's last part sends it.
 *
 * Waits for  the slot's credit, and a new route's counts
 * Reads      the caller's rows, scales and weights, and the route's send entries
 * Writes     the chunk's slot in every send buffer, and then their signals
 */
DEV_INLINE bool pack(struct coop *coop, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct divisor parts = args->schedule.pack_parts;
	const uint32_t format = args->call.shape[SHAPE_FORMAT];
	struct batch *batch = &coop->shmem->rows.batch;
	struct slice s = slice_of(&args->chunk, chunk, part, parts, args->route.tokens);
	struct flow flow = flow_of(args, s.n, args->route.topk, FROM_CALLER);
	uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);

	coop_for (i, s.n) {
		batch->count[i] = 0;
		batch->one[i] = args->in.rows + (s.token + i) * args->in.row_step;
		batch->one_scales[i] = args->in.scales + (s.token + i) * args->in.scale_row_step;
	}
	coop_sync();
	if (!await_room(coop, chunk) || !await_counts(coop))
		return false;
	pack_list_copies(coop, chunk, s);
	coop_sync();
	pack_slots(coop, s);
	warp_converge();
	if (format_quantises(format))
		rows_quantise(batch, flow, format);
	else
		rows_move(batch, flow,
			  scales_of(&args->row, args->in.scale_column_step, args->row.scale_bytes));
	if (coop_finishes(&own_channel(&args->transport)->parts_done[buf_slot], parts.n))
		chunk_send(coop, chunk);
	return true;
}

#endif
