/* SPDX-License-Identifier: MIT */
/* The host memory where the steps and the proxy meet. Valid as C and as CUDA. */
#ifndef FERRY_PROTO_HOST_WINDOW_H
#define FERRY_PROTO_HOST_WINDOW_H

#include <assert.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define STEP static __device__ __forceinline__
#else
#define STEP static inline
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))

enum {
	LINE_BYTES = 128,
	SECTOR_BYTES = 32,
	CHANNELS = 2,
	MAX_RAILS = 4,	 /* NICs of a rank */
	MAX_SLOTS = 128, /* chunks that a box can hold */
	FLAG_HEADER = MAX_SLOTS,
	FLAG_CREDIT,
	MIN_WRITE_BYTES = 256, /* cxi copies smaller writes through the CPU */
	CALL_STEP = 1 << 23,   /* between the first rounds of a channel's calls */
};

/*
 * What has arrived on one stream: a flag for each slot, the header and the credit. A flag holds a
 * round: CALL_STEP for each of its channel's earlier calls, and then those of this call. So flags
 * only rise, nothing is cleared, and ranks need not agree on how many rounds a call had.
 */
struct flags {
	alignas(LINE_BYTES) uint64_t flag[FLAG_CREDIT + 1];
};

/*
 * A tag names the flag that a write raises, and the low bits of its new value. `link` is the
 * sender's in a descriptor, and the receiver's when the tag arrives.
 */
enum {
	TAG_LINK_BITS = 11,
	TAG_CHANNEL_SHIFT = 11,
	TAG_FLAG_SHIFT = 12,
	TAG_ROUND_SHIFT = 20,
};

STEP uint32_t tag_make(uint32_t link, uint32_t channel, uint32_t flag, uint64_t round)
{
	return link | channel << TAG_CHANNEL_SHIFT | flag << TAG_FLAG_SHIFT |
	       (uint32_t)round << TAG_ROUND_SHIFT;
}

/*
 * Asks for one write, from an outbox to the same offset of the peer's inbox. Each word vouches for
 * itself with its position in the ring, so both can go in one store, whole or not.
 */
struct desc {
	alignas(16) uint64_t range; /* the lap + 1, then bytes and offset in DESC_BITS each */
	uint64_t seal;		    /* (position + 1) << 32 | tag */
};

enum {
	DESC_BITS = 24
};

enum fault_code {
	FAULT_NONE,
	FAULT_ABORTED,	   /* the host failed first, and knows why */
	FAULT_WAIT_HEADER, /* the waits name the rank in `who` */
	FAULT_WAIT_ROWS,
	FAULT_WAIT_SUMS,
	FAULT_WAIT_ROOM,
	FAULT_WAIT_SELF,
	FAULT_ID,	/* token `who` has id `got`, and there are `want` experts */
	FAULT_SHAPE,	/* rank `who` has `got` in shape field `field`, not `want` */
	FAULT_ROWS,	/* `got` rows are needed, and `want` fit */
	FAULT_STRIDE,	/* a section has `got` rows, and the stride is `want` */
	FAULT_ROUTE,	/* the send part was not made as described */
	FAULT_UNFILLED, /* the receive part was not filled as described */
	FAULT_SHORT,	/* the rows that a combine lacks include a token's */
	FAULT_LATE_ID,	/* a combine gives token `who` the id `got`, which its route has not */
	FAULT_GARBLED,	/* rank `who` sent something out of range */
	/* The host finds the rest. */
	FAULT_CANCELED,
	FAULT_WRITE, /* a write to rank `want` failed with the errno `got`; `who` is to blame */
	FAULT_NIC,   /* the provider failed on `rail` with the errno `got` */
	FAULT_CODES,
};

/* What is known of the rank that a wait or a write blames. */
enum fault_cause {
	CAUSE_UNKNOWN,
	CAUSE_LATE,   /* it answers, and waits for nobody */
	CAUSE_SILENT, /* it does not answer on `rail` */
	CAUSE_DEAF,   /* it is the witness, and hears nobody on `rail` */
	CAUSE_CYCLE,  /* all that it waits for are waiting too */
	CAUSE_ENDED,  /* it is a neighbour whose process has died, or has destroyed the group */
	CAUSES,
};

/* It travels to every rank, so it holds no text. */
struct fault {
	int64_t got;
	uint32_t who, want;
	uint16_t by; /* the witness */
	uint8_t code, field, cause, rail;
};

/* What a rank's watch says of it. It is clearing its masks while `joining` exceeds `joined`. */
struct pulse {
	uint64_t beat;		  /* a count from PULSE_BEAT, then the bits below */
	uint64_t joining, joined; /* call numbers */
};

