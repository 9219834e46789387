/* SPDX-License-Identifier: MIT */
/*
 * A stamped combine of more tokens than a box holds. New weights go to all ranks as words. A rank
 * then stages its sums at their tokens' ranks, and tags them. If its rows are registered, it posts
 * loans instead: where each slot's row lies. A token's rank adds up either kind with its own rows.
 */
#ifndef FERRY_KERNEL_COMBINE_TAGGED_H
#define FERRY_KERNEL_COMBINE_TAGGED_H

#include "kernel/combine/tagged_send.h"

/* One thread: waits for the loan of this rank's p-th slot, and makes it a term. */
DEV_INLINE bool term_borrow(const struct coop *coop, uint32_t lender, uint32_t p, bool is_last,
			    struct term *term)
{
	const struct transport *t = transport_of(coop);
	const uint64_t *cells = loan_cells(t, t->comm.rank, lender, p);
	const uint32_t stamp = stamp_of(coop->shmem->seq);
	struct cell_pair pair;

	ROLLED
	for (uint32_t tries = 0; pair_staleness(pair = pair_load(cells), stamp); tries++)
		if (RARELY(tries >= QUICK_SPINS) &&
		    !wait_for(t, cells + tries % 2, cell_of(stamp, 0), FAULT_WAIT_SUMS, lender))
			return false;
	coop_atomic_or(&coop->shmem->in_place_peers, 1U << lender);
	term->kind = TERM_LENT;
	term->row = lent_row(&t->comm, pair_data(pair) & ~(uint64_t)LOAN_PER_EXPERT);
	term->adds = bits_of(term->weight) != WEIGHT_DROPPED &&
		     (pair_data(pair) & LOAN_PER_EXPERT ||
		      coop->args->call.flags & FERRY_WEIGHTED || is_last);
	return true;
}

/* For a warp: begins a batch of this rank's tokens. The route keeps new weights if it `keeps`. */
DEV_INLINE void home_terms_load(const struct coop *coop, struct slice s, struct batch b, bool keeps,
				struct term *terms, uint32_t *ranks)
{
	const struct kernel_args *args = coop->args;

	terms_load(coop, comm_of(args)->rank, s, b, terms);
	slot_for (p, b)
		ranks[lane_turn(p)] = sent_entry(&args->route, s, slot_of(b, p)).rank;
	terms_reweigh(args, comm_of(args)->rank, s, b, terms, keeps);
	slot_for (p, b) {
		struct send_entry *sent = sent_entry_at(&args->route, s, slot_of(b, p));

		if (!args->chunk.header_weights)
			terms[lane_turn(p)].weight = sent->weight;
		else if (keeps)
			sent->weight = terms[lane_turn(p)].weight;
	}
	terms_add_own(args, b, terms);
}

/* For a warp: lists a batch's sums, and then waits for its tags. Each lane has its own result. */
DEV_INLINE bool home_list(const struct coop *coop, struct slice s, struct batch b, bool keeps)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct term terms[LANE_TURNS] = {no_term()};
	uint32_t ranks[LANE_TURNS] = {0}, same[LANE_TURNS], tag;
	bool ok = true;

	home_terms_load(coop, s, b, keeps, terms, ranks);
	warp_match(ranks, b.slots, same);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const uint32_t rank = ranks[lane_turn(p)], token = s.token + slot.i;
		struct term *term = &terms[lane_turn(p)];

		if (rank >= comm->ranks || rank == comm->rank)
			continue;
		term->last = highest_bit(same[lane_turn(p)] & slot.siblings) - slot.shift;
		term->weight = weight_if_asked(args, term->weight);
		if (coop->shmem->intents[rank])
			ok = ok && term_borrow(coop, rank, token * b.width.n + slot.k,
					       slot.k == term->last, term);
		else
			term_make_partial(slot, term->last,
					  tagged_row(args, comm->rank, rank, token), term);
	}
	terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
	slot_for (p, b)
		if (terms[lane_turn(p)].kind == TERM_PARTIAL)
			ok = ok && cell_fetch(coop, ranks[lane_turn(p)],
					      BOX_TAGS_AT + s.token + slot_of(b, p).i,
					      FAULT_WAIT_SUMS, &tag);
	return ok;
}

/* Once all ranks have agreed, since the loans of another call would lead anywhere. */
DEV_INLINE void home_sum(const struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;

	slice_for (nth, args, place) {
		const struct slice s = own_slice(args, nth);
		const struct share share = share_of(nth, args->schedule.slice_shares);
		bool ok = true;

		batch_for (b, &args->route, 0, s.n)
			ok &= home_list(coop, s, b, share.nth == 0);
		if (!coop_all(ok))
			return;
		sums_run(coop, s, TO_OUTPUT, NULL, share);
	}
	if (args->schedule.in_place && args->chunk.header_weights)
		lent_weights_keep(coop, place.index);
}

/* As stamped_combine(), from the slots' post. */
DEV_INLINE bool tagged_combine(struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;

	boxed_send_for (nth, coop) {
		if (is_trying(coop) && args->schedule.in_place)
			loans_post(coop, nth);
		if (is_trying(coop) && args->chunk.header_weights)
			weights_post(coop, nth);
	}
	ROLLED
	for (uint32_t nth; tagged_send_take(coop, &nth);)
		sums_stage(coop, nth);
	if (!ranks_have_agreed(coop))
		return false;
	home_sum(coop, place);
	return true;
}

#endif
