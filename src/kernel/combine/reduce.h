/* SPDX-License-Identifier: MIT */
/* The first two levels of a combine: rank sums and node sums. work.h says what a step is. */
#ifndef FERRY_KERNEL_COMBINE_REDUCE_H
#define FERRY_KERNEL_COMBINE_REDUCE_H

#include "kernel/combine/staging.h"
#include "kernel/combine/sum.h"
#include "kernel/combine/work.h"

/* The same step, with what it has of its n-th source. */
DEV_INLINE struct reduce_step step_of_source(const struct coop *coop, struct reduce_step step,
					     uint32_t nth)
{
	const struct dev_comm *comm = comm_of(coop->args);

	nth += step.first_source;
	step.source = nth < comm->most_sources ? forwarded_source(comm, step.forwarder, nth)
					       : (uint32_t)NOBODY;
	step.tokens = source_tokens(coop, step.source == NOBODY ? 0 : step.source);
	step.places = places_of(coop, step.source == NOBODY ? 0 : step.source);
	if (step.source == NOBODY || step.chunk * coop->args->chunk.tokens >= step.tokens)
		step.tokens = 0;
	return step;
}

/* A step as one forwarder has it. */
DEV_INLINE struct reduce_step reduce_step_of(const struct coop *coop, uint64_t number,
					     uint32_t forwarder)
{
	const struct kernel_args *args = coop->args;
	struct division at = divide_long(number, args->chunk.chunk_steps);
	struct reduce_step step;

	step.seq = coop->shmem->reduce_steps + number + 1;
	step.chunk = at.quotient;
	step.ring_slot = divide_long(number, args->chunk.ring_steps).remainder;
	step.forwarder = step.holder = forwarder;
	if (IN_MASKED(comm_of(args)->view))
		step.holder = TABLE(comm_of(args), view)->seats[forwarder].holder;
	step.first_source = at.remainder * args->chunk.step_sources;
	return step_of_source(coop, step, 0);
}

/* A part of a step, and where its sums go. */
struct reduction {
	struct reduce_step step;
	struct slice s;
	struct share share;
	enum sum_target target;
	uint32_t *head; /* of their slot */
	bool foresees;	/* its terms can be listed before they have come */
};

/* For a warp: waits for all that a step needs. */
DEV_INLINE bool step_await(const struct coop *coop, struct reduce_step step, uint32_t *lenders)
{
	const struct dev_comm *comm = comm_of(coop->args);
	bool ok = true;

	if (!lane())
		ok = ring_slot_wait(coop, step);
	if (!lane() && ok && coop->args->chunk.header_weights && step.tokens &&
	    step.source != comm->rank)
		ok = header_wait(coop, step.source);
	/* The local peers wait for that header too, and must not be counted as late for it. */
	ok = warp_all(ok);
	if (!ok || !is_node_sum(comm, &step))
		return ok;
	ok = staged_await(coop, step, lenders);
	*lenders = warp_bits(*lenders);
	return warp_all(ok);
}

DEV_INLINE void reduce_batch(const struct coop *coop, const struct reduction *r, struct batch b,
			     struct term *terms, uint32_t lenders)
{
	const struct kernel_args *args = coop->args;
	struct send_entry sent[LANE_TURNS] = {{0, 0, 0, 0}};

	/* This load need not wait for the route's other. */
	if (r->foresees)
		slot_for (p, b)
			sent[lane_turn(p)] = sent_entry(&args->route, r->s, slot_of(b, p));
	terms_reweigh(args, r->step.source, r->s, b, terms, r->share.nth == 0);
	terms_add_own(args, b, terms);
	if (r->target == TO_STAGING)
		staged_head_write(args, b, terms, r->head);
	else if (r->foresees)
		terms_add_foreseen(args, r->step, b, sent, terms);
	else
		slot_for (p, b)
			term_add_staged(args, r->step, 0, slot_of(b, p), lenders,
					&terms[lane_turn(p)]);
	if (r->target == TO_STAGING && args->schedule.in_place)
		slot_for (p, b)
			loan_write(comm_of(args), head_row(args, r->head, slot_of(b, p).i),
				   slot_of(b, p).k, terms[lane_turn(p)]);
	else
		terms_list(coop, r->s, b, terms, r->target, head_row(args, r->head, 0));
}

