/* SPDX-License-Identifier: MIT */
/*
 * A stamped combine in place, for more tokens than a box has rows for. The boxes carry only loans:
 * where each slot's row lies among the registered arrays. A token's rank adds them up from there.
 *
 *   box    BOX_SLOTS slots | a pair for each slot's loan | a pair for each slot's new weight
 */
#ifndef FERRY_KERNEL_COMBINE_BORROW_H
#define FERRY_KERNEL_COMBINE_BORROW_H

#include "kernel/combine/lend.h"
#include "kernel/combine/sum.h"
#include "kernel/lone.h"
#include "kernel/stamped.h"

enum {
	BOX_LOANS = SHORT_TOKENS * FERRY_MAX_TOPK,
	LOAN_PER_EXPERT = 1, /* in the lowest bit of an aligned row's place */
};

static_assert(2 * 2 * BOX_LOANS <= BOX_PIECES * PIECE_CELLS, "they lie in place of a box's rows");

DEV_INLINE uint64_t *loan_cells(const struct kernel_args *args, uint32_t holder, uint32_t sender,
				uint32_t p)
{
	return box_row(args, holder, sender, 0) + (size_t)(2 * p);
}

/* A slot of any rank's token. */
struct source_slot {
	uint32_t source, p;
	struct division at;	 /* its token, and its number there */
	struct recv_entry *kept; /* NULL if the source has no such token */
};

DEV_INLINE uint32_t source_slot_bits(const struct coop *coop)
{
	return bits_to_count(coop->shmem->most_tokens * coop->args->route.own_topk);
}

DEV_INLINE struct source_slot source_slot_at(const struct coop *coop, uint32_t nth)
{
	const struct route *route = &coop->args->route;
	const uint32_t source = nth >> source_slot_bits(coop);
	const uint32_t p = nth & bits_below(source_slot_bits(coop));
	struct source_slot slot = {source, p, divide(p, route->by_own_topk), NULL};

	if (slot.at.quotient < boxed_tokens(coop, source))
		slot.kept = &route->recv_entries[(size_t)(source * route->dense_tokens +
							  slot.at.quotient) *
							 route->topk +
						 slot.at.remainder];
	return slot;
}

/* Shares out all ranks' slots among the threads of so many coops, of which this is a `part`. */
#define source_slot_for(nth, coop, part, parts)                                                    \
	ROLLED                                                                                     \
	for (uint32_t nth = (part)*COOP_THREADS + tid();                                           \
	     (nth) < comm_of((coop)->args)->ranks << source_slot_bits(coop);                       \
	     (nth) += (parts)*COOP_THREADS)

/* One thread: sends a new weight to the rank that has its row. */
DEV_INLINE void weight_post(const struct coop *coop, struct source_slot slot)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t rank =
		route->send_entries[slot.at.quotient * route->topk + slot.at.remainder].rank;
	const float weight = own_weight(args, slot.at.quotient, slot.at.remainder);

	if (rank < comm_of(args)->ranks)
		pair_store(loan_cells(args, rank, slot.source, BOX_LOANS + slot.p),
			   stamp_of(coop->shmem->seq), bits_of(weight), 0);
}

/* Sends a part of the loans of this rank's rows, and of its new weights. */
DEV_INLINE void loans_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);

	source_slot_for (nth, coop, part, stamped_sends(args)) {
		const struct source_slot slot = source_slot_at(coop, nth);
		const uint32_t row = slot.kept ? (uint32_t)slot.kept->row : UINT32_MAX;
		const uint64_t at = (uintptr_t)args->in.rows + row * args->in.row_step -
				    arrays_of(comm, 0) +
				    (args->route.per_expert ? LOAN_PER_EXPERT : 0);

		if (row < args->route.rows)
			pair_store(loan_cells(args, slot.source, comm->rank, slot.p),
				   stamp_of(coop->shmem->seq), (uint32_t)at, (uint32_t)(at >> 32));
		if (args->chunk.header_weights && slot.kept && slot.source == comm->rank)
			weight_post(coop, slot);
	}
}

