/* SPDX-License-Identifier: MIT */
/* Puts the operands that were noted for a slice in the order of ferry.h, and adds them up. */
#ifndef FERRY_KERNEL_COMBINE_SUM_H
#define FERRY_KERNEL_COMBINE_SUM_H

#include "kernel/combine/operands.h"
#include "kernel/rows.h"

/* Where a slice's sums go. */
enum sum_target {
	TO_STAGING, /* a slot of a staging ring: each token in its own place */
	TO_BUFFER,  /* a slot of a send buffer: packed */
	TO_OUTPUT,  /* the caller's */
};

/*
 * Makes each token of a slice a row of the batch, with its operands in order: `biases`, then
 * partial sums by their last slots. Own rows stand together, where the last of them belongs.
 */
DEV_INLINE void operands_order(const struct coop *coop, struct slice s, uint32_t biases)
{
	const struct kernel_args *args = coop->args;
	struct shmem *shmem = coop->shmem;
	struct batch *batch = &shmem->rows.batch;
	uint32_t topk = args->route.topk;

	coop_for (p, s.n * topk) {
		uint32_t n = divide(p, args->route.by_topk).quotient, slot = p - n * topk;
		uint32_t i = s.offset + n, first = n * (topk + BIASES);
		uint32_t own = own_rows(shmem, i), partials = shmem->rows.partial_slots[i];
		struct recv_entry entry = shmem->rows.entry[i * topk + slot];
		char *operand = batch->partials[i * topk + slot];
		uint32_t own_last = highest_bit(own | 1), own_at, at;
		bool inner = own_are_inner(args, own);
		float weight = 1;

		if (!inner)
			own &= 1U << own_last;
		own_at = biases + bits_before(partials, own_last);
		if (slot == 0) {
			batch->count[n] = biases + bit_count(partials | own);
			batch->inner_first[n] = (uint8_t)own_at;
			batch->inner_count[n] = (uint8_t)(inner ? bit_count(own) : 0);
		}
		if (!has_bit(partials | own, slot))
			continue;
		if (has_bit(own, slot)) {
			at = own_at + bits_before(own, slot);
			operand = expert_row(args, entry);
			weight = weight_if_asked(args, entry.weight);
		} else {
			at = biases + bits_before(partials, slot);
			if (slot > own_last)
				at += bit_count(own);
		}
		batch->many[first + at] = operand;
		batch->weight[first + at] = weight;
	}
}

DEV_INLINE void grads_move(const struct coop *coop, struct slice s, enum sum_target target)
{
	const struct kernel_args *args = coop->args;
	const struct batch *batch = &coop->shmem->rows.batch;
	uint32_t topk = args->route.topk;

	coop_for (p, s.n * topk) {
		struct division at = divide(p, args->route.by_topk);
		float grad = slot_grad(args, coop->shmem, s.offset + at.quotient, at.remainder);

		if (target == TO_OUTPUT)
			args->combine.out_grads[(size_t)s.token * topk + p] = grad;
		else if (batch->one[at.quotient])
			row_grads(args, batch->one[at.quotient])[at.remainder] = grad;
	}
}

/* One thread: gives row n of the batch the caller's output and biases of a token. */
DEV_INLINE void sum_aim_at_output(const struct kernel_args *args, struct batch *batch, uint32_t n,
				  size_t token)
{
	uint32_t first = n * (args->route.topk + BIASES);

	batch->one[n] = args->out.rows + token * args->out.row_step;
	thread_for (nth, 0, args->combine.biases) {
		batch->many[first + nth] =
			(char *)args->combine.bias[nth] + token * args->row.payload_bytes;
		batch->weight[first + nth] = 1;
	}
}

/* Adds up a slice's ordered operands. `rows` is the slot's first, unless they go to the output. */
DEV_INLINE void operands_sum(const struct coop *coop, struct slice s, enum sum_target target,
			     char *rows)
{
	const struct kernel_args *args = coop->args;
	const uint32_t flags = args->call.flags;
	struct batch *batch = &coop->shmem->rows.batch;
	uint32_t ends = FROM_CALLER | (target == TO_OUTPUT ? TO_CALLER : 0);

	coop_for_from_last (n, s.n) {
		uint32_t i = s.offset + n, token_bits = coop->shmem->token_bits;
		size_t row = target == TO_BUFFER ? bits_before(token_bits, i) : i;

		if (target == TO_OUTPUT)
			sum_aim_at_output(args, batch, n, s.token + n);
		else if (has_bit(token_bits, i))
			batch->one[n] = rows + row * args->row.bytes;
		else
			batch->one[n] = NULL;
	}
	coop_sync();
	if (flags & FERRY_GRADS && !IN_FULL(flags & FERRY_ROW_WEIGHTS))
		grads_move(coop, s, target);
	rows_sum(batch, flow_of(args, s.n, args->route.topk + BIASES, ends));
}

#endif
