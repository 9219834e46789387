/* SPDX-License-Identifier: MIT */
/* What a group with signals has beside its streams: see ferry_device.cuh. */
#ifndef FERRY_PROTO_PUTS_H
#define FERRY_PROTO_PUTS_H

#include "proto/signal.h"

#define ARRAY_PAGE_BYTES (UINT64_C(1) << FERRY_ARRAY_PAGE_BITS)
#define MOST_ARRAYS_BYTES (UINT64_C(64) << 30) /* of a rank */

enum {
	MOST_ARRAY_PAGES = MOST_ARRAYS_BYTES / ARRAY_PAGE_BYTES,
	RAIL_CELLS_BYTES = FERRY_PUTS_UNDER_WAY * FERRY_CELL_BYTES,
};

/* Where the parts of a struct ferry_device lie. All is 0 in a group without signals. */
struct put_layout {
	uint32_t signals;
	uint64_t states_at, ends_at, local_ranks_at; /* in the device window */
	uint64_t cells_at, host_signals_at;	     /* in the host window */
};

/* A host's put, or its wait. */
struct put_args {
	struct ferry_device dev;
	uint32_t rank, signal;
	uint32_t waits, count;
	uint32_t is_local; /* the rank is of this node */
	char *to;
	const char *from;
	uint64_t bytes;
};

/*
 * A put's immediate data has the link, as a stream's does, and two bits that no stream's signal
 * has. Around those lie its number on the link, and 1 + its signal or else 0.
 */
enum {
	PUT_NUMBERS = 512, /* a sender is never further ahead of what its target has applied */
	PUT_MARK_SHIFT = IMM_ROUND_SHIFT - 2,
	PUT_LOW_BITS = PUT_MARK_SHIFT - IMM_CHANNEL_SHIFT,
};

static inline uint32_t put_imm_make(uint32_t link, uint64_t number, uint32_t signal_from_1)
{
	const uint32_t bits = signal_from_1 * PUT_NUMBERS + (uint32_t)number % PUT_NUMBERS;

	return link | bits % (1U << PUT_LOW_BITS) << IMM_CHANNEL_SHIFT | 3U << PUT_MARK_SHIFT |
	       bits >> PUT_LOW_BITS << IMM_ROUND_SHIFT;
}

static inline bool imm_is_put(uint32_t imm_data)
{
	return (imm_data >> PUT_MARK_SHIFT) % 4 == 3;
}

static inline uint32_t put_imm_bits(uint32_t imm_data)
{
	return (imm_data >> IMM_CHANNEL_SHIFT) % (1U << PUT_LOW_BITS) |
	       imm_data >> IMM_ROUND_SHIFT << PUT_LOW_BITS;
}

static inline uint32_t put_imm_number(uint32_t imm_data)
{
	return put_imm_bits(imm_data) % PUT_NUMBERS;
}

static inline uint32_t put_imm_signal_from_1(uint32_t imm_data)
{
	return put_imm_bits(imm_data) / PUT_NUMBERS;
}

static_assert(SIGNAL_HEADER_AND_FIRST < 3 << (PUT_MARK_SHIFT - IMM_SIGNAL_SHIFT),
	      "no stream's signal has the mark");
static_assert((FERRY_MAX_SIGNALS + 1) * PUT_NUMBERS <= 1 << (PUT_LOW_BITS + 32 - IMM_ROUND_SHIFT),
	      "imm_data can name any signal");
static_assert(MOST_ARRAYS_BYTES <= UINT64_C(1) << FERRY_OFFSET_BITS, "a descriptor any byte");
static_assert((int)FERRY_SMALL_BYTES == (int)MIN_WRITE_BYTES,
	      "the NIC reads any other piece itself");

#endif