/* One thread: waits for the data of a pair that `sender` posts. False if the group has failed. */
DEV_INLINE bool loan_fetch(const struct coop *coop, uint32_t sender, uint32_t p, uint64_t *data)
{
	const uint64_t *cells = loan_cells(coop->args, comm_of(coop->args)->rank, sender, p);
	const uint32_t stamp = stamp_of(coop->shmem->seq);

	ROLLED
	for (uint32_t tries = 0;; tries++) {
		const struct cell_pair pair = pair_load(cells);

		*data = pair_data(pair);
		if (!pair_staleness(pair, stamp))
			return true;
		if (RARELY(tries >= QUICK_SPINS) &&
		    !wait_for(transport_of(coop), cells + tries % 2, cell_of(stamp, 0),
			      FAULT_WAIT_SUMS, sender))
			return false;
	}
}

/* For a warp, on a batch of this rank's tokens. Each lane has its own result. */
DEV_INLINE bool terms_borrow(const struct coop *coop, struct slice s, struct batch b,
			     struct term *terms)
{
	const struct kernel_args *args = coop->args;
	const bool is_weighted = args->call.flags & FERRY_WEIGHTED;
	uint32_t ranks[LANE_TURNS] = {0}, same[LANE_TURNS];
	bool ok = true;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);

		ranks[lane_turn(p)] = sent_entry(&args->route, s, slot).rank;
		terms[lane_turn(p)].weight = weight_if_asked(
			args, args->chunk.header_weights
				      ? own_weight(args, s.token + slot.i, slot.k)
				      : sent_entry_at(&args->route, s, slot)->weight);
	}
	warp_match(ranks, b.slots, same);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct term *term = &terms[lane_turn(p)];
		struct loan loan = {0, 0, 0};

		if (ranks[lane_turn(p)] >= comm_of(args)->ranks || !ok)
			continue;
		ok = loan_fetch(coop, ranks[lane_turn(p)],
				(s.token + slot.i) * args->route.own_topk + slot.k, &loan.at);
		term->kind = TERM_LENT;
		term->last = highest_bit(same[lane_turn(p)] & slot.siblings) - slot.shift;
		term->adds = bits_of(term->weight) != WEIGHT_DROPPED &&
			     (loan.at & LOAN_PER_EXPERT || is_weighted || slot.k == term->last);
		loan.at &= ~(uint64_t)LOAN_PER_EXPERT;
		term->row = lent_row(comm_of(args), loan);
	}
	return ok;
}

/* Gives the route a part of the new weights of this rank's rows. A thread may fail alone. */
DEV_INLINE void lent_weights_keep(const struct coop *coop, uint32_t part)
{
	source_slot_for (nth, coop, part, coop->args->schedule.coops) {
		const struct source_slot slot = source_slot_at(coop, nth);
		uint64_t weight;

		if (!slot.kept || (uint32_t)slot.kept->row >= coop->args->route.rows)
			continue;
		if (!loan_fetch(coop, slot.source, BOX_LOANS + slot.p, &weight))
			return;
		slot.kept->weight = float_of((uint32_t)weight);
	}
}

/* Once all ranks have agreed, since the loans of another call would lead anywhere. */
DEV_INLINE void loans_sum(const struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;

	if (is_first_thread())
		coop->shmem->in_place_peers = bits_below(comm_of(args)->ranks);
	lone_for (nth, args, place) {
		const struct slice s = lone_slice(args, nth);
		bool ok = true;

		batch_for (b, &args->route, 0, s.n) {
			struct term terms[LANE_TURNS] = {no_term()};

			ok &= terms_borrow(coop, s, b, terms);
			terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
		}
		if (!coop_all(ok))
			return;
		sums_run(coop, s, TO_OUTPUT, NULL, share_of(nth, args->schedule.lone_shares));
	}
	if (args->chunk.header_weights)
		lent_weights_keep(coop, place.index);
}

#endif
