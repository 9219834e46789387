/* SPDX-License-Identifier: MIT */
/* Deals a machine's NICs and cores to its ranks, by what hwloc says is near to what. */
#ifndef FERRY_TOPO_TOPO_H
#define FERRY_TOPO_TOPO_H

#include "fabric/provider.h"

struct topo;

/* What a rank would like. Ranks of one machine that claim the same things share them out. */
struct claim {
	uint32_t machine;      /* the caller's: the same on the ranks of one */
	uint32_t nics_key;     /* of the names of its nearest NICs */
	uint64_t nics;	       /* a bit for each of them, in the provider's list */
	cpu_set_t cpus;	       /* those that it may use, near those NICs if there are any */
	uint32_t nearness;     /* enum nearness */
	uint32_t socket_cores; /* among `cpus`, if it is they that move the bytes; else 0 */
};

enum nearness {
	NEAR_UNKNOWN,
	NEAR_MACHINE,
	NEAR_CPUS,
	NEAR_SWITCH,
};

struct rail_place {
	uint32_t nic;
	cpu_set_t cpus;
};

/* `xml` is an hwloc file, or empty for this machine. */
int topo_open(const char *xml, struct topo **out);
void topo_close(struct topo *t);

/* For the GPU with that bus id. With an empty one, for a rank that runs on the allowed CPUs. */
void topo_claim(const struct topo *t, const char *gpu, const cpu_set_t *allowed,
		const struct provider *provider, struct claim *claim);

/*
 * The rails that every rank can have: at least 1, and at most `most`. That is its share of the
 * NICs, or with sockets half its share of the cores, since one thread cannot fill a fast interface.
 */
uint32_t topo_rails(const struct claim *all, uint32_t ranks, uint32_t most);
void topo_deal(const struct topo *t, const struct claim *all, uint32_t ranks, uint32_t rank,
	       uint32_t rails, struct rail_place *places);

/* Where the NICs of a claim are, in words. */
const char *topo_nearness(const struct claim *claim);

/* What the description itself holds: its n-th NVIDIA GPU, if it has so many, and its CPUs. */
bool topo_gpu(const struct topo *t, uint32_t n, char bus_id[16]);
void topo_cpus(const struct topo *t, cpu_set_t *cpus);

/* Writes a list such as "0-3,8". */
void topo_cpus_text(const cpu_set_t *cpus, char *text, size_t bytes);

#endif
