/* SPDX-License-Identifier: MIT */
/*
 * A stamped combine of more tokens than a box holds. New weights go to all ranks as words. A rank
 * then stages its sums at their tokens' ranks, and tags them. If its rows are registered, it posts
 * loans instead: where each slot's row lies. A token's rank adds up either kind with its own rows.
 */
#ifndef FERRY_KERNEL_COMBINE_TAGGED_H
#define FERRY_KERNEL_COMBINE_TAGGED_H

#include "kernel/combine/lend.h"
#include "kernel/combine/sum.h"
#include "kernel/slices.h"
#include "kernel/stamped.h"

enum {
	LOAN_PER_EXPERT = 1, /* in the lowest bit of an aligned row's place */
};

/* Shares out 0 to n - 1 among the threads of so many coops, of which this is a `part`. */
#define thread_of_coops_for(i, n, part, parts)                                                     \
	ROLLED                                                                                     \
	for (uint32_t i = (part)*COOP_THREADS + tid(); (i) < (n); (i) += (parts)*COOP_THREADS)

/* ---- New weights ---- */

DEV_INLINE void weights_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;

	thread_of_coops_for (p, args->route.tokens * args->route.topk, part,
			     args->schedule.boxed_sends) {
		const struct division at = divide(p, args->route.by_topk);
		const float weight = own_weight(args, at.quotient, at.remainder);

		thread_for (holder, 0, comm_of(args)->ranks)
			word_post(coop, holder, p, bits_of(weight));
	}
}

/* One thread: waits for the weight of a source's p-th slot, which the route keeps. */
DEV_INLINE bool weight_fetch(const struct coop *coop, uint32_t source, uint32_t p,
			     struct recv_entry *kept, float *weight)
{
	uint32_t word;
	const bool ok = cell_fetch(coop, source, BOX_WORDS_AT + p, FAULT_WAIT_HEADER, &word);

	kept->weight = *weight = float_of(word);
	return ok;
}

/* ---- Staging ---- */

/* Stages this rank's sums for a run of a source's tokens. */
DEV_INLINE bool run_stage(const struct coop *coop, uint32_t source, struct slice s)
{
	const struct kernel_args *args = coop->args;
	char *rows = tagged_row(args, source, comm_of(args)->rank, s.token);
	bool ok = true;

	batch_for (b, &args->route, 0, s.n) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_load(coop, source, s, b, terms);
		if (args->chunk.header_weights)
			slot_for (p, b)
				ok = ok &&
				     weight_fetch(coop, source, (s.token + b.first) * b.width.n + p,
						  terms[lane_turn(p)].kept,
						  &terms[lane_turn(p)].weight);
		terms_add_own(args, b, terms);
		terms_list(coop, s, b, terms, TO_STAGING, rows);
	}
	if (!coop_all(ok))
		return false;
	sums_run(coop, s, TO_STAGING, rows, whole_rows());
	return true;
}

/* For the first warp, which may then name the coop's next part. */
DEV_INLINE void sums_tag(const struct coop *coop)
{
	const struct shmem *shmem = coop->shmem;

	ROLLED
	for (uint32_t i = lane(); i < shmem->part.n; i += LANES)
		tag_post(coop, shmem->step.source, shmem->part.token + i, 0);
	warp_sync();
}

/* Stages and tags a part of the tokens of one of the other ranks. It has a barrier in any case. */
DEV_INLINE void sums_stage(struct coop *coop, uint32_t nth)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct shmem *shmem = coop->shmem;

	if (is_first_thread()) {
		const struct division at = divide(nth, args->schedule.send_parts);

		shmem->step.source = rotate(comm->rank, at.quotient + 1, comm->ranks);
		shmem->part = part_of(boxed_tokens(coop, shmem->step.source), at.remainder,
				      args->schedule.send_parts);
	}
	if (args->chunk.header_weights)
		ranks_agree(coop);
	else
		coop_sync();
	run_for (s, &args->route, shmem->part) {
		if (s.token > shmem->part.token)
			coop_sync();
		if (is_trying(coop) && !run_stage(coop, shmem->step.source, s))
			coop->state &= ~(TRIES | HAS_AGREED);
	}
	if (ranks_agree(coop) && warp() == 0)
		sums_tag(coop);
}

/* ---- Lending ---- */

/* A slot of another rank's token. */
struct peer_slot {
	uint32_t source, p;
	struct recv_entry *kept; /* NULL if there is no such slot */
};

DEV_INLINE uint32_t peer_slot_bits(const struct coop *coop)
{
	return bits_to_count(coop->shmem->most_tokens * coop->args->route.topk);
}

/* Shares out the other ranks' slots, as thread_of_coops_for() does. */
#define peer_slot_for(nth, coop, part, parts)                                                      \
	thread_of_coops_for (nth, (comm_of((coop)->args)->ranks - 1) << peer_slot_bits(coop),      \
			     part, parts)

DEV_INLINE struct peer_slot peer_slot_at(const struct coop *coop, uint32_t nth)
{
	const struct route *route = &coop->args->route;
	const struct dev_comm *comm = comm_of(coop->args);
	struct peer_slot slot = {rotate(comm->rank, (nth >> peer_slot_bits(coop)) + 1, comm->ranks),
				 nth & bits_below(peer_slot_bits(coop)), NULL};

	if (slot.p < boxed_tokens(coop, slot.source) * route->topk)
		slot.kept = &route->recv_entries[(size_t)(slot.source * route->dense_tokens) *
							 route->topk +
						 slot.p];
	return slot;
}

DEV_INLINE uint64_t *loan_cells(const struct transport *t, uint32_t holder, uint32_t sender,
				uint32_t p)
{
	return box_of(t, holder, sender) + (BOX_LOANS_AT + 2 * p);
}

DEV_INLINE void loans_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);

	peer_slot_for (nth, coop, part, args->schedule.boxed_sends) {
		const struct peer_slot slot = peer_slot_at(coop, nth);
		const uint32_t row = slot.kept ? (uint32_t)slot.kept->row : UINT32_MAX;
		const uint64_t at = loan_at(comm, args->in.rows + row * args->in.row_step) +
				    (args->route.per_expert ? LOAN_PER_EXPERT : 0);

		if (row < args->route.rows)
			pair_store(loan_cells(&args->transport, slot.source, comm->rank, slot.p),
				   stamp_of(coop->shmem->seq), (uint32_t)at, (uint32_t)(at >> 32));
	}
}

/* A lender needs the others' new weights only for later calls. A thread may fail alone. */
DEV_INLINE void lent_weights_keep(const struct coop *coop, uint32_t part)
{
	peer_slot_for (nth, coop, part, coop->args->schedule.coops) {
		const struct peer_slot slot = peer_slot_at(coop, nth);
		float weight;

		if (slot.kept && !weight_fetch(coop, slot.source, slot.p, slot.kept, &weight))
			return;
	}
}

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

/* ---- At home ---- */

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
