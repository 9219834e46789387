/* SPDX-License-Identifier: MIT */
/* The group as one rank's kernels see it. It is fixed at create, but for `arrays` and a view. */
#ifndef FERRY_PROTO_DEV_COMM_H
#define FERRY_PROTO_DEV_COMM_H

#include "proto/counters.h"
#include "proto/device_window.h"
#include "proto/divisor.h"
#include "proto/host_window.h"
#include "proto/view.h"

/* Any rank, seen from this node. */
struct rank_place {
	uint16_t node;
	uint16_t forwarder;  /* the local rank that its tokens reach first */
	uint16_t link;	     /* its link at that rank, if it is on another node */
	uint16_t local_rank; /* on its own node */
};

struct node_info {
	uint16_t first, size; /* its ranks are members[first] and on */
	uint16_t link;	      /* to this rank's forwarder there */
	uint16_t forwarder;   /* that rank */
};

struct link_info {
	alignas(4) uint16_t peer;
	uint16_t is_idle; /* with masks there is one to every remote rank, and a view uses few */
};

struct dev_comm {
	uint32_t rank, ranks, node, nodes, local_rank, local_ranks, links;
	uint32_t view_words; /* of the view and the tables that follow it */
	uint32_t regular;    /* its nodes are equal runs of ranks, and it has no masks */
	struct divisor by_local_ranks;
	uint32_t most_sources; /* that a local rank makes node sums for, itself included */
	uint32_t signals;
	uint16_t traps; /* a failed kernel does, after `trap_turn` others on its GPU */
	uint16_t trap_turn;
	uint64_t timeout_ns;
	struct view *view;	   /* NULL without masks */
	struct counters *counters; /* or NULL */

	char *device_windows, *host_windows; /* the node's, side by side */
	struct device_layout device;
	struct host_layout host;
	/* In the device window with GPUDirect, else in the host window. */
	char *net_buffers;
	int32_t device_pages, net_pages; /* from one local rank's to the next's */

	const struct rank_place *places;    /* [ranks] */
	const struct node_info *node_infos; /* [nodes] */
	const uint16_t *members;	    /* [ranks] by node */
	const uint16_t *local_members;	    /* [local_ranks] those of this node */
	/* [local_ranks][most_sources] whom each forwards for: remote ranks, then itself. */
	const uint16_t *sources;
	const struct link_info *link_infos; /* [links] */

	/* Local rank i's registered arrays lie from arrays + i * arrays_step, a power of two. */
	uint64_t arrays_step;
	char *arrays; /* NULL until the first is allocated. It stays last: see args_begin(). */
};

/* One launch's use of the group: all that kernel/transport/ needs to put, signal and wait. */
struct transport {
	struct dev_comm comm;
	uint32_t channel;
	uint64_t *wait_ns;	     /* [ranks] the caller's, or NULL */
	struct ferry_calls *profile; /* the call's entry among the counters, if there are any */

	/* This rank's, for the channel. A small call has no time to work them out. */
	struct channel *own_channel;
	struct local_peer *local_peers;
	struct signals *signals;
	char *buffers, *net_buffers;
	uint64_t *boxes; /* or NULL */
};

static inline void transport_aim(struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	const uint64_t buffer_at = (uint64_t)t->channel * comm->host.buffer_bytes;
	char *window = comm->device_windows + comm->local_rank * comm->device.bytes;

	t->own_channel = &((struct control *)window)->channel[t->channel];
	t->local_peers = (struct local_peer *)(window + comm->device.local_peers_at) + t->channel;
	t->signals = (struct signals *)(window + comm->device.signals_at) + t->channel;
	t->buffers =
		window + comm->device.buffers_at + (uint64_t)t->channel * comm->device.ring_bytes;
	t->net_buffers = comm->net_buffers + buffer_at;
	if (comm->device.boxes_at)
		t->boxes = (uint64_t *)(window + comm->device.boxes_at) +
			   (size_t)t->channel * BOX_CELLS;
}

#endif
