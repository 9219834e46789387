/* SPDX-License-Identifier: MIT */
/* The first two levels of a combine: rank sums and node sums. work.h says what a step is. */
#ifndef FERRY_KERNEL_COMBINE_REDUCE_H
#define FERRY_KERNEL_COMBINE_REDUCE_H

#include "kernel/combine/forward.h"
#include "kernel/combine/work.h"

/* A step as one forwarder has it. */
DEV_INLINE struct reduce_step reduce_step_of(const struct coop *coop, uint64_t number,
					     uint32_t forwarder)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct division at = divide_long(number, args->schedule.chunk_steps);
	uint32_t rank =
		comm->nodes > 1 ? forwarded_source(comm, forwarder, at.remainder) : forwarder;
	struct reduce_step step;

	step.seq = coop->shmem->reduce_steps + number + 1;
	step.chunk = at.quotient;
	step.ring_slot = divide_long(number, args->chunk.buf_slots).remainder;
	step.forwarder = forwarder;
	step.source = source_of(&args->route, rank == NOBODY ? 0 : rank);
	if (rank == NOBODY || step.chunk * args->chunk.tokens >= step.source.tokens)
		step.source.tokens = 0;
	return step;
}

DEV_INLINE bool is_node_sum(const struct dev_comm *comm, const struct reduce_step *step)
{
	return step->forwarder == comm->local_rank;
}

/* Any one thread: waits until the forwarder has summed whatever last had the step's ring slot. */
DEV_INLINE bool ring_slot_wait(const struct coop *coop, struct reduce_step step)
{
	const struct transport *t = transport_of(coop);
	const uint32_t ring_slots = coop->args->chunk.buf_slots.n;
	const bool own = is_node_sum(&t->comm, &step);
	const bool used_in_this_call = step.seq - coop->shmem->reduce_steps > ring_slots;
	const uint64_t *word = &local_peer_of(t, t->comm.local_rank, step.forwarder)->progress;
	uint64_t want = coop->shmem->seq;

	if (used_in_this_call) {
		word = &control_of(&t->comm, step.forwarder)
				->channel[t->channel]
				.freed[step.ring_slot];
		want = step.seq - ring_slots;
	} else if (own || !want) {
		return true;
	}
	return wait_for(t, word, want, own ? FAULT_WAIT_SELF : FAULT_WAIT_CREDIT,
			rank_of_local(&t->comm, step.forwarder));
}

/* Any one thread: waits until a local peer has staged its rank sums of a step here. */
DEV_INLINE bool staged_wait(const struct transport *t, struct reduce_step step, uint32_t local_rank)
{
	return wait_for(t,
			&local_peer_of(t, t->comm.local_rank, local_rank)->staged[step.ring_slot],
			step.seq, FAULT_WAIT_SUMS, rank_of_local(&t->comm, local_rank));
}

/* Lists this rank's rows of a step, and waits for its ring slot and for what is staged there. */
DEV_INLINE bool reduce_begin(const struct coop *coop, struct reduce_step step, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const bool node_sum = is_node_sum(comm, &step);
	bool needs_header =
		args->chunk.header_weights && step.source.tokens && step.source.rank != comm->rank;
	bool ok = true;

	operands_reset(coop);
	if (needs_header && is_first_thread())
		ok = header_wait(coop, step.source.rank);
	if (!coop_all(ok))
		return false;
	/* Any part of a node sum may be the one to send it, and then needs all its token bits. */
	if (node_sum ? step.source.tokens : s.n)
		operands_add_own(coop, step.source, s);
	coop_for_from_last (i, node_sum ? comm->local_ranks : 1) {
		if (!ok)
			break;
		if (node_sum && i != comm->local_rank)
			ok = staged_wait(&args->transport, step, i);
		else
			ok = ring_slot_wait(coop, step);
	}
	return coop_all(ok);
}

/* Says which slots each staged sum covers, so that the forwarder need remember no token. */
DEV_INLINE void slot_bits_write(const struct coop *coop, struct slice s, uint32_t *slot_bits)
{
	const struct kernel_args *args = coop->args;
	const uint32_t *own = coop->shmem->rows.own_slots;
	uint32_t tokens = divide(args->chunk.tokens, args->schedule.rank_parts).quotient;

	coop_for_from_last (p, tokens * args->chunk.token_rows) {
		uint32_t position = s.offset * args->chunk.token_rows + p;
		struct division at = divide(position, args->route.by_topk);

		if (args->chunk.forwards)
			slot_bits[position] =
				partial_slot_bits(args, own[at.quotient], at.remainder);
		else
			slot_bits[position] = own[position];
	}
}

/* Lists the sums that the local peers have staged here for a step. */
DEV_INLINE void slot_bits_read(const struct coop *coop, struct reduce_step step)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	uint32_t positions = args->chunk.tokens * args->chunk.token_rows;
	uint32_t shift = bits_to_count(positions);

	coop_for (p, (comm->local_ranks - 1) << shift) {
		uint32_t peer = p >> shift, position = p & bits_below(shift), i = position,
			 slot_bits;
		char *ring;

		if (position >= positions)
			continue;
		if (peer >= comm->local_rank)
			peer++;
		ring = buffer_local(&args->transport, comm->local_rank, peer);
		slot_bits =
			((uint32_t *)(ring + buf_slot_at(&args->chunk, step.ring_slot)))[position];
		slot_bits &= bits_below(args->route.topk);
		if (args->chunk.forwards)
			i = divide(position, args->route.by_topk).quotient;
		if (slot_bits)
			operands_add_partial(coop, i, slot_bits,
					     ring + row_at(args, step.ring_slot, position));
	}
	coop_sync();
}