/*
 * Each warp lists its batches, and does all that it can before it waits. One waits even if it
 * has none. Sums are packed by their whole chunk, so all of that is listed.
 */
DEV_INLINE bool reduce_list(const struct coop *coop, const struct reduction *r, uint32_t *lenders)
{
	const struct route *route = &coop->args->route;
	const bool lists_all = r->target == TO_BUFFER;
	const uint32_t end = lists_all ? r->s.chunk_n : r->s.offset + r->s.n;
	struct batch b = batch_first(route, lists_all ? 0 : r->s.offset, end);
	bool waits = r->foresees ? warp() == 0 : is_last_warp() || b.slots;

	for (; b.slots || waits; b = batch_next(route, b, end)) {
		struct term terms[LANE_TURNS] = {no_term()};

		if (b.slots)
			terms_load(coop, r->step.source, r->s, b, terms);
		if (waits && !(b.slots && r->foresees)) {
			if (!step_await(coop, r->step, lenders))
				return false;
			waits = false;
		}
		if (b.slots)
			reduce_batch(coop, r, b, terms, *lenders);
	}
	return true;
}

/* Lists all that a part adds up. If rows turn out to be lent, it has foreseen them wrongly. */
DEV_INLINE bool reduce_begin(const struct coop *coop, struct reduction *r)
{
	if (IN_LONG(!coop->args->route.dense_tokens) && r->step.tokens)
		places_find(coop, r->step.places, r->step.tokens, r->s);
	for (;; r->foresees = false) {
		uint32_t lenders = 0;
		const bool ok = reduce_list(coop, r, &lenders);

		if (coop_all(ok && !(r->foresees && lenders)))
			return true;
		if (!coop_all(ok))
			return false;
	}
}

/* Of so many that go to another node. */
DEV_INLINE uint32_t node_sums_bytes(const struct kernel_args *args, uint32_t rows)
{
	return rows * sum_layout(args, crosses_in_fp8(args, true))->bytes;
}

/* One thread: sends a source its node sums of a chunk. It knows which are empty, and needs none. */
DEV_INLINE void node_sums_send(const struct coop *coop, uint32_t source, uint32_t chunk,
			       uint32_t rows)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const uint32_t buf_slot = chunk_buf_slot(&args->chunk, chunk);

	if (rows && source != t->comm.rank)
		put_signal(t, place_of(&t->comm, source).link, buf_slot, chunk_seq(coop, chunk),
			   row_at(args, buf_slot, 0), node_sums_bytes(args, rows));
	else if (rows)
		store_release_gpu(own_signal_copy(t, source, buf_slot),
				  ferry_copy_of(chunk_seq(coop, chunk)));
}

/* Whether a later step of the call needs the ring slot of the one in shared memory. */
DEV_INLINE bool ring_slot_is_reused(const struct coop *coop)
{
	const uint64_t next =
		coop->shmem->step.seq - coop->shmem->reduce_steps + coop->args->chunk.ring_steps.n;

	return next <= combine_steps(coop->args, call_chunks(coop));
}

/* Counts a part of that step as done. True only for the first thread of the last part. */
DEV_INLINE bool step_finishes(const struct coop *coop)
{
	const struct transport *t = transport_of(coop);
	const struct reduce_step *step = &coop->shmem->step;
	uint64_t *parts_done = own_channel(t)->parts_done;
	uint32_t parts = coop->args->schedule.node_parts.n;

	if (step->forwarder != t->comm.local_rank)
		parts_done = local_peer_of(t, t->comm.local_rank, step->forwarder)->parts_done;
	if (!is_node_sum(&t->comm, step))
		parts = coop->args->schedule.rank_parts.n;
	return thread_finishes(&parts_done[step->ring_slot], parts) && !gate_has_failed(coop->args);
}

