/* SPDX-License-Identifier: MIT */
/*
 * The sender's side of a route: which of its tokens go where, and in what position.
 *
 * Tokens are taken a group at a time. Each rank and each expert has a bin in shared memory, with a
 * bit for each token of the group that names it. A position is then a count of lower bits, so no
 * result depends on the order of the atomics.
 */
#ifndef FERRY_KERNEL_DISPATCH_COUNT_H
#define FERRY_KERNEL_DISPATCH_COUNT_H

#include "kernel/coop.h"
#include "kernel/dispatch/sums.h"
#include "kernel/transport/fail.h"

/* Up to GROUP_TOKENS of this rank's tokens. */
struct token_group {
	uint32_t token; /* the first */
	uint32_t slots;
	bool exact; /* the bins count every slot: no experts share one, and no token repeats one */
};

DEV_INLINE uint32_t expert_owner(const struct route *route, uint32_t expert)
{
	if (expert < route->extra * (route->share + 1))
		return divide(expert, route->by_larger_share).quotient;
	return divide(expert - route->extra, route->by_share).quotient;
}

DEV_INLINE uint32_t *expert_bin(const struct kernel_args *args, struct shmem *shmem,
				uint32_t expert)
{
	return &shmem->count.bins[comm_of(args)->ranks + (expert & args->route.expert_bin_mask)];
}

/*
 * Reads the ids of n tokens into the bins. A bad id goes in none; with `ok`, it also clears that
 * thread's and fails the group.
 */
DEV_INLINE struct token_group group_read(const struct kernel_args *args, struct shmem *shmem,
					 const void *ids, uint32_t token, uint32_t n, bool *ok)
{
	const struct route *route = &args->route;
	struct token_group group = {token, n * route->topk,
				    route->experts - 1 <= route->expert_bin_mask};
	struct division own = divide(tid(), route->by_topk);
	int64_t id = -1;

	/* Each thread's first load is under way while the bins are cleared. */
	if (tid() < group.slots)
		id = route_id(route, ids, token + own.quotient, own.remainder);
	coop_for (i, comm_of(args)->ranks + MIN(route->experts - 1, route->expert_bin_mask) + 1)
		shmem->count.bins[i] = 0;
	coop_sync();
	coop_for (p, group.slots) {
		struct division at = divide(p, route->by_topk);
		uint32_t bit = 1U << at.quotient, expert = DST_NO_EXPERT;

		if (p >= COOP_THREADS)
			id = route_id(route, ids, token + at.quotient, at.remainder);
		if (args->call.new_route)
			id_copy(route, token + at.quotient, at.remainder, id);
		if ((uint64_t)id < route->experts)
			expert = (uint32_t)id;
		shmem->count.expert[p] = (uint16_t)expert;
		if (expert != DST_NO_EXPERT) {
			coop_atomic_or(&shmem->count.bins[expert_owner(route, expert)], bit);
			if (coop_atomic_or(expert_bin(args, shmem, expert), bit) & bit)
				group.exact = false;
		} else if (id != -1 && ok) {
			*ok = fail_id(comm_of(args), FAULT_ID, token + at.quotient, id,
				      route->experts);
		}
	}
	group.exact = coop_all(group.exact);
	return group;
}

/* One thread: how many of the group's slots before slot p name the same expert, in these tokens. */
DEV_NOINLINE uint32_t group_earlier_slots(const struct shmem *shmem, uint32_t p, uint32_t topk,
					  uint32_t token_bits)
{
	uint32_t earlier = 0;

	ROLLED
	for (; token_bits; token_bits &= token_bits - 1) {
		uint32_t first = lowest_bit(token_bits) * topk;

		thread_for (q, first, MIN(first + topk, p))
			if (shmem->count.expert[q] == shmem->count.expert[p])
				earlier++;
	}
	return earlier;
}

