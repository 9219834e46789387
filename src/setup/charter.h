/* SPDX-License-Identifier: MIT */
/* What a group has chosen at create. A rank that joins later learns it, and chooses the same. */
#ifndef FERRY_SETUP_CHARTER_H
#define FERRY_SETUP_CHARTER_H

#include "setup/net.h"

struct charter {
	uint64_t group_id;
	char settings[COMMON_SETTINGS][WORD_BYTES];
	char provider[WORD_BYTES];
	uint32_t ranks, max_tokens, hidden, experts, topk;
	uint32_t is_gpu, gpu_ranks, machines;
	uint32_t rails, direct, immediates, room;
	uint64_t device_bytes, host_bytes;
	struct {
		uint32_t node;
		struct claim claim;
	} places[FERRY_MAX_RANKS];
};

static inline size_t charter_bytes(uint32_t ranks)
{
	return offsetof(struct charter, places) + ranks * sizeof(*((struct charter *)0)->places);
}

struct comm;

/* By a founder, at the end of create. `claims` is NULL if it has no rails. */
void charter_write(struct charter *charter, const struct comm *comm, const struct claim *claims);

/* By a rank that joins, before its comm is opened. */
int charter_configure(const struct charter *charter, struct ferry_opts *opts,
		      struct settings *settings);

#endif
