/* SPDX-License-Identifier: MIT */
/*
 * A direct combine, for calls in which no rank has more than a few tokens. Nothing is staged: a
 * rank sends its sums straight to their tokens' nodes, as a dispatch sends tokens. The token's own
 * rank then rounds as the node sums would have. With new weights even the rank sums are left to it,
 * and each slot's row travels as it is, so that no row waits for its weight.
 *
 * A buffer has a slot for each batch of each rank of its node, whose rows are packed.
 */
#ifndef FERRY_KERNEL_COMBINE_DIRECT_H
#define FERRY_KERNEL_COMBINE_DIRECT_H

#include "kernel/combine/sum.h"

DEV_INLINE bool is_direct(const struct coop *coop)
{
	const bool direct = coop->shmem->most_tokens - 1 < coop->args->chunk.direct_tokens;

	return BUILD == BUILD_LONG ? RARELY(direct) : direct;
}

/* It is also the number of the slot's signal. */
DEV_INLINE uint32_t direct_slot(const struct kernel_args *args, uint32_t local_rank, uint32_t batch)
{
	return local_rank * args->chunk.direct_batches + batch;
}

DEV_INLINE uint32_t direct_slot_at(const struct kernel_args *args, uint32_t slot)
{
	return args->chunk.header_bytes + slot * args->chunk.direct_slot_bytes;
}

/* Of a rank that has `tokens` in all. */
DEV_INLINE struct slice direct_slice(const struct route *route, uint32_t batch, uint32_t tokens)
{
	const uint32_t token = batch * route->batch_tokens;
	const uint32_t n = count_within(tokens, token, route->batch_tokens);
	const struct slice s = {token, 0, n, n};

	return s;
}

/* ---- Sending ---- */

/* For a warp: makes each row a sum of its own. The head has a bit for each that was dropped. */
DEV_INLINE void rows_list_raw(const struct coop *coop, struct batch b, const struct term *terms,
			      char *head)
{
	struct sum_tables *tables = &coop->shmem->sum;
	uint32_t own = 0, dropped = 0;

	slot_for (p, b) {
		own |= vote(terms[lane_turn(p)].kind != TERM_NONE, p);
		dropped |= vote(terms[lane_turn(p)].kind == TERM_DROPPED, p);
	}
	own = warp_bits(own) & bits_below(b.slots);
	dropped = warp_bits(dropped);
	slot_for (p, b) {
		const uint32_t nth = bits_before(own, p);
		const struct operand operand = {terms[lane_turn(p)].row, 1, ENDS_GROUP};
		const struct sum sum = {head + CHUNK_HEAD_BYTES +
						(size_t)(nth * coop->args->row.bytes),
					nth, !has_bit(dropped, p), SUM_PLAIN};

		if (has_bit(own, p)) {
			tables->operand[nth] = operand;
			tables->sum[nth] = sum;
		}
	}
	if (!lane()) {
		tables->rows_packed = bit_count(own);
		*(uint32_t *)head = dropped;
	}
}

/* One thread. Only the source reads the slot. */
DEV_INLINE void direct_signal(const struct coop *coop)
{
	const uint32_t source = coop->shmem->step.source, slot = coop->shmem->step.ring_slot;
	const uint32_t rows = coop->shmem->sum.rows_packed;
	const struct transport *t = transport_of(coop);
	const struct rank_place place = place_of(&t->comm, source);

	if (place.node == t->comm.node)
		signal_local_rank(t, place.local_rank, slot, header_seq(coop));
	else
		put_signal(t, node_info_of(&t->comm, place.node).link, slot, header_seq(coop),
			   direct_slot_at(coop->args, slot),
			   CHUNK_HEAD_BYTES + rows * coop->args->row.bytes);
}

/*
 * Send: what this rank has for one batch of a source's tokens, if anything.
 *
 * Waits for  the buffer's credit
 * Reads      the route's receive part, and the experts' rows
 * Writes     the slot in the send buffer for the source's node, and its signal
 */
DEV_INLINE bool direct_send(struct coop *coop, uint32_t source, uint32_t batch)
{
	const struct kernel_args *args = coop->args;
	const struct rank_place place = place_of(comm_of(args), source);
	const struct slice s = direct_slice(&args->route, batch, source_tokens(coop, source));
	const struct batch b = batch_first(&args->route, 0, s.n);
	const uint32_t slot = direct_slot(args, place.local_rank, batch);
	const struct sum_tables *tables = &coop->shmem->sum;
	char *head = buffer_for_node(&args->transport, place.node, SEND_BUFFER) +
		     direct_slot_at(args, slot);

	if (!await_room(coop, 0))
		return false;
	if (!s.n)
		return true;
	if (is_first_thread()) {
		coop->shmem->step.source = source;
		coop->shmem->step.ring_slot = slot;
	}
	if (IN_LONG(!args->route.dense_tokens))
		places_find(coop, places_of(coop, source), source_tokens(coop, source), s);
	if (b.slots) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_load(coop, source, s, b, terms);
		terms_add_own(args, b, terms);
		if (args->chunk.header_weights)
			rows_list_raw(coop, b, terms, head);
		else
			terms_list(coop, s, b, terms, TO_BUFFER, head + CHUNK_HEAD_BYTES);
	}
	coop_sync();
	if (!args->chunk.header_weights)
		sums_pack(coop, s.n, head + CHUNK_HEAD_BYTES);
	if (!tables->rows_packed)
		return true;
	rows_sum(flow_of(args, args->chunk.header_weights ? tables->rows_packed : s.n, FROM_CALLER),
		 tables->operand, tables->sum, whole_rows());
	coop_sync();
	if (is_first_thread())
		direct_signal(coop);
	return true;
}

