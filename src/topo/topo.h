/* SPDX-License-Identifier: MIT */
/* Finds the NICs and cores that hwloc says are nearest to a rank. */
#ifndef FERRY_TOPO_TOPO_H
#define FERRY_TOPO_TOPO_H

#include "util/cpus.h"
#include <stdint.h>

/* The NICs to choose from. */
struct topo_nics {
	uint32_t count;
	bool sockets; /* it is the CPUs that move their bytes */
	struct {
		const char *name, *bus_id;
		bool usable;
	} nic[64];
};

enum nearness {
	NEAR_UNKNOWN,
	NEAR_MACHINE,
	NEAR_CPUS,
	NEAR_SWITCH,
};

enum claim_flag {
	CLAIM_SOCKETS = 1, /* the CPUs move its NICs' bytes */
	CLAIM_BOUND = 2,   /* it may not use all of the machine's CPUs */
	CLAIM_NAMED = 4,   /* the caller's: the CPUs are for proxies alone */
};

/* What a rank would like. Ranks of one machine that claim the same things share them out. */
struct claim {
	uint32_t machine;   /* the caller's: the same on the ranks of one */
	uint32_t nearness;  /* enum nearness */
	uint64_t nics;	    /* a bit for each of the nearest in its list */
	uint32_t nics_hash; /* of their names */
	uint32_t cpus_hash; /* of its CPUs */
	uint32_t cores;	    /* among those */
	uint32_t flags;	    /* enum claim_flag */
};

/* `xml` is an hwloc file, or empty for this machine. Closing accepts NULL. */
int topo_open(const char *xml, hwloc_topology_t *out);
void topo_close(hwloc_topology_t topo);

/*
 * For the GPU with that bus id, or with an empty one for a rank that runs on `cpus`. Those are the
 * ones that it may use, and are narrowed to those near its NICs, if there are any.
 */
int topo_claim(hwloc_topology_t topo, const char *gpu, const struct topo_nics *nics,
	       hwloc_bitmap_t cpus, struct claim *claim);

/* The n-th from the end, of the cores that have some of `cpus`; NULL if there are not so many. */
hwloc_obj_t topo_core_from_end(hwloc_topology_t topo, hwloc_const_bitmap_t cpus, uint32_t n);

/* Where the NICs of a claim are, in words. */
const char *topo_nearness(const struct claim *claim);

/* The n-th NVIDIA GPU that the description itself holds, if it has so many. */
bool topo_gpu(hwloc_topology_t topo, uint32_t n, char bus_id[16]);

#endif
