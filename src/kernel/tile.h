/* SPDX-License-Identifier: MIT */
/*
 * A tile of this rank's tokens, counted in shared memory.
 *
 * Each group of its tokens has a bin for each rank and each expert, with a bit for each token that
 * names it. A position is then a count of lower bits, so no result depends on the order of the
 * atomics.
 */
#ifndef FERRY_KERNEL_TILE_H
#define FERRY_KERNEL_TILE_H

#include "kernel/coop.h"
#include "kernel/transport/fail.h"

enum {
	IDS_IN_FLIGHT = 4
};

struct tile {
	uint32_t *bins;	  /* [groups][route->bins] */
	uint16_t *expert; /* [tokens][own_topk] */
	uint32_t token, tokens;
	bool exact; /* the bins count every slot: no experts share one, and no token repeats one */
};

/* A thread's ids, COOP_THREADS apart. */
struct ids_in_flight {
	int64_t id[IDS_IN_FLIGHT];
};

DEV_INLINE uint32_t expert_owner(const struct route *route, uint32_t expert)
{
	if (RARELY(route->extra) && expert < route->extra * (route->share + 1))
		return divide(expert, route->by_larger_share).quotient;
	return divide(expert - route->extra, route->by_share).quotient;
}

DEV_INLINE uint32_t expert_bin(const struct kernel_args *args, uint32_t expert)
{
	return comm_of(args)->ranks + (expert & args->route.expert_bin_mask);
}

/* In the short chain, all of a rank's tokens are one tile. */
DEV_INLINE struct tile own_tile(const struct coop *coop)
{
	struct own_route *own = &coop->shmem->own;
	const struct tile tile = {own->bins, own->expert, 0, coop->args->route.tokens,
				  !coop->shmem->inexact};

	return tile;
}

/* ---- Filling ---- */

/* Of so many tokens from `token`. */
DEV_INLINE struct ids_in_flight ids_load(const struct route *route, const void *ids, uint32_t token,
					 uint32_t tokens, uint32_t first)
{
	const uint32_t slots = tokens * route->own_topk;
	const size_t base = (size_t)token * route->own_topk;
	struct ids_in_flight got = {{0}};

	UNROLL
	for (uint32_t u = 0, p = first; u < IDS_IN_FLIGHT && p < slots; u++, p += COOP_THREADS)
		got.id[u] = route_id_at(route, ids, base + p);
	return got;
}

/* A barrier must follow. */
DEV_INLINE void bins_clear(const struct route *route, uint32_t *bins, uint32_t tokens)
{
	const uint32_t groups =
		divide(tokens + route->group_tokens.n - 1, route->group_tokens).quotient;

	coop_for (i, groups * route->bins)
		bins[i] = 0;
}

/* One thread: enters the tile's slot p. False if that makes the tile inexact. */
DEV_INLINE bool tile_add(const struct kernel_args *args, struct tile tile, uint32_t p, int64_t id)
{
	const struct route *route = &args->route;
	const uint32_t token = divide(p, route->by_own_topk).quotient, expert = (uint32_t)id;
	const struct division at = divide(token, route->group_tokens);
	uint32_t *bins = tile.bins + (size_t)(at.quotient * route->bins), bit = 1U << at.remainder;

	if (RARELY((uint64_t)id >= route->experts)) {
		tile.expert[p] = DST_NO_EXPERT;
		/* A tally only leaves it out. */
		if (id != -1 && args->call.new_route)
			fail_id(comm_of(args), FAULT_ID, tile.token + token, id, route->experts);
		return true;
	}
	tile.expert[p] = (uint16_t)expert;
	if (!IN_MASKED(args->call.new_route &&
		       is_masked(comm_of(args), expert_owner(route, expert))))
		coop_atomic_or(&bins[expert_owner(route, expert)], bit);
	return !(coop_atomic_or(&bins[expert_bin(args, expert)], bit) & bit);
}

/*
 * Enters all ids, of which each thread has `got` its first. A bad one counts as -1 and fails the
 * group, which the launch's last coop sees to. The tile is exact if that holds for all threads.
 */
DEV_INLINE bool tile_fill(const struct kernel_args *args, const void *ids, struct tile tile,
			  struct ids_in_flight got)
{
	const struct route *route = &args->route;
	const uint32_t slots = tile.tokens * route->own_topk;
	bool exact = route->experts - 1 <= route->expert_bin_mask;

