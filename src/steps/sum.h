/* SPDX-License-Identifier: MIT */
/*
 * The terms of a combine's sums. At each level a token's sum is made of this rank's own rows and of
 * parts that others have summed. This file finds the former and puts both in order.
 */
#ifndef FERRY_STEPS_SUM_H
#define FERRY_STEPS_SUM_H

#include "steps/stream.h"

/* For each slot of a chunk, the part that covers it. A sum has no scales, so it borrows theirs. */
STEP char **slot_parts(struct desk *d)
{
	return d->rows.batch.many_scales;
}

STEP void terms_reset(const struct crew *c)
{
	struct desk *d = c->desk;

	each_lane (i, c->call->chunk_tokens)
		d->rows.own_slots[i] = d->rows.last_slots[i] = 0;
	each_lane (p, c->call->chunk_tokens * c->call->route.topk)
		slot_parts(d)[p] = NULL;
	if (!lane()) {
		d->mask = 0;
		d->rows.batch.width = c->call->route.topk + 2;
	}
	crew_sync();
}

/* The first of the sorted tokens[low..high) that is at least `token`. Each lane tries one. */
STEP uint32_t token_search(const uint32_t *tokens, uint32_t low, uint32_t high, uint32_t token)
{
	while (low < high) {
		uint32_t step = (high - low) / (LANES + 1) + 1, at = low + (lane() + 1) * step - 1;

		low += crew_count(at < high && tokens[at] < token) * step;
		high = MIN(high, low + step - 1);
	}
	return low;
}

/* Looks up this rank's rows for the tokens of a source's chunk. A barrier must follow. */
STEP void terms_own(const struct crew *c, uint32_t source, uint32_t chunk)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct desk *d = c->desk;
	uint32_t token = chunk * k->chunk_tokens, column = source * (1 + r->local_experts);
	uint32_t base = r->before[column], n = r->counts[column], sent = r->source_tokens[source];
	uint32_t first;

	if (token >= sent)
		return;
	/* No more entries come before the chunk than tokens do, and the same holds after it. */
	first = token_search(r->entry_tokens + base, n - MIN(n, sent - token), MIN(n, token), token);
	each_lane (p, MIN(n - first, k->chunk_tokens) * r->topk) {
		size_t entry = (size_t)base + first + p / r->topk;
		uint32_t i = r->entry_tokens[entry] - token, slot = p % r->topk;
		struct cell cell = r->cells[entry * r->topk + slot];

		if (i >= k->chunk_tokens || (uint32_t)cell.row >= r->rows)
			continue;
		/* A lone rank has no exchange to bring it late weights. */
		if (k->weights)
			r->cells[entry * r->topk + slot].weight = cell.weight =
				k->weights[(size_t)(token + i) * r->topk + slot];
		d->rows.cell[i * r->topk + slot] = cell;
		lanes_or(&d->rows.own_slots[i], 1U << slot);
		lanes_or(&d->mask, 1U << i);
	}
}

/* One lane: notes a part of the chunk's token i, which covers `slots`. */
STEP void terms_part(const struct crew *c, uint32_t i, uint32_t slots, char *part)
{
	struct desk *d = c->desk;

	lanes_or(&d->rows.last_slots[i], 1U << highest_bit(slots));
	lanes_or(&d->mask, 1U << i);
	for (; slots; slots &= slots - 1)
		slot_parts(d)[i * c->call->route.topk + lowest_bit(slots)] = part;
}

STEP uint32_t term_add(struct batch *b, uint32_t at, const char *row, float weight,
		       enum term_role role)
{
	b->many[at] = (char *)row;
	b->weight[at] = weight;
	b->role[at] = (uint8_t)role;
	return at + 1;
}

