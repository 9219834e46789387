/* SPDX-License-Identifier: MIT */
/* Puts a slice's terms in the order of ferry.h, and adds them up. */
#ifndef FERRY_KERNEL_COMBINE_SUM_H
#define FERRY_KERNEL_COMBINE_SUM_H

#include "kernel/combine/grads.h"
#include "kernel/rows.h"

/* Where a slice's sums go. */
enum sum_target {
	TO_STAGING, /* a slot of a staging ring: each in its own position */
	TO_BUFFER,  /* a slot of a send buffer: packed */
	TO_OUTPUT,  /* the caller's */
};

/* What all lanes know of a batch's terms. Each has a bit for each slot. */
struct census {
	uint32_t present, adding, weighted;
	struct slot_numbers last;
};

/* Whether each group is a sum of its own. */
DEV_INLINE bool sums_forward(const struct kernel_args *args, enum sum_target target)
{
	return IN_FULL(args->chunk.forwards) && target != TO_OUTPUT;
}

/* Whether the biases and all rows are one group. */
DEV_INLINE bool sums_round_once(const struct kernel_args *args, enum sum_target target)
{
	return IN_FULL(args->chunk.slots_apart) && target == TO_OUTPUT;
}

DEV_INLINE struct census census_take(struct batch b, const struct term *terms)
{
	struct census c = {0, 0, 0, {{0}}};

	slot_for (p, b) {
		const struct term term = terms[lane_turn(p)];

		c.present |= vote(term.kind != TERM_NONE, p);
		c.adding |= vote(term.adds, p);
		c.weighted |= vote(term.adds && term.weight != 1, p);
		number_vote(&c.last, term.last, p);
	}
	c.present = warp_bits(c.present);
	c.adding = warp_bits(c.adding);
	c.weighted = warp_bits(c.weighted);
	numbers_share(&c.last);
	return c;
}

/* One thread. Of a token's operands, groups go by their last slots. */
DEV_INLINE struct order order_of(const struct census *c, struct slot slot, uint32_t last)
{
	return order_among(&c->last, c->adding & slot.siblings, last);
}

/* One thread: the first operands of an own token's sum. */
DEV_INLINE void biases_list(const struct kernel_args *args, struct operand *operands, size_t token,
			    bool end_groups)
{
	thread_for (nth, 0, args->combine.biases) {
		const struct operand bias = {args->combine.bias[nth] +
						     token * args->row.payload_bytes,
					     1, end_groups ? (uint32_t)ENDS_GROUP : 0};

		operands[nth] = bias;
	}
}

/* For a warp: a slot's row that travels apart is weighted only at home. */
DEV_INLINE void weights_apart(const struct coop *coop, struct slice s, struct batch b,
			      struct term *terms, enum sum_target target)
{
	const struct kernel_args *args = coop->args;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct term *term = &terms[lane_turn(p)];

		if (target != TO_OUTPUT || !(args->call.flags & FERRY_WEIGHTED))
			term->weight = 1;
		else if (term->kind != TERM_PARTIAL)
			continue;
		else if (args->call.flags & FERRY_ROW_WEIGHTS) /* it has come as a gradient does */
			term->weight = term_grads(args, *term)[slot.k];
		else if (args->call.weights)
			term->weight = given_weight(args, s.token - s.offset + slot.i, slot.k);
		else
			term->weight = sent_entry_at(&args->route, s, slot)->weight;
	}
}

/* For a warp: names each group by its first slot, so that groups go in the order of those. */
DEV_INLINE void groups_rename(struct batch b, struct term *terms)
{
	const struct census c = census_take(b, terms);

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct term *term = &terms[lane_turn(p)];
		const uint32_t group =
			order_among(&c.last, c.present & slot.siblings, term->last).group;

		if (term->kind != TERM_NONE)
			term->last = lowest_bit(group) - slot.shift;
	}
}

/* One thread. `ends` has a bit for the last of each group of these operands. */
DEV_INLINE uint16_t sum_kind_of(const struct census *c, uint32_t operands, uint32_t ends,
				uint32_t biases)
{
	const bool is_one_group = !(ends & (ends - 1)) && !biases,
		   is_weighted = operands & c->weighted;
	enum sum_kind kind = is_one_group ? SUM_WEIGHTED : SUM_GROUPED;

	if (!is_weighted && (is_one_group || ends == operands))
		kind = SUM_PLAIN;
	return (uint16_t)kind;
}

/* A token's operands follow the room for its biases. */
DEV_INLINE uint32_t first_operand(const struct route *route, struct slot slot)
{
	return slot.i * (route->topk + BIASES) + BIASES;
}

/* One thread, for a token's first slot. One without operands is still sent, if it has a term. */
DEV_INLINE void token_sum_list(const struct coop *coop, uint32_t token, struct slot slot,
			       const struct census *c, uint32_t ends, enum sum_target target,
			       char *rows)
{
	const struct kernel_args *args = coop->args;
	const uint32_t biases = target == TO_OUTPUT ? args->combine.biases : 0;
	const uint32_t operands = c->adding & slot.siblings;
	const bool joins_biases = sums_round_once(args, target) && operands;
	struct sum_tables *tables = &coop->shmem->sum;
	struct sum sum = {
		c->present & slot.siblings ? rows + (size_t)(slot.i * args->row.bytes) : NULL,
		first_operand(&args->route, slot) - biases,
		(uint16_t)(biases + bit_count(operands)),
		sum_kind_of(c, operands, ends & slot.siblings, joins_biases ? 0 : biases)};

	if (target == TO_OUTPUT)
		sum.to = args->out.rows + token * args->out.row_step;
	tables->sum[slot.i] = sum;
	if (RARELY(biases))
		biases_list(args, &tables->operand[sum.first], token, !joins_biases);
}

