/* SPDX-License-Identifier: MIT */
/* What a rank's watchdog says of it at each tick. Proxies carry it, and local peers read it. */
#ifndef FERRY_PROTO_HEARTBEAT_H
#define FERRY_PROTO_HEARTBEAT_H

#include "proto/base.h"

/* Without masks it has only the first field. */
struct heartbeat {
	uint64_t beat; /* a count of ticks, in units of HEARTBEAT_TICK, and the bits below */

	uint64_t era;		 /* the round of the last reset, from which positions count */
	uint64_t position, halt; /* that it has reached, and that its view cannot pass */
	uint64_t round;		 /* of its view, or of the next if that is stale */
	uint64_t digest;	 /* of its pledge */
	uint16_t members;	 /* that it has pledged to go on with */
	uint16_t accused;	 /* one that its view has lost, or NOBODY */
	uint32_t accused_life;
};

enum {
	/* A number: the fewest waits that lead from the rank to one that does not wait. */
	HEARTBEAT_DEPTH = 15,
	HEARTBEAT_ASKS = 1 << 4,    /* it wants an answer */
	HEARTBEAT_MASKED = 1 << 5,  /* it has masked the receiver */
	HEARTBEAT_SETTLED = 1 << 6, /* all that it has written to the receiver has arrived */
	HEARTBEAT_OUT =
		1 << 7, /* it has failed or is excluded, so its masks say nothing of others */
	HEARTBEAT_LEFT = 1 << 8,

	HEARTBEAT_STALE = 1 << 9,
	HEARTBEAT_SAW_END = 1 << 10, /* of the accused's process or group */
	HEARTBEAT_RESETS = 1 << 11,
	HEARTBEAT_VOTES = 1 << 12, /* a launch of its own waits for the next view */
	HEARTBEAT_PLEDGES = 1 << 13,
	HEARTBEAT_MAY_REDO = 1 << 14,
	/* If it and another cannot both stay, it goes sooner for either, more for the second. */
	HEARTBEAT_SHUNNED = 1 << 15, /* a member has masked it first */
	HEARTBEAT_YIELDS =
		1 << 16, /* it is new or was excluded, or a write of its own has failed */
	HEARTBEAT_TICK = 1 << 17,
};

enum {
	HEARTBEAT_WORDS = sizeof(struct heartbeat) / sizeof(uint64_t)
};

union heartbeat_words {
	struct heartbeat heartbeat;
	uint64_t words[HEARTBEAT_WORDS];
};

/* For one writer, which may die at any moment: so it fills the copy that is not the latest. */
struct heartbeat_post {
	uint64_t count;
	union heartbeat_words copies[2];
};

static inline uint64_t heartbeat_ticks(struct heartbeat h)
{
	return h.beat / HEARTBEAT_TICK;
}

static inline uint32_t heartbeat_depth(struct heartbeat h)
{
	return h.beat & HEARTBEAT_DEPTH;
}

static inline uint64_t heartbeat_count(const struct heartbeat_post *post)
{
	return __atomic_load_n(&post->count, __ATOMIC_ACQUIRE);
}

static inline void heartbeat_store(struct heartbeat_post *to, struct heartbeat h)
{
	const union heartbeat_words from = {h};
	const uint64_t count = heartbeat_count(to) + 1;

	for (uint32_t i = 0; i < HEARTBEAT_WORDS; i++)
		__atomic_store_n(&to->copies[count % 2].words[i], from.words[i], __ATOMIC_RELEASE);
	__atomic_store_n(&to->count, count, __ATOMIC_RELEASE);
}

static inline struct heartbeat heartbeat_load(const struct heartbeat_post *from)
{
	union heartbeat_words to;
	uint64_t count;

	do {
		count = heartbeat_count(from);
		for (uint32_t i = 0; i < HEARTBEAT_WORDS; i++)
			to.words[i] = __atomic_load_n(&from->copies[count % 2].words[i],
						      __ATOMIC_ACQUIRE);
	} while (count != heartbeat_count(from));
	return to.heartbeat;
}

#endif