/* A later dispatch on the route sends the new weights. */
DEV_INLINE void send_entries_reweigh(const struct kernel_args *args, struct slice s)
{
	const struct route *route = &args->route;

	coop_for_from_last (p, s.n * route->topk) {
		struct division at = divide(p, route->by_topk);

		route->send_entries[(size_t)s.token * route->topk + p].weight =
			own_weight(args, s.token + at.quotient, at.remainder);
	}
}

/* One thread, once all parts of a node sum are done: sends it, and frees its ring slot. */
DEV_INLINE void node_sum_send(const struct coop *coop, const struct reduce_step *step)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const struct dev_comm *comm = &t->comm;
	uint32_t buf_slot = chunk_buf_slot(&args->chunk, step->chunk);
	uint32_t rows = bit_count(coop->shmem->token_bits);
	uint64_t next_in_slot = step->seq - coop->shmem->reduce_steps + args->chunk.buf_slots.n;

	if (step->source.rank != comm->rank) {
		/* The source knows which chunks are empty, so those need no write. */
		if (rows)
			put_signal(t, place_of(comm, step->source.rank).link, buf_slot,
				   chunk_seq(coop, step->chunk), row_at(args, buf_slot, 0),
				   rows * args->row.bytes);
	} else if (step->source.tokens && comm->nodes > 1) {
		store_release_gpu(own_signal_copy(t, comm->rank, buf_slot),
				  copy_of(chunk_seq(coop, step->chunk)));
	}
	if (next_in_slot <= combine_steps(args, coop->chunks))
		store_release_node(comm, &own_channel(t)->freed[step->ring_slot], step->seq);
}

/* Counts a part of the step in shared memory as done. The last part passes the step on. */
DEV_INLINE void reduce_end(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const struct reduce_step *step = &coop->shmem->step;
	const bool node_sum = is_node_sum(&t->comm, step);
	uint64_t *parts_done = own_channel(t)->parts_done;
	uint32_t parts = args->schedule.node_parts.n;

	if (node_sum && t->comm.nodes == 1 && step->chunk + args->chunk.buf_slots.n >= coop->chunks)
		return; /* it is in the output, and nobody will ask for the ring slot */
	if (!node_sum) {
		parts_done = local_peer_of(t, t->comm.local_rank, step->forwarder)->parts_done;
		parts = args->schedule.rank_parts.n;
	}
	if (!thread_finishes(&parts_done[step->ring_slot], parts))
		return;
	if (node_sum)
		node_sum_send(coop, step);
	else
		store_release_sys(&local_peer_of(t, step->forwarder, t->comm.local_rank)
					   ->staged[step->ring_slot],
				  step->seq);
}

DEV_INLINE enum sum_target reduce_target(const struct dev_comm *comm, struct reduce_step step)
{
	if (!is_node_sum(comm, &step))
		return TO_STAGING;
	return comm->nodes > 1 && step.source.tokens ? TO_BUFFER : TO_OUTPUT;
}

/*
 * One part of a step. The two levels share one body, since a decode's time follows its code.
 *
 * Rank sum, if the forwarder is a local peer: adds up this rank's rows of each token.
 *   Waits for  the slot of this rank's staging ring there, and the source's header if it has
 * weights Reads      the route's receive part, and the experts' rows Writes     the sums and their
 * slot bits into that slot; then `staged` at the forwarder
 *
 * Node sum, if it is this rank: adds the staged sums to its own rows.
 *   Waits for  the same header, every local peer's `staged`, and the send buffer's credit
 *   Reads      the same, and the staging rings
 *   Writes     the send buffer for the source and its signal, or on one node the output; then
 * `freed`
 */
DEV_INLINE bool reduce(struct coop *coop, struct reduce_step step, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const struct dev_comm *comm = &t->comm;
	const enum sum_target target = reduce_target(comm, step);
	const bool node_sum = is_node_sum(comm, &step);
	struct slice s = slice_of(&args->chunk, step.chunk, part,
				  node_sum ? args->schedule.node_parts : args->schedule.rank_parts,
				  step.source.tokens);
	char *buffer = buffer_local(t, step.forwarder, comm->local_rank);
	uint32_t buf_slot;

	if (target == TO_BUFFER) {
		if (step.source.rank != comm->rank)
			buffer = buffer_of_link(t, comm->local_rank,
						place_of(comm, step.source.rank).link, SEND_BUFFER);
		if (!await_room(coop, step.chunk))
			return false;
		if (coop_is_masked(comm, step.source.rank))
			step.source.tokens = s.n = 0;
	}
	if (is_first_thread())
		coop->shmem->step = step;
	if (!reduce_begin(coop, step, s))
		return false;
	if (!node_sum)
		slot_bits_write(coop, s,
				(uint32_t *)(buffer + buf_slot_at(&args->chunk, step.ring_slot)));
	else if (comm->local_ranks > 1)
		slot_bits_read(coop, step);
	if (args->call.weights && node_sum && step.source.rank == comm->rank)
		send_entries_reweigh(args, s);
	buf_slot = node_sum ? chunk_buf_slot(&args->chunk, step.chunk) : step.ring_slot;
	operands_deliver(coop, s, target, buffer + row_at(args, buf_slot, 0));
	reduce_end(coop);
	return true;
}

#endif