/* Once all headers have come: gives the route their weights, for later calls. */
DEV_INLINE void direct_weights_keep(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t shift = bits_to_count(coop->shmem->most_tokens * route->topk);

	coop_for (p, comm_of(args)->ranks << shift) {
		const uint32_t source = p >> shift;
		const struct division at = divide(p & bits_below(shift), route->by_topk);
		struct places places = {source * route->dense_tokens, source_tokens(coop, source)};
		uint32_t token = at.quotient, place;

		if (IN_LONG(!route->dense_tokens))
			places = places_of(coop, source);
		if (at.quotient >= places.n)
			continue;
		place = places.first + at.quotient;
		if (IN_LONG(!route->dense_tokens))
			token = route->recv_tokens[place];
		route->recv_entries[(size_t)place * route->topk + at.remainder].weight =
			new_weight(args, source, token, at.remainder);
	}
}

/* ---- At home ---- */

/* A slot of an own token, as its rank sends it back. */
struct answer {
	uint32_t rank;		       /* or NOBODY */
	uint32_t rank_last, node_last; /* of its token's slots there */
	const char *head;
};

/* One thread. By a call's second half the caller's weights may be gone, but its header has them. */
DEV_INLINE float late_weight(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	const struct header *header = header_from(&args->transport, comm_of(args)->rank);

	if (args->call.halves & HALF_SEND)
		return own_weight(args, token, slot);
	return ((const float *)(header + 1))[token * args->route.topk + slot];
}

/* For a warp. The route tells where the rows will be, so they need not be there. */
DEV_INLINE void answers_find(const struct kernel_args *args, uint32_t slot_in_buffer,
			     struct slice s, struct batch b, struct answer *answers,
			     struct term *terms)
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
		a->head = buffer_from_source(&args->transport, a->rank) +
			  direct_slot_at(args, slot_in_buffer);
		term->kind = TERM_PARTIAL;
		term->last = comm_of(args)->nodes > 1 ? a->node_last : a->rank_last;
		term->adds = bits_of(term->weight) != WEIGHT_DROPPED;
		term->row =
			(char *)a->head + CHUNK_HEAD_BYTES +
			(size_t)(bits_before(sent & of_rank[lane_turn(p)], p) * args->row.bytes);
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
			operand.ends = ENDS_GROUP;
		if (term.adds)
			coop->shmem->sum.operand[first_operand(route, slot) +
						 bit_count(node.before | earlier)] = operand;
	}
}

/*
 * For a warp: waits for the rows of the batch's token i, even those that add nothing, or they could
 * land in a later call. Each lane has its own result.
 */
DEV_INLINE bool answers_await(const struct coop *coop, uint32_t slot_in_buffer, struct batch b,
			      uint32_t i, const struct answer *answers, const struct term *terms)
{
	bool ok = true;

	lane_for (p, b.slots)
		if (ok && terms[lane_turn(p)].kind != TERM_NONE && slot_of(b, p).i == i)
			ok = source_wait(transport_of(coop), answers[lane_turn(p)].rank,
					 slot_in_buffer, header_seq(coop), FAULT_WAIT_SUMS);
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
	const uint32_t slot_in_buffer = direct_slot(args, comm_of(args)->local_rank, batch);
	struct term terms[LANE_TURNS] = {no_term()};
	struct answer answers[LANE_TURNS] = {{0, 0, 0, NULL}};

	answers_find(args, slot_in_buffer, s, b, answers, terms);
	if (RARELY(!weights_are_finite(b, terms))) {
		if (!warp_all(answers_await(coop, slot_in_buffer, b, i, answers, terms)))
			return false;
		slot_for (p, b)
			if (terms[lane_turn(p)].adds && slot_of(b, p).i == i)
				terms[lane_turn(p)].adds =
					!has_bit(*(const uint32_t *)answers[lane_turn(p)].head, p);
	}
	terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
	if (args->chunk.header_weights && comm_of(args)->nodes > 1)
		operands_nest(coop, b, answers, terms);
	return answers_await(coop, slot_in_buffer, b, i, answers, terms);
}

/*
 * Sum: adds up a share of the columns of one of this rank's tokens.
 *
 * Waits for  the slot's signal from each rank that has one of its rows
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
