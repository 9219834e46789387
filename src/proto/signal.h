/* SPDX-License-Identifier: MIT */
/*
 * A signal is a 64-bit word that says that something has arrived. It holds a sequence number:
 * SEQ_PER_CALL for each earlier call on its channel, plus a round of this call. So signals only
 * rise, nothing is ever cleared, and ranks need not agree on how many rounds a call had.
 */
#ifndef FERRY_PROTO_SIGNAL_H
#define FERRY_PROTO_SIGNAL_H

#include "proto/base.h"

enum {
	SEQ_PER_CALL = 1 << 23
};

/* A stream has a signal for each slot of its buffer, numbered from 0, and then these. */
enum {
	SIGNAL_HEADER = MAX_BUF_SLOTS,
	SIGNAL_CREDIT, /* the rounds that the other end's node has consumed */
	SIGNAL_GRANT,  /* see struct offer */
	/*
	 * Only a first link's: the headers of all its rank's links have come. It rises one further
	 * if each had a first chunk with it.
	 */
	SIGNAL_ALL_HEADERS,
	SIGNALS,
	SIGNAL_HEADER_AND_FIRST = SIGNALS, /* only of a write: it raises that, and slot 0's */
};

struct signals {
	alignas(LINE_BYTES) uint64_t seq[SIGNALS];
};

/*
 * A write's 32 bits of immediate data name the signal that it raises. From the lowest: the link, a
 * bit of the endpoint's, the channel, the signal, the low bits of the round, and whether the call
 * is an odd one. The link has the sender's number in a descriptor, and the receiver's once it has
 * arrived.
 */
enum {
	IMM_LINK_BITS = 11,
	IMM_CHANNEL_SHIFT = 12,
	IMM_SIGNAL_SHIFT = 13,
	IMM_ROUND_SHIFT = 21,
	IMM_CALL_SHIFT = 31,
	IMM_ROUNDS = 1 << (IMM_CALL_SHIFT - IMM_ROUND_SHIFT),
};

DEV_INLINE uint32_t imm_make(uint32_t link, uint32_t channel, uint32_t signal, uint64_t seq)
{
	return link | channel << IMM_CHANNEL_SHIFT | signal << IMM_SIGNAL_SHIFT |
	       (uint32_t)seq % IMM_ROUNDS << IMM_ROUND_SHIFT |
	       (uint32_t)seq / SEQ_PER_CALL << IMM_CALL_SHIFT;
}

static inline uint32_t imm_link(uint32_t imm_data)
{
	return imm_data % (1U << IMM_LINK_BITS);
}

static inline uint32_t imm_channel(uint32_t imm_data)
{
	return (imm_data >> IMM_CHANNEL_SHIFT) % CHANNELS;
}

static inline uint32_t imm_signal(uint32_t imm_data)
{
	return (uint8_t)(imm_data >> IMM_SIGNAL_SHIFT);
}

/* Its sequence number: close to `near` if that is of its call, and otherwise early in the next. */
static inline int64_t imm_seq(uint32_t imm_data, uint64_t near)
{
	uint32_t ahead;

	if (near / SEQ_PER_CALL % 2 != imm_data >> IMM_CALL_SHIFT)
		near += SEQ_PER_CALL - near % SEQ_PER_CALL;
	ahead = ((imm_data >> IMM_ROUND_SHIFT) - (uint32_t)near + IMM_ROUNDS / 2) % IMM_ROUNDS;
	return (int64_t)near + ahead - IMM_ROUNDS / 2;
}

static_assert(sizeof(struct signals) == 1152, "C and CUDA agree on the signals");
static_assert(SIGNALS < 1 << (IMM_ROUND_SHIFT - IMM_SIGNAL_SHIFT), "imm_data can name any signal");
static_assert(FERRY_MAX_RANKS <= 1 << IMM_LINK_BITS, "and any link");
static_assert(FERRY_MAX_TOKENS < SEQ_PER_CALL, "a call has room for a round a token");

#endif
