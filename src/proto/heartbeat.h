/* SPDX-License-Identifier: MIT */
/* What a rank's watchdog says of it at each tick. Proxies carry it, and local peers read it. */
#ifndef FERRY_PROTO_HEARTBEAT_H
#define FERRY_PROTO_HEARTBEAT_H

#include "proto/base.h"

struct heartbeat {
	uint64_t beat; /* a count of ticks, in units of HEARTBEAT_TICK, and the bits below */
	/* Call numbers. The rank is clearing its masks while the first exceeds the second. */
	uint64_t joining, joined;
};

enum {
	/* A number: the fewest waits that lead from the rank to one that does not wait. */
	HEARTBEAT_DEPTH = 15,
	HEARTBEAT_ASKS = 16,	/* it wants an answer */
	HEARTBEAT_MASKED = 32,	/* it has masked the receiver */
	HEARTBEAT_SETTLED = 64, /* all that it has written to the receiver has arrived */
	HEARTBEAT_OUT = 128, /* it has failed or is excluded, so its masks say nothing of others */
	HEARTBEAT_TICK = 1 << 8,
};

static inline uint64_t heartbeat_ticks(struct heartbeat h)
{
	return h.beat / HEARTBEAT_TICK;
}

static inline uint32_t heartbeat_depth(struct heartbeat h)
{
	return h.beat & HEARTBEAT_DEPTH;
}

static inline bool heartbeat_is_joining(struct heartbeat h)
{
	return h.joining > h.joined;
}

/* These two go in opposite orders, so the bits are no older than the call numbers. */
static inline void heartbeat_store(struct heartbeat *to, struct heartbeat h)
{
	__atomic_store_n(&to->beat, h.beat, __ATOMIC_RELEASE);
	__atomic_store_n(&to->joining, h.joining, __ATOMIC_RELEASE);
	__atomic_store_n(&to->joined, h.joined, __ATOMIC_RELEASE);
}

static inline struct heartbeat heartbeat_load(const struct heartbeat *from)
{
	struct heartbeat h;

	h.joined = __atomic_load_n(&from->joined, __ATOMIC_ACQUIRE);
	h.joining = __atomic_load_n(&from->joining, __ATOMIC_ACQUIRE);
	h.beat = __atomic_load_n(&from->beat, __ATOMIC_ACQUIRE);
	return h;
}

#endif
