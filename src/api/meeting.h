/* SPDX-License-Identifier: MIT */
/*
 * The hosts of a node's ranks meet in their host windows, since the caller's all-gather serves only
 * create. A meeting is held for all or called off for all, even if a rank comes at the deadline.
 */
#ifndef FERRY_API_MEETING_H
#define FERRY_API_MEETING_H

#include "health/health.h"
#include "setup/comm.h"

enum meeting_call {
	MEETING_ALLOC,
	MEETING_FREE,
};

/* What a rank brings. */
struct meeting_note {
	uint32_t call;	/* enum meeting_call */
	uint64_t bytes; /* of the array */
	uint64_t offset;
	struct share_address address;
};

/* A rank's place in the series of meetings. The group's lock guards it. */
struct meetings {
	const struct comm *comm;
	struct health *health;
	uint64_t number; /* of the latest: the call, and then the step within it */
	uint32_t side;	 /* changes with each that is held */
	struct meeting_note note;
};

/* Starts a call's meetings. Calls are counted, so a late rank never joins a later one. */
void meetings_begin(struct meetings *m, struct meeting_note note);

/*
 * Waits for the node's ranks. `err` is this rank's failure so far, with its text. Returns the same
 * on all: the lowest rank's failure, or why the meeting was called off. An error ends the call.
 */
int meeting_attend(struct meetings *m, int err);

/* A local rank's note. Valid from a meeting that went well until the next. */
const struct meeting_note *meeting_note_of(const struct meetings *m, uint32_t local_rank);

/* That rank's number in the group. */
static inline uint32_t meeting_rank_of(const struct meetings *m, uint32_t local_rank)
{
	const struct rank_map *map = &m->comm->map;

	return local_members_of(map)[map->local_rank - m->comm->heap.local_rank + local_rank];
}

#endif
