/* SPDX-License-Identifier: MIT */
/*
 * A combine without node sums. What a forwarder gets, it passes on as it is: a rank's sum, or with
 * `slots_apart` a single slot's row. So a chunk has a position for each slot of each token, and
 * each such partial lies at the position of its last slot.
 */
#ifndef FERRY_KERNEL_COMBINE_FORWARD_H
#define FERRY_KERNEL_COMBINE_FORWARD_H

#include "kernel/combine/sum.h"

/* Of the slots that one rank holds of a token, those whose partial lies at `slot`. */
DEV_INLINE uint32_t partial_slot_bits(const struct kernel_args *args, uint32_t held, uint32_t slot)
{
	if (args->chunk.slots_apart)
		return held & 1U << slot;
	return held >> slot == 1 ? held : 0;
}

DEV_INLINE const struct send_entry *chunk_send_entries(const struct kernel_args *args,
						       uint32_t chunk)
{
	return args->route.send_entries + (size_t)chunk * args->chunk.tokens * args->route.topk;
}

/* One thread: the same for a position of an own chunk, as the rank that holds it sees it. */
DEV_NOINLINE uint32_t position_slot_bits(const struct kernel_args *args, uint32_t chunk,
					 uint32_t position)
{
	uint32_t topk = args->route.topk, slot = position % topk, held = 0;
	const struct send_entry *entries = chunk_send_entries(args, chunk) + (position - slot);

	thread_for (other, 0, topk)
		held |= bit_if(entries[other].rank == entries[slot].rank, other);
	return partial_slot_bits(args, held, slot);
}

/* One thread: the row that a position of an own chunk has among those that its node sends. */
DEV_NOINLINE uint32_t position_row(const struct kernel_args *args, uint32_t chunk,
				   uint32_t position)
{
	const struct send_entry *entries = chunk_send_entries(args, chunk);
	uint32_t row = 0;

	thread_for (earlier, 0, position)
		if (entries[earlier].node == entries[position].node &&
		    position_slot_bits(args, chunk, earlier))
			row++;
	return row;
}

/* A bit for each position of the chunk that has a partial. */
DEV_INLINE uint32_t positions_used(const struct kernel_args *args, const struct shmem *shmem)
{
	uint32_t positions = 0;

	thread_for (i, 0, args->chunk.tokens) {
		uint32_t own = shmem->rows.own_slots[i];

		if (own && !args->chunk.slots_apart)
			own = 1U << highest_bit(own);
		positions |= (own | shmem->rows.partial_slots[i]) << i * args->route.topk;
	}
	return positions;
}

/* One slot of the chunk's token i. The token has the batch's rows and operands from `first`. */
struct forwarded {
	uint32_t i, slot, first;
	char *to; /* where its position's partial goes */
};

/* One thread: makes row `at` of the batch a plain copy. */
DEV_INLINE void batch_copy(struct batch *batch, uint32_t at, char *to, char *from)
{
	batch->one[at] = to;
	batch->many[at] = from;
	batch->weight[at] = 1;
	batch->count[at] = 1;
	batch->inner_first[at] = batch->inner_count[at] = 0;
}

/* One thread, with `slots_apart`: every row is copied. */
DEV_INLINE void forward_slot(const struct kernel_args *args, struct shmem *shmem,
			     struct forwarded f)
{
	struct batch *batch = &shmem->rows.batch;
	uint32_t position = f.i * args->route.topk + f.slot;

	if (has_bit(shmem->rows.own_slots[f.i], f.slot))
		batch_copy(batch, f.first + f.slot, f.to,
			   expert_row(args, shmem->rows.entry[position]));
	else if (has_bit(shmem->rows.partial_slots[f.i], f.slot))
		batch_copy(batch, f.first + f.slot, f.to, batch->partials[position]);
}

/*
 * One thread, otherwise: this rank's rows are added up, and other ranks' sums copied. The sum is
 * the token's first row of the batch, and the copies come after the rows that its operands overlap.
 */
DEV_INLINE void forward_rank_sum(const struct kernel_args *args, struct shmem *shmem,
				 struct forwarded f)
{
	struct batch *batch = &shmem->rows.batch;
	uint32_t position = f.i * args->route.topk + f.slot;
	uint32_t own = shmem->rows.own_slots[f.i], partials = shmem->rows.partial_slots[f.i];
	uint32_t own_last = highest_bit(own | 1), at;
	bool inner = own_are_inner(args, own);

