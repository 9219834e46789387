/* SPDX-License-Identifier: MIT */
/* The one float that a combine can return for each slot. It travels after a sum's payload. */
#ifndef FERRY_KERNEL_COMBINE_GRADS_H
#define FERRY_KERNEL_COMBINE_GRADS_H

#include "kernel/combine/terms.h"

DEV_INLINE float *row_grads(const struct kernel_args *args, char *row, bool is_fp8)
{
	return (float *)(row + sum_layout(args, is_fp8)->tail_at);
}

DEV_INLINE float *term_grads(const struct kernel_args *args, struct term term)
{
	return row_grads(args, term.row, term.fp8 == IS_FP8);
}

/* For a warp: gives each slot the sum of what all ranks have for it, this one's first. */
DEV_INLINE void grads_add_up(const struct coop *coop, struct batch b, const struct term *terms)
{
	const struct kernel_args *args = coop->args;
	struct sum_tables *tables = &coop->shmem->sum;
	const uint32_t first = b.first * args->route.topk;
	uint32_t own = 0, partials = 0;

	slot_for (p, b) {
		const struct term term = terms[lane_turn(p)];

		if (term.kind == TERM_OWN)
			tables->grads_in[first + p].own_row = term.own_row;
		else if (term.kind == TERM_PARTIAL)
			tables->grads_in[first + p].partial = term_grads(args, term);
		own |= vote(term.kind == TERM_OWN, p);
		partials |= vote(term.kind == TERM_PARTIAL && term.adds, p);
	}
	own = warp_bits(own);
	partials = warp_bits(partials);
	warp_sync();
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		float grad = 0;

		if (own & slot.siblings)
			grad = row_value(
				args,
				(size_t)tables->grads_in[first + lowest_bit(own & slot.siblings)]
					.own_row,
				slot.k);
		ROLLED
		for (uint32_t rest = partials & slot.siblings; rest; rest &= rest - 1)
			grad += tables->grads_in[first + lowest_bit(rest)].partial[slot.k];
		tables->grad[first + p] = grad;
	}
}

/* For a warp, once the partial sums have come: lists each slot's gradient. */
DEV_INLINE void grads_list(const struct coop *coop, struct batch b, const struct term *terms)
{
	const struct kernel_args *args = coop->args;

	if (args->call.flags & FERRY_SUM_GRADS) {
		grads_add_up(coop, b, terms);
		return;
	}
	slot_for (p, b) {
		const struct term term = terms[lane_turn(p)];
		const uint32_t k = slot_of(b, p).k;
		float grad = 0;

		if (term.kind == TERM_OWN)
			grad = row_value(args, (size_t)term.own_row, k);
		else if (term.kind == TERM_PARTIAL)
			grad = term_grads(args, term)[k];
		coop->shmem->sum.grad[b.first * args->route.topk + p] = grad;
	}
}

/* Gives each of a slice's sums its token's gradients. A token has `token_sums` of them. */
DEV_INLINE void grads_send(const struct coop *coop, struct slice s, uint32_t token_sums)
{
	const struct kernel_args *args = coop->args;
	const struct sum_tables *tables = &coop->shmem->sum;

	coop_for (p, s.n * token_sums * args->route.topk) {
		const struct division at = divide(p, args->route.by_topk);
		const uint32_t i = s.offset + at.quotient / token_sums;
		const struct sum sum = tables->sum[s.offset * token_sums + at.quotient];

		if (sum.to)
			row_grads(args, sum.to, sum.kind & SUM_TO_FP8)[at.remainder] =
				tables->grad[i * args->route.topk + at.remainder];
	}
}

DEV_INLINE void grads_output(const struct coop *coop, struct slice s)
{
	const uint32_t topk = coop->args->route.topk;

	coop_for (p, s.n * topk)
		coop->args->combine.out_grads[(size_t)s.token * topk + p] =
			coop->shmem->sum.grad[s.offset * topk + p];
}

#endif
