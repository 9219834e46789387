/* SPDX-License-Identifier: MIT */
/* What ranks tell each other first: where they run, and the settings that must be the same. */
#ifndef FERRY_SETUP_PEER_INFO_H
#define FERRY_SETUP_PEER_INFO_H

#include "config/config.h"
#include "plan/rank_map.h"
#include "proto/device.h"
#include "util/share.h"

enum {
	PEER_INFO_NUMBERS = 7
};

struct peer_info {
	char settings[COMMON_SETTINGS][WORD_BYTES];
	uint64_t numbers[PEER_INFO_NUMBERS];
	uint32_t rank, node;
	char machine[128];
	char gpu[16];
	struct share_address share;
};

/* What a rank learns from all of them, beside its map. */
struct placement {
	uint32_t machine, machines;   /* this rank's is named by its first rank */
	uint32_t gpu_ranks, gpu_turn; /* those on its GPU, and how many of them are lower */
	bool node_has_other_gpus;
	uint32_t route_key; /* a route is good in any group that gives its rank the same */
};

/* All but `share`. */
void peer_info_fill(const struct config *config, const struct device *device,
		    struct peer_info *mine);

/* Checks that all ranks agree, and finds this one's place among them. */
int peer_infos_read(const struct config *config, const struct device *device,
		    const struct peer_info *all, struct rank_map *map, struct placement *placement);

#endif
