/* SPDX-License-Identifier: MIT */
/* A rank's way to other nodes: a provider, and a rail for each NIC. Rail i meets peers' rail i. */
#ifndef FERRY_SETUP_NET_H
#define FERRY_SETUP_NET_H

#include "fabric/endpoint.h"
#include "proto/device.h"
#include "proto/host_window.h"
#include "topo/topo.h"

#define NO_IMMEDIATES                                                                              \
	"no fi_writedata: cxi needs libfabric 2.5, and FI_CXI_ENABLE_WRITEDATA=1 before it starts"

struct net {
	struct provider provider;
	struct topo *topo;
	struct claim claim;
	uint32_t rails; /* 0 if all ranks map each other's windows */
	struct rail_place places[MAX_RAILS];
	struct endpoint *endpoints[MAX_RAILS];
	struct endpoint_address addresses[MAX_RAILS];
	char nics[MAX_RAILS * sizeof(((struct nic *)0)->name)]; /* their names */
	bool direct;	     /* the buffers are in the rank's own memory, not the host's */
	bool neighbour_gpus; /* other GPUs read those buffers too */
	bool flush, immediates;
};

struct ferry_group;

/* Stages of create, in this order. Those that gather do so first, so that all ranks get there. */
int wire_survey(struct ferry_group *g);
int wire_choose(struct ferry_group *g);
int wire_open(struct ferry_group *g);
int wire_connect(struct ferry_group *g);
int net_handshake(struct ferry_group *g);
int wire_start(struct ferry_group *g);

void wire_close(struct net *w);

/* Says on rank 0 that the group does without GPUDirect, for the cause in the last error. */
void wire_warn_indirect(const struct ferry_group *g);

/* The CPUs that proxy threads may use. */
int proxy_cpus_allowed(const struct settings *s, cpu_set_t *cpus);

/*
 * Whether a NIC's writes to a device, from that near, need a flush before kernels read them. It has
 * `local peers` if those include another GPU's. The rest is NCCL's rule: old GPUs, and those whose
 * link to the CPU can overtake their PCIe switch.
 */
static inline bool net_needs_flush(enum choice asked, const struct device *d,
				   const struct claim *claim, bool neighbours)
{
	if (asked != CHOICE_AUTO)
		return asked == CHOICE_ON;
	if (d->order == ORDER_FOR_NONE || (d->order == ORDER_FOR_OWNER && neighbours))
		return true;
	return d->coherent && claim->nearness == NEAR_SWITCH;
}

#endif
