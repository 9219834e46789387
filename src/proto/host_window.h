/* SPDX-License-Identifier: MIT */
/*
 * A rank's host window: pinned memory that its kernels and its node's proxies both reach. It has a
 * struct host_ctrl, the signals that the proxy raises, and a ring of descriptors for each rail.
 */
#ifndef FERRY_PROTO_HOST_WINDOW_H
#define FERRY_PROTO_HOST_WINDOW_H

#include "proto/device_window.h"
#include "proto/host_ctrl.h"
#include "proto/signal.h"

/* Where things are in it: the same on every rank of a group. */
struct host_layout {
	uint64_t bytes;
	uint64_t signals_at; /* struct signals [local rank][link][channel], but see host_signal() */
	uint64_t ring_at;    /* struct ferry_desc [rails][1 << ring_bits] */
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

DEV_INLINE struct ferry_rings rings_of(const struct host_layout *layout, char *window,
				       struct control *control)
{
	const struct ferry_rings rings = {
		control->posted,
		control->retired_copies,
		((struct host_ctrl *)window)->retired[0],
		(struct ferry_desc *)(window + layout->ring_at),
		layout->rails,
		layout->ring_bits,
	};

	return rings;
}

#endif
