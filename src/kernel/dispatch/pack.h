/* SPDX-License-Identifier: MIT */
/* Pack: reads each own token once, and writes it once for each node that wants it. */
#ifndef FERRY_KERNEL_DISPATCH_PACK_H
#define FERRY_KERNEL_DISPATCH_PACK_H

#include "kernel/dispatch/count.h"
#include "kernel/transport/credit.h"
#include "kernel/weights.h"

/* A row's seats follow its payload, and its weights follow those. */
DEV_INLINE uint64_t *row_seats(const struct kernel_args *k, char *row)
{
	return (uint64_t *)(row + k->tail_at);
}

DEV_INLINE float *row_weights(const struct kernel_args *k, char *row)
{
	return (float *)(row_seats(k, row) + k->route.topk);
}

/* Lists each token's places in the send buffers. A chunk holds only the tokens that its node wants.
 */
DEV_INLINE void pack_places(const struct coop *c, uint32_t chunk, struct slice s)
{
	const struct kernel_args *k = c->call;
	struct batch *b = &c->shmem->rows.batch;
	uint32_t slot = slot_of(k, chunk), shift = highest_bit(2 * MAX(s.n, 1U) - 1);

	coop_for_from_last (p, k->view.nodes << shift) {
		uint32_t i = p & bits_below(shift), node = p >> shift, at = s.offset + i, mask;
		char *buffer;

		if (i >= s.n || is_masked(&k->view, node))
			continue;
		mask = chunk_mask(k, chunk, node);
		buffer = node_buffer(k, node, SEND_BUFFER);
		if (!at)
			*(uint32_t *)(buffer + slot_at(k, slot)) = mask;
		if (mask >> at & 1) {
			uint32_t j = i * k->route.topk + coop_atomic_add(&b->count[i], 1);

			b->many[j] = buffer + row_at(k, slot, bit_count(mask & bits_below(at)));
			b->many_scales[j] = b->many[j] + k->scales_at;
		}
	}
}

/* Gives each copy of a token its slots' weights, and their seats among all the rank's tokens. */
DEV_INLINE void pack_seats(const struct coop *c, struct slice s)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	const struct batch *b = &c->shmem->rows.batch;
	uint32_t tile = split(s.token, r->tile_tokens).whole;

	coop_for_from_last (p, s.n * r->topk) {
		size_t at = (size_t)s.token * r->topk + p;
		struct split slot = split(p, r->by_topk);
		struct pick pick = r->picks[at];
		uint32_t token = s.token + slot.whole;

		if (k->weights) {
			pick.weight = IN_FULL(k->late_ids) ? own_weight(k, token, slot.rest)
							   : given_weight(k, token, slot.rest);
			r->picks[at].weight = pick.weight;
		}
		if (pick.rank != NOBODY) {
			uint32_t bin = k->view.ranks + (uint32_t)(pick.seat & SEAT_NONE);

			pick.seat += (uint64_t)tally_of(k, pick.rank, tile) << SEAT_RANK_SHIFT;
			pick.seat += (uint64_t)tally_of(k, bin, tile) << SEAT_EXPERT_SHIFT;
		}
		thread_for (j, p - slot.rest, p - slot.rest + b->count[slot.whole]) {
			row_seats(k, b->many[j])[slot.rest] = pick.seat;
			row_weights(k, b->many[j])[slot.rest] = pick.weight;
		}
	}
}

DEV_INLINE bool pack(struct coop *c, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	struct batch *b = &c->shmem->rows.batch;
	struct slice s = slice_of(k, chunk, part, k->send_parts, k->route.tokens);
	uint32_t slot = slot_of(k, chunk);

	coop_for (i, s.n) {
		b->count[i] = 0;
		b->one[i] = k->in.rows + (s.token + i) * k->in.row_step;
		b->one_scales[i] = k->in.scales + (s.token + i) * k->in.scale_row_step;
	}
	coop_sync();
	if (!await_room(c, chunk) || !await_counts(c))
		return false;
	pack_places(c, chunk, s);
	coop_sync();
	pack_seats(c, s);
	warp_converge();
	if (k->shape[SHAPE_FORMAT] >= FERRY_FP8)
		rows_quantise(b, flow_of(k, s.n, k->route.topk, FROM_CALLER),
			      k->shape[SHAPE_FORMAT]);
	else
		rows_move(b, flow_of(k, s.n, k->route.topk, FROM_CALLER),
			  scales_of(k, k->in.scale_column_step, k->scale_bytes));
	if (!coop_finishes(&channel_of(k)->parts[slot], k->send_parts.n))
		return true;
	/* An empty chunk is sent too: the receiver cannot know that it is empty. */
	coop_for_from_last (i, v->nodes - 1) {
		uint32_t node = after(v->node, i + 1, v->nodes);

		post(k, v->node_at[node].link, slot, seq_of(c, chunk), slot_at(k, slot),
		     CHUNK_HEAD_BYTES + bit_count(chunk_mask(k, chunk, node)) * k->row_bytes);
	}
	announce(k, v->rank, slot, seq_of(c, chunk));
	return true;
}

#endif
