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
	WEIGHT_BYTES = 32 << 10, /* the most in a header: one crew copies them */
	CACHE_BYTES = 16 << 20,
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

static uint64_t weight_bytes(const struct call *k)
{
	return sizeof(float) * k->shape[SHAPE_MAX_TOKENS] * k->route.topk;
}

/* They may take a little of a box that has room to spare for the longest slots. */
bool geometry_fit_weights(const struct ferry_group *g, struct call *k, uint64_t payload_bytes)
{
	uint64_t box = g->view.far_layout.box_bytes;

	k->shape[SHAPE_WEIGHTS] = weight_bytes(k) && weight_bytes(k) <= MIN(box / 16, WEIGHT_BYTES) &&
				  FEWEST_SLOTS * payload_bytes * k->route.topk <= box;
	return k->shape[SHAPE_WEIGHTS];
}

int geometry_cut(const struct ferry_group *g, struct call *k, uint64_t payload_bytes)
{
	uint64_t topk = k->route.topk, box = g->view.far_layout.box_bytes;
	uint64_t body = k->shape[SHAPE_WEIGHTS] ? weight_bytes(k) : sizeof(uint32_t) * g->nodes.most_locals * k->route.header_columns.n;
	uint64_t header = ROUND_UP(sizeof(struct header) + body, MIN_WRITE_BYTES);
	uint64_t tail = ROUND_UP(payload_bytes, 16), scales, row, needed, wanted;
	uint32_t tokens = route_span(k->route.topk), each = k->forwards ? k->route.topk : 1;
	double share =
		k->apart ? (double)topk / g->view.nodes : node_share(g->view.nodes, k->route.topk);

	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		scales = tail + (k->flags & FERRY_GRADS ? topk * sizeof(float) : 0);
	else
		scales = tail + topk * (sizeof(uint64_t) + sizeof(float));
	row = scales + (uint64_t)k->scale_count * k->scale_bytes;
	/* Whole cache lines are quicker, but padding must not go on a wire. */
	row = g->view.nodes == 1 && payload_bytes > MIN_WRITE_BYTES ? ROUND_UP(row, LINE_BYTES) : ROUND_UP(row, SECTOR_BYTES);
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
	k->round_chunks = divisor_of(MIN((box - header) / k->slot_bytes, MAX_SLOTS) / ROUNDS);
	k->slots = divisor_of(k->round_chunks.n * ROUNDS);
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

static void dispatch_spread(struct call *k, uint64_t chunks)
{
	const struct view *v = &k->view;
	uint32_t packs = parts_for(k, chunks), pulls = parts_for(k, chunks * v->ranks);
	uint32_t items = v->landed + v->ranks * pulls;

	k->send_parts = divisor_of(packs);
	k->recv_parts = divisor_of(pulls);
	k->chunk_items[0] = divisor_of(items);
	k->chunk_items[1] =
		divisor_of(items + 1 + (k->route.tokens > k->slots.n * k->chunk_tokens ? packs : 0));
	k->plans_first = k->crews >= 4 * (v->landed + 1);
	k->fills = k->out_ids || k->flags & FERRY_ZERO_PAD ? MIN(k->route.sections + 1, k->crews) : 0;
}

static void combine_spread(struct call *k, uint64_t chunks)
{
	const struct view *v = &k->view;
	uint64_t turns = chunks * v->turns;
	uint32_t stages = parts_for(k, turns * MAX(v->locals - 1, 1)), sums = parts_for(k, turns);
	uint32_t homes = parts_for(k, chunks);

	/* A node's sum reads a row from most of its ranks, and a stage reads one. */
	while (sums < k->chunk_tokens && 2 * sums <= stages * v->locals / 2)
		sums *= 2;
	k->send_parts = divisor_of(stages);
	k->sum_parts = divisor_of(sums);
	k->recv_parts = k->chunk_items[0] = divisor_of(homes);
	k->turns = divisor_of(v->turns);
	k->turn_stages = divisor_of((v->locals - 1) * stages);
	k->turn_items = divisor_of(k->turn_stages.n + sums);
	k->chunk_items[1] = divisor_of(homes + 1 + v->turns * k->turn_items.n);
	/*
	 * A node's sum trails its stages by the turns that the crews have in hand, so that it
	 * seldom waits. It must stay within the staging ring, and ahead of the sum at home.
	 */
	k->lag = v->locals > 1 ? DIV_UP(k->crews, k->turn_items.n) : 0;
	k->lag = MIN(k->lag, k->slots.n / (v->nodes > 1 ? ROUNDS : 2));
}

void geometry_spread(const struct ferry_group *g, struct call *k, uint32_t sms)
{
	const struct view *v = &g->view;
	uint32_t crews = 1, tokens = k->route.tokens ? k->route.tokens : k->shape[SHAPE_MAX_TOKENS];
	/* A rank that cannot tell how much is coming prepares for much. */
	uint64_t all = tokens ? DIV_UP(tokens, k->chunk_tokens) : UINT32_MAX;
	uint64_t chunks = MIN(all, k->slots.n / 2); /* in hand at once */

	k->sms = sms ? MIN(sms, g->sms) : g->sms;
	if (!k->moves)
		k->sms = MIN(k->sms, k->route.tiles + 1);
	/* Wide crews end a few items soonest. Narrow ones overlap the waits of many. */
	while (crews < g->device->crews_per_sm && (uint64_t)k->sms * crews < (k->moves ? 4 * chunks * v->ranks : k->route.tiles))
		crews *= 2;
	k->crews = k->sms * crews;
	k->large = all * k->slot_bytes > CACHE_BYTES ? FROM_CALLER | TO_CALLER : 0;
	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		combine_spread(k, chunks);
	else
		dispatch_spread(k, chunks);
}
