/* SPDX-License-Identifier: MIT */
/* Where a rank's own tokens would go. It needs no other rank, and so no channel and no ticket. */
#ifndef FERRY_KERNEL_DISPATCH_TALLY_H
#define FERRY_KERNEL_DISPATCH_TALLY_H

#include "kernel/dispatch/count.h"

/* Coops take the token groups in turn. A CPU rank has one here: its additions are not atomic. */
DEV_INLINE void tally_run(const struct kernel_args *args, struct shmem *shmem, uint32_t coop_index)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	const uint32_t each = route->group_tokens.n;
	uint32_t *by_rank = args->tally.counts, *by_node = by_rank + comm->ranks;

	ROLLED
	for (uint32_t token = coop_index * each; token < route->tokens;
	     token += args->schedule.coops * each) {
		uint32_t n = MIN(each, route->tokens - token);
		struct tile group = run_count(args, shmem, args->tally.ids, token, n);

		run_add(args, group, by_rank, by_node + comm->nodes);
		coop_for (node, comm->nodes)
			coop_atomic_add(&by_node[node],
					bit_count(tile_token_bits(args, group, 0, node)));
		coop_for (p, n * comm->ranks)
			args->tally.in_rank[(size_t)token * comm->ranks + p] =
				has_bit(group.bins[p % comm->ranks], p / comm->ranks);
		coop_sync();
	}
}

#endif
