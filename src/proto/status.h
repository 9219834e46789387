/* SPDX-License-Identifier: MIT */
/*
 * What each rank shows of itself: an anonymous file that its watchdog rewrites at every tick. Only
 * the same user can open it, by way of /proc, and it goes with the process.
 */
#ifndef FERRY_PROTO_STATUS_H
#define FERRY_PROTO_STATUS_H

#include "proto/base.h"
#include "util/error.h"
#include <ferry.h>

#define STATUS_NAME "ferry-status"

enum {
	STATUS_FORMAT = 2
};

struct status {
	uint32_t format, rank, ranks;
	uint64_t group, tick_ns, step;

	/* Its wait for the rank that is nearest to the cause, if `code` is not 0. */
	uint64_t waited_ns, silent_ns;
	uint32_t code, awaited, depth, others; /* that it awaits too */
	char host[65];			       /* of that rank */

	uint64_t masked[FERRY_MAX_RANKS / 64]; /* a bit for each rank */
	uint64_t lapses, wire_bytes, writes;   /* as in struct ferry_stats */
	char failure[ERROR_BYTES];
};

#endif
