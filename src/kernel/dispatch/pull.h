/* SPDX-License-Identifier: MIT */
/* The receiver's copy: from the node's buffers, straight into the caller's arrays. */
#ifndef FERRY_KERNEL_DISPATCH_PULL_H
#define FERRY_KERNEL_DISPATCH_PULL_H

#include "kernel/chunk.h"
#include "kernel/dispatch/outputs.h"
#include "kernel/dispatch/row.h"
#include "kernel/transport/buffers.h"

/* Turns the dst_indices that name this rank's experts into rows, and lists the copies to make. */
DEV_INLINE bool pull_list_copies(const struct coop *coop, uint32_t source, struct slice s,
				 char *chunk)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	struct shmem *shmem = coop->shmem;
	struct batch *batch = &shmem->rows.batch;
	const uint32_t *counts = route->counts + (size_t)source * route->columns.n;
	const uint32_t *offsets = route->offsets + (size_t)source * route->columns.n;
	uint32_t token_bits = *(const uint32_t *)chunk;
	uint32_t source_tokens = counts[0], first_place = offsets[0];
	bool ok = true;

	coop_for (p, s.n * route->topk) {
		struct division at = divide(p, route->by_topk);
		uint32_t i = at.quotient, slot = at.remainder, in_chunk = s.offset + i;
		char *from = chunk + (CHUNK_HEAD_BYTES +
				      bits_before(token_bits, in_chunk) * args->row.bytes);
		uint64_t dst_index = DST_NO_EXPERT;
		struct recv_entry entry = {-1, 0};
		uint32_t expert, in_rank, in_expert, section, row, copy;

		if (has_bit(token_bits, in_chunk)) {
			dst_index = row_dst_indices(args, from)[slot];
			entry.weight = row_weights(args, from)[slot];
		}
		shmem->rows.entry[p] = entry;
		expert = dst_expert(dst_index) - route->first_expert;
		if (expert >= route->local_experts)
			continue;
		in_rank = dst_in_rank(dst_index);
		in_expert = dst_in_expert(dst_index);
		section = route->per_expert ? expert : source;
		row = route->starts[section] +
		      (route->per_expert ? offsets[1 + expert] + in_expert : in_rank);
		/*
		 * Another rank wrote these. With | for ||, the loads behind them are all in flight.
		 */
		if ((in_expert >= counts[1 + expert]) | (in_rank >= source_tokens) |
		    (first_place + in_rank >= route->recv_room)) {
			ok = fail(comm_of(args), FAULT_GARBLED, source);
			continue;
		}
		shmem->rows.entry[p].row = (int32_t)row;
		shmem->rows.expert[p] = (uint16_t)expert;
		if (IN_FULL(row >= route->rows))
			continue; /* FERRY_DROP */
		copy = coop_atomic_add(&batch->count[i], 1);
		if (copy == 0) {
			shmem->rows.place[i] = first_place + in_rank;
			shmem->rows.row[i] = row;
			batch->one[i] = from;
			batch->one_scales[i] = from + args->row.scales_at;
		}
		batch->many[p - slot + copy] = args->out.rows + row * args->out.row_step;
		batch->many_scales[p - slot + copy] = out_scales_of(args, row, section);
	}
	return coop_all(ok);
}

DEV_INLINE uint32_t slot_sort_key(const struct shmem *shmem, uint32_t p)
{
	return shmem->rows.entry[p].row < 0 ? (uint32_t)NOBODY : shmem->rows.expert[p];
}

/*
 * One thread: the place of slot p among its token's, which start at `first`, once they are sorted.
 */
DEV_NOINLINE uint32_t slot_sorted(const struct shmem *shmem, uint32_t first, uint32_t topk,
				  uint32_t p)
{
	uint32_t own = slot_sort_key(shmem, p), earlier = 0;

	thread_for (q, first, first + topk) {
		uint32_t other = slot_sort_key(shmem, q);

		if (other < own || (other == own && q < p))
			earlier++;
	}
	return earlier;
}

