/* SPDX-License-Identifier: MIT */
/* Chooses a call's chunks, on which all ranks agree, and its parts, which are each rank's own. */
#include "core/error.h"
#include "core/group.h"
#include <inttypes.h>

enum {
	CHUNK_BYTES = 160 << 10,      /* the most that a write should carry, on average */
	WANTED_SLOTS = MAX_SLOTS / 2, /* with fewer, crews run into each other */
	FEWEST_SLOTS = 2 * ROUNDS,
	SECTOR_BYTES = 32,
};

static uint64_t slot_bytes(uint64_t row_bytes, uint32_t tokens)
{
	return CHUNK_HEAD_BYTES + ROUND_UP(MAX(row_bytes * tokens, MIN_WRITE_BYTES), LINE_BYTES);
}

/* The share of tokens that go to a given node, if experts are chosen evenly. */
static double node_share(uint32_t nodes, uint32_t topk)
{
	double missed = 1;

	while (topk--)
		missed *= 1 - 1.0 / nodes;
	return 1 - missed;
}

int geometry_cut(const struct ferry_group *g, struct call *k, uint64_t payload_bytes)
{
	uint64_t topk = k->route.topk, box = g->view.far_layout.box_bytes;
	uint64_t counts = (uint64_t)g->nodes.most_locals * header_columns(&k->route);
	uint64_t header = ROUND_UP(sizeof(struct header) + 4 * counts, MIN_WRITE_BYTES);
	uint64_t tail = ROUND_UP(payload_bytes, 16), scales, row, needed, wanted;
	uint32_t tokens = route_span(k->route.topk), each = k->forwards ? k->route.topk : 1;
	double share =
		k->apart ? (double)topk / g->view.nodes : node_share(g->view.nodes, k->route.topk);

	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		scales = tail + (k->flags & FERRY_GRADS ? topk * sizeof(float) : 0);
	else
		scales = tail + topk * (sizeof(uint64_t) + sizeof(float));
	row = ROUND_UP(scales + (uint64_t)k->scale_count * k->scale_bytes, SECTOR_BYTES);
	needed = header + ROUNDS * slot_bytes(row, each);
	if (needed > box)
		return error_set(EMSGSIZE,
				 "rows of %" PRIu64 " bytes and %u experts need %" PRIu64
				 " bytes a stream, and this window has %" PRIu64
				 ": FERRY_WINDOW_BYTES raises that, up to a limit of 16 MiB",
				 payload_bytes * each, k->route.experts, needed, box);
	/* Without a wire, large chunks only save fences. With one, small chunks only add writes. */
	wanted = g->view.nodes > 1 ? FEWEST_SLOTS : WANTED_SLOTS;
	while (tokens > 1 && (tokens * each > MAX_SPAN ||
			      (g->view.nodes > 1 && share * (double)(row * tokens) > CHUNK_BYTES) ||
			      header + wanted * slot_bytes(row, tokens * each) > box))
		tokens /= 2;
	k->payload_bytes = (uint32_t)payload_bytes;
	k->tail_at = (uint32_t)tail;
	k->scales_at = (uint32_t)scales;
	k->row_bytes = (uint32_t)row;
	k->header_bytes = (uint32_t)header;
	k->chunk_tokens = tokens;
	k->positions = each;
	k->slot_bytes = (uint32_t)slot_bytes(row, tokens * each);
	k->round_chunks = (uint32_t)MIN((box - header) / k->slot_bytes, MAX_SLOTS) / ROUNDS;
	k->slots = k->round_chunks * ROUNDS;
	return 0;
}

/* Cuts chunks finer until `items` uncut ones would about fill the crews. */
static uint32_t parts_for(const struct call *k, uint64_t items)
{
	uint32_t parts = 1;

	while (parts < k->chunk_tokens && 2 * items * parts <= k->crews)
		parts *= 2;
	return parts;
}

void geometry_spread(const struct ferry_group *g, struct call *k, uint32_t sms)
{
	const struct view *v = &g->view;
	uint32_t crews = 1, tokens = k->route.tokens ? k->route.tokens : k->shape[SHAPE_MAX_TOKENS];
	/* A rank that cannot tell how much is coming prepares for much. */
	uint64_t all = tokens ? DIV_UP(tokens, k->chunk_tokens) : UINT32_MAX;
	uint64_t chunks = MIN(all, k->slots / 2); /* in hand at once */

	k->sms = sms ? MIN(sms, g->sms) : g->sms;
	if (!k->moves)
		k->sms = MIN(k->sms, k->route.tiles + 1);
	/* Wide crews end a few items soonest. Narrow ones overlap the waits of many. */
	while (crews < g->device->crews_per_sm && (uint64_t)k->sms * crews < 4 * chunks * v->ranks)
		crews *= 2;
	k->crews = k->sms * crews;
	if (k->shape[SHAPE_KIND] != CALL_COMBINE) {
		k->send_parts = parts_for(k, chunks);
		k->recv_parts = parts_for(k, chunks * v->ranks);
		k->fills = k->out_ids || k->flags & FERRY_ZERO_PAD
				   ? MIN(k->route.sections + 1, k->crews)
				   : 0;
		return;
	}
	/* A small call ends with its node sums, which must then fill the crews by themselves. */
	k->send_parts = parts_for(k, MIN(all * v->turns, (uint64_t)k->slots / 2 * v->locals));
	k->recv_parts = parts_for(k, chunks);
	/*
	 * A node's sum trails its stages by the turns that the crews have in hand, so that it
	 * seldom waits. It must stay within the staging ring, and ahead of the sum at home.
	 */
	k->lag = v->locals > 1 ? DIV_UP(k->crews, v->locals * k->send_parts) : 0;
	k->lag = (uint32_t)MIN(MIN(k->lag, chunks * v->turns),
			       k->slots / (v->nodes > 1 ? ROUNDS : 2));
}
