/* SPDX-License-Identifier: MIT */
#include "plan/chunking.h"
#include "plan/formats.h"
#include "proto/header.h"
#include "util/error.h"
#include <inttypes.h>

enum {
	CHUNK_BYTES = 160 << 10,	  /* the most that a write should carry, on average */
	WANTED_SLOTS = MAX_BUF_SLOTS / 4, /* with fewer, coops run into each other */
	FEWEST_SLOTS = 2 * ROUNDS,
	STEP_ROWS = 256, /* the most that one node sum reads: they should still be cached */
	FEWEST_STEP_TOKENS = 8,
	LASTING_TOKENS = 512, /* with more, it matters little how soon a first chunk leaves */
	SPARSE_NODES = 8,     /* from which a chunk's writes are many, and have few rows */
	STEP_SUMS = 64,	      /* the most node sums that a step of several sources should have */
	DIRECT_BYTES =
		128 << 10, /* of a rank's tokens: with more, node sums save more than they cost */
	HASTY_BYTES = 8 << 10,	 /* of a rank's rows, that take about as long as one more post */
	WEIGHT_BYTES = 44 << 10, /* the most in a header: one coop copies them */
};

double even_share(uint32_t places, uint32_t topk)
{
	double missed = 1;

	while (topk--)
		missed *= 1 - 1.0 / places;
	return 1 - missed;
}

static uint64_t weight_bytes(uint32_t max_tokens, uint32_t topk)
{
	return sizeof(float) * max_tokens * topk;
}

/* They may take a little of a buffer that has room to spare for the rows of a token. */
bool chunking_fits_weights(const struct window_plan *window, uint32_t max_tokens, uint32_t topk,
			   uint64_t token_bytes)
{
	uint64_t buffer = window->host.buffer_bytes;

	return max_tokens && weight_bytes(max_tokens, topk) <= MIN(buffer / 16, WEIGHT_BYTES) &&
	       FEWEST_SLOTS * token_bytes <= buffer;
}

bool chunking_fits_buffers(const struct chunk_layout *chunk, uint32_t max_tokens)
{
	return max_tokens && max_tokens <= chunk->buf_slots.n * chunk->tokens;
}

static uint32_t tail_bytes(const struct route *route, struct chunk_request request)
{
	if (!request.combines)
		return route->topk * (sizeof(uint64_t) + sizeof(float));
	return request.grads ? route->topk * sizeof(float) : 0;
}

struct row_layout chunking_fp8_row(const struct route *route, struct chunk_request request)
{
	struct row_layout row = {.payload_bytes = request.fp8_columns};

	if (!request.fp8_columns)
		return row;
	row.scale_count = format_scale_words(FERRY_FP8, request.fp8_columns);
	row.scale_bytes = sizeof(float);
	row.tail_at = ROUND_UP(request.fp8_columns, 16);
	row.scales_at = row.tail_at + tail_bytes(route, request);
	row.bytes = ROUND_UP(row.scales_at + row.scale_count * row.scale_bytes, SECTOR_BYTES);
	return row;
}

/* A call's sizes, before they are known to fit 32 bits. */
struct sizes {
	uint64_t buffer, offer_at, header;
	uint64_t tail_at, scales_at, row;
	uint32_t token_rows;
};

static struct sizes sizes_of(const struct rank_map *map, const struct window_plan *window,
			     const struct route *route, struct chunk_request request)
{
	struct sizes s = {.buffer = window->host.buffer_bytes, .token_rows = 1};
	uint64_t body = sizeof(uint32_t) * map->most_local_ranks * route->header_columns.n;
	/* Whole cache lines are quicker, but padding must not go on a wire. */
	bool padded = map->nodes == 1 && request.payload_bytes > MIN_WRITE_BYTES;
	uint64_t align = padded ? LINE_BYTES : SECTOR_BYTES;

	if (request.header_weights)
		body = weight_bytes(request.max_tokens, route->topk);
	s.header = s.offer_at = ROUND_UP(sizeof(struct header) + body, sizeof(struct offer));
	if (map->nodes == 1 && !request.combines)
		s.header += sizeof(struct offer) + body;
	s.header = ROUND_UP(s.header, MIN_WRITE_BYTES);
	s.tail_at = ROUND_UP(request.payload_bytes, 16);
	s.scales_at = s.tail_at + tail_bytes(route, request);
	s.row = ROUND_UP(s.scales_at + (uint64_t)request.scale_count * request.scale_bytes, align);
	/* With its scale, a very short row is longer in FP8. */
	s.row = MAX(s.row, chunking_fp8_row(route, request).bytes);
	if (request.forwards)
		s.token_rows = route->topk;
	return s;
}

