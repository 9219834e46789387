/* SPDX-License-Identifier: MIT */
/* Finds things in the windows of this rank's node. Any one thread may call these. */
#ifndef FERRY_KERNEL_TRANSPORT_WINDOWS_H
#define FERRY_KERNEL_TRANSPORT_WINDOWS_H

#include "kernel/transport/places.h"

DEV_INLINE char *device_window(const struct dev_comm *comm, uint32_t local_rank)
{
	return comm->device_windows + local_rank * comm->device.bytes;
}

DEV_INLINE char *host_window(const struct dev_comm *comm, uint32_t local_rank)
{
	return comm->host_windows + local_rank * comm->host.bytes;
}

DEV_INLINE struct host_ctrl *host_ctrl_of(const struct dev_comm *comm, uint32_t local_rank)
{
	return (struct host_ctrl *)host_window(comm, local_rank);
}

DEV_INLINE struct host_ctrl *own_host_ctrl(const struct dev_comm *comm)
{
	return host_ctrl_of(comm, comm->local_rank);
}

DEV_INLINE struct control *control_of(const struct dev_comm *comm, uint32_t local_rank)
{
	return (struct control *)device_window(comm, local_rank);
}

DEV_INLINE struct control *own_control(const struct dev_comm *comm)
{
	return control_of(comm, comm->local_rank);
}

DEV_INLINE struct channel *own_channel(const struct transport *t)
{
	return &own_control(&t->comm)->channel[t->channel];
}

/* What one local rank, the holder, keeps about another. */
DEV_INLINE struct local_peer *local_peer_of(const struct transport *t, uint32_t holder,
					    uint32_t other)
{
	char *table = device_window(&t->comm, holder) + t->comm.device.local_peers_at;

	return (struct local_peer *)table + (other * CHANNELS + t->channel);
}

/* The same place in the device window at the other end of a p2p link. */
DEV_INLINE void *p2p_address(const struct dev_comm *comm, struct link_info link, void *own)
{
	return (char *)own + link.windows_away * (int64_t)comm->device.bytes;
}

/* A mask may be set at any moment of a call, and then stays. */
DEV_INLINE bool is_masked(const struct dev_comm *comm, uint32_t rank)
{
	return IN_FULL(comm->masks) && load_acquire_sys(&comm->masks[rank]);
}

/* For all threads of a coop, which then have the same answer. */
DEV_INLINE bool coop_is_masked(const struct dev_comm *comm, uint32_t rank)
{
	return IN_FULL(comm->masks) && coop_any(is_first_thread() && is_masked(comm, rank));
}

/* Takes up an exclusion, if the watchdog has declared one. Only a reset takes it back. */
DEV_INLINE bool exclusion_take_up(const struct dev_comm *comm)
{
	if (!load_acquire_sys(&own_host_ctrl(comm)->excluded))
		return false;
	store_release_gpu(&own_control(comm)->excluded, 1);
	return true;
}

#endif