	if (!inner)
		own &= 1U << own_last;
	if (has_bit(partials, f.slot))
		batch_copy(batch, f.first + bit_count(own) + bits_before(partials, f.slot), f.to,
			   batch->partials[position]);
	if (!has_bit(own, f.slot))
		return;
	at = f.first + bits_before(own, f.slot);
	batch->many[at] = expert_row(args, shmem->rows.entry[position]);
	batch->weight[at] = weight_if_asked(args, shmem->rows.entry[position].weight);
	if (f.slot != own_last)
		return;
	batch->one[f.first] = f.to;
	batch->count[f.first] = bit_count(own);
	batch->inner_first[f.first] = 0;
	batch->inner_count[f.first] = (uint8_t)(inner ? bit_count(own) : 0);
}

/* Moves a slice's partials to their positions, and leaves those in the place of the token bits. */
DEV_NOINLINE void operands_forward(const struct kernel_args *args, struct shmem *shmem,
				   struct slice s, enum sum_target target, char *rows)
{
	struct batch *batch = &shmem->rows.batch;
	const uint32_t topk = args->route.topk, positions = positions_used(args, shmem);

	coop_for (p, s.n * topk)
		batch->one[p] = NULL;
	coop_sync();
	if (is_first_thread())
		shmem->token_bits = positions;
	coop_for (p, s.n * topk) {
		uint32_t position = s.offset * topk + p;
		size_t row = target == TO_BUFFER ? bits_before(positions, position) : position;
		struct forwarded f = {position / topk, p % topk, p - p % topk,
				      rows + row * args->row.bytes};

		if (args->chunk.slots_apart)
			forward_slot(args, shmem, f);
		else
			forward_rank_sum(args, shmem, f);
	}
	coop_sync();
	if (args->call.flags & FERRY_GRADS)
		coop_for (p, s.n * topk * topk) {
			uint32_t row = p / topk, slot = p % topk;

			if (batch->one[row])
				row_grads(args, batch->one[row])[slot] =
					slot_grad(args, shmem, s.offset + row / topk, slot);
		}
	rows_sum(batch, flow_of(args, s.n * topk, 1, FROM_CALLER));
}

/* One thread: the weight of a slot's row that has come back. Its token is the chunk's i-th. */
DEV_INLINE float returned_weight(const struct kernel_args *args, const struct shmem *shmem,
				 uint32_t token, uint32_t i, uint32_t slot)
{
	/* The row's own has come with it, as a gradient does. */
	if (IN_FULL(args->call.flags & FERRY_ROW_WEIGHTS))
		return slot_grad(args, shmem, i, slot);
	if (args->call.weights)
		return given_weight(args, token, slot);
	return args->route.send_entries[(size_t)token * args->route.topk + slot].weight;
}

/* As operands_order(), for a final sum of which every slot is an operand. It is rounded once. */
DEV_NOINLINE void operands_order_apart(const struct kernel_args *args, struct shmem *shmem,
				       struct slice s)
{
	struct batch *batch = &shmem->rows.batch;
	const uint32_t topk = args->route.topk, biases = args->combine.biases;

	coop_for (p, s.n * topk) {
		uint32_t n = p / topk, slot = p % topk, i = s.offset + n;
		uint32_t own = shmem->rows.own_slots[i], slots = own | shmem->rows.partial_slots[i];
		uint32_t at = n * (topk + BIASES) + biases + bits_before(slots, slot);
		struct recv_entry entry = shmem->rows.entry[i * topk + slot];

		if (slot == 0) {
			batch->count[n] = biases + bit_count(slots);
			batch->inner_first[n] = 0;
			batch->inner_count[n] =
				(uint8_t)(args->call.flags & FERRY_WEIGHTED ? batch->count[n] : 0);
		}
		if (!has_bit(slots, slot))
			continue;
		if (has_bit(own, slot)) {
			batch->many[at] = expert_row(args, entry);
		} else {
			batch->many[at] = batch->partials[i * topk + slot];
			entry.weight = returned_weight(args, shmem, s.token + n, i, slot);
		}
		batch->weight[at] = weight_if_asked(args, entry.weight);
	}
}

/* Adds up, or forwards, the operands that were noted for a slice. `rows` is the slot's first. */
DEV_INLINE void operands_deliver(const struct coop *coop, struct slice s, enum sum_target target,
				 char *rows)
{
	const struct kernel_args *args = coop->args;

	if (args->chunk.forwards && target != TO_OUTPUT) {
		operands_forward(args, coop->shmem, s, target, rows);
		return;
	}
	if (args->chunk.slots_apart)
		operands_order_apart(args, coop->shmem, s);
	else
		operands_order(coop, s, target == TO_OUTPUT ? args->combine.biases : 0);
	operands_sum(coop, s, target, rows);
}

#endif
