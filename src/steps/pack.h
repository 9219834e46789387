/* SPDX-License-Identifier: MIT */
/* Pack: reads each own token once, and writes it once for each node that wants it. */
#ifndef FERRY_STEPS_PACK_H
#define FERRY_STEPS_PACK_H

#include "steps/count.h"
#include "steps/stream.h"

enum {
	SCALES_IN_FLIGHT = 4
};

STEP uint32_t scale_load(const char *at, uint32_t bytes)
{
	return bytes == 4 ? *(const uint32_t *)at
			  : (bytes == 2 ? *(const uint16_t *)at : *(const uint8_t *)at);
}

STEP void scale_store(char *at, uint32_t bytes, uint32_t scale)
{
	if (bytes == 4)
		*(uint32_t *)at = scale;
	else if (bytes == 2)
		*(uint16_t *)at = (uint16_t)scale;
	else
		*(uint8_t *)at = (uint8_t)scale;
}

/* `at_once` is a constant at each call: how many loads a lane issues before it stores. */
STEP void scales_move_by(const struct batch *b, uint32_t n, uint32_t count, uint32_t bytes,
			 uint64_t from_step, uint64_t to_step, uint32_t at_once)
{
	ROLLED
	for (uint32_t base = lane(); base < n * count; base += LANES * at_once) {
		uint32_t scale[SCALES_IN_FLIGHT] = {0};

		UNROLL
		for (uint32_t u = 0; u < at_once; u++) {
			uint32_t p = base + u * LANES, i = p / count;

			if (i < n && b->count[i])
				scale[u] =
					scale_load(b->one_scales[i] + p % count * from_step, bytes);
		}
		UNROLL
		for (uint32_t u = 0; u < at_once; u++) {
			uint32_t p = base + u * LANES, i = p / count;

			each_in (j, 0, i < n ? b->count[i] : 0)
				scale_store(b->many_scales[i * b->width + j] + p % count * to_step,
					    bytes, scale[u]);
		}
	}
}

/* Copies the scales of a batch's n rows, between arrays with the given column steps. */
STEP void scales_move(const struct call *k, const struct batch *b, uint32_t n, uint64_t from_step,
		      uint64_t to_step)
{
	if (k->scale_bytes == 4 && n * k->scale_count > LANES)
		scales_move_by(b, n, k->scale_count, 4, from_step, to_step, SCALES_IN_FLIGHT);
	else
		scales_move_by(b, n, k->scale_count, k->scale_bytes, from_step, to_step, 1);
}

/* A row's seats follow its payload, and its weights follow those. */
STEP uint64_t *row_seats(const struct call *k, char *row)
{
	return (uint64_t *)(row + k->tail_at);
}

STEP float *row_weights(const struct call *k, char *row)
{
	return (float *)(row_seats(k, row) + k->route.topk);
}

/* Lists each token's places in the outboxes. A chunk holds only the tokens that its node wants. */
STEP void pack_places(const struct crew *c, uint32_t chunk, struct slice s)
{
	const struct call *k = c->call;
	struct batch *b = &c->desk->rows.batch;
	uint32_t slot = chunk % k->slots;

	each_lane (p, s.n * k->view.nodes) {
		uint32_t i = p % s.n, node = p / s.n, at = s.offset + i;
		uint32_t mask = chunk_mask(k, chunk, node);
		char *box = node_box(k, node, OUTBOX);

		if (!at)
			*(uint32_t *)(box + slot_at(k, slot)) = mask;
		if (mask >> at & 1) {
			uint32_t j = i * b->width + lanes_add(&b->count[i], 1);

			b->many[j] = box + row_at(k, slot, bit_count(mask & bits_below(at)));
			b->many_scales[j] = b->many[j] + k->scales_at;
		}
	}
}

/* Finds each slot's weight, and its seat among all of this rank's tokens. */
STEP void pack_seats(const struct crew *c, struct slice s)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	uint32_t tile = s.token / r->tile_tokens;

	each_lane (p, s.n * r->topk) {
		size_t at = (size_t)s.token * r->topk + p;
		struct pick pick = r->picks[at];

		if (k->weights)
			r->picks[at].weight = pick.weight = k->weights[at];
		if (pick.rank != NOBODY) {
			uint32_t bin = k->view.ranks + (uint32_t)(pick.seat & SEAT_NONE);

			pick.seat += (uint64_t)tally_of(k, pick.rank, tile) << SEAT_RANK_SHIFT;
			pick.seat += (uint64_t)tally_of(k, bin, tile) << SEAT_EXPERT_SHIFT;
		}
		c->desk->rows.seat[p] = pick.seat;
		c->desk->rows.batch.weight[p] = pick.weight;
	}
}

STEP void pack_rows(const struct crew *c, uint32_t n)
{
	const struct call *k = c->call;
	const struct batch *b = &c->desk->rows.batch;
	uint32_t topk = k->route.topk;

	each_lane (p, n * topk) {
		each_in (j, 0, b->count[p / topk]) {
			char *row = b->many[p / topk * b->width + j];

			row_seats(k, row)[p % topk] = c->desk->rows.seat[p];
			row_weights(k, row)[p % topk] = b->weight[p];
		}
	}
	if (k->shape[SHAPE_FORMAT] >= FERRY_FP8) {
		rows_quantise(b, n, k->shape[SHAPE_HIDDEN], k->shape[SHAPE_FORMAT], k->aligned);
	} else {
		scales_move(k, b, n, k->in.scale_column_step, k->scale_bytes);
		rows_move(b, n, k->payload_bytes, k->aligned);
	}
}

STEP bool pack(struct crew *c, uint32_t chunk, uint32_t part)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	struct batch *b = &c->desk->rows.batch;
	struct slice s = slice_of(k, chunk, part, k->send_parts, k->route.tokens);
	uint32_t slot = chunk % k->slots;

	if (!await_room(c, chunk) || !await_counts(c))
		return false;
	if (!lane())
		b->width = k->route.topk;
	each_lane (i, s.n) {
		b->count[i] = 0;
		b->one[i] = k->in.rows + (s.token + i) * k->in.row_step;
		b->one_scales[i] = k->in.scales + (s.token + i) * k->in.scale_row_step;
	}
	crew_sync();
	pack_seats(c, s);
	pack_places(c, chunk, s);
	crew_sync();
	pack_rows(c, s.n);
	if (!crew_finishes(&c->channel->parts[slot], k->send_parts))
		return true;
	/* An empty chunk is sent too: the receiver cannot know that it is empty. */
	each_lane (node, v->nodes)
		if (node != v->node)
			post(k, v->node_at[node].link, slot, stamp_of(c, chunk), slot_at(k, slot),
			     CHUNK_HEAD_BYTES +
				     bit_count(chunk_mask(k, chunk, node)) * k->row_bytes);
	announce(k, v->rank, slot, stamp_of(c, chunk));
	return true;
}

#endif