	ROLLED
	for (uint32_t first = tid(); first < slots; first += IDS_IN_FLIGHT * COOP_THREADS) {
		if (RARELY(first >= COOP_THREADS))
			got = ids_load(route, ids, tile.token, tile.tokens, first);
		UNROLL
		for (uint32_t u = 0, p = first; u < IDS_IN_FLIGHT && p < slots;
		     u++, p += COOP_THREADS)
			exact &= tile_add(args, tile, p, got.id[u]);
	}
	return exact;
}

/* The coop's own tile is filled in three steps. This one needs nothing of earlier launches. */
DEV_INLINE void own_tile_clear(const struct coop *coop)
{
	bins_clear(&coop->args->route, coop->shmem->own.bins, coop->args->route.tokens);
	if (is_last_thread())
		coop->shmem->inexact = 0;
	coop_sync();
}

DEV_INLINE struct ids_in_flight own_ids_load(const struct kernel_args *args)
{
	return ids_load(&args->route, args->dispatch.ids, 0, args->route.tokens, tid());
}

/* A barrier must follow. */
DEV_INLINE void own_tile_fill(const struct coop *coop, struct ids_in_flight got)
{
	const struct kernel_args *args = coop->args;
	struct own_route *own = &coop->shmem->own;
	const struct tile tile = {own->bins, own->expert, 0, args->route.tokens, false};

	if (RARELY(!tile_fill(args, args->dispatch.ids, tile, got)))
		coop_atomic_or(&coop->shmem->inexact, 1);
}

/* ---- Reading. Any one thread may call these. ---- */

/* Of the tile's tokens before the i-th, or up to it, those that are in a bin. */
DEV_INLINE uint32_t tile_tokens_in(const struct route *route, struct tile tile, uint32_t bin,
				   uint32_t i, bool with_it)
{
	const struct division end = divide(i, route->group_tokens);
	uint32_t sum =
		bits_before(tile.bins[end.quotient * route->bins + bin], end.remainder + with_it);

	if (RARELY(end.quotient))
		thread_for (group, 0, end.quotient)
			sum += bit_count(tile.bins[group * route->bins + bin]);
	return sum;
}

DEV_NOINLINE uint32_t tile_slots_search(const struct route *route, const uint32_t *bin,
					const uint16_t *experts, uint32_t expert, uint32_t end)
{
	uint32_t sum = 0;

	ROLLED
	for (uint32_t token = 0; token * route->own_topk < end;
	     token += route->group_tokens.n, bin += route->bins) {
		ROLLED
		for (uint32_t bits = *bin; bits; bits &= bits - 1) {
			const uint32_t first = (token + lowest_bit(bits)) * route->own_topk;

			thread_for (p, first, MIN(first + route->own_topk, end))
				if (experts[p] == expert)
					sum++;
		}
	}
	return sum;
}

/* The slots that name an expert, before the given slot of the tile's i-th token. */
DEV_INLINE uint32_t tile_slots_of(const struct kernel_args *args, struct tile tile, uint32_t expert,
				  uint32_t i, uint32_t slot)
{
	const struct route *route = &args->route;
	const uint32_t bin = expert_bin(args, expert);

	if (RARELY(!tile.exact))
		return tile_slots_search(route, &tile.bins[bin], tile.expert, expert,
					 i * route->own_topk + slot);
	return tile_tokens_in(route, tile, bin, i, false);
}

/* A slot of the tile's i-th token. Its positions count from the tile's start. */
DEV_INLINE struct send_entry tile_entry(const struct kernel_args *args, struct tile tile,
					uint32_t i, uint32_t slot)
{
	const struct route *route = &args->route;
	struct send_entry entry = {DST_NO_EXPERT, 1, NOBODY, NOBODY};
	uint32_t expert = DST_NO_EXPERT, rank;

	if (slot < route->own_topk)
		expert = tile.expert[i * route->own_topk + slot];
	if (expert == DST_NO_EXPERT)
		return entry;
	rank = expert_owner(route, expert);
	entry.rank = (uint16_t)rank;
	entry.node = place_of(comm_of(args), rank).node;
	entry.dst_index = expert + dst_positions(tile_tokens_in(route, tile, rank, i, false),
						 tile_slots_of(args, tile, expert, i, slot));
	if (is_masked(comm_of(args), rank))
		entry.rank = entry.node = NOBODY;
	return entry;
}

/* The tokens of one of the tile's groups that go to a node. */
DEV_INLINE uint32_t tile_token_bits(const struct kernel_args *args, struct tile tile,
				    uint32_t group, uint32_t node)
{
	const struct node_info info = node_info_of(comm_of(args), node);
	uint32_t bits = 0;

	thread_for (nth, 0, info.size)
		bits |= tile.bins[group * args->route.bins +
				  rank_in_node(comm_of(args), info, nth)];
	return bits;
}

#endif
