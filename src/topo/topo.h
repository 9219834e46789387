/* SPDX-License-Identifier: MIT */
/* Deals a machine's NICs and cores to its ranks, by what hwloc says is near to what. */
#ifndef FERRY_TOPO_TOPO_H
#define FERRY_TOPO_TOPO_H

#include "topo/lease.h"
#include "util/cpus.h"
#include <stdint.h>

/* The leases of this machine's cores. Every release must use this name. */
#define CORE_POOL "ferry-core"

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

/* What it gets for one rail. */
struct rail_place {
	uint32_t nic;
	hwloc_bitmap_t cpus;
	struct lease *core; /* if the CPUs are a core of its own */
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

/* Every rank's claim. */
struct claims {
	const struct claim *all;
	uint32_t ranks;
};

/*
 * The rails that every rank can have: at least 1, and at most `most`. That is its share of the
 * NICs, or with sockets half its share of the cores, since one thread cannot fill a fast interface.
 */
uint32_t topo_rails(struct claims claims, uint32_t most);

/* How many cores a rank has, and how many the ranks that claim the same ones need. */
struct core_budget {
	uint32_t has, needs, ranks;
};

struct core_budget topo_core_budget(struct claims claims, uint32_t rank, uint32_t rails);

/*
 * Gives each rail of a rank a NIC, and all the `cpus` that the rank has claimed. Free the places
 * even if it fails; zeroed ones may be, too.
 */
int topo_deal(struct claims claims, uint32_t rank, hwloc_const_bitmap_t cpus, uint32_t rails,
	      struct rail_place *places);

/* Narrows each place to a core that nobody else has leased from `pool`, while there is one. */
int topo_lease_cores(hwloc_topology_t topo, const char *pool, struct claims claims, uint32_t rank,
		     uint32_t rails, struct rail_place *places);
void topo_places_free(struct rail_place *places, uint32_t rails);

/* Where the NICs of a claim are, in words. */
const char *topo_nearness(const struct claim *claim);

/* The n-th NVIDIA GPU that the description itself holds, if it has so many. */
bool topo_gpu(hwloc_topology_t topo, uint32_t n, char bus_id[16]);

#endif