enum {
	PULSE_DEPTH = 15,   /* the fewest waits that lead from it to a rank that does not wait */
	PULSE_ASKS = 16,    /* it wants an answer */
	PULSE_MASKED = 32,  /* these two are for one hearer: it has masked that rank */
	PULSE_SETTLED = 64, /* all that it has written to that rank has arrived */
	PULSE_OUT = 128,    /* it has failed or is excluded, so its masks say nothing of others */
	PULSE_BEAT = 1 << 8,
};

/* The start of a rank's host window. A struct regard for each rank follows. */
struct mail {
	/* By the steps: the rounds that this rank has consumed. The node's proxies read it. */
	alignas(LINE_BYTES) uint64_t progress[CHANNELS];
	alignas(LINE_BYTES) struct fault fault;
	uint64_t faulted; /* after `fault` */
	uint64_t routed;  /* 1 + the rows of ferry_route(), after its counts; cleared by the host */
	uint64_t clear_awaited; /* the clear, counted from 1, without which a launch cannot begin */
	/* By the host. */
	alignas(LINE_BYTES) uint64_t abort; /* end every wait: the failure has been logged */
	struct pulse pulse;
	struct fault verdict;  /* the group's first failure */
	uint64_t judged;       /* after `verdict` */
	uint64_t excluded;     /* before the masks that an exclusion sets */
	uint64_t resume_round; /* which the latest clear has agreed on */
	uint64_t cleared; /* after that, `excluded` and the masks: the clears that have ended */
	alignas(LINE_BYTES) char presence[LINE_BYTES]; /* the watch's mutex, for its neighbours */
};

enum {
	WAIT_CODE_BITS = 8
};

enum mask {
	MASK_NONE,
	MASK_FOUND, /* by the watch, or from before the latest clear */
	MASK_ASKED, /* by the caller */
};

struct regard {
	uint64_t wait;	 /* while a step awaits that rank: the nanoseconds, then the fault_code */
	uint64_t masked; /* enum mask; the steps follow it at their next long wait for that rank */
};

/* Where things are in a host window: the same on every rank of a group. */
struct far_layout {
	uint64_t bytes;
	uint64_t flags_at;  /* struct flags [link][channel] */
	uint64_t ring_at;   /* struct desc [rails][1 << ring_bits] */
	uint64_t counts_at; /* the counts of ferry_route(), for the host */
	uint32_t box_bytes;
	uint32_t ring_bits, rails;
	uint32_t side_boxes; /* the links' outboxes, which as many inboxes follow */
};

enum box_side {
	OUTBOX,
	INBOX,
};

/* Where a box is among those of the links: [outbox, inbox][link][channel]. */
STEP uint64_t far_box_at(const struct far_layout *far, uint32_t link, uint32_t channel,
			 enum box_side side)
{
	return (uint64_t)(side * far->side_boxes + link * CHANNELS + channel) * far->box_bytes;
}

STEP struct regard *mail_regard(struct mail *mail, uint32_t rank)
{
	return (struct regard *)(mail + 1) + rank;
}

STEP uint64_t desc_lap(const struct far_layout *far, uint64_t at)
{
	return ((at >> far->ring_bits) + 1) << 2 * DESC_BITS;
}

STEP struct desc *far_desc(const struct far_layout *far, char *window, uint32_t rail, uint64_t at)
{
	return (struct desc *)(window + far->ring_at) +
	       (rail << far->ring_bits | ((uint32_t)at & ((1U << far->ring_bits) - 1)));
}

STEP uint64_t *far_flag(const struct far_layout *far, char *window, uint32_t link, uint32_t channel,
			uint32_t flag)
{
	const uint32_t words = SECTOR_BYTES / sizeof(uint64_t),
		       sectors = sizeof(struct flags) / SECTOR_BYTES;

	/* A GPU's reads of one host sector take turns, so chunks that follow lie apart. */
	return (uint64_t *)(window + far->flags_at) +
	       (((size_t)link * CHANNELS + channel) * sectors + flag % sectors) * words +
	       flag / sectors;
}

static_assert(sizeof(struct desc) == 16, "a descriptor is 16 bytes");
static_assert(sizeof(struct flags) == 1152, "C and CUDA agree on the flags");
static_assert(sizeof(struct mail) == 512 && sizeof(struct fault) == 24, "and on the mail");
static_assert(FLAG_CREDIT < 1 << (TAG_ROUND_SHIFT - TAG_FLAG_SHIFT), "a tag can name any flag");

#endif
