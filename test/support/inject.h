/* SPDX-License-Identifier: MIT */
/* A fault that one rank of a team brings on itself, and what all must then make of it. */
#ifndef FERRY_TEST_SUPPORT_INJECT_H
#define FERRY_TEST_SUPPORT_INJECT_H

#include "test/support/fakes.h"
#include "test/support/round_trip.h"

enum failure {
	FAILURE_LATE, /* it makes no more calls */
	FAILURE_ABORT,
	/* These need fake NICs, and another node. */
	FAILURE_MUTE,
	FAILURE_DEAF,
	FAILURE_DEAD,
	FAILURE_COMPLETION,
	/* These need processes. */
	FAILURE_STOP,
	FAILURE_KILL,
	FAILURES,
};

extern const char *const failure_names[FAILURES];

/* All ranks share it: take it from team_shared(). */
struct injection {
	uint64_t seed;
	enum failure failure;
	uint32_t victim, delay_us;

	uint32_t done; /* ranks other than the victim that have seen enough */
	uint32_t struck;
	uint64_t began_ms, slowest_ms; /* until a rank knew */
	struct rank *rank;	       /* these are the victim's own */
	struct fake_plan *plan;
	pthread_t timer;
	bool timed;
	pid_t pid;
};

/* By the victim. It strikes after the delay, wherever the rank then is. */
void inject_start(struct rank *r, struct injection *i);

static inline bool failure_is_a_nics(enum failure failure)
{
	return failure >= FAILURE_MUTE && failure < FAILURE_STOP;
}

/* By all that live, when they have seen enough. Ends the fault, if it can be ended. */
void inject_end(struct rank *r, struct injection *i);

/* The group has failed, and blames the victim, its host and its NIC. */
void inject_check_blame(struct rank *r, struct injection *i, int err);

/* After the victim's drop from a team with `nodes`: the rest create a group, which is exact. */
void inject_regroup(struct rank *r, const struct injection *i);

#endif
