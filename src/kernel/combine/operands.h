/* SPDX-License-Identifier: MIT */
/*
 * The terms of a combine's sums. At each level a token's sum is made of this rank's own rows and of
 * parts that others have summed. This file finds the former and puts both in order.
 */
#ifndef FERRY_KERNEL_COMBINE_OPERANDS_H
#define FERRY_KERNEL_COMBINE_OPERANDS_H

#include "kernel/header.h"

enum {
	SPARE_ENTRIES = 8 /* cheaper to look at than to rule out */
};

/* For each slot of a chunk, the part that covers it. A sum has no scales, so it borrows theirs. */
DEV_INLINE char **slot_parts(struct shmem *d)
{
	return d->rows.batch.many_scales;
}

/* A barrier must follow. */
DEV_INLINE void terms_reset(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	struct shmem *d = c->shmem;

	coop_for (i, k->chunk_tokens)
		d->rows.own_slots[i] = d->rows.dropped_slots[i] = d->rows.last_slots[i] = 0;
	if (!tid())
		d->mask = 0;
	coop_for (p, k->flags & FERRY_GRADS ? k->chunk_tokens * k->route.topk : 0)
		slot_parts(d)[p] = NULL;
}

DEV_INLINE struct source source_of(const struct route *r, uint32_t rank)
{
	struct source from = {rank, r->source_tokens[rank], r->before[(size_t)rank * r->columns.n],
			      r->counts[(size_t)rank * r->columns.n]};

	return from;
}

/*
 * Narrows a source's entries down to a few more than those of the chunk at `token`. No more entries
 * come before the chunk than tokens do, nor after it. Between those bounds each thread tries one.
 */
DEV_INLINE struct source entries_search(const struct kernel_args *k, struct source from,
					uint32_t token)
{
	const uint32_t *tokens = k->route.entry_tokens + from.first;
	uint32_t low = from.entries - MIN(from.entries, from.sent - token),
		 high = MIN(from.entries, token);

	while (high - low > SPARE_ENTRIES) {
		uint32_t step = ((high - low) >> highest_bit(COOP_THREADS + 1)) + 1;
		uint32_t at = low + (tid() + 1) * step - 1;

		low += coop_count(at < high && tokens[at] < token) * step;
		high = MIN(high, low + step - 1);
	}
	from.first += low;
	from.entries = MIN(from.entries, high + k->chunk_tokens) - low;
	return from;
}

/* One thread: what the caller gives for a slot of a received row, be that a gradient or a weight.
 */
DEV_INLINE float row_value(const struct kernel_args *k, size_t row, uint32_t slot)
{
	const struct route *r = &k->route;
	uint32_t column =
		IN_FULL(r->columns_of) ? r->columns_of[row * r->topk + slot] % r->topk : slot;

	return k->grads[r->per_expert ? row : row * r->topk + column];
}

/* Looks up this rank's rows of a slice's chunk, and keeps new weights. A barrier must follow. */
DEV_INLINE void terms_own(const struct coop *c, struct source from, struct slice s)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	const bool reweighs = k->header_weights || k->weights;
	struct shmem *d = c->shmem;
	uint32_t token = s.token - s.offset, n = MIN(from.sent - token, k->chunk_tokens);

	if (r->direct) {
		from.first = from.rank * r->direct + token;
		from.entries = n;
	} else {
		from = entries_search(k, from, token);
	}
	coop_for (p, from.entries * r->topk) {
		struct split at = split(p, r->by_topk);
		struct cell *kept = &r->cells[(size_t)from.first * r->topk + p], cell;
		uint32_t i = r->direct ? at.whole : r->entry_tokens[from.first + at.whole] - token;
		bool beyond;

		cell.row = kept->row;
		cell.weight = reweighs ? late_weight(k, from.rank, token + MIN(i, n - 1), at.rest)
				       : kept->weight;
		if (i >= n || (uint32_t)cell.row >= route_limit(r))
			continue;
		if (reweighs && i - s.offset < s.n)
			kept->weight = cell.weight;
		beyond = IN_FULL((uint32_t)cell.row >= r->rows);
		if (IN_FULL(k->flags & FERRY_ROW_WEIGHTS) && !beyond)
			cell.weight = row_value(k, (size_t)cell.row, at.rest);
		if (beyond || (bits_of(cell.weight) == WEIGHT_DROPPED && k->flags & FERRY_WEIGHTED))
			coop_atomic_or(&d->rows.dropped_slots[i], 1U << at.rest);
		d->rows.cell[i * r->topk + at.rest] = cell;
		if (!coop_atomic_or(&d->rows.own_slots[i], 1U << at.rest))
			coop_atomic_or(&d->mask, 1U << i);
	}
}

/* One thread: notes a part of the chunk's token i, which covers `slots`. */
DEV_INLINE void terms_part(const struct coop *c, uint32_t i, uint32_t slots, char *part)
{
	struct shmem *d = c->shmem;

	if (!coop_atomic_or(&d->rows.last_slots[i], 1U << highest_bit(slots)))
		coop_atomic_or(&d->mask, 1U << i);
	ROLLED
	for (; slots; slots &= slots - 1)
		slot_parts(d)[i * c->call->route.topk + lowest_bit(slots)] = part;
}

/* One thread: a token's slots that have a row here. One without any still sends a sum, of nothing.
 */
DEV_INLINE uint32_t own_rows(const struct shmem *d, uint32_t i)
{
	return d->rows.own_slots[i] & ~d->rows.dropped_slots[i];
}

