/* SPDX-License-Identifier: MIT */
/* Shares out NICs and cores among the ranks that claim the same ones. */
#ifndef FERRY_TOPO_DEAL_H
#define FERRY_TOPO_DEAL_H

#include "topo/lease.h"
#include "topo/topo.h"

/* The leases of this machine's cores. Every release must use this name. */
#define CORE_POOL "ferry-core"

/* What a rank gets for one rail. */
struct rail_place {
	uint32_t nic;
	hwloc_bitmap_t cpus;
	struct lease *core; /* if the CPUs are a core of its own */
};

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

#endif