/* One thread, where each group is a sum of its own. */
DEV_INLINE void group_sum_list(const struct coop *coop, struct slot slot, struct term term,
			       const struct census *c, char *rows)
{
	const struct kernel_args *args = coop->args;
	const struct order order = order_of(c, slot, term.last);
	const uint32_t position = position_of(args, slot.i, slot.k);
	struct sum sum = {NULL, first_operand(&args->route, slot) + bit_count(order.before),
			  (uint16_t)bit_count(order.group), sum_kind_of(c, order.group, 0, 0)};

	if (term.kind != TERM_NONE && slot.k == term.last)
		sum.to = rows + (size_t)(position * args->row.bytes);
	coop->shmem->sum.sum[position] = sum;
}

/* For a warp: makes a batch's terms operands, and its tokens sums. `rows` is the slot's first. */
DEV_INLINE void terms_list(const struct coop *coop, struct slice s, struct batch b,
			   struct term *terms, enum sum_target target, char *rows)
{
	const struct kernel_args *args = coop->args;
	struct census c;
	uint32_t ends = 0;

	if (IN_FULL(args->call.flags & FERRY_GRADS))
		grads_list(coop, b, terms);
	if (IN_FULL(args->chunk.slots_apart))
		weights_apart(coop, s, b, terms, target);
	if (IN_CONVERTING(args->call.flags & FLAG_AS_NCCL) && target == TO_OUTPUT)
		groups_rename(b, terms);
	c = census_take(b, terms);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct term term = terms[lane_turn(p)];
		const struct order order = order_of(&c, slot, term.last);
		const uint32_t group =
			sums_round_once(args, target) ? c.adding & slot.siblings : order.group;
		const uint32_t earlier = order.before | (order.group & bits_below(p));
		const struct operand operand = {term.row, term.weight,
						group >> p == 1 ? ENDS_GROUP | term.fp8 : 0};

		if (term.adds)
			coop->shmem->sum
				.operand[first_operand(&args->route, slot) + bit_count(earlier)] =
				operand;
		ends |= vote(term.adds && operand.ends, p);
	}
	ends = warp_bits(ends);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);

		if (sums_forward(args, target))
			group_sum_list(coop, slot, terms[lane_turn(p)], &c, rows);
		else if (slot.k == 0)
			token_sum_list(coop, s.token - s.offset + slot.i, slot, &c, ends, target,
				       rows);
	}
}

/* One thread: makes a sum the n-th of those that a source gets, which lie from `rows` on. */
DEV_INLINE void node_sum_place(const struct kernel_args *args, uint32_t source, char *rows,
			       uint32_t nth, struct sum *sum)
{
	const bool is_fp8 = crosses_in_fp8(args, source != comm_of(args)->rank);

	sum->to = rows + (size_t)(nth * sum_layout(args, is_fp8)->bytes);
	if (is_fp8)
		sum->kind |= SUM_TO_FP8;
}

/* Closes the gaps between a whole chunk's sums. */
DEV_INLINE void sums_pack(const struct coop *coop, uint32_t positions, char *rows)
{
	struct sum_tables *tables = &coop->shmem->sum;
	uint32_t used = 0;

	if (is_last_warp()) {
		lane_for (position, positions)
			used |= vote(tables->sum[position].to, position);
		used = warp_bits(used);
		lane_for (position, positions)
			if (has_bit(used, position))
				node_sum_place(coop->args, coop->shmem->step.source, rows,
					       bits_before(used, position), &tables->sum[position]);
		if (!lane())
			tables->rows_packed = bit_count(used);
	}
	coop_sync();
}

/* After a barrier: adds up, or forwards, what was listed for a slice. */
DEV_INLINE void sums_run(const struct coop *coop, struct slice s, enum sum_target target,
			 char *rows, struct share share)
{
	const struct kernel_args *args = coop->args;
	const struct sum_tables *tables = &coop->shmem->sum;
	const uint32_t token_sums = sums_forward(args, target) ? args->route.topk : 1;
	const uint32_t ends = FROM_CALLER | (target == TO_OUTPUT ? TO_CALLER : 0);

	if (target == TO_BUFFER)
		sums_pack(coop, s.chunk_n * token_sums, rows);
	if (IN_FULL(args->call.flags & FERRY_GRADS) && target != TO_OUTPUT)
		grads_send(coop, s, token_sums);
	else if (IN_FULL(args->combine.out_grads) && target == TO_OUTPUT && share.nth == 0)
		grads_output(coop, s);
	rows_sum(flow_of(args, s.n * token_sums, ends), tables->operand,
		 &tables->sum[(size_t)s.offset * token_sums], share);
}

#endif
