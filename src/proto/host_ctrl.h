/* SPDX-License-Identifier: MIT */
/*
 * The start of a rank's host window, where its kernels, its watchdog and its node's proxies meet.
 */
#ifndef FERRY_PROTO_HOST_CTRL_H
#define FERRY_PROTO_HOST_CTRL_H

#include "proto/fault.h"
#include "proto/heartbeat.h"
#include "proto/view.h"

/* A struct ferry_peer_state for each rank follows it, and with masks the latest view. */
struct host_ctrl {
	/* Written by the kernels. */
	alignas(LINE_BYTES)
		uint64_t progress[CHANNELS]; /* the last round that they have consumed */
	uint64_t credit_due[CHANNELS];	     /* the last call's end that no header will tell of */
	uint64_t credit_asked[CHANNELS];     /* the last for which a kernel lacks a link's credit */
	alignas(LINE_BYTES) struct fault fault;
	uint64_t faulted; /* set after `fault` */
	uint64_t routed;  /* 1 + the rows of ferry_route(), after its counts; cleared by the host */
	struct ferry_fault user_fault;	       /* of the caller's own kernels */
	alignas(LINE_BYTES) uint64_t position; /* with masks, as are the next two */
	uint64_t lost_calls;
	struct mend_request request;

	/* Written by each rail's proxy: the descriptors that it needs no more. */
	alignas(LINE_BYTES) uint64_t retired[MAX_RAILS][FERRY_LINE_WORDS];

	/* Written by the host. */
	alignas(LINE_BYTES) uint64_t abort; /* ends every wait: the failure has been logged */
	uint64_t halt_at;		    /* with masks: no launch is to pass this position */
	uint64_t answer;		    /* to the latest request */
	uint64_t origin;		    /* the position from which its heartbeats count */
	struct fault first_error;	    /* of the whole group */
	uint64_t has_error;		    /* set after `first_error` */
	uint64_t excluded;		    /* set before the masks that an exclusion sets */
	char *arrays; /* as in struct dev_comm, for a graph that is older than the first array */
	alignas(LINE_BYTES) struct heartbeat_post heartbeat;
	alignas(LINE_BYTES) char presence[LINE_BYTES]; /* a mutex: see health/presence.h */
	alignas(LINE_BYTES) char seat[4 * LINE_BYTES]; /* see api/meeting.c */
};

static_assert(sizeof(struct host_ctrl) == 1792, "C and CUDA agree on the layout");

/* A peer's `masked`. The last two are verdicts, which keep it out of the next view. */
enum mask {
	MASK_NONE,
	MASK_TOLD,  /* another rank blames it for a call that was lost */
	MASK_FOUND, /* by the watchdog, or it has yet to be admitted */
	MASK_ASKED, /* by the caller */
};

DEV_INLINE struct ferry_peer_state *peer_state_of(const struct host_ctrl *ctrl, uint32_t rank)
{
	return (struct ferry_peer_state *)(ctrl + 1) + rank;
}

DEV_INLINE struct view *latest_view(const struct host_ctrl *ctrl, uint32_t ranks)
{
	return (struct view *)peer_state_of(ctrl, ranks);
}

DEV_INLINE struct ferry_watch watch_of(const struct host_ctrl *ctrl, uint64_t timeout_ns)
{
	const struct ferry_watch watch = {peer_state_of(ctrl, 0), &ctrl->abort,
					  &ctrl->heartbeat.count, timeout_ns};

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

static inline bool has_masked(const struct host_ctrl *ctrl, uint32_t rank)
{
	return mask_load(ctrl, rank) >= MASK_FOUND;
}

/*
 * A rank's heartbeat, with whether it has masked the receiver. The two are of one moment, since a
 * reset changes the masks before the heartbeat, and an exclusion after it.
 */
static inline struct heartbeat heartbeat_for(const struct host_ctrl *ctrl, uint32_t receiver)
{
	for (;;) {
		const bool masked = has_masked(ctrl, receiver);
		struct heartbeat h = heartbeat_load(&ctrl->heartbeat);

		if (masked)
			h.beat |= HEARTBEAT_MASKED;
		if (masked == has_masked(ctrl, receiver))
			return h;
	}
}

/* The position that its kernels have reached, as its heartbeats count. */
static inline uint64_t position_shown(const struct host_ctrl *ctrl)
{
	const uint64_t origin = __atomic_load_n(&ctrl->origin, __ATOMIC_ACQUIRE);

	return __atomic_load_n(&ctrl->position, __ATOMIC_ACQUIRE) - origin;
}

#endif
