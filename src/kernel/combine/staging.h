/* SPDX-License-Identifier: MIT */
/*
 * A staging ring, by which a rank hands its sums to a local peer. A slot's head has a word for each
 * position, with a bit for each slot of the group there. So the forwarder need remember no token.
 * A warp calls these.
 *
 * A ring lies at its forwarder. If that is masked, each rank has a spare one in its own window,
 * which the seat's holder reads there. The masked rank's rings will not do: it may still write.
 */
#ifndef FERRY_KERNEL_COMBINE_STAGING_H
#define FERRY_KERNEL_COMBINE_STAGING_H

#include "kernel/combine/lend.h"

enum {
	HEADS_IN_FLIGHT = 8
};

DEV_INLINE uint32_t step_holder(const struct reduce_step *step)
{
	return IN_MASKED(true) ? step->holder : step->forwarder;
}

DEV_INLINE bool is_inherited(const struct reduce_step *step)
{
	return step_holder(step) != step->forwarder;
}

DEV_INLINE bool is_node_sum(const struct dev_comm *comm, const struct reduce_step *step)
{
	return step_holder(step) == comm->local_rank;
}

/* Where a ring and its words are: in a local rank's window, as the n-th. */
struct ring_place {
	uint32_t window, nth;
};

DEV_INLINE struct ring_place ring_of(const struct dev_comm *comm, const struct reduce_step *step,
				     uint32_t writer)
{
	const struct ring_place usual = {step->forwarder, writer};
	const struct ring_place spare = {writer, comm->local_ranks + step->forwarder};

	return is_inherited(step) ? spare : usual;
}

/* Any one thread, as is the next. It rises once the writer has staged the step. */
DEV_INLINE uint64_t *staged_word(const struct transport *t, const struct reduce_step *step,
				 uint32_t writer)
{
	const struct ring_place ring = ring_of(&t->comm, step, writer);

	return &local_peer_of(t, ring.window, ring.nth)->staged[step->ring_slot];
}

/* And this once the step has been summed. A holder has no other use for its spare ring's words. */
DEV_INLINE uint64_t *freed_word(const struct transport *t, const struct reduce_step *step,
				uint32_t holder)
{
	if (is_inherited(step))
		return staged_word(t, step, holder);
	return (uint64_t *)at_holder(&t->comm, holder, &own_channel(t)->freed[step->ring_slot]);
}

/* Before either is read in a local rank's window: a view's first call may find the last view's. */
DEV_INLINE bool spare_words_await(const struct coop *coop, const struct reduce_step *step,
				  uint32_t local_rank)
{
	const struct transport *t = transport_of(coop);

	return !RARELY(is_inherited(step)) || local_rank == t->comm.local_rank ||
	       wait_for(t, &local_peer_of(t, t->comm.local_rank, local_rank)->progress,
			coop->shmem->seq, FAULT_WAIT_CREDIT, rank_of_local(&t->comm, local_rank));
}

/* Any one thread: waits until the forwarder has summed whatever last had the step's ring slot. */
DEV_INLINE bool ring_slot_wait(const struct coop *coop, struct reduce_step step)
{
	const struct transport *t = transport_of(coop);
	const uint32_t ring_slots = coop->args->chunk.ring_steps.n;
	const bool own = is_node_sum(&t->comm, &step);
	const bool used_in_this_call = step.seq - coop->shmem->reduce_steps > ring_slots;
	const uint64_t *word = &local_peer_of(t, t->comm.local_rank, step_holder(&step))->progress;
	uint64_t want = coop->shmem->seq;

	if (RARELY(used_in_this_call)) {
		if (!spare_words_await(coop, &step, step_holder(&step)))
			return false;
		word = freed_word(t, &step, step_holder(&step));
		want = step.seq - ring_slots;
	} else if (!RARELY(!own && coop->state < CREDITED)) {
		return true;
	}
	return wait_for(t, word, want, own ? FAULT_WAIT_SELF : FAULT_WAIT_CREDIT,
			rank_of_local(&t->comm, step_holder(&step)));
}

DEV_INLINE void staged_head_write(const struct kernel_args *args, struct batch b,
				  const struct term *terms, uint32_t *head)
{
	uint32_t own = 0;

	slot_for (p, b)
		own |= vote(terms[lane_turn(p)].kind != TERM_NONE, p);
	own = warp_bits(own);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const uint32_t group = IN_FULL(args->chunk.slots_apart) ? 1U << p : slot.siblings;

		if (IN_FULL(args->chunk.forwards) || slot.k == 0)
			head[position_of(args, slot.i, slot.k)] = (own & group) >> slot.shift;
	}
}

