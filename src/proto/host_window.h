/* SPDX-License-Identifier: MIT */
/* The host memory where the kernels and the proxy meet. Valid as C and as CUDA. */
#ifndef FERRY_PROTO_HOST_WINDOW_H
#define FERRY_PROTO_HOST_WINDOW_H

#include <assert.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define DEV_INLINE static __device__ __forceinline__
#else
#define DEV_INLINE static inline
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))

enum {
	LINE_BYTES = 128,
	SECTOR_BYTES = 32,
	CHANNELS = 2,
	MAX_RAILS = 4,	     /* NICs of a rank */
	MAX_BUF_SLOTS = 128, /* chunks that a buffer can hold */
	SIGNAL_HEADER = MAX_BUF_SLOTS,
	SIGNAL_CREDIT,
	MIN_WRITE_BYTES = 256, /* cxi copies smaller writes through the CPU */
	CALL_STEP = 1 << 23,   /* between the first rounds of a channel's calls */
};

/*
 * What has arrived on one stream: a flag for each slot, the header and the credit. A flag holds a
 * round: CALL_STEP for each of its channel's earlier calls, and then those of this call. So flags
 * only rise, nothing is cleared, and ranks need not agree on how many rounds a call had.
 */
struct signals {
	alignas(LINE_BYTES) uint64_t flag[SIGNAL_CREDIT + 1];
};

/*
 * A tag names the flag that a write raises, and the low bits of its new value. `link` is the
 * sender's in a descriptor, and the receiver's when the tag arrives.
 */
enum {
	IMM_LINK_BITS = 11,
	IMM_CHANNEL_SHIFT = 11,
	IMM_SIGNAL_SHIFT = 12,
	IMM_ROUND_SHIFT = 20,
};

DEV_INLINE uint32_t imm_make(uint32_t link, uint32_t channel, uint32_t flag, uint64_t round)
{
	return link | channel << IMM_CHANNEL_SHIFT | flag << IMM_SIGNAL_SHIFT |
	       (uint32_t)round << IMM_ROUND_SHIFT;
}

/*
 * Asks for one write, from a send buffer to the same offset of the peer's receive buffer. Each word
 * vouches for itself with its position in the ring, so both can go in one store, whole or not.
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
	CAUSE_ENDED,  /* it is a local peer whose process has died, or has destroyed the group */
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
struct heartbeat {
	uint64_t beat;		  /* a count from HEARTBEAT_TICK, then the bits below */
	uint64_t joining, joined; /* call numbers */
};

enum {
	HEARTBEAT_DEPTH = 15,  /* the fewest waits that lead from it to a rank that does not wait */
	HEARTBEAT_ASKS = 16,   /* it wants an answer */
	HEARTBEAT_MASKED = 32, /* these two are for one hearer: it has masked that rank */
	HEARTBEAT_SETTLED = 64, /* all that it has written to that rank has arrived */
	HEARTBEAT_OUT = 128, /* it has failed or is excluded, so its masks say nothing of others */
	HEARTBEAT_TICK = 1 << 8,
};

/* The start of a rank's host window. A struct regard for each rank follows. */
struct host_ctrl {
	/* By the kernels: the rounds that this rank has consumed. The node's proxies read it. */
	alignas(LINE_BYTES) uint64_t progress[CHANNELS];
	alignas(LINE_BYTES) struct fault fault;
	uint64_t faulted; /* after `fault` */
	uint64_t routed;  /* 1 + the rows of ferry_route(), after its counts; cleared by the host */
	uint64_t clear_awaited; /* the clear, counted from 1, without which a launch cannot begin */
	/* By the host. */
	alignas(LINE_BYTES) uint64_t abort; /* end every wait: the failure has been logged */
	struct heartbeat heartbeat;
	struct fault first_error; /* the group's first failure */
	uint64_t has_error;	  /* after `first error` */
	uint64_t excluded;	  /* before the masks that an exclusion sets */
	uint64_t resume_round;	  /* which the latest clear has agreed on */
	uint64_t cleared; /* after that, `excluded` and the masks: the clears that have ended */
	alignas(LINE_BYTES) char presence[LINE_BYTES]; /* the watchdog's mutex, for its local peers
							*/
};

enum {
	WAIT_CODE_BITS = 8
};

enum mask {
	MASK_NONE,
	MASK_FOUND, /* by the watchdog, or from before the latest clear */
	MASK_ASKED, /* by the caller */
};

struct peer_state {
	uint64_t wait; /* while a step awaits that rank: the nanoseconds, then the fault_code */
	uint64_t
		masked; /* enum mask; the kernels follow it at their next long wait for that rank */
};

/* Where things are in a host window: the same on every rank of a group. */
struct host_layout {
	uint64_t bytes;
	uint64_t signals_at; /* struct signals [link][channel] */
	uint64_t ring_at;    /* struct desc [rails][1 << ring_bits] */
	uint64_t counts_at;  /* the counts of ferry_route(), for the host */
	uint32_t buffer_bytes;
	uint32_t ring_bits, rails;
	uint32_t side_buffers; /* the links' send buffers, which as many receive buffers follow */
};

enum buffer_side {
	SEND_BUFFER,
	RECV_BUFFER,
};

/* Where a buffer is among those of the links: [send buffer, receive buffer][link][channel]. */
DEV_INLINE uint64_t net_buffer_at(const struct host_layout *far, uint32_t link, uint32_t channel,
				  enum buffer_side side)
{
	return (uint64_t)(side * far->side_buffers + link * CHANNELS + channel) * far->buffer_bytes;
}

DEV_INLINE struct peer_state *peer_state_of(struct host_ctrl *ctrl, uint32_t rank)
{
	return (struct peer_state *)(ctrl + 1) + rank;
}

DEV_INLINE uint64_t desc_lap(const struct host_layout *far, uint64_t at)
{
	return ((at >> far->ring_bits) + 1) << 2 * DESC_BITS;
}

DEV_INLINE struct desc *ring_desc(const struct host_layout *far, char *window, uint32_t rail,
				  uint64_t at)
{
	return (struct desc *)(window + far->ring_at) +
	       (rail << far->ring_bits | ((uint32_t)at & ((1U << far->ring_bits) - 1)));
}

DEV_INLINE uint64_t *host_signal(const struct host_layout *far, char *window, uint32_t link,
				 uint32_t channel, uint32_t flag)
{
	const uint32_t words = SECTOR_BYTES / sizeof(uint64_t),
		       sectors = sizeof(struct signals) / SECTOR_BYTES;

	/* A GPU's reads of one host sector take turns, so chunks that follow lie apart. */
	return (uint64_t *)(window + far->signals_at) +
	       (((size_t)link * CHANNELS + channel) * sectors + flag % sectors) * words +
	       flag / sectors;
}

static_assert(sizeof(struct desc) == 16, "a descriptor is 16 bytes");
static_assert(sizeof(struct signals) == 1152, "C and CUDA agree on the flags");
static_assert(sizeof(struct host_ctrl) == 512 && sizeof(struct fault) == 24, "and on the mail");
static_assert(SIGNAL_CREDIT < 1 << (IMM_ROUND_SHIFT - IMM_SIGNAL_SHIFT), "a tag can name any flag");

#endif
