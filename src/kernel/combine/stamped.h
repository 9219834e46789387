/* SPDX-License-Identifier: MIT */
/*
 * A stamped combine of a few tokens: see kernel/stamped.h. Any new weights come with the slots.
 * Each rank then posts its rank sums to their tokens' ranks, which add them up. tagged.h has the
 * case of more.
 */
#ifndef FERRY_KERNEL_COMBINE_STAMPED_H
#define FERRY_KERNEL_COMBINE_STAMPED_H

#include "kernel/combine/tagged.h"

static_assert(BOX_RANKS * BOX_TOKENS == 64, "two words have a bit for each rank sum");

enum {
	FINAL_SUMS_AT = BOX_RANKS * BOX_TOKENS,
	FINAL_OPERANDS_AT = BOX_RANKS * BOX_SLOTS,
};

/* Loads any new weights while the coop's ticket is on its way. A barrier must follow. */
DEV_INLINE void box_sums_begin(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;

	if (is_first_thread())
		coop->shmem->box_sums.present[0] = coop->shmem->box_sums.present[1] = 0;
	/* The warps at either end and in the middle have other loads. */
	coop_for (nth, COOP_THREADS / 4 + BOX_SLOTS) {
		const uint32_t p = nth - COOP_THREADS / 4;
		const struct division at = divide(p, args->route.by_own_topk);
		const bool is_new = args->chunk.header_weights && at.quotient < args->route.tokens;

		if (p < BOX_SLOTS)
			coop->shmem->arrivals.weight[p] =
				is_new ? own_weight(args, at.quotient, at.remainder) : 0;
	}
}

/* The route tells all ranks' tokens. */
DEV_INLINE void combine_slots_post(const struct coop *coop)
{
	intent_send(coop, INTENT_STAMPED + coop->args->schedule.in_place);
	coop_for (p, BOX_SLOTS)
		slot_post(coop, p, 0, coop->shmem->arrivals.weight[p]);
}

/* For a warp. A sum whose rows were all dropped is still sent. */
DEV_INLINE void rank_sums_list(const struct coop *coop, uint32_t source, struct batch b,
			       const struct term *terms)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct box_sums *tables = &coop->shmem->box_sums;
	uint32_t present = 0, adding = 0;

	slot_for (p, b) {
		present |= vote(terms[lane_turn(p)].kind != TERM_NONE, p);
		adding |= vote(terms[lane_turn(p)].adds, p);
	}
	present = warp_bits(present);
	adding = warp_bits(adding);
	lane_for (p, b.slots) {
		const struct slot slot = slot_of(b, p);
		const uint32_t nth = source * BOX_TOKENS + slot.i;
		const struct term term = terms[lane_turn(p)];
		const struct operand operand = {term.row, term.weight, 0};
		const struct sum sum = {(char *)box_row(args, source, comm->rank, slot.i),
					source * BOX_SLOTS + slot.i * b.width.n,
					(uint16_t)bit_count(adding & slot.siblings), SUM_WEIGHTED};

		if (term.adds)
			tables->operand[sum.first + bits_before(adding & slot.siblings, p)] =
				operand;
		if (slot.k == 0 && present & slot.siblings) {
			tables->sum[nth] = sum;
			coop_atomic_or(&tables->present[nth / 32], 1U << nth % 32);
		}
	}
}

/* For a warp. A token's ranks go by their last slots. */
DEV_INLINE void final_sums_list(const struct coop *coop, struct slice s, struct batch b)
{
	const struct kernel_args *args = coop->args;
	struct box_sums *tables = &coop->shmem->box_sums;
	uint32_t ranks[LANE_TURNS] = {0}, same[LANE_TURNS], lasts = 0;

	slot_for (p, b)
		ranks[lane_turn(p)] = sent_entry(&args->route, s, slot_of(b, p)).rank;
	warp_match(ranks, b.slots, same);
	slot_for (p, b)
		lasts |= vote(ranks[lane_turn(p)] < comm_of(args)->ranks &&
				      (same[lane_turn(p)] & slot_of(b, p).siblings) >> p == 1,
			      p);
	lasts = warp_bits(lasts);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const uint32_t first = slot.i * b.width.n, rank = ranks[lane_turn(p)];
		const uint32_t nth = first + bits_before(lasts & slot.siblings, p);
		const struct sum sum = {args->out.rows + slot.i * args->out.row_step,
					FINAL_OPERANDS_AT + first,
					(uint16_t)bit_count(lasts & slot.siblings), SUM_PLAIN};

		if (has_bit(lasts, p)) {
			tables->operand[FINAL_OPERANDS_AT + nth].row =
				(char *)box_row(args, comm_of(args)->rank, rank, slot.i);
			tables->sender[nth] = (uint8_t)rank;
		}
		if (slot.k == 0)
			tables->sum[FINAL_SUMS_AT + slot.i] = sum;
	}
}

/* For a warp: gives a batch's terms the weights that their source has sent. */
DEV_INLINE bool weights_fetch(const struct coop *coop, uint32_t source, struct batch b,
			      struct term *terms, bool keeps)
{
	bool agrees = true;

