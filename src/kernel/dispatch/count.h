/* SPDX-License-Identifier: MIT */
/* The sender's side of a route, as it is kept: which tokens go where, and in what position. */
#ifndef FERRY_KERNEL_DISPATCH_COUNT_H
#define FERRY_KERNEL_DISPATCH_COUNT_H

#include "kernel/dispatch/sums.h"
#include "kernel/tile.h"

/* Counts up to `run_tokens` tokens, as a tile of their own. */
DEV_INLINE struct tile run_count(const struct kernel_args *args, struct shmem *shmem,
				 const void *ids, uint32_t token, uint32_t tokens)
{
	struct tile run = {shmem->count.bins, shmem->count.expert, token, tokens, false};
	const struct ids_in_flight first = ids_load(&args->route, ids, token, tokens, tid());

	bins_clear(&args->route, run.bins, tokens);
	coop_sync();
	run.exact = coop_all(tile_fill(args, ids, run, first));
	return run;
}

/* Gives each slot its send entry. Positions follow `earlier`, the tile's counts so far, if any. */
DEV_INLINE void run_place(const struct kernel_args *args, struct tile run, const uint32_t *earlier)
{
	const struct route *route = &args->route;

	coop_for (p, run.tokens * route->topk) {
		const struct division at = divide(p, route->by_topk);
		struct send_entry entry = tile_entry(args, run, at.quotient, at.remainder);

		if (earlier && entry.rank != NOBODY)
			entry.dst_index += dst_positions(
				earlier[entry.rank],
				earlier[comm_of(args)->ranks + dst_expert(entry.dst_index)]);
		route->send_entries[(size_t)run.token * route->topk + p] = entry;
	}
}

/* Adds a run to the counts of the ranks and of the experts. */
DEV_INLINE void run_add(const struct kernel_args *args, struct tile run, uint32_t *by_rank,
			uint32_t *by_expert)
{
	const uint32_t ranks = comm_of(args)->ranks;

	coop_for_from_last (i, run.exact ? args->route.bins : ranks) {
		const uint32_t n = tile_tokens_in(&args->route, run, i, run.tokens - 1, true);

		if (n)
			coop_atomic_add(i < ranks ? &by_rank[i] : &by_expert[i - ranks], n);
	}
	if (run.exact)
		return;
	coop_for (p, run.tokens * args->route.own_topk)
		if (run.expert[p] != DST_NO_EXPERT)
			coop_atomic_add(&by_expert[run.expert[p]], 1);
}

/* Keeps the token bits of a tile's groups, and gives the caller its copy of their ids. */
DEV_INLINE void tile_keep(const struct kernel_args *args, struct tile tile)
{
	const struct route *route = &args->route;
	const uint32_t nodes = comm_of(args)->nodes, each = route->group_tokens.n;
	uint32_t *bits = route->token_bits +
			 (size_t)divide(tile.token, route->group_tokens).quotient * nodes;

	ids_copy(route, tile);
	ROLLED
	for (uint32_t group = 0; nodes > 1 && group * each < tile.tokens; group++)
		coop_for_from_last (node, nodes)
			bits[group * nodes + node] = tile_token_bits(args, tile, group, node);
}

/*
 * The short chain keeps what the count items would have. Its send entries count from the rank's
 * first token, so earlier tiles must add nothing to them.
 */
DEV_INLINE void own_tile_keep(const struct coop *coop)
{
	const struct route *route = &coop->args->route;

	tile_keep(coop->args, own_tile(coop));
	coop_for (i, (MAX(route->tiles, 1U) - 1) * (comm_of(coop->args)->ranks + route->experts))
		route->tile_counts[i] = 0;
}

/*
 * Count: routes one tile of this rank's tokens, a run of its groups at a time.
 *
 * Waits for  nothing
 * Reads      the caller's ids
 * Writes     the tile's send entries, token bits and counts; then the channel's `counted`
 */
DEV_INLINE void count_tile(const struct coop *coop, uint32_t tile)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t ranks = comm_of(args)->ranks, bins = ranks + route->experts;
	const uint32_t first = tile * route->tile_tokens.n;
	const uint32_t end = MIN(first + route->tile_tokens.n, route->tokens);
	uint32_t *counts = route->tile_counts + (size_t)tile * bins;

	coop_for_from_last (i, bins)
		counts[i] = 0;
	ROLLED
	for (uint32_t token = first; token < end; token += route->run_tokens) {
		const struct tile run = run_count(args, coop->shmem, args->dispatch.ids, token,
						  MIN(route->run_tokens, end - token));

		run_place(args, run, token > first ? counts : NULL);
		tile_keep(args, run);
		if (token > first)
			coop_sync();
		run_add(args, run, counts, counts + ranks);
		coop_sync();
	}
	if (is_first_thread())
		add_acq_rel_gpu(&own_channel(&args->transport)->counted, 1);
}

#endif
