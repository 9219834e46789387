/* SPDX-License-Identifier: MIT */
/*
 * What this rank sends where. A coop of the short chain has that in its own tile. The others read
 * what dispatch/count.h has left in the route. Any one thread may call all but the first of these.
 */
#ifndef FERRY_KERNEL_COUNTS_H
#define FERRY_KERNEL_COUNTS_H

#include "kernel/tile.h"
#include "kernel/transport/wait.h"

/* Waits until every tile of a new route has been counted. */
DEV_INLINE bool await_counts(struct coop *coop)
{
	const struct transport *t = transport_of(coop);

	if (!has_long_chain(coop->args) || coop->state & HAS_COUNTS)
		return true;
	coop->state |= HAS_COUNTS;
	return coop_wait_own(t, &own_channel(t)->counted, coop->args->route.tiles);
}

/* A bin's count over the first `tiles` tiles. Ranks' bins come before experts'. */
DEV_INLINE uint32_t count_in_tiles(const struct route *route, uint32_t ranks, uint32_t bin,
				   uint32_t tiles)
{
	const uint32_t *counts = route->tile_counts + bin, bins = ranks + route->experts;
	const uint32_t in_flight = HAS_LONG_CHAIN ? MAX_TILES / 2 : 4;
	uint32_t sum = 0;

	ROLLED
	for (uint32_t first = 0; first < tiles; first += in_flight) {
		UNROLL
		for (uint32_t tile = first; tile < first + in_flight; tile++)
			sum += tile < tiles ? counts[(size_t)(tile * bins)] : 0;
	}
	return sum;
}

/* What a new route sends to a rank: its tokens in column 0, and then each expert's rows. */
DEV_INLINE uint32_t own_count(const struct coop *coop, uint32_t rank, uint32_t column)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t ranks = comm_of(args)->ranks;
	const uint32_t expert = route_first_expert(route, rank) + column - 1;

	if (!route->tokens || (column && expert >= route_first_expert(route, rank + 1)))
		return 0;
	if (has_long_chain(args))
		return count_in_tiles(route, ranks, column ? ranks + expert : rank, route->tiles);
	if (RARELY(column && !own_tile(coop).exact))
		return tile_slots_of(args, own_tile(coop), expert, route->tokens, 0);
	return tile_tokens_in(route, own_tile(coop), column ? expert_bin(args, expert) : rank,
			      route->tokens - 1, true);
}

/* A slot of an own token, with positions that count from the rank's first token. */
DEV_INLINE struct send_entry own_entry(const struct coop *coop, uint32_t token, uint32_t slot)
{
	const struct route *route = &coop->args->route;
	const uint32_t tile = divide(token, route->tile_tokens).quotient;
	const uint32_t ranks = comm_of(coop->args)->ranks;
	struct send_entry entry;

	if (makes_own_route(coop->args))
		return tile_entry(coop->args, own_tile(coop), token, slot);
	entry = route->send_entries[(size_t)token * route->topk + slot];
	if (entry.rank != NOBODY)
		entry.dst_index += dst_positions(
			count_in_tiles(route, ranks, entry.rank, tile),
			count_in_tiles(route, ranks, ranks + dst_expert(entry.dst_index), tile));
	return entry;
}

/* The tokens of an own chunk that go to one of several nodes. */
DEV_INLINE uint32_t chunk_token_bits(const struct coop *coop, uint32_t chunk, uint32_t node)
{
	const struct kernel_args *args = coop->args;
	const struct division group = divide(chunk * args->chunk.tokens, args->route.group_tokens);
	uint32_t bits;

	if (!args->route.tokens)
		return 0;
	if (makes_own_route(args))
		bits = tile_token_bits(args, own_tile(coop), group.quotient, node);
	else
		bits = args->route.token_bits[(size_t)group.quotient * comm_of(args)->nodes + node];
	return bits >> group.remainder & bits_below(args->chunk.tokens);
}

#endif
