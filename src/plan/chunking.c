/* SPDX-License-Identifier: MIT */
/* Chooses a call's chunks. They follow from its shape, so all ranks agree on them. */
#include "api/group.h"
#include "util/error.h"
#include <inttypes.h>

enum {
	CHUNK_BYTES = 160 << 10,	  /* the most that a write should carry, on average */
	WANTED_SLOTS = MAX_BUF_SLOTS / 4, /* with fewer, coops run into each other */
	TURN_ROWS = 128, /* the most that one node sum reads: they should still be cached */
	FEWEST_SLOTS = 2 * ROUNDS,
	WEIGHT_BYTES = 44 << 10, /* the most in a header: one coop copies them */
};

static uint64_t slot_bytes(uint64_t row_bytes, uint32_t tokens)
{
	return CHUNK_HEAD_BYTES + ROUND_UP(MAX(row_bytes * tokens, MIN_WRITE_BYTES), LINE_BYTES);
}

double chunking_share(uint32_t places, uint32_t topk)
{
	double missed = 1;

	while (topk--)
		missed *= 1 - 1.0 / places;
	return 1 - missed;
}

static uint64_t weight_bytes(const struct kernel_args *k)
{
	return sizeof(float) * k->shape[SHAPE_MAX_TOKENS] * k->route.topk;
}

/* They may take a little of a buffer that has room to spare for the rows of a token. */
bool chunking_fit_weights(const struct ferry_group *g, struct kernel_args *k, uint64_t token_bytes)
{
	uint64_t buffer = g->view.host_layout.buffer_bytes;

	k->header_weights = weight_bytes(k) && weight_bytes(k) <= MIN(buffer / 16, WEIGHT_BYTES) &&
			    FEWEST_SLOTS * token_bytes <= buffer;
	return k->header_weights;
}

static int buffer_refuse(const struct ferry_group *g, const struct kernel_args *k,
			 uint64_t row_bytes, uint64_t buffer_bytes)
{
	uint64_t budget = window_budget_for(g, buffer_bytes);

	error_text("rows of %" PRIu64 " bytes and %u experts need %" PRIu64 " bytes a stream",
		   row_bytes, k->route.experts, buffer_bytes);
	if (!budget)
		return error_set(EMSGSIZE, "%s, and in any window a stream has a limit of 16 MiB",
				 ferry_last_error());
	return error_set(
		EMSGSIZE,
		"%s, and this window has %u: set FERRY_WINDOW_BYTES to %" PRIu64 "M or more",
		ferry_last_error(), g->view.host_layout.buffer_bytes, DIV_UP(budget, 1 << 20));
}

bool chunking_fits_send_half(const struct kernel_args *k)
{
	uint32_t most = k->shape[SHAPE_MAX_TOKENS];

	if (k->shape[SHAPE_KIND] == CALL_COMBINE && k->view.nodes == 1)
		return true;
	return most && most <= k->slots.n * k->chunk_tokens;
}

int chunking_cut(const struct ferry_group *g, struct kernel_args *k, uint64_t payload_bytes)
{
	uint64_t topk = k->route.topk, buffer = g->view.host_layout.buffer_bytes;
	uint64_t body = k->header_weights ? weight_bytes(k)
					  : sizeof(uint32_t) * g->nodes.most_locals *
						    k->route.header_columns.n;
	uint64_t header = ROUND_UP(sizeof(struct header) + body, MIN_WRITE_BYTES);
	uint64_t tail = ROUND_UP(payload_bytes, 16), scales, row, needed, wanted;
	uint32_t tokens = route_span(k->route.topk), each = k->forwards ? k->route.topk : 1;
	double share = k->apart ? (double)topk / g->view.nodes
				: chunking_share(g->view.nodes, k->route.topk);

	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		scales = tail + (k->flags & FERRY_GRADS ? topk * sizeof(float) : 0);
	else
		scales = tail + topk * (sizeof(uint64_t) + sizeof(float));
	row = scales + (uint64_t)k->scale_count * k->scale_bytes;
	/* Whole cache lines are quicker, but padding must not go on a wire. */
	row = g->view.nodes == 1 && payload_bytes > MIN_WRITE_BYTES ? ROUND_UP(row, LINE_BYTES)
								    : ROUND_UP(row, SECTOR_BYTES);
	needed = header + ROUNDS * slot_bytes(row, each);
	if (needed > buffer)
		return buffer_refuse(g, k, payload_bytes * each, needed);
	while (k->shape[SHAPE_KIND] == CALL_COMBINE && tokens > 8 &&
	       tokens * g->nodes.most_locals > TURN_ROWS)
		tokens /= 2;
	/* Without a wire, large chunks only save fences. With one, small chunks only add writes. */
	wanted = g->view.nodes > 1 ? FEWEST_SLOTS : WANTED_SLOTS;
	while (tokens > 1 && (tokens * each > GROUP_TOKENS ||
			      (g->view.nodes > 1 && share * (double)(row * tokens) > CHUNK_BYTES) ||
			      header + wanted * slot_bytes(row, tokens * each) > buffer))
		tokens /= 2;
	k->payload_bytes = (uint32_t)payload_bytes;
	k->tail_at = (uint32_t)tail;
	k->scales_at = (uint32_t)scales;
	k->row_bytes = (uint32_t)row;
	k->header_bytes = (uint32_t)header;
	k->chunk_tokens = tokens;
	k->positions = each;
	k->slot_bytes = (uint32_t)slot_bytes(row, tokens * each);
	k->round_chunks =
		divisor_of(MIN((buffer - header) / k->slot_bytes, MAX_BUF_SLOTS) / ROUNDS);
	k->slots = divisor_of(k->round_chunks.n * ROUNDS);
	return 0;
}
