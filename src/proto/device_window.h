/* SPDX-License-Identifier: MIT */
/* A rank's device window: its own memory, mapped by its node. It starts with a struct control. */
#ifndef FERRY_PROTO_DEVICE_WINDOW_H
#define FERRY_PROTO_DEVICE_WINDOW_H

#include "proto/box.h"

/* Where the rest is: the same on every rank of a group. */
struct device_layout {
	uint64_t bytes;
	uint64_t local_peers_at; /* struct local_peer [local rank][channel] */
	uint64_t signals_at;	 /* struct signals [rank][channel]: see transport/signal.h */
	uint64_t boxes_at;	 /* [local rank][channel], or 0 if there are none: see box.h */
	/*
	 * [local rank][channel]: its staging ring here, or this rank's buffer. With masks, this and
	 * the local peers have as many again, for the seats that are inherited: see staging.h.
	 */
	uint64_t buffers_at;
	uint32_t ring_bytes; /* of each of those */
};

/*
 * Stays in a channel's `exited` once the group has failed, so the last coop learns that for free.
 */
#define EXITED_FAILED (UINT64_C(1) << 32)

/* Counts the coops that have read rows in a local peer's arrays. */
#define EXITED_BORROWER (UINT64_C(1) << 16)

/* A channel's state. It advances on the device, so that graphs can replay a call. */
struct channel {
	alignas(LINE_BYTES) uint64_t seq; /* SEQ_PER_CALL for each earlier call */
	uint64_t reduce_steps;		  /* of all earlier calls */
	uint64_t swept; /* 1 + the last call that has emptied this rank's boxes, or 0 */
	alignas(LINE_BYTES) uint64_t ticket;
	alignas(LINE_BYTES) uint64_t exited; /* coops of this launch, and the two above */
	uint64_t fenced; /* with masks: 0 once all coops that have left have fenced */
	alignas(LINE_BYTES) uint64_t counted; /* tiles */
	alignas(LINE_BYTES) uint64_t planned; /* seq + SEQ_PER_CALL + the most tokens of a rank */
	alignas(LINE_BYTES) uint64_t consumed[ROUNDS]; /* work items that have read each round */
	uint64_t parts_done[MAX_BUF_SLOTS];	       /* of the chunk in each slot */
	uint64_t freed[MAX_BUF_SLOTS]; /* the last step that was summed out of each staging slot */
	uint64_t sent_in; /* with masks: the view of the open call's send half, as a stamp */
};

#define HALTED (UINT64_C(1) << 32)

struct control {
	struct channel channel[CHANNELS];
	alignas(LINE_BYTES) uint64_t posted[MAX_RAILS]; /* descriptors */
	alignas(LINE_BYTES) uint64_t retired_copies[MAX_RAILS];
	alignas(LINE_BYTES) uint64_t failed; /* counts failures, and halts in units of HALTED */
	uint64_t user_failures;

	/* With masks. */
	uint64_t position, requests; /* see proto/view.h */
	uint64_t evicted;	     /* by a local peer, which may overwrite what this rank reads */
};

/* What a rank keeps about one rank of its node, itself included. */
struct local_peer {
	/* Written by that rank. */
	alignas(LINE_BYTES) uint64_t progress; /* the last round that it has consumed */
	uint64_t intent;
	uint64_t staged[MAX_BUF_SLOTS]; /* of each slot of its staging ring here */

	alignas(LINE_BYTES) uint64_t parts_done[MAX_BUF_SLOTS]; /* of what this rank stages there */
};

/* `staged` has the step in that slot, and whether the slot has loans in place of sums. */
DEV_INLINE uint64_t staged_of(uint64_t step, bool lent)
{
	return step << 1 | lent;
}

DEV_INLINE bool staged_is_lent(uint64_t staged)
{
	return staged & 1;
}

#endif