/* Whether own rows need a sum of their own. Slots that share a row add it once, unless weighted. */
DEV_INLINE bool own_are_inner(const struct kernel_args *k, uint32_t own)
{
	return k->flags & FERRY_WEIGHTED || (k->route.per_expert && bit_count(own) > 1);
}

/*
 * Makes each token of a slice a row of the batch, with its terms in order: `biases`, then parts by
 * their last slots. Own rows stand together, where the last of them belongs.
 */
DEV_INLINE void terms_order(const struct coop *c, struct slice s, uint32_t biases)
{
	const struct kernel_args *k = c->call;
	struct shmem *d = c->shmem;
	struct batch *b = &d->rows.batch;
	uint32_t topk = k->route.topk;

	coop_for (p, s.n * topk) {
		uint32_t n = split(p, k->route.by_topk).whole, slot = p - n * topk,
			 i = s.offset + n;
		uint32_t own = own_rows(d, i), parts = d->rows.last_slots[i];
		struct cell cell = d->rows.cell[i * topk + slot];
		char *part = slot_parts(d)[i * topk + slot];
		uint32_t own_last = highest_bit(own | 1), own_at, at;
		bool inner = own_are_inner(k, own), mine;

		own = inner ? own : own & 1U << own_last;
		own_at = biases + bit_count(parts & bits_below(own_last));
		if (!slot) {
			b->count[n] = biases + bit_count(parts | own);
			b->inner_first[n] = (uint8_t)own_at;
			b->inner_count[n] = (uint8_t)(inner ? bit_count(own) : 0);
		}
		if (!((parts | own) >> slot & 1))
			continue;
		mine = own >> slot & 1;
		at = mine ? own_at + bit_count(own & bits_below(slot))
			  : biases + bit_count((parts & bits_below(slot)) |
					       (slot > own_last ? own : 0));
		at += n * (topk + BIASES);
		b->many[at] = mine ? k->in.rows + cell.row * k->in.row_step : part;
		b->weight[at] = mine && k->flags & FERRY_WEIGHTED ? cell.weight : 1;
	}
}

/* One thread: a slot's gradient, from the rank that holds its expert or as the sum of all ranks'.
 */
DEV_NOINLINE float slot_grad(const struct kernel_args *k, struct shmem *d, uint32_t i,
			     uint32_t slot)
{
	uint32_t topk = k->route.topk, own = own_rows(d, i);
	char *const *parts = slot_parts(d) + (size_t)i * topk;
	bool summed = k->flags & FERRY_SUM_GRADS;
	float grad = 0;

	if (summed ? own : own >> slot & 1) {
		size_t row = (size_t)d->rows.cell[i * topk + (summed ? lowest_bit(own) : slot)].row;

		grad = row_value(k, row, slot);
	} else if (!summed && parts[slot]) {
		grad = ((const float *)(parts[slot] + k->tail_at))[slot];
	}
	ROLLED
	for (uint32_t lasts = summed ? d->rows.last_slots[i] : 0; lasts; lasts &= lasts - 1)
		grad += ((const float *)(parts[lowest_bit(lasts)] + k->tail_at))[slot];
	return grad;
}

/* Gradients follow their row. */
DEV_INLINE void grads_move(const struct coop *c, struct slice s, bool home)
{
	const struct kernel_args *k = c->call;
	struct shmem *d = c->shmem;
	uint32_t topk = k->route.topk;

	coop_for (p, s.n * topk) {
		uint32_t n = split(p, k->route.by_topk).whole, slot = p - n * topk;
		float grad = slot_grad(k, d, s.offset + n, slot);

		if (home)
			k->out_weights[(size_t)s.token * topk + p] = grad;
		else if (d->rows.batch.one[n])
			((float *)(d->rows.batch.one[n] + k->tail_at))[slot] = grad;
	}
}

/* Where a slice's sums go. */
enum target {
	TO_STAGE,  /* a staging slot: each token in its own place */
	TO_BUFFER, /* a stream's slot: packed */
	TO_HOME,   /* the caller's output */
};

/* Adds up a slice's ordered terms. `rows` is the slot's first, unless at home. */
DEV_INLINE void terms_sum(const struct coop *c, struct slice s, enum target target, char *rows)
{
	const struct kernel_args *k = c->call;
	struct batch *b = &c->shmem->rows.batch;
	uint32_t width = k->route.topk + BIASES;

	coop_for_from_last (n, s.n) {
		uint32_t i = s.offset + n, mask = c->shmem->mask;
		uint32_t row = target == TO_BUFFER ? bit_count(mask & bits_below(i)) : i;

		if (target == TO_HOME)
			b->one[n] = k->out.rows + (s.token + n) * k->out.row_step;
		else
			b->one[n] = mask >> i & 1 ? rows + (size_t)row * k->row_bytes : NULL;
		thread_for (nth, 0, target == TO_HOME ? k->biases : 0) {
			b->many[n * width + nth] =
				(char *)k->bias[nth] + (size_t)(s.token + n) * k->payload_bytes;
			b->weight[n * width + nth] = 1;
		}
	}
	coop_sync();
	if (k->flags & FERRY_GRADS && !IN_FULL(k->flags & FERRY_ROW_WEIGHTS))
		grads_move(c, s, target == TO_HOME);
	rows_sum(b, flow_of(k, s.n, width, FROM_CALLER | (target == TO_HOME ? TO_CALLER : 0)));
}

#endif
