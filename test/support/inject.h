/* SPDX-License-Identifier: MIT */
/* A fault that one rank of a team brings on itself, and what all must then make of it. */
#ifndef FERRY_TEST_SUPPORT_INJECT_H
#define FERRY_TEST_SUPPORT_INJECT_H

#include "test/support/personality.h"

enum harm {
	HARM_LATE, /* it makes no more calls */
	HARM_ABORT,
	/* These need the stand-in, and another node. */
	HARM_MUTE,
	HARM_DEAF,
	HARM_POST,
	HARM_COMPLETION,
	/* These need processes. */
	HARM_STOP,
	HARM_KILL,
	HARMS,
};

extern const char *const harm_names[HARMS];

/* All ranks share it: take it from team_shared(). */
struct injury {
	uint64_t seed;
	enum harm harm;
	uint32_t victim, delay_us;

	uint32_t done; /* ranks other than the victim that have seen enough */
	uint32_t struck;
	uint64_t began_ms, slowest_ms; /* until a rank knew */
	struct rank *rank;	       /* these are the victim's own */
	struct standin_plan *plan;
	pthread_t timer;
	bool timed;
	pid_t pid;
};

/* By the victim. It strikes after the delay, wherever the rank then is. */
void injury_start(struct rank *r, struct injury *i);

static inline bool harm_is_a_nics(enum harm harm)
{
	return harm >= HARM_MUTE && harm < HARM_STOP;
}

/* By all that live, when they have seen enough. Ends the fault, if it can be ended. */
void injury_end(struct rank *r, struct injury *i);

/* The group has failed, and blames the victim, its host and its NIC. */
void injury_named(struct rank *r, struct injury *i, int err);

/* After the victim's drop from a team with `nodes`: the rest create a group, which is exact. */
void injury_regroup(struct rank *r, const struct injury *i);

#endif