	/* All 32, for the shape. */
	lane_for (p, 32) {
		struct term *term = &terms[lane_turn(p)];
		struct boxed_slot slot;

		agrees = agrees && slot_fetch(coop, source, b.first * b.width.n + p, &slot);
		if (agrees && p < b.slots)
			term->weight = slot.weight;
	}
	if (!warp_all(agrees))
		return false;
	lane_for (p, keeps ? b.slots : 0)
		terms[lane_turn(p)].kept->weight = terms[lane_turn(p)].weight;
	return true;
}

/* Lists all sums. With new weights it must wait for the slots, and is false if those disagree. */
DEV_INLINE bool box_sums_list(const struct coop *coop, bool keeps_weights)
{
	const struct kernel_args *args = coop->args;
	const uint32_t each = args->chunk.box_batch_tokens;
	const uint32_t two_batches = coop->shmem->most_tokens > each;
	bool agrees = true;

	warp_for (nth, comm_of(args)->ranks << two_batches) {
		const uint32_t source = nth >> two_batches, tokens = boxed_tokens(coop, source);
		const uint32_t first = (nth & two_batches) * each;
		const struct slice s = {0, 0, tokens, tokens};
		const struct batch b = {first,
					count_within(tokens, first, each) * args->route.own_topk,
					args->route.by_own_topk};
		struct term terms[LANE_TURNS] = {no_term()};

		if (b.slots)
			terms_load(coop, source, s, b, terms);
		if (b.slots && source == comm_of(args)->rank)
			final_sums_list(coop, s, b);
		if (args->chunk.header_weights)
			agrees = agrees && weights_fetch(coop, source, b, terms, keeps_weights);
		if (agrees && b.slots) {
			terms_add_own(args, b, terms);
			rank_sums_list(coop, source, b, terms);
		}
	}
	return coop_all(agrees);
}

/* Sends a part of the pieces of the rank sums. */
DEV_INLINE void sums_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct box_sums *tables = &coop->shmem->box_sums;
	const uint32_t low = tables->present[0], high = tables->present[1];
	const uint32_t sums = bit_count(low) + bit_count(high);

	warp_of_coops_for (unit, sums * args->chunk.box_pieces.n, part,
			   args->schedule.boxed_sends) {
		const struct division at = divide(unit, args->chunk.box_pieces);
		const bool is_low = at.quotient < bit_count(low);
		const uint32_t nth =
			nth_bit(is_low ? low : high, at.quotient - (is_low ? 0 : bit_count(low)));

		sum_post(flow_of_cells(coop, flow_of(args, 1, 0)), tables->operand,
			 tables->sum[is_low ? nth : 32 + nth], at.remainder);
	}
}

/* Makes a coop's part of the final sums. Each warp has its own. */
DEV_INLINE void sums_fetch(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct box_sums *tables = &coop->shmem->box_sums;
	const struct flow flow = flow_of_cells(coop, flow_of(args, 1, 0));
	const uint32_t strips = args->route.tokens * args->chunk.box_pieces.n * PIECE_STRIPS;

	warp_of_coops_for (unit, strips, part, args->schedule.coops) {
		const struct division at = divide(unit / PIECE_STRIPS, args->chunk.box_pieces);
		const uint32_t nth = at.remainder * PIECE_STRIPS + unit % PIECE_STRIPS;
		const struct sum sum = tables->sum[FINAL_SUMS_AT + at.quotient];

		ROLLED
		for (uint32_t tries = 0, stale;
		     (stale = sum_fetch(flow, tables->operand, sum, nth)); tries++) {
			const uint32_t late = sum.first + lowest_bit(stale);

			if (!cells_await(coop,
					 (const uint64_t *)tables->operand[late].row +
						 (size_t)(nth * STRIP_CELLS),
					 STRIP_CELLS, tries, FAULT_WAIT_SUMS,
					 tables->sender[late - FINAL_OPERANDS_AT]))
				return;
		}
	}
}

/* As tagged_combine(). */
DEV_INLINE bool boxed_combine(struct coop *coop, struct coop_place place)
{
	const bool has_sums = is_trying(coop) && box_sums_list(coop, place.last);

	boxed_send_for (nth, coop)
		if (has_sums)
			sums_post(coop, nth);
	if (RARELY(!has_sums || (!coop->args->chunk.header_weights && !ranks_agree(coop)))) {
		ROLLED
		for (uint32_t nth; tagged_send_take(coop, &nth);)
			coop_sync();
		return false;
	}
	stream_release();
	sums_fetch(coop, place.index);
	if (place.last)
		own_weights_keep(coop->args);
	return true;
}

/* As stamped_dispatch(). */
DEV_INLINE bool stamped_combine(struct coop *coop, struct coop_place place)
{
	stamped_begin(coop);
	if (is_trying(coop) && ticket_drawn(coop) == 0)
		combine_slots_post(coop);
	if (coop->shmem->most_tokens <= coop->args->chunk.box_tokens)
		return boxed_combine(coop, place);
	return tagged_combine(coop, place);
}

#endif
