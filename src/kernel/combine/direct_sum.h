/* SPDX-License-Identifier: MIT */
/* A direct combine at a token's own rank: finds what the ranks have sent, and adds it up. */
#ifndef FERRY_KERNEL_COMBINE_DIRECT_SUM_H
#define FERRY_KERNEL_COMBINE_DIRECT_SUM_H

#include "kernel/combine/direct.h"

/* A slot of an own token, as its rank sends it back. */
struct answer {
	uint32_t rank;		       /* or NOBODY */
	uint32_t rank_last, node_last; /* of its token's slots there */
	char *buffer;
};

/* One thread. By a call's second half the caller's weights may be gone, but its header has them. */
DEV_INLINE float late_weight(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	const struct header *header = header_from(&args->transport, comm_of(args)->rank);

	if (args->call.halves & HALF_SEND)
		return own_weight(args, token, slot);
	return ((const float *)(header + 1))[token * args->route.topk + slot];
}

/* For a warp. The route tells where the rows will be in their lots, so they need not be there. */
DEV_INLINE void answers_find(const struct kernel_args *args, struct slice s, struct batch b,
			     struct answer *answers, struct term *terms)
{
	const struct route *route = &args->route;
	const bool raw = args->chunk.header_weights;
	uint32_t ranks[LANE_TURNS] = {0}, nodes[LANE_TURNS] = {0}, of_rank[LANE_TURNS],
		 of_node[LANE_TURNS], sent = 0;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct send_entry entry = sent_entry(route, s, slot);

		terms[lane_turn(p)].weight = raw ? late_weight(args, s.token + slot.i, slot.k) : 1;
		ranks[lane_turn(p)] = entry.rank;
		nodes[lane_turn(p)] = entry.node;
	}
	warp_match(ranks, b.slots, of_rank);
	warp_match(nodes, b.slots, of_node);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct answer *a = &answers[lane_turn(p)];

		a->rank = ranks[lane_turn(p)];
		a->rank_last = highest_bit(of_rank[lane_turn(p)] & slot.siblings) - slot.shift;
		a->node_last = highest_bit(of_node[lane_turn(p)] & slot.siblings) - slot.shift;
		sent |= vote(a->rank != NOBODY && (raw || slot.k == a->rank_last), p);
	}
	sent = warp_bits(sent);
	slot_for (p, b) {
		struct answer *a = &answers[lane_turn(p)];
		struct term *term = &terms[lane_turn(p)];

		if (!has_bit(sent, p))
			continue;
		a->buffer = buffer_from_source(&args->transport, a->rank);
		term->kind = TERM_PARTIAL;
		term->last = comm_of(args)->nodes > 1 ? a->node_last : a->rank_last;
		/* The rows have come whole, but a token's bits must not depend on its batch. */
		if (crosses_in_fp8(args, nodes[lane_turn(p)] != comm_of(args)->node))
			term->fp8 = ENDS_IN_FP8;
		term->adds = bits_of(term->weight) != WEIGHT_DROPPED;
		term->row =
			direct_row(args, a->buffer, bits_before(sent & of_rank[lane_turn(p)], p));
	}
}

/*
 * For a warp, after terms_list(), which has made each node's rows a group in the order of their
 * slots. Puts each rank's together within that.
 */
DEV_INLINE void operands_nest(const struct coop *coop, struct batch b, const struct answer *answers,
			      const struct term *terms)
{
	const struct route *route = &coop->args->route;
	const struct census c = census_take(b, terms);
	struct slot_numbers rank_last = {{0}};

	slot_for (p, b)
		number_vote(&rank_last, answers[lane_turn(p)].rank_last, p);
	numbers_share(&rank_last);
	warp_sync();
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct term term = terms[lane_turn(p)];
		const struct order node = order_of(&c, slot, term.last);
		const struct order rank =
			order_among(&rank_last, node.group, answers[lane_turn(p)].rank_last);
		const uint32_t earlier = rank.before | (rank.group & bits_below(p));
		struct operand operand = {term.row, term.weight,
					  rank.group >> p == 1 ? (uint32_t)ENDS_INNER : 0};

		if ((earlier | 1U << p) == node.group)
			operand.ends = ENDS_GROUP | term.fp8;
		if (term.adds)
			coop->shmem->sum.operand[first_operand(route, slot) +
						 bit_count(node.before | earlier)] = operand;
	}
}