static uint64_t slot_bytes(struct sizes s, uint32_t tokens)
{
	return CHUNK_HEAD_BYTES +
	       ROUND_UP(MAX(s.row * s.token_rows * tokens, MIN_WRITE_BYTES), LINE_BYTES);
}

static int buffer_refuse(const struct window_plan *window, uint32_t experts, uint64_t row_bytes,
			 uint64_t needed_bytes)
{
	uint64_t budget = window_budget_for(window, needed_bytes);

	error_text("rows of %" PRIu64 " bytes and %u experts need %" PRIu64 " bytes a stream",
		   row_bytes, experts, needed_bytes);
	if (!budget)
		return error_set(EMSGSIZE, "%s, and in any window a stream has a limit of 16 MiB",
				 ferry_last_error());
	return error_set(EMSGSIZE,
			 "%s, and this window has %u: set FERRY_WINDOW_BYTES to %" PRIu64
			 "M or more",
			 ferry_last_error(), window->host.buffer_bytes, DIV_UP(budget, 1 << 20));
}

static bool chunk_is_too_long(const struct rank_map *map, const struct route *route,
			      struct chunk_request request, struct sizes s, uint32_t tokens)
{
	/* Without a wire, large chunks only save fences. With one, small chunks only add writes. */
	const bool wired = map->nodes > 1;
	const uint64_t wired_slots = map->nodes < SPARSE_NODES ? FEWEST_SLOTS : ROUNDS;
	const uint64_t wanted_slots = wired ? wired_slots : WANTED_SLOTS;
	const uint64_t wire_row = OR_DEFAULT(chunking_fp8_row(route, request).bytes, s.row);
	double rows_per_token = even_share(map->nodes, route->topk);

	if (request.slots_apart)
		rows_per_token = (double)route->topk / map->nodes;
	if (request.combines && tokens > FEWEST_STEP_TOKENS &&
	    tokens * map->most_local_ranks > STEP_ROWS)
		return true;
	/* A combine's chunk takes a work item of each rank of a node. */
	if (request.combines && map->most_local_ranks > 2)
		rows_per_token /= 2;
	/* A long call's FP8 sums leave the wire too little to do beside so many items. */
	if (request.fp8_columns &&
	    OR_DEFAULT(request.max_tokens, FERRY_MAX_TOKENS) > LASTING_TOKENS)
		rows_per_token /= 2;
	if (wired && rows_per_token * (double)(wire_row * tokens) > CHUNK_BYTES)
		return true;
	return tokens * s.token_rows > GROUP_TOKENS ||
	       s.header + wanted_slots * slot_bytes(s, tokens) > s.buffer;
}

/* Headers that go ahead cost a post for each node, but the plan is then ready for the rows. */
static uint32_t riding_tokens(const struct rank_map *map, struct sizes s, uint32_t chunk_tokens)
{
	if (map->nodes < SPARSE_NODES || !s.row)
		return 1;
	return (uint32_t)MIN(MAX((uint64_t)HASTY_BYTES * map->nodes / s.row, 1), chunk_tokens);
}

/* A direct combine's one write must have room for every row of every token of a node. */
static void direct_plan(const struct rank_map *map, const struct window_plan *window,
			const struct route *route, struct chunk_request request, struct sizes s,
			struct chunk_layout *chunk)
{
	const uint32_t token_rows = request.header_weights ? route->topk : 1,
		       ranks = map->most_local_ranks;
	const uint32_t batches = MIN(ROSTER_LOTS / ranks, DIRECT_BATCHES);

	if (!request.allows_direct || map->ranks == 1)
		return;
	for (uint32_t tokens =
		     (uint32_t)MIN(DIRECT_BYTES / s.row, (uint64_t)batches * route->batch_tokens);
	     tokens; tokens--) {
		const uint64_t weights =
			request.header_weights ? weight_bytes(tokens, route->topk) : 0;
		const uint64_t rows_at = ROUND_UP(sizeof(struct header) + weights +
							  ROSTER_LOTS * sizeof(struct direct_lot),
						  LINE_BYTES);
		const uint32_t rows = ranks * tokens * token_rows;

		if (rows_at + rows * s.row < window_largest_write(window)) {
			chunk->direct_tokens = tokens;
			chunk->direct_rows_at = (uint32_t)rows_at;
			chunk->direct_rows = rows;
			chunk->direct_ranks = divisor_of(ranks);
			return;
		}
	}
}

