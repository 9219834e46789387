/* SPDX-License-Identifier: MIT */
/*
 * A view is the set of ranks that a group with masks runs on, with all that follows from it. Its
 * ranks have agreed on it, and it holds for whole launches: see docs/design.md.
 */
#ifndef FERRY_PROTO_VIEW_H
#define FERRY_PROTO_VIEW_H

#include "proto/base.h"

enum {
	MOST_SEATS = 32 /* of a node */
};

/* A local rank's part as a forwarder. If that rank is masked, another inherits it. */
struct seat_info {
	alignas(4) uint16_t holder; /* the local rank that plays it; NOBODY if it has no sources */
	uint16_t next;		    /* another of that rank's, or NOBODY. Its own is the first. */
};

/* The other tables of struct dev_comm follow it, and change with it. */
struct view {
	uint64_t resets; /* so far. The kernels keep it, and the rest comes from the watchdog. */
	uint64_t round;	 /* of the agreement, which is also the number of its first call */
	uint32_t live;	 /* a bit for each local rank in it */
	uint32_t evicts; /* and for each that it has dropped alive */
	struct seat_info seats[MOST_SEATS];
	uint8_t masked[FERRY_MAX_RANKS];
};

/*
 * A launch that has halted asks its watchdog how to go on. It stands at a position, which counts
 * the halves of all calls before it.
 */
struct mend_request {
	uint64_t calls;	   /* at least as many as either channel has begun */
	uint64_t may_redo; /* its call still has all its inputs */
	uint64_t number;   /* counts the requests; set last */
};

/* With neither of the first two, the call is lost. */
enum mend_answer {
	MEND_REDO = 1,
	MEND_EXCLUDED = 2,
	MEND_NEW_VIEW = 4, /* it is in the host window */
	MEND_ANSWERS = 8,  /* an answer's word has its request's number times this */
};

#endif
