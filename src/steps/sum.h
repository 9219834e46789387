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
	first = token_search(r->entry_tokens + base, n - MIN(n, sent - token), MIN(n, token),
			     token);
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
	ROLLED
	for (; slots; slots &= slots - 1)
		slot_parts(d)[i * c->call->route.topk + lowest_bit(slots)] = part;
}

/* Whether own rows need a sum of their own. Slots that share a row add it once, unless weighted. */
STEP bool own_are_inner(const struct call *k, uint32_t own)
{
	return k->flags & FERRY_WEIGHTED || (k->route.per_expert && bit_count(own) > 1);
}

/*
 * Makes each token of a slice a row of the batch, with its terms in order: biases at home, then
 * parts by their last slots. Own rows stand together, where the last of them belongs.
 */
STEP void terms_order(const struct crew *c, struct slice s, bool home)
{
	const struct call *k = c->call;
	struct desk *d = c->desk;
	struct batch *b = &d->rows.batch;
	uint32_t topk = k->route.topk, biases = home ? k->biases : 0;

	each_lane (p, s.n * b->width) {
		uint32_t n = p / b->width, slot = p % b->width, i = s.offset + n, at;
		uint32_t own = d->rows.own_slots[i], parts = d->rows.last_slots[i];
		uint32_t own_last = own ? highest_bit(own) : 0, own_at;
		bool inner = own_are_inner(k, own);
		const char *row;
		float weight = 1;

		own = inner ? own : own & 1U << own_last;
		own_at = biases + bit_count(parts & bits_below(own_last));
		if (!slot) {
			b->count[n] = biases + bit_count(parts | own);
			b->inner_first[n] = (uint8_t)own_at;
			b->inner_count[n] = (uint8_t)(inner ? bit_count(own) : 0);
		}
		if (slot >= topk ? slot - topk >= biases : !((parts | own) >> slot & 1))
			continue;
		if (slot >= topk) {
			at = slot - topk;
			row = k->bias[at] + (size_t)(s.token + n) * k->payload_bytes;
		} else if (own >> slot & 1) {
			struct cell cell = d->rows.cell[i * topk + slot];

			at = own_at + bit_count(own & bits_below(slot));
			row = k->in.rows + cell.row * k->in.row_step;
			weight = k->flags & FERRY_WEIGHTED ? cell.weight : 1;
		} else {
			at = biases +
			     bit_count((parts & bits_below(slot)) | (slot > own_last ? own : 0));
			row = slot_parts(d)[i * topk + slot];
		}
		b->many[n * b->width + at] = (char *)row;
		b->weight[n * b->width + at] = weight;
	}
}

/* One lane: a slot's gradient, from the rank that holds its expert or as the sum of all ranks'. */
RARE float slot_grad(const struct call *k, struct desk *d, uint32_t i, uint32_t slot)
{
	uint32_t topk = k->route.topk, own = d->rows.own_slots[i];
	char *const *parts = slot_parts(d) + (size_t)i * topk;
	bool summed = k->flags & FERRY_SUM_GRADS;
	float grad = 0;

	if (summed ? own : own >> slot & 1) {
		size_t row = (size_t)d->rows.cell[i * topk + (summed ? lowest_bit(own) : slot)].row;

		grad = k->grads[k->route.per_expert ? row : row * topk + slot];
	} else if (!summed && parts[slot]) {
		grad = ((const float *)(parts[slot] + k->tail_at))[slot];
	}
	ROLLED
	for (uint32_t lasts = summed ? d->rows.last_slots[i] : 0; lasts; lasts &= lasts - 1)
		grad += ((const float *)(parts[lowest_bit(lasts)] + k->tail_at))[slot];
	return grad;
}

/* Gradients follow their row. */
STEP void grads_move(const struct crew *c, struct slice s, bool home)
{
	const struct call *k = c->call;
	struct desk *d = c->desk;
	uint32_t topk = k->route.topk;

	each_lane (p, s.n * topk) {
		uint32_t n = p / topk, slot = p % topk;
		float grad = slot_grad(k, d, s.offset + n, slot);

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

/* Adds up a slice's ordered terms. `rows` is the slot's first, unless at home. */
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
	}
	crew_sync();
	if (k->flags & FERRY_GRADS)
		grads_move(c, s, target == TO_HOME);
	rows_sum(b, s.n, k->payload_bytes, k->aligned);
}

#endif