/* Among many nodes a step has several sources, as far as their sums stay few and the ring long. */
static void steps_plan(const struct rank_map *map, const struct window_plan *window,
		       const struct route *route, struct chunk_layout *chunk)
{
	const uint32_t slots =
		(window->device.ring_bytes - chunk->header_bytes) / chunk->slot_bytes;
	const double sums = even_share(map->nodes, route->topk) * chunk->tokens;
	const bool stages = map->most_local_ranks > 1;
	uint32_t sources = 1;

	while (map->nodes >= SPARSE_NODES && !chunk->forwards && sources < ROSTER_LOTS &&
	       2 * sources * sums <= STEP_SUMS && 2 * sources <= map->nodes &&
	       (!stages || 2 * sources * ROUNDS <= slots))
		sources *= 2;
	chunk->step_sources = sources;
	chunk->chunk_steps = divisor_of(DIV_UP(map->most_sources, sources));
	chunk->ring_steps =
		divisor_of(stages ? MIN(slots / sources, MAX_BUF_SLOTS) : MAX_BUF_SLOTS);
}

/* Tagged rows take a buffer's second half, so that a work list can have the first meanwhile. */
static void box_plan(const struct route *route, struct chunk_request request, struct sizes s,
		     struct chunk_layout *chunk)
{
	const uint32_t half = (uint32_t)ROUND_UP(s.buffer / 2, LINE_BYTES);
	const uint32_t chunks = (half - MIN(chunk->header_bytes, half)) / chunk->slot_bytes;
	const uint32_t pieces = (uint32_t)MAX(DIV_UP(request.payload_bytes, PIECE_BYTES),
					      DIV_UP(request.scale_count, PIECE_SCALE_CELLS));

	chunk->tagged_at = half;
	chunk->tagged_tokens =
		MIN(MIN(TAGGED_TOKENS, TAGGED_SLOTS / route->topk), chunks * chunk->tokens);
	chunk->box_batch_tokens = BOX_SLOTS / BOX_BATCHES / route->own_topk;
	chunk->box_pieces = divisor_of(pieces);
	chunk->box_tokens = MIN(MIN(BOX_PIECES / pieces, BOX_TOKENS),
				MIN(BOX_BATCHES * chunk->box_batch_tokens, chunk->tokens));
	chunk->box_tokens = MIN(chunk->box_tokens, chunk->tagged_tokens);
}

int chunking_make(const struct rank_map *map, const struct window_plan *window,
		  const struct route *route, struct chunk_request request, struct row_layout *row,
		  struct chunk_layout *chunk)
{
	const struct sizes s = sizes_of(map, window, route, request);
	const uint64_t needed = s.header + ROUNDS * slot_bytes(s, 1);
	uint32_t tokens = route_group_tokens(route->topk), round_chunks;

	if (needed > s.buffer)
		return buffer_refuse(window, route->experts, request.payload_bytes * s.token_rows,
				     needed);
	while (tokens > 1 && chunk_is_too_long(map, route, request, s, tokens))
		tokens /= 2;
	round_chunks = (uint32_t)MIN((s.buffer - s.header) / slot_bytes(s, tokens), MAX_BUF_SLOTS) /
		       ROUNDS;
	*row = (struct row_layout){
		.payload_bytes = (uint32_t)request.payload_bytes,
		.scale_count = request.scale_count,
		.scale_bytes = request.scale_bytes,
		.tail_at = (uint32_t)s.tail_at,
		.scales_at = (uint32_t)s.scales_at,
		.bytes = (uint32_t)s.row,
	};
	*chunk = (struct chunk_layout){
		.header_weights = request.header_weights,
		.forwards = request.forwards,
		.slots_apart = request.slots_apart,
		.token_rows = s.token_rows,
		.offer_at = (uint32_t)s.offer_at,
		.header_bytes = (uint32_t)s.header,
		.slot_bytes = (uint32_t)slot_bytes(s, tokens),
		.tokens = tokens,
		.riding_tokens = riding_tokens(map, s, tokens),
		.buf_slots = divisor_of(round_chunks * ROUNDS),
		.round_chunks = divisor_of(round_chunks),
	};
	steps_plan(map, window, route, chunk);
	direct_plan(map, window, route, request, s, chunk);
	if (window->device.boxes_at && request.payload_bytes)
		box_plan(route, request, s, chunk);
	return 0;
}