/* That thread then passes the ring slot on: to the forwarder, or back from it. */
DEV_INLINE void ring_slot_pass(const struct coop *coop)
{
	const struct transport *t = transport_of(coop);
	const struct reduce_step *step = &coop->shmem->step;

	if (!is_node_sum(&t->comm, step))
		store_release_sys(staged_word(t, step, t->comm.local_rank),
				  staged_of(step->seq, coop->args->schedule.in_place));
	else if (ring_slot_is_reused(coop))
		store_release_node(&t->comm, freed_word(t, step, t->comm.local_rank), step->seq);
}

DEV_INLINE void reduce_end(const struct coop *coop)
{
	const struct dev_comm *comm = comm_of(coop->args);
	const struct reduce_step *step = &coop->shmem->step;
	const bool node_sum = is_node_sum(comm, step);

	/* On one node such sums are in the output. */
	if ((node_sum && comm->nodes == 1 && !ring_slot_is_reused(coop)) || !step_finishes(coop))
		return;
	if (node_sum && comm->nodes > 1 && step->tokens)
		node_sums_send(coop, step->source, step->chunk, coop->shmem->sum.rows_packed);
	ring_slot_pass(coop);
}

DEV_INLINE enum sum_target reduce_target(const struct dev_comm *comm, struct reduce_step step)
{
	if (!is_node_sum(comm, &step))
		return TO_STAGING;
	return comm->nodes > 1 && step.tokens ? TO_BUFFER : TO_OUTPUT;
}

/* The head of the slot from which a source gets its node sums of a chunk. */
DEV_INLINE uint32_t *node_sums_head(const struct kernel_args *args, uint32_t source, uint32_t chunk)
{
	const struct transport *t = &args->transport;
	char *buffer = buffer_local(t, t->comm.local_rank, t->comm.local_rank);

	if (source != t->comm.rank)
		buffer = buffer_of_link(t, t->comm.local_rank, place_of(&t->comm, source).link,
					SEND_BUFFER);
	return chunk_head(args, buffer, chunk_buf_slot(&args->chunk, chunk));
}

/*
 * One part of a step that has one source. The two levels share one body, since a decode's time
 * follows its code.
 *
 * Rank sum, if the forwarder is a local peer: adds up or lends this rank's rows of each token.
 *   Waits for  the slot of this rank's staging ring there, and any header with new weights
 *   Reads      the route's receive part, and the experts' rows
 *   Writes     the sums and their head into that slot; then `staged` at the forwarder
 *
 * Node sum, if it is this rank: adds what was staged to its own rows.
 *   Waits for  the same header, every local peer's `staged`, and the send buffer's credit
 *   Reads      the same, the staging rings, and any rows that were lent
 *   Writes     the source's send buffer and its signal, or on one node the output; then `freed`
 */
DEV_INLINE bool reduce(struct coop *coop, struct reduce_step step, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct reduction r;

	r.target = reduce_target(comm, step);
	r.head = staged_head(args, step, comm->local_rank, 0);
	if (r.target == TO_BUFFER) {
		r.head = node_sums_head(args, step.source, step.chunk);
		if (!await_room(coop, step.chunk))
			return false;
	}
	r.step = step;
	r.share = whole_rows();
	if (r.target != TO_STAGING) {
		r.share = share_of(part, args->schedule.node_shares);
		part = divide(part, args->schedule.node_shares).quotient;
	}
	r.s = slice_of(&args->chunk, step.chunk, part,
		       r.target == TO_STAGING ? args->schedule.rank_parts
					      : args->schedule.node_slices,
		       step.tokens);
	r.foresees = step.source == comm->rank && !args->schedule.in_place &&
		     !IN_FULL(args->chunk.forwards || args->call.flags & FERRY_GRADS);
	if (is_first_thread())
		coop->shmem->step = step;
	if (!reduce_begin(coop, &r))
		return false;
	if (r.target != TO_STAGING || !args->schedule.in_place)
		sums_run(coop, r.s, r.target, head_row(args, r.head, 0), r.share);
	reduce_end(coop);
	return true;
}

#endif
