/* SPDX-License-Identifier: MIT */
/* A rank's way to other nodes: a provider, and a rail for each NIC. Rail i meets peers' rail i. */
#ifndef FERRY_CORE_WIRE_H
#define FERRY_CORE_WIRE_H

#include "fabric/fabric.h"
#include "layout.h"
#include "topo/topo.h"

#define NO_IMMEDIATES                                                                              \
	"no fi_writedata: cxi needs libfabric 2.5, and FI_CXI_ENABLE_WRITEDATA=1 before it starts"

struct wire {
	struct provider provider;
	struct topo *topo;
	struct claim claim;
	uint32_t rails; /* 0 if all ranks map each other's windows */
	struct rail_place places[MAX_RAILS];
	struct fabric *fabrics[MAX_RAILS];
	struct fabric_address addresses[MAX_RAILS];
	char nics[MAX_RAILS * sizeof(((struct nic *)0)->name)]; /* their names */
	bool direct; /* the boxes are in the rank's own memory, not the host's */
	bool flush, immediates;
};

struct ferry_group;

/* Stages of create, in this order. Those that gather do so first, so that all ranks get there. */
int wire_survey(struct ferry_group *g);
int wire_choose(struct ferry_group *g);
int wire_open(struct ferry_group *g);
int wire_connect(struct ferry_group *g);
int wire_greet(struct ferry_group *g);
int wire_start(struct ferry_group *g);

void wire_close(struct wire *w);

/* Says on rank 0 that the group does without GPUDirect, for the cause in the last error. */
void wire_warn_indirect(const struct ferry_group *g);

/* The CPUs that proxy threads may use. */
int wire_cpus(const struct settings *s, cpu_set_t *cpus);

/* Whether a NIC's writes to this device, from that near, need a flush before a kernel reads them.
 */
struct device;
bool wire_needs_flush(const struct settings *s, const struct device *d, const struct claim *claim);

#endif
