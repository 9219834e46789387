/* SPDX-License-Identifier: MIT */
/* Where a rank's own tokens would go. It needs no other rank, and so no channel and no ticket. */
#ifndef FERRY_STEPS_TALLY_H
#define FERRY_STEPS_TALLY_H

#include "steps/count.h"

/* Each lane takes a token at a time. A CPU rank has one crew here: its additions are not atomic. */
STEP void tally_run(const struct call *k, uint32_t crew)
{
	const struct view *v = &k->view;
	const struct route *r = &k->route;
	uint32_t *by_node = k->tallies + v->ranks, *by_expert = by_node + v->nodes;

	for (uint32_t token = crew * LANES + lane(); token < r->tokens; token += k->crews * LANES) {
		uint8_t *in_rank = k->in_rank + (size_t)token * v->ranks;
		uint16_t nodes[FERRY_MAX_TOPK];
		uint32_t n = 0;

		each_in (rank, 0, v->ranks)
			in_rank[rank] = 0;
		each_in (slot, 0, r->topk) {
			int64_t id = route_id(r, k->ids, (size_t)token * r->topk + slot);
			uint32_t rank, seen = 0;

			if (id < 0 || id >= r->experts)
				continue;
			rank = expert_owner(r, (uint32_t)id);
			lanes_add(&by_expert[id], 1);
			if (in_rank[rank])
				continue;
			in_rank[rank] = 1;
			lanes_add(&k->tallies[rank], 1);
			while (seen < n && nodes[seen] != v->places[rank].node)
				seen++;
			if (seen == n)
				lanes_add(&by_node[nodes[n++] = v->places[rank].node], 1);
		}
	}
}

#endif
