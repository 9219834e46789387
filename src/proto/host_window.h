/* SPDX-License-Identifier: MIT */
/*
 * A rank's host window: pinned memory that its kernels and its node's proxies both reach. It has a
 * struct host_ctrl, the signals that the proxy raises, and a ring of descriptors for each rail.
 */
#ifndef FERRY_PROTO_HOST_WINDOW_H
#define FERRY_PROTO_HOST_WINDOW_H

#include "proto/host_ctrl.h"
#include "proto/signal.h"

/* Where things are in it: the same on every rank of a group. */
struct host_layout {
	uint64_t bytes;
	uint64_t signals_at; /* struct signals [local rank][link][channel], but see host_signal() */
	uint64_t ring_at;    /* struct desc [rails][1 << ring_bits] */
	uint64_t counts_at;  /* the counts of ferry_route(), for the host */
	uint32_t buffer_bytes;
	uint32_t ring_bits, rails;
	/* the net links' send buffers, which as many receive buffers follow */
	uint32_t side_buffers;
};

/*
 * A GPU's reads of one host sector take turns. So each reader has its own, and consecutive signals
 * lie apart.
 */
DEV_INLINE uint64_t *host_signal(const struct host_layout *layout, char *window, uint32_t reader,
				 uint32_t link, uint32_t channel, uint32_t signal)
{
	const uint32_t words = SECTOR_BYTES / sizeof(uint64_t);
	const uint32_t sectors = sizeof(struct signals) / SECTOR_BYTES;
	const uint32_t stream = reader * layout->side_buffers + link * CHANNELS + channel;
	const size_t sector = stream * sectors + signal % sectors;

	return (uint64_t *)(window + layout->signals_at) + sector * words + signal / sectors;
}

enum buffer_side {
	SEND_BUFFER,
	RECV_BUFFER,
};

/* Where a buffer is in the region that the NICs reach: [side][link][channel]. */
DEV_INLINE uint64_t net_buffer_at(const struct host_layout *layout, uint32_t link, uint32_t channel,
				  enum buffer_side side)
{
	uint32_t nth = side * layout->side_buffers + link * CHANNELS + channel;

	return (uint64_t)nth * layout->buffer_bytes;
}

/*
 * Asks the proxy for one write, from a send buffer to the same offset of the peer's receive buffer.
 * Each word says which position of the ring it is for, so the two may land in any order.
 */
struct desc {
	alignas(16) uint64_t range; /* the ring's lap + 1, bytes, offset: see desc_make() */
	uint64_t seal;		    /* (position + 1) << 32 | imm_data */
};

enum {
	DESC_BITS = 24
};

static_assert(sizeof(struct desc) == 16, "a descriptor takes one store");

DEV_INLINE uint64_t desc_lap(const struct host_layout *layout, uint64_t position)
{
	return (position >> layout->ring_bits) + 1;
}

DEV_INLINE struct desc desc_make(const struct host_layout *layout, uint64_t position,
				 uint32_t imm_data, uint32_t offset, uint32_t bytes)
{
	struct desc d;

	d.range =
		desc_lap(layout, position) << 2 * DESC_BITS | (uint64_t)bytes << DESC_BITS | offset;
	d.seal = (position + 1) << 32 | imm_data;
	return d;
}

static inline bool desc_is_for(const struct host_layout *layout, struct desc d, uint64_t position)
{
	return d.seal >> 32 == (uint32_t)(position + 1) &&
	       d.range >> 2 * DESC_BITS == (uint16_t)desc_lap(layout, position);
}

static inline uint32_t desc_imm_data(struct desc d)
{
	return (uint32_t)d.seal;
}

static inline uint32_t desc_offset(struct desc d)
{
	return d.range % (1U << DESC_BITS);
}

static inline uint32_t desc_bytes(struct desc d)
{
	return (d.range >> DESC_BITS) % (1U << DESC_BITS);
}

DEV_INLINE struct desc *ring_desc(const struct host_layout *layout, char *window, uint32_t rail,
				  uint64_t position)
{
	uint32_t in_ring = (uint32_t)position & ((1U << layout->ring_bits) - 1);

	return (struct desc *)(window + layout->ring_at) + (rail << layout->ring_bits | in_ring);
}

#endif
