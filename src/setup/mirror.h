/* SPDX-License-Identifier: MIT */
/*
 * One real node that stands for a whole cluster, so that ferry_perf can measure it on one machine.
 *
 * If every node has the same tokens, and chooses the experts that lie equally far after its own,
 * then a node gets from the n-th before it just the bytes that it sends to the n-th after it. So
 * each link leads back to its own rank, and arrives there as that other link. The other nodes are
 * then exactly as fast as the real one. With any other tokens the results are wrong.
 */
#ifndef FERRY_SETUP_MIRROR_H
#define FERRY_SETUP_MIRROR_H

#include "plan/rank_map.h"

/* Makes the map of one node that of node 0 among so many. */
int mirror_map(struct rank_map *map, uint32_t nodes);

/* Repeats what was gathered from the real ranks for all others. */
int mirror_gathered(const struct rank_map *map, uint32_t real_ranks, size_t bytes, void **all);

#endif
