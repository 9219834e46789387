/* SPDX-License-Identifier: MIT */
/* Reads the descriptors that ferry_device.cuh writes. */
#ifndef FERRY_PROXY_DESC_H
#define FERRY_PROXY_DESC_H

#include "proto/host_window.h"

/* False if that position of a rail's ring has not been filled. */
static inline bool ring_peek(struct ferry_rings rings, uint32_t rail, uint64_t position,
			     struct ferry_desc *to)
{
	const struct ferry_desc *d = ferry_ring_at(rings, rail, position);
	const uint64_t lap = ferry_ring_lap(rings.bits, position);

	/* The second pairs with ferry_ring_fill(): the source is complete. */
	to->target = __atomic_load_n(&d->target, __ATOMIC_RELAXED) ^ lap;
	to->source = __atomic_load_n(&d->source, __ATOMIC_ACQUIRE) ^ lap;
	return !((to->source | to->target) >> FERRY_LAP_SHIFT);
}

static inline uint64_t desc_from(struct ferry_desc d)
{
	return d.source % (UINT64_C(1) << FERRY_OFFSET_BITS);
}

static inline uint32_t desc_bytes(struct ferry_desc d)
{
	return (uint32_t)(d.source >> FERRY_OFFSET_BITS);
}

static inline bool desc_is_put(struct ferry_desc d)
{
	return d.target >> FERRY_IS_PUT_SHIFT;
}

/* A stream's. */
static inline uint32_t desc_imm_data(struct ferry_desc d)
{
	return (uint32_t)d.target;
}

/* A put's. */
static inline uint64_t desc_to(struct ferry_desc d)
{
	return d.target % (UINT64_C(1) << FERRY_OFFSET_BITS);
}

static inline uint32_t desc_rank(struct ferry_desc d)
{
	return (d.target >> FERRY_RANK_SHIFT) % FERRY_MAX_RANKS;
}

static inline uint32_t desc_signal_from_1(struct ferry_desc d)
{
	return (d.target >> FERRY_SIGNAL_SHIFT) % (2 * (uint64_t)FERRY_MAX_SIGNALS);
}

#endif
