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

/* Where a local rank's registered arrays begin. An array has the same offset at all of them. */
DEV_INLINE uintptr_t arrays_of(const struct dev_comm *comm, uint32_t local_rank)
{
	return (uintptr_t)comm->arrays + local_rank * comm->arrays_step;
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

DEV_INLINE struct ferry_watch own_watch(const struct dev_comm *comm)
{
	return watch_of(own_host_ctrl(comm), comm->timeout_ns);
}

DEV_INLINE struct ferry_rings own_rings(const struct dev_comm *comm)
{
	return rings_of(&comm->host, host_window(comm, comm->local_rank), own_control(comm));
}

DEV_INLINE struct channel *own_channel(const struct transport *t)
{
	return t->own_channel;
}

/* The same place in the device window that is so many after this rank's. */
DEV_INLINE char *windows_on(const struct dev_comm *comm, int32_t windows, void *own)
{
	return (char *)own + (int64_t)(windows * comm->device_pages) * PAGE_BYTES;
}

DEV_INLINE char *at_holder(const struct dev_comm *comm, uint32_t holder, void *own)
{
	return windows_on(comm, (int32_t)(holder - comm->local_rank), own);
}

/* What one local rank, the holder, keeps about another. */
DEV_INLINE struct local_peer *local_peer_of(const struct transport *t, uint32_t holder,
					    uint32_t other)
{
	return (struct local_peer *)at_holder(&t->comm, holder,
					      t->local_peers + (size_t)other * CHANNELS);
}

#endif
