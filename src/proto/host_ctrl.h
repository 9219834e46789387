/* SPDX-License-Identifier: MIT */
/*
 * The start of a rank's host window, where its kernels, its watchdog and its node's proxies meet.
 */
#ifndef FERRY_PROTO_HOST_CTRL_H
#define FERRY_PROTO_HOST_CTRL_H

#include "proto/fault.h"
#include "proto/heartbeat.h"

/* A struct ferry_peer_state for each rank of the group follows it. */
struct host_ctrl {
	/* Written by the kernels. */
	alignas(LINE_BYTES)
		uint64_t progress[CHANNELS]; /* the last round that they have consumed */
	uint64_t credit_due[CHANNELS];	     /* the last call's end that no header will tell of */
	uint64_t credit_asked[CHANNELS];     /* the last for which a kernel lacks a link's credit */
	alignas(LINE_BYTES) struct fault fault;
	uint64_t faulted; /* set after `fault` */
	uint64_t routed;  /* 1 + the rows of ferry_route(), after its counts; cleared by the host */
	uint64_t clear_awaited; /* the clear, counted from 1, without which a launch cannot begin */
	struct ferry_fault user_fault; /* of the caller's own kernels */

	/* Written by each rail's proxy: the descriptors that it needs no more. */
	alignas(LINE_BYTES) uint64_t retired[MAX_RAILS][FERRY_LINE_WORDS];

	/* Written by the host. */
	alignas(LINE_BYTES) uint64_t abort; /* ends every wait: the failure has been logged */
	struct heartbeat heartbeat;
	struct fault first_error; /* of the whole group */
	uint64_t has_error;	  /* set after `first_error` */
	uint64_t excluded;	  /* set before the masks that an exclusion sets */
	uint64_t resume_seq;	  /* which the latest clear has agreed on */
	uint64_t cleared; /* the clears that have ended; after that, `excluded` and the masks */
	char *arrays; /* as in struct dev_comm, for a graph that is older than the first array */
	alignas(LINE_BYTES) char presence[LINE_BYTES]; /* a mutex: see health/presence.h */
	alignas(LINE_BYTES) char seat[4 * LINE_BYTES]; /* see api/meeting.c */
};

static_assert(sizeof(struct host_ctrl) == 1536, "C and CUDA agree on the layout");

/* A peer's `masked`. Kernels follow it at their next long wait for that rank. */
enum mask {
	MASK_NONE,
	MASK_FOUND, /* by the watchdog, or from before the latest clear */
	MASK_ASKED, /* by the caller */
};

DEV_INLINE struct ferry_peer_state *peer_state_of(const struct host_ctrl *ctrl, uint32_t rank)
{
	return (struct ferry_peer_state *)(ctrl + 1) + rank;
}

DEV_INLINE struct ferry_watch watch_of(const struct host_ctrl *ctrl, uint64_t timeout_ns)
{
	const struct ferry_watch watch = {peer_state_of(ctrl, 0), &ctrl->abort,
					  &ctrl->heartbeat.beat, timeout_ns};

	return watch;
}

static inline uint64_t wait_unpack_ns(uint64_t wait)
{
	return wait >> 8;
}

static inline enum fault_code wait_unpack_code(uint64_t wait)
{
	return (enum fault_code)(uint8_t)wait;
}

static inline enum mask mask_load(const struct host_ctrl *ctrl, uint32_t rank)
{
	return (enum mask)__atomic_load_n(&peer_state_of(ctrl, rank)->masked, __ATOMIC_ACQUIRE);
}

static inline void mask_store(struct host_ctrl *ctrl, uint32_t rank, enum mask mask)
{
	__atomic_store_n(&peer_state_of(ctrl, rank)->masked, mask, __ATOMIC_RELEASE);
}

/*
 * A rank's heartbeat, with whether it has masked the receiver. The two are of one moment, since a
 * clear changes the masks before the heartbeat, and an exclusion after it.
 */
static inline struct heartbeat heartbeat_for(const struct host_ctrl *ctrl, uint32_t receiver)
{
	for (;;) {
		enum mask mask = mask_load(ctrl, receiver);
		struct heartbeat h = heartbeat_load(&ctrl->heartbeat);

		if (mask != MASK_NONE)
			h.beat |= HEARTBEAT_MASKED;
		if (mask == mask_load(ctrl, receiver))
			return h;
	}
}

#endif