/* Gives each slot its send entry. Positions follow `earlier`, the tile's counts so far, if any. */
DEV_INLINE void group_place(const struct kernel_args *args, struct shmem *shmem,
			    struct token_group group, const uint32_t *earlier)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;

	coop_for (p, group.slots) {
		uint32_t expert = shmem->count.expert[p], i = divide(p, route->by_topk).quotient;
		struct send_entry entry = {DST_NO_EXPERT, 1, NOBODY, NOBODY};

		if (expert != DST_NO_EXPERT) {
			uint32_t rank = expert_owner(route, expert);
			uint32_t token_bits = *expert_bin(args, shmem, expert);
			uint64_t in_rank = 0, in_expert = 0;

			if (earlier) {
				in_rank = earlier[rank];
				in_expert = earlier[comm->ranks + expert];
			}
			entry.rank = (uint16_t)rank;
			entry.node = (uint16_t)place_of(comm, rank).node;
			in_rank += bits_before(shmem->count.bins[rank], i);
			if (group.exact)
				in_expert += bits_before(token_bits, i);
			else
				in_expert += group_earlier_slots(shmem, p, route->topk,
								 token_bits & bits_below(i + 1));
			entry.dst_index =
				expert | in_rank << DST_RANK_SHIFT | in_expert << DST_EXPERT_SHIFT;
		}
		route->send_entries[(size_t)group.token * route->topk + p] = entry;
	}
}

/* Adds the group to the counts of the ranks and of the experts. */
DEV_INLINE void group_add(const struct kernel_args *args, const struct shmem *shmem,
			  struct token_group group, uint32_t *by_rank, uint32_t *by_expert)
{
	uint32_t ranks = comm_of(args)->ranks, bins = ranks;

	if (group.exact)
		bins += args->route.experts;
	coop_for_from_last (i, bins)
		/* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Branch): group_read() set it */
		if (shmem->count.bins[i])
			coop_atomic_add(i < ranks ? &by_rank[i] : &by_expert[i - ranks],
					bit_count(shmem->count.bins[i]));
	if (group.exact)
		return;
	coop_for (p, group.slots)
		if (shmem->count.expert[p] != DST_NO_EXPERT)
			coop_atomic_add(&by_expert[shmem->count.expert[p]], 1);
}

/* One thread: the group's tokens that go to a node. */
DEV_INLINE uint32_t group_token_bits(const struct dev_comm *comm, const struct shmem *shmem,
				     uint32_t node)
{
	uint32_t bits = 0;

	if (comm->nodes == 1) {
		thread_for (rank, 0, comm->ranks)
			bits |= shmem->count.bins[rank];
		return bits;
	}
	for (uint32_t i = 0, first = comm->node_infos[node].first; i < comm->node_infos[node].size;
	     i++)
		bits |= shmem->count.bins[comm->members[first + i]];
	return bits;
}

/*
 * Count: routes one tile of this rank's tokens.
 *
 * Waits for  nothing
 * Reads      the caller's ids
 * Writes     the tile's send entries, token bits and counts; then the channel's `counted`
 */
DEV_INLINE bool count_tile(const struct coop *coop, uint32_t tile)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	uint32_t bins = comm->ranks + route->experts;
	uint32_t *counts = route->tile_counts + (size_t)tile * bins;
	uint32_t first = tile * route->tile_tokens.n;
	uint32_t end = MIN(first + route->tile_tokens.n, route->tokens);

	coop_for_from_last (i, bins)
		counts[i] = 0;
	ROLLED
	for (uint32_t token = first; token < end; token += route->group_tokens.n) {
		size_t nth = divide(token, route->group_tokens).quotient;
		bool ok = true;
		struct token_group group = group_read(args, coop->shmem, args->dispatch.ids, token,
						      MIN(route->group_tokens.n, end - token), &ok);

		group_place(args, coop->shmem, group, token > first ? counts : NULL);
		coop_for_from_last (node, comm->nodes)
			route->token_bits[nth * comm->nodes + node] =
				group_token_bits(comm, coop->shmem, node);
		if (token > first)
			coop_sync();
		group_add(args, coop->shmem, group, counts, counts + comm->ranks);
		if (!coop_all(ok))
			return false;
	}
	if (is_first_thread())
		add_acq_rel_gpu(&own_channel(&args->transport)->counted, 1);
	return true;
}

#endif
