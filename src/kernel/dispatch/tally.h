/* SPDX-License-Identifier: MIT */
/* Where a rank's own tokens would go. It needs no other rank, and so no channel and no ticket. */
#ifndef FERRY_KERNEL_DISPATCH_TALLY_H
#define FERRY_KERNEL_DISPATCH_TALLY_H

#include "kernel/dispatch/count.h"

/* Coops take the spans in turn. A CPU rank has one coop here: its additions are not atomic. */
DEV_INLINE void tally_run(const struct kernel_args *k, struct shmem *d, uint32_t coop)
{
	const struct dev_comm *v = &k->view;
	const struct route *r = &k->route;
	uint32_t *by_node = k->tallies + v->ranks;

	ROLLED
	for (uint32_t token = coop * r->span.n; token < r->tokens; token += k->coops * r->span.n) {
		uint32_t n = MIN(r->span.n, r->tokens - token);
		bool exact = span_mark(k, d, token, n * r->topk, NULL);

		span_tally(k, d, n * r->topk, exact, k->tallies, by_node + v->nodes);
		coop_for (node, v->nodes)
			coop_atomic_add(&by_node[node], bit_count(span_mask(v, d, node)));
		coop_for (p, n * v->ranks)
			k->in_rank[(size_t)token * v->ranks + p] =
				d->count.tokens[p % v->ranks] >> p / v->ranks & 1;
		coop_sync();
	}
}

#endif