/* One thread: waits for what an answer's rank says of this rank's lot. */
DEV_INLINE bool lot_await(const struct coop *coop, uint32_t batch, struct answer a,
			  struct direct_lot *lot)
{
	const uint32_t nth = comm_of(coop->args)->local_rank << direct_batch_bits(coop) | batch;
	const bool ok = source_wait(transport_of(coop), a.rank, SIGNAL_HEADER, header_seq(coop),
				    FAULT_WAIT_SUMS);

	*lot = direct_lots(coop->args, a.buffer)[nth];
	return ok;
}

/*
 * For a warp: waits for the rows of the batch's token i, and moves their operands to where their
 * lots have turned out to be. Each lane has its own result.
 */
DEV_INLINE bool operands_place(const struct coop *coop, uint32_t batch, struct batch b, uint32_t i,
			       const struct answer *answers, const struct term *terms)
{
	const struct kernel_args *args = coop->args;
	struct operand *operands[LANE_TURNS] = {NULL};
	bool ok = true;

	warp_sync();
	lane_for (p, b.slots) {
		struct operand *operand =
			&coop->shmem->sum.operand[first_operand(&args->route, slot_of(b, p))];

		if (!terms[lane_turn(p)].adds || slot_of(b, p).i != i)
			continue;
		ROLLED
		while (operand->row != terms[lane_turn(p)].row)
			operand++;
		operands[lane_turn(p)] = operand;
	}
	warp_sync();
	lane_for (p, b.slots) {
		struct direct_lot lot;
		uint64_t room;

		if (!operands[lane_turn(p)])
			continue;
		ok &= lot_await(coop, batch, answers[lane_turn(p)], &lot);
		/* The buffer of a rank that is in another call may say anything. */
		room = direct_row(args, answers[lane_turn(p)].buffer, args->chunk.direct_rows - 1) -
		       terms[lane_turn(p)].row;
		operands[lane_turn(p)]->row += MIN((uint64_t)lot.first_row * args->row.bytes, room);
	}
	return ok;
}

/* For a warp. A dropped row comes as zeros, which add nothing unless their weight is not finite. */
DEV_INLINE bool weights_are_finite(struct batch b, const struct term *terms)
{
	bool finite = true;

	slot_for (p, b)
		finite &= !terms[lane_turn(p)].adds || terms[lane_turn(p)].weight * 0 == 0;
	return warp_all(finite);
}

/* For a warp. Each lane has its own result. */
DEV_INLINE bool direct_list(const struct coop *coop, uint32_t batch, struct slice s, struct batch b,
			    uint32_t i)
{
	const struct kernel_args *args = coop->args;
	struct term terms[LANE_TURNS] = {no_term()};
	struct answer answers[LANE_TURNS] = {{0, 0, 0, NULL}};
	bool ok = true;

	answers_find(args, s, b, answers, terms);
	if (RARELY(!weights_are_finite(b, terms))) {
		slot_for (p, b) {
			struct direct_lot lot;

			if (!terms[lane_turn(p)].adds || slot_of(b, p).i != i)
				continue;
			ok &= lot_await(coop, batch, answers[lane_turn(p)], &lot);
			terms[lane_turn(p)].adds = !has_bit(lot.dropped, p);
		}
		if (!warp_all(ok))
			return false;
	}
	terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
	if (args->chunk.header_weights && comm_of(args)->nodes > 1)
		operands_nest(coop, b, answers, terms);
	return operands_place(coop, batch, b, i, answers, terms);
}

/*
 * Sum: adds up a share of the columns of one of this rank's tokens.
 *
 * Waits for  the header of each rank that has one of its rows
 * Reads      the route's send entries, any new weights, the node's buffers and the biases
 * Writes     the caller's row
 */
DEV_INLINE bool direct_sum(const struct coop *coop, uint32_t token, struct share share)
{
	const struct kernel_args *args = coop->args;
	const uint32_t batch = token >= args->route.batch_tokens,
		       i = token - batch * args->route.batch_tokens;
	const struct slice s = direct_slice(&args->route, batch, args->route.tokens);
	const struct batch b = batch_first(&args->route, 0, s.n);
	struct flow flow = flow_of(args, 1, TO_CALLER);

	if (!coop_all(!b.slots || direct_list(coop, batch, s, b, i)))
		return false;
	flow.is_urgent = true;
	flow.is_nested = args->chunk.header_weights && comm_of(args)->nodes > 1;
	rows_sum(flow, coop->shmem->sum.operand, &coop->shmem->sum.sum[i], share);
	return true;
}

#endif
