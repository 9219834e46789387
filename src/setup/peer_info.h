/* SPDX-License-Identifier: MIT */
/* What ranks tell each other first: where they run, and the settings that must be the same. */
#ifndef FERRY_SETUP_PEER_INFO_H
#define FERRY_SETUP_PEER_INFO_H

#include "api/group.h"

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

void peer_info_fill(const struct ferry_group *g, struct peer_info *mine);

/* Checks that all ranks agree, then gives each its node, and this one its machine and SMs. */
int peer_info_read(struct ferry_group *g, const struct peer_info *all);

#endif
