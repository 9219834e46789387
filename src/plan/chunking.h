/* SPDX-License-Identifier: MIT */
/* Chooses a call's rows and chunks. They follow from its shape, so all ranks agree on them. */
#ifndef FERRY_PLAN_CHUNKING_H
#define FERRY_PLAN_CHUNKING_H

#include "plan/window_plan.h"
#include "proto/chunks.h"

/* Beside the route, what they depend on. */
struct chunk_request {
	uint32_t max_tokens;
	uint64_t payload_bytes;
	uint32_t scale_count, scale_bytes;
	uint32_t fp8_columns; /* of a combine's node sums, if they cross the network as FP8 */
	bool combines, grads, allows_direct;
	bool header_weights, forwards, slots_apart; /* as in struct chunk_layout */
};

/* Fails with -EMSGSIZE if the buffers are too small for such rows. */
int chunking_make(const struct rank_map *map, const struct window_plan *window,
		  const struct route *route, struct chunk_request request, struct row_layout *row,
		  struct chunk_layout *chunk);

/* The rows of a request's `fp8_columns`. They lie closer together in the same slots. */
struct row_layout chunking_fp8_row(const struct route *route, struct chunk_request request);

/* Whether a combine's new weights can ride in its headers, if a token's sums take `token_bytes`. */
bool chunking_fits_weights(const struct window_plan *window, uint32_t max_tokens, uint32_t topk,
			   uint64_t token_bytes);

/* Whether a call is sure to fit its buffers, and so to need no credit for its own rounds. */
bool chunking_fits_buffers(const struct chunk_layout *chunk, uint32_t max_tokens);

/* The share of the tokens that name a given one of so many places, if routing is even. */
double even_share(uint32_t places, uint32_t topk);

#endif