/*
 * Waits until all local peers have staged a step here. Each lane has its own result and `lenders`.
 */
DEV_INLINE bool staged_await(const struct coop *coop, struct reduce_step step, uint32_t *lenders)
{
	const struct transport *t = transport_of(coop);

	ROLLED
	for (uint32_t peer = lane(); peer < t->comm.local_ranks; peer += LANES) {
		struct wait_result seen;

		if (peer == t->comm.local_rank || local_is_masked(&t->comm, peer))
			continue;
		if (!spare_words_await(coop, &step, peer))
			return false;
		seen = wait_value(t, staged_word(t, &step, peer), staged_of(step.seq, false),
				  FAULT_WAIT_SUMS, rank_of_local(&t->comm, peer));
		if (seen.outcome != WAIT_DONE)
			return false;
		if (!RARELY(staged_is_lent(seen.value)))
			continue;
		if (!lender_admit(coop, peer))
			return false;
		*lenders |= vote(true, peer);
	}
	return true;
}

/* The head of the slot that a step's n-th source has in a local rank's ring. */
DEV_INLINE uint32_t *staged_head(const struct kernel_args *args, struct reduce_step step,
				 uint32_t writer, uint32_t nth)
{
	const struct ring_place ring = ring_of(comm_of(args), &step, writer);

	return chunk_head(args, buffer_local(&args->transport, ring.window, ring.nth),
			  step.ring_slot * args->chunk.step_sources + nth);
}

DEV_INLINE char *head_row(const struct kernel_args *args, uint32_t *head, uint32_t position)
{
	return (char *)head + CHUNK_HEAD_BYTES + (size_t)(position * args->row.bytes);
}

/* What the local peers have staged at one position. */
struct staged {
	uint32_t slots;	 /* of all of them */
	uint32_t group;	 /* of the one that has a given slot, or 0 */
	uint32_t holder; /* that one */
};

/* One thread, as is the next, once they have been staged. */
DEV_INLINE struct staged staged_find(const struct kernel_args *args, struct reduce_step step,
				     uint32_t nth, uint32_t position, uint32_t slot)
{
	const uint32_t local_ranks = comm_of(args)->local_ranks;
	struct staged found = {0, 0, 0};

	ROLLED
	for (uint32_t first = 0; first < local_ranks && local_ranks > 1; first += HEADS_IN_FLIGHT) {
		UNROLL
		for (uint32_t peer = first; peer < first + HEADS_IN_FLIGHT; peer++) {
			const bool stages = peer < local_ranks && peer != step_holder(&step) &&
					    !local_is_masked(comm_of(args), peer);
			const uint32_t word =
				stages ? staged_head(args, step, peer, nth)[position] : 0;

			found.slots |= word;
			if (has_bit(word, slot)) {
				found.group = word;
				found.holder = peer;
			}
		}
	}
	return found;
}

/* For a slot of a token of the step's n-th source. */
DEV_INLINE void term_add_staged(const struct kernel_args *args, struct reduce_step step,
				uint32_t nth, struct slot slot, uint32_t lenders, struct term *term)
{
	const struct staged found =
		staged_find(args, step, nth, position_of(args, slot.i, slot.k), slot.k);
	uint32_t last;

	if (!found.group)
		return;
	last = highest_bit(found.group & bits_below(args->route.topk));
	term_make_partial(slot, last,
			  head_row(args, staged_head(args, step, found.holder, nth),
				   position_of(args, slot.i, last)),
			  term);
	if (RARELY(lenders) && has_bit(lenders, found.holder))
		term_make_lent(comm_of(args), slot, term);
}

/* For this rank's own tokens, whose route tells what will be staged unless it is lent. */
DEV_INLINE void terms_add_foreseen(const struct kernel_args *args, struct reduce_step step,
				   struct batch b, const struct send_entry *sent,
				   struct term *terms)
{
	const struct dev_comm *comm = comm_of(args);
	uint32_t ranks[LANE_TURNS] = {0}, keys[LANE_TURNS] = {0}, same[LANE_TURNS];

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct send_entry entry = sent[lane_turn(p)];

		ranks[lane_turn(p)] = entry.node == comm->node ? entry.rank : comm->rank;
		keys[lane_turn(p)] = slot_key(slot, entry.rank);
	}
	warp_match(keys, b.slots, same);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const uint32_t rank = ranks[lane_turn(p)];

		if (rank != comm->rank)
			term_make_partial(
				slot, highest_bit(same[lane_turn(p)]) - slot.shift,
				head_row(args,
					 staged_head(args, step, local_rank_of(comm, rank), 0),
					 slot.i),
				&terms[lane_turn(p)]);
	}
}

#endif
