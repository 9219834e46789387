/* SPDX-License-Identifier: MIT */
/*
 * The self-test's ranks. There are two or more sides: the launcher's processes, or two threads if
 * there is no launcher. A side is one rank, or two threads on neighbouring GPUs.
 */
#ifndef FERRY_TOOLS_RANKS_H
#define FERRY_TOOLS_RANKS_H

#include "check/stream.h"
#include "tools/launcher.h"
#include <ferry.h>

struct rank {
	uint32_t rank, ranks, side;
	int32_t device;
	bool first; /* of its process */
	struct stream *stream;
	struct meeting *meeting;
};

void ranks_run(uint32_t side_ranks, void (*body)(struct rank *m, void *arg), void *arg);

/* Collective. The gather is a ferry_allgather_fn. If either fails, the self-test ends. */
int rank_gather(const void *mine, void *all, size_t bytes, void *rank);
double rank_most(struct rank *m, double mine);

#endif
