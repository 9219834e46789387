/* SPDX-License-Identifier: MIT */
/* Finds the buffers of a launch's channel. Any one thread may call these. */
#ifndef FERRY_KERNEL_TRANSPORT_BUFFERS_H
#define FERRY_KERNEL_TRANSPORT_BUFFERS_H

#include "kernel/transport/windows.h"

/*
 * The buffer that `writer` fills in the device window of `holder`; both are local ranks. A rank's
 * own holds what it sends to its node, and the others are staging rings.
 */
DEV_INLINE char *buffer_local(const struct transport *t, uint32_t holder, uint32_t writer)
{
	const uint32_t writer_bytes = CHANNELS * t->comm.device.ring_bytes;

	return at_holder(&t->comm, holder, t->buffers + (uint64_t)writer * writer_bytes);
}

DEV_INLINE char *buffer_of_link(const struct transport *t, uint32_t local_rank, uint32_t link,
				enum buffer_side side)
{
	const struct dev_comm *comm = &t->comm;

	return t->net_buffers +
	       (int64_t)((int32_t)(local_rank - comm->local_rank) * comm->net_pages) * PAGE_BYTES +
	       net_buffer_at(&comm->host, link, 0, side);
}

/* This rank's end of its stream with a node. Its own node's has one buffer for both sides. */
DEV_INLINE char *buffer_for_node(const struct transport *t, uint32_t node, enum buffer_side side)
{
	const struct dev_comm *comm = &t->comm;

	if (node == comm->node)
		return buffer_local(t, comm->local_rank, comm->local_rank);
	/* A write from before its mask may still be reading what a lost node would be sent. */
	if (link_is_idle(comm, node_info_of(comm, node).link))
		side = RECV_BUFFER;
	return buffer_of_link(t, comm->local_rank, node_info_of(comm, node).link, side);
}

/* Where a rank's header and tokens arrive on this node. */
DEV_INLINE char *buffer_from_source(const struct transport *t, uint32_t source)
{
	const struct rank_place place = place_of(&t->comm, source);

	if (place.node == t->comm.node)
		return buffer_local(t, place.forwarder, place.forwarder);
	return buffer_of_link(t, place.forwarder, place.link, RECV_BUFFER);
}

#endif
