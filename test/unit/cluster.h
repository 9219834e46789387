/* SPDX-License-Identifier: MIT */
/* One rank's plans for a cluster that exists only on paper. */
#ifndef FERRY_TEST_UNIT_CLUSTER_H
#define FERRY_TEST_UNIT_CLUSTER_H

#include "plan/chunking.h"
#include "plan/route_layout.h"
#include "plan/schedule.h"

#define PAPER_IN_PLACE ((struct in_place_bytes){256 << 10, 256 << 10})

struct cluster {
	const char *nodes; /* a letter for each rank */
	bool masks;
	uint64_t window_bytes;		   /* the default if 0 */
	uint32_t max_tokens, hidden, topk; /* that create is told of */
};

struct paper_call {
	enum call_kind kind;
	uint32_t halves, tokens, hidden, topk;
	struct device_share device;
	uint32_t max_tokens, stride, flags;
	uint32_t experts; /* 256 if 0 */
	uint32_t rows;	  /* if 0, max_tokens for each rank */
	bool per_expert, registered, unaligned, no_node_sum, new_weights;
};

void cluster_map(struct cluster cluster, uint32_t rank, struct rank_map *map);
int cluster_window(struct cluster cluster, const struct rank_map *map, struct window_plan *window);

/* A call of BF16 rows, with all that plan/ chooses for it, and no memory. */
struct kernel_args cluster_call(struct cluster cluster, const struct rank_map *map,
				struct paper_call call);

#endif
