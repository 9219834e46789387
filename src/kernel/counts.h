/* SPDX-License-Identifier: MIT */
/* Reads what dispatch/count.h has left in a route's send part. */
#ifndef FERRY_KERNEL_COUNTS_H
#define FERRY_KERNEL_COUNTS_H

#include "kernel/coop.h"
#include "kernel/transport/wait.h"

enum {
	COUNTS_IN_FLIGHT = 8
};

/* Waits until every tile of a new route has been counted. */
DEV_INLINE bool await_counts(struct coop *coop)
{
	const struct transport *t = transport_of(coop);

	if (!coop->counted)
		coop->counted = coop_wait_own(t, &own_channel(t)->counted, coop->args->route.tiles);
	return coop->counted;
}

/* One thread: a bin's count over the first `tiles` tiles. Ranks' bins come before experts'. */
DEV_INLINE uint32_t count_in_tiles(const struct route *route, uint32_t ranks, uint32_t bin,
				   uint32_t tiles)
{
	uint32_t bins = ranks + route->experts, sum = 0;

	ROLLED
	for (uint32_t first = 0; first < tiles; first += COUNTS_IN_FLIGHT) {
		UNROLL
		for (uint32_t u = 0; u < COUNTS_IN_FLIGHT; u++)
			sum += first + u < tiles ? route->tile_counts[(first + u) * bins + bin] : 0;
	}
	return sum;
}

/* One thread: the tokens of an own chunk that go to a node. */
DEV_INLINE uint32_t chunk_token_bits(const struct kernel_args *args, uint32_t chunk, uint32_t node)
{
	struct division group = divide(chunk * args->chunk.tokens, args->route.group_tokens);
	uint32_t bits =
		args->route.token_bits[(size_t)group.quotient * comm_of(args)->nodes + node];

	return bits >> group.remainder & bits_below(args->chunk.tokens);
}

#endif