/* One thread: gives the caller the id, weight and source of slot p, in a token that has come. */
DEV_INLINE void pull_output(const struct coop *coop, uint32_t source, struct slice s, uint32_t p,
			    struct recv_entry entry)
{
	const struct kernel_args *args = coop->args;
	const struct dispatch_args *dispatch = &args->dispatch;
	const struct route *route = &args->route;
	const struct shmem *shmem = coop->shmem;
	uint32_t i = divide(p, route->by_topk).quotient, slot = p - i * route->topk;
	bool mine = entry.row >= 0 && !IN_FULL((uint32_t)entry.row >= route->rows);
	uint32_t row = (uint32_t)entry.row;
	size_t at = row;

	if (route->per_expert && !mine)
		return;
	if (!route->per_expert) {
		row = shmem->rows.row[i];
		at = (size_t)row * route->topk + slot;
	}
	if (IN_FULL(route->sorted_columns)) {
		uint32_t column = slot_sorted(shmem, p - slot, route->topk, p);

		route->sorted_columns[at] = (uint8_t)column;
		at = at - slot + column;
	}
	if (dispatch->out_ids)
		out_id_store(dispatch, at,
			     mine ? (int32_t)(dispatch->first_out_id + shmem->rows.expert[p]) : -1);
	if (dispatch->out_weights)
		dispatch->out_weights[at] =
			mine || args->call.flags & FERRY_ALL_WEIGHTS ? entry.weight : 0;
	if (dispatch->out_sources && (route->per_expert || slot == 0)) {
		dispatch->out_sources[2 * (size_t)row] = (int32_t)source;
		dispatch->out_sources[2 * (size_t)row + 1] = (int32_t)(s.token + i);
	}
}

/* Records the tokens in the route's receive part, and fills the small outputs. */
DEV_INLINE void pull_record(const struct coop *coop, uint32_t source, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const struct shmem *shmem = coop->shmem;

	coop_for_from_last (p, s.n * route->topk) {
		uint32_t i = divide(p, route->by_topk).quotient, slot = p - i * route->topk;
		struct recv_entry entry = shmem->rows.entry[p];
		size_t dense_place = (size_t)source * route->dense_tokens + s.token + i, place;

		if (route->dense_tokens)
			route->recv_entries[dense_place * route->topk + slot] = entry;
		if (!shmem->rows.batch.count[i])
			continue;
		place = shmem->rows.place[i];
		if (!route->dense_tokens) {
			route->recv_entries[place * route->topk + slot] = entry;
			if (slot == 0)
				route->recv_tokens[place] = s.token + i;
		}
		if (args->dispatch.out_places)
			args->dispatch.out_places[place * route->topk + slot] = entry.row;
		pull_output(coop, source, s, p, entry);
	}
}

/*
 * Pull: takes this rank's rows from a part of one source's chunk, wherever on the node that lies.
 *
 * Waits for  the plan, and the chunk's ready signal
 * Reads      the chunk, and the route's counts, offsets and starts
 * Writes     the caller's rows and small outputs, and the route's receive part
 */
DEV_INLINE bool pull(struct coop *coop, uint32_t source, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	struct batch *batch = &coop->shmem->rows.batch;
	uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);
	uint32_t tokens = args->route.source_tokens[source];
	char *buffer = buffer_from_source(t, source);
	struct slice s = slice_of(&args->chunk, chunk, part, args->schedule.pull_parts, tokens);
	struct flow flow = flow_of(args, s.n, args->route.topk, TO_CALLER);

	if (!s.n)
		return true;
	coop_for_from_last (i, s.n)
		batch->count[i] = 0;
	if (!coop_all(!is_first_thread() ||
		      source_wait(t, source, buf_slot, chunk_seq(coop, chunk), FAULT_WAIT_ROWS)))
		return false;
	if (coop_is_masked(&t->comm, source))
		return true;
	if (!pull_list_copies(coop, source, s, buffer + buf_slot_at(&args->chunk, buf_slot)))
		return false;
	pull_record(coop, source, s);
	/* Slots that share a row have each listed it. */
	if (!args->route.per_expert)
		flow.most = 1;
	warp_converge();
	rows_move(batch, flow,
		  scales_of(&args->row, args->row.scale_bytes, args->out.scale_column_step));
	return true;
}

#endif
