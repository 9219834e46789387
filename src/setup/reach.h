/* SPDX-License-Identifier: MIT */
/* Ranks of one machine that cannot reach each other's memory, and what the user is told. */
#ifndef FERRY_SETUP_REACH_H
#define FERRY_SETUP_REACH_H

#include "setup/peer_info.h"
#include <errno.h>

/* A rank has noted a peer, so create must start again with smaller nodes. No user gets it. */
#define EUNREACHED ENOANO

/* Returns -EUNREACHED. */
int reach_note(struct reach *reach, uint32_t peer, enum reach_fault fault);

/* Says on rank 0 why GPUs of one machine are in different nodes, if the user did not ask for it. */
void reach_warn(const struct config *config, const struct peer_info *all,
		const struct rank_map *map);

#endif
