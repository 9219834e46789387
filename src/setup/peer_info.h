/* SPDX-License-Identifier: MIT */
/* What ranks tell each other first: where they run, and the settings that must be the same. */
#ifndef FERRY_SETUP_PEER_INFO_H
#define FERRY_SETUP_PEER_INFO_H

#include "config/config.h"
#include "plan/rank_map.h"
#include "proto/device.h"
#include "util/share.h"

enum {
	PEER_INFO_NUMBERS = 10
};

/* Why two ranks of a machine cannot be one node. */
enum reach_fault {
	REACH_FINE,
	REACH_HIDDEN,
	REACH_NO_ACCESS,
	REACH_NO_ECHO,
	REACH_CONTAINERS,
	REACH_FAULTS,
};

/* What a rank has found out in the earlier tries of a create. */
struct reach {
	struct rank_set unreached;
	uint32_t peer, fault; /* the last of those, and its enum reach_fault */
};

struct peer_info {
	char settings[COMMON_SETTINGS][WORD_BYTES];
	uint64_t numbers[PEER_INFO_NUMBERS];
	uint32_t rank, node;
	uint32_t gpus; /* that it sees */
	struct reach reach;
	char boot[40]; /* names the running kernel, which containers share */
	char machine[128];
	char gpu[16];
	struct share_address share;
};

/* What a rank learns from all of them, beside its map. */
struct placement {
	uint32_t machine, machines;   /* this rank's is named by its first rank */
	uint32_t gpu_ranks, gpu_turn; /* those on its GPU, and how many of them are lower */
	bool node_has_other_gpus;
	uint32_t route_key;
};

/* The most that the settings allow in a node. */
static inline uint32_t most_node_ranks(const struct config *config)
{
	const uint64_t asked = config->settings.number[SET_RANKS_PER_NODE];
	const uint32_t limit = config->opts.masks ? MOST_SEATS : FERRY_MAX_RANKS;

	if (config->settings.number[SET_P2P_DISABLE])
		return 1;
	return (uint32_t)MIN(OR_DEFAULT(asked, limit), limit);
}

/* A route is good in any group that gives its rank the same. */
uint32_t route_key_of(const struct rank_map *map);

/* All but `reach` and `share`. */
void peer_info_fill(const struct config *config, const struct device *device,
		    struct peer_info *mine);

/* Checks that all ranks agree, and finds this one's place among them. */
int peer_infos_read(const struct config *config, const struct device *device,
		    const struct peer_info *all, struct rank_map *map, struct placement *placement);

#endif
