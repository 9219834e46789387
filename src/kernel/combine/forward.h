/* SPDX-License-Identifier: MIT */
/*
 * A combine without node sums. Its parts are forwarded as they are, so a token has a position for
 * each slot in a chunk, and a part lies at that of its last slot. A part is a rank's sum, or with
 * `apart` a single slot's row.
 */
#ifndef FERRY_KERNEL_COMBINE_FORWARD_H
#define FERRY_KERNEL_COMBINE_FORWARD_H

#include "kernel/combine/operands.h"

/* Of the slots that one rank holds, those whose part lies at `slot`. */
DEV_INLINE uint32_t part_slots(const struct kernel_args *k, uint32_t held, uint32_t slot)
{
	if (k->apart)
		return held & 1U << slot;
	return held >> slot == 1 ? held : 0;
}

/* One thread: the same for a position of an own chunk, as the rank that holds it sees it. */
DEV_NOINLINE uint32_t position_slots(const struct kernel_args *k, uint32_t chunk, uint32_t position)
{
	uint32_t topk = k->route.topk, slot = position % topk, held = 0;
	const struct pick *picks =
		k->route.picks + (size_t)chunk * k->chunk_tokens * topk + (position - slot);

	thread_for (other, 0, topk)
		held |= (uint32_t)(picks[other].rank == picks[slot].rank) << other;
	return part_slots(k, held, slot);
}

/* One thread: the row that a position of an own chunk has among those that its node sends. */
DEV_NOINLINE uint32_t position_row(const struct kernel_args *k, uint32_t chunk, uint32_t position)
{
	const struct pick *picks = k->route.picks + (size_t)chunk * k->chunk_tokens * k->route.topk;
	uint32_t row = 0;

	thread_for (earlier, 0, position)
		row += picks[earlier].node == picks[position].node &&
		       position_slots(k, chunk, earlier);
	return row;
}

/*
 * Moves the parts that were noted for a slice to their positions, and leaves those in the mask. A
 * token's own sum is its first row of the batch, and its terms overlap the rows after it.
 */
DEV_NOINLINE void terms_forward(const struct kernel_args *k, struct shmem *d, struct slice s,
				enum target target, char *rows)
{
	struct batch *b = &d->rows.batch;
	uint32_t topk = k->route.topk, mask = 0;

	thread_for (i, 0, k->chunk_tokens) {
		uint32_t own = d->rows.own_slots[i];

		own = k->apart || !own ? own : 1U << highest_bit(own);
		mask |= (own | d->rows.last_slots[i]) << i * topk;
	}
	coop_for (p, s.n * topk)
		b->one[p] = NULL;
	coop_sync();
	if (!tid())
		d->mask = mask;
	coop_for (p, s.n * topk) {
		uint32_t slot = p % topk, i = s.offset + p / topk, position = i * topk + slot;
		uint32_t own = d->rows.own_slots[i],
			 alone = d->rows.last_slots[i] | (k->apart ? own : 0);
		bool inner = !k->apart && own_are_inner(k, own), summed = !(alone >> slot & 1);
		uint32_t terms = k->apart || !own ? 0 : (inner ? own : 1U << highest_bit(own));
		uint32_t at = p - slot +
			      bit_count(summed ? terms & bits_below(slot)
					       : terms | (alone & bits_below(slot)));
		uint32_t row = summed ? p - slot : at;
		struct cell cell = d->rows.cell[position];

		if (!((alone | terms) >> slot & 1))
			continue;
		b->many[at] = own >> slot & 1 ? k->in.rows + cell.row * k->in.row_step
					      : slot_parts(d)[position];
		b->weight[at] = summed && k->flags & FERRY_WEIGHTED ? cell.weight : 1;
		if (!(mask >> position & 1))
			continue;
		b->count[row] = summed ? bit_count(terms) : 1;
		b->inner_first[row] = 0;
		b->inner_count[row] = (uint8_t)(summed && inner ? bit_count(terms) : 0);
		b->one[row] =
			rows + (size_t)(target == TO_BUFFER ? bit_count(mask & bits_below(position))
							    : position) *
				       k->row_bytes;
	}
	coop_sync();
	coop_for (p, k->flags & FERRY_GRADS ? s.n * topk * topk : 0)
		if (b->one[p / topk])
			((float *)(b->one[p / topk] + k->tail_at))[p % topk] =
				slot_grad(k, d, s.offset + p / topk / topk, p % topk);
	rows_sum(b, flow_of(k, s.n * topk, 1, FROM_CALLER));
}

/* One thread: the weight of a slot's row that has come home. Its token is the chunk's i-th. */
DEV_INLINE float part_weight(const struct kernel_args *k, struct shmem *d, uint32_t token,
			     uint32_t i, uint32_t slot)
{
	/* The row's own has come with it, as a gradient does. */
	if (IN_FULL(k->flags & FERRY_ROW_WEIGHTS))
		return slot_grad(k, d, i, slot);
	if (k->weights)
		return given_weight(k, token, slot);
	return k->route.picks[(size_t)token * k->route.topk + slot].weight;
}

/* As terms_order() at home, where every slot is a term: one weighted sum, which is rounded once. */
DEV_NOINLINE void terms_order_apart(const struct kernel_args *k, struct shmem *d, struct slice s)
{
	struct batch *b = &d->rows.batch;
	uint32_t topk = k->route.topk;

	coop_for (p, s.n * topk) {
		uint32_t n = p / topk, slot = p % topk, i = s.offset + n;
		uint32_t own = d->rows.own_slots[i], slots = own | d->rows.last_slots[i];
		uint32_t at = n * (topk + BIASES) + k->biases + bit_count(slots & bits_below(slot));
		struct cell cell = d->rows.cell[i * topk + slot];

		if (!slot) {
			b->count[n] = k->biases + bit_count(slots);
			b->inner_first[n] = 0;
			b->inner_count[n] = (uint8_t)(k->flags & FERRY_WEIGHTED ? b->count[n] : 0);
		}
		if (!(slots >> slot & 1))
			continue;
		if (own >> slot & 1) {
			b->many[at] = k->in.rows + cell.row * k->in.row_step;
		} else {
			b->many[at] = slot_parts(d)[i * topk + slot];
			cell.weight = part_weight(k, d, s.token + n, i, slot);
		}
		b->weight[at] = k->flags & FERRY_WEIGHTED ? cell.weight : 1;
	}
}

/* Adds up, or forwards, the terms that were noted for a slice. `rows` is the slot's first. */
DEV_INLINE void terms_deliver(const struct coop *c, struct slice s, enum target target, char *rows)
{
	const struct kernel_args *k = c->call;

	if (k->forwards && target != TO_HOME) {
		terms_forward(k, c->shmem, s, target, rows);
		return;
	}
	if (k->apart)
		terms_order_apart(k, c->shmem, s);
	else
		terms_order(c, s, target == TO_HOME ? k->biases : 0);
	terms_sum(c, s, target, rows);
}

#endif
