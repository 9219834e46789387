/* SPDX-License-Identifier: MIT */
/* Which ranks form a node, who lands whose tokens, and so who has a link with whom. */
#ifndef FERRY_PLAN_RANK_MAP_H
#define FERRY_PLAN_RANK_MAP_H

#include "proto/kernel_args.h"

/* The host's copy of the tables in struct dev_comm, and what follows from all ranks' tables. */
struct rank_map {
	uint32_t most_locals, most_wires, most_p2p_ranks;
	uint32_t p2p_ranks; /* the ranks that map this one's windows: its node, unless it has masks
			     */
	uint16_t p2p_rank_ranks[FERRY_MAX_RANKS];
	uint16_t share_of[FERRY_MAX_RANKS]; /* equal for ranks that map each other's */
	uint16_t local_of[FERRY_MAX_RANKS];
	struct place places[FERRY_MAX_RANKS];
	struct node node_at[FERRY_MAX_RANKS];
	uint16_t members[FERRY_MAX_RANKS];
	uint16_t peers[FERRY_MAX_RANKS];
	uint16_t back_links[FERRY_MAX_RANKS]; /* [links] this rank's link at each peer */
	uint16_t *sources;
};

/*
 * Takes the view's rank and ranks, and each rank's node in places[].node, numbered in order of
 * first appearance. Fills the rest, and the view's other counts. The caller frees `served`.
 * With `masks`, those nodes only say who shares windows.
 */
int nodes_derive(struct rank_map *n, struct dev_comm *v, bool masks);

#endif