STEP uint32_t terms_add_own(const struct crew *c, uint32_t i, uint32_t at)
{
	const struct call *k = c->call;
	uint32_t slots = c->desk->rows.own_slots[i];
	bool weighted = k->flags & FERRY_WEIGHTED;
	/* Slots that share a row add it once, unless each has a weight to apply. */
	bool plain = !weighted && (!k->route.per_expert || bit_count(slots) == 1);

	while (slots) {
		struct cell cell = c->desk->rows.cell[i * k->route.topk + lowest_bit(slots)];

		slots = plain ? 0 : slots & (slots - 1);
		at = term_add(&c->desk->rows.batch, at, k->in.rows + cell.row * k->in.row_step,
			      weighted ? cell.weight : 1,
			      plain ? TERM_PLAIN : (slots ? TERM_INNER : TERM_CLOSE));
	}
	return at;
}

/* One lane: makes row n of the batch the sum for the slice's token n. Biases go first, at home. */
STEP void terms_order(const struct crew *c, struct slice s, uint32_t n, bool home)
{
	const struct call *k = c->call;
	struct desk *d = c->desk;
	struct batch *b = &d->rows.batch;
	uint32_t i = s.offset + n, at = n * b->width;
	uint32_t own = d->rows.own_slots[i], own_last = own ? 1U << highest_bit(own) : 0;

	for (uint32_t j = 0; home && j < 2; j++)
		if (k->bias[j])
			at = term_add(b, at, k->bias[j] + (size_t)(s.token + n) * k->payload_bytes, 1,
				      TERM_PLAIN);
	for (uint32_t lasts = d->rows.last_slots[i] | own_last; lasts; lasts &= lasts - 1) {
		uint32_t slot = lowest_bit(lasts);

		at = 1U << slot == own_last
			     ? terms_add_own(c, i, at)
			     : term_add(b, at, slot_parts(d)[i * k->route.topk + slot], 1, TERM_PLAIN);
	}
	b->count[n] = at - n * b->width;
}

/* Each slot's gradient comes from the rank that holds its expert, and follows the row. */
STEP void grads_move(const struct crew *c, struct slice s, bool home)
{
	const struct call *k = c->call;
	struct desk *d = c->desk;
	uint32_t topk = k->route.topk;

	each_lane (p, s.n * topk) {
		uint32_t n = p / topk, slot = p % topk, at = s.offset * topk + p;
		const char *part = slot_parts(d)[at];
		float grad = part ? ((const float *)(part + k->tail_at))[slot] : 0;

		if (d->rows.own_slots[s.offset + n] >> slot & 1) {
			size_t row = (size_t)d->rows.cell[at].row;

			grad = k->grads[k->route.per_expert ? row : row * topk + slot];
		}
		if (home)
			k->out_weights[(size_t)s.token * topk + p] = grad;
		else if (d->rows.batch.one[n])
			((float *)(d->rows.batch.one[n] + k->tail_at))[slot] = grad;
	}
}

/* Where a slice's sums go. */
enum target {
	TO_STAGE, /* a staging slot: each token in its own place */
	TO_BOX,	  /* a stream's slot: packed */
	TO_HOME,  /* the caller's output */
};

/* Adds up the terms that were noted for a slice. `rows` is the slot's first, unless at home. */
STEP void terms_sum(const struct crew *c, struct slice s, enum target target, char *rows)
{
	const struct call *k = c->call;
	struct batch *b = &c->desk->rows.batch;
	uint32_t mask = c->desk->mask;

	each_lane (n, s.n) {
		uint32_t i = s.offset + n;
		uint32_t row = target == TO_BOX ? bit_count(mask & bits_below(i)) : i;

		if (target == TO_HOME)
			b->one[n] = k->out.rows + (s.token + n) * k->out.row_step;
		else
			b->one[n] = mask >> i & 1 ? rows + (size_t)row * k->row_bytes : NULL;
		terms_order(c, s, n, target == TO_HOME);
	}
	crew_sync();
	if (k->flags & FERRY_GRADS)
		grads_move(c, s, target == TO_HOME);
	rows_sum(b, s.n, k->payload_bytes, k->aligned);
}

#endif
