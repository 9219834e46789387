/* SPDX-License-Identifier: MIT */
#include "topo/topo.h"
#include "proto/host_window.h"
#include "util/error.h"
#include "util/hash.h"
#include <hwloc.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* A struct topo is hwloc's topology. */
#define HWLOC(t) ((hwloc_topology_t)(t))

static int topo_load(const char *xml, struct topo **out)
{
	/* x86 moves the calling thread over all CPUs, and the others start their vendors' drivers.
	 */
	static const char *const unwanted[] = {"x86",  "cuda", "nvml",	   "opencl",
					       "rsmi", "gl",   "levelzero"};
	hwloc_topology_t t;

	if (hwloc_topology_init(&t))
		return error_system("start hwloc");
	for (size_t i = 0; i < sizeof(unwanted) / sizeof(*unwanted); i++)
		hwloc_topology_set_components(t, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
					      unwanted[i]);
	hwloc_topology_set_io_types_filter(t, HWLOC_TYPE_FILTER_KEEP_ALL);
	hwloc_topology_set_flags(t, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
	if ((*xml && hwloc_topology_set_xml(t, xml)) || hwloc_topology_load(t)) {
		int code = errno;

		hwloc_topology_destroy(t);
		if (!*xml)
			return error_set(EIO, "hwloc cannot read this machine: %s", strerror(code));
		return error_set(EINVAL,
				 "FERRY_TOPO_FILE=%.300s: expected a readable file from "
				 "'lstopo --whole-io FILE.xml'",
				 xml);
	}
	*out = (struct topo *)t;
	return 0;
}

/* Ranks may be threads, and the libraries under hwloc keep state for the whole process. */
int topo_open(const char *xml, struct topo **out)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	int err;

	pthread_mutex_lock(&lock);
	err = topo_load(xml, out);
	pthread_mutex_unlock(&lock);
	return err;
}

void topo_close(struct topo *t)
{
	if (t)
		hwloc_topology_destroy(HWLOC(t));
}

static void cpus_from(hwloc_const_cpuset_t set, cpu_set_t *cpus)
{
	for (int cpu = hwloc_bitmap_first(set); cpu >= 0 && cpu < CPU_SETSIZE;
	     cpu = hwloc_bitmap_next(set, cpu))
		CPU_SET(cpu, cpus);
}

static hwloc_obj_t nic_find(const struct topo *t, const struct nic *nic)
{
	hwloc_obj_t found = hwloc_get_pcidev_by_busidstring(HWLOC(t), nic->bus_id);

	/* Some providers give no address, but the kernel's name for the device leads to it. */
	for (hwloc_obj_t os = NULL; !found && (os = hwloc_get_next_osdev(HWLOC(t), os));)
		found = os->name && !strcmp(os->name, nic->name) ? os : NULL;
	return found;
}

/* The smallest part of the machine that holds all the allowed CPUs. */
static hwloc_obj_t cpus_find(const struct topo *t, const cpu_set_t *allowed)
{
	hwloc_obj_t found = NULL, pu = NULL;

	while ((pu = hwloc_get_next_obj_by_type(HWLOC(t), HWLOC_OBJ_PU, pu)))
		if (CPU_ISSET(pu->os_index, allowed))
			found = found ? hwloc_get_common_ancestor_obj(HWLOC(t), found, pu) : pu;
	return found;
}

/* hwloc's own search needs depths, which devices do not have. */
static hwloc_obj_t ancestor_shared(hwloc_obj_t a, hwloc_obj_t b)
{
	for (; a; a = a->parent)
		for (hwloc_obj_t up = b; up; up = up->parent)
			if (up == a)
				return a;
	return NULL;
}

static enum nearness nearness_of(hwloc_obj_t shared)
{
	if (!shared || !shared->parent)
		return shared ? NEAR_MACHINE : NEAR_UNKNOWN;
	return shared->type == HWLOC_OBJ_BRIDGE &&
			       shared->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI
		       ? NEAR_SWITCH
		       : NEAR_CPUS;
}

/* Counts the cores that have some of `cpus`, and gives those of the n-th from the end. */
static uint32_t core_pick(const struct topo *t, const cpu_set_t *cpus, uint32_t n,
			  cpu_set_t *picked)
{
	int depth = hwloc_get_type_or_below_depth(HWLOC(t), HWLOC_OBJ_CORE);
	uint32_t cores = 0;

	for (unsigned i = hwloc_get_nbobjs_by_depth(HWLOC(t), depth); i--;) {
		cpu_set_t core = {{0}};

		cpus_from(hwloc_get_obj_by_depth(HWLOC(t), depth, i)->cpuset, &core);
		CPU_AND(&core, &core, cpus);
		if (CPU_COUNT(&core) && cores++ == n)
			*picked = core;
	}
	return cores;
}

void topo_claim(const struct topo *t, const char *gpu, const cpu_set_t *allowed,
		const struct provider *provider, struct claim *claim)
{
	hwloc_obj_t rank =
		*gpu ? hwloc_get_pcidev_by_busidstring(HWLOC(t), gpu) : cpus_find(t, allowed);
	int deepest = -1;

	for (uint32_t i = 0; i < provider->nics; i++) {
		hwloc_obj_t nic = nic_find(t, &provider->nic[i]),
			    shared = ancestor_shared(rank, nic);
		int depth = 0;

		for (hwloc_obj_t up = shared; up && up->parent; up = up->parent)
			depth++;
		if (provider->nic[i].left_out || depth < deepest)
			continue;
		if (depth > deepest)
			*claim = (struct claim){claim->machine, .nearness = nearness_of(shared)};
		deepest = depth;
		claim->nics |= UINT64_C(1) << i;
		claim->nics_key = hash_text(claim->nics_key + 1, provider->nic[i].name);
		if (nic)
			cpus_from(hwloc_get_non_io_ancestor_obj(HWLOC(t), nic)->cpuset,
				  &claim->cpus);
	}
	CPU_AND(&claim->cpus, &claim->cpus, allowed);
	if (!CPU_COUNT(&claim->cpus))
		claim->cpus = *allowed;
	if (provider->rules->sockets)
		claim->socket_cores = core_pick(t, &claim->cpus, UINT32_MAX, NULL);
}

/* How many ranks make the same claim as `rank`, to NICs or to CPUs, and its turn among them. */
static uint32_t rivals_count(const struct claim *all, uint32_t ranks, uint32_t rank, bool cpus,
			     uint32_t *turn)
{
	uint32_t rivals = 1;

	*turn = 0;
	for (uint32_t other = 0; other < ranks; other++) {
		bool same = other != rank && all[other].machine == all[rank].machine &&
			    (cpus ? CPU_EQUAL(&all[other].cpus, &all[rank].cpus)
				  : all[other].nics_key == all[rank].nics_key);

		rivals += same;
		*turn += same && other < rank;
	}
	return rivals;
}

uint32_t topo_rails(const struct claim *all, uint32_t ranks, uint32_t most)
{
	for (uint32_t rank = 0, turn; rank < ranks && most > 1; rank++) {
		uint32_t share = (uint32_t)__builtin_popcountll(all[rank].nics) /
				 rivals_count(all, ranks, rank, false, &turn);

		share = MAX(share, all[rank].socket_cores /
					   rivals_count(all, ranks, rank, true, &turn) / 2);
		most = MIN(most, MAX(share, 1));
	}
	return most;
}

void topo_deal(const struct topo *t, const struct claim *all, uint32_t ranks, uint32_t rank,
	       uint32_t rails, struct rail_place *places)
{
	const struct claim *claim = &all[rank];
	uint32_t turn, rivals = rivals_count(all, ranks, rank, false, &turn);
	uint64_t nics = claim->nics;

	for (uint32_t n = turn * (uint32_t)__builtin_popcountll(nics) / rivals; n; n--)
		nics &= nics - 1;
	rivals = rivals_count(all, ranks, rank, true, &turn);
	/* Programs fill cores from the first. Where cores are scarce, the scheduler does better. */
	for (uint32_t rail = 0; rail < rails; rail++, nics &= nics - 1) {
		nics = nics ? nics : claim->nics;
		places[rail].nic = (uint32_t)__builtin_ctzll(nics);
		if (core_pick(t, &claim->cpus, turn * rails + rail, &places[rail].cpus) <
		    rivals * (rails + 1))
			places[rail].cpus = claim->cpus;
	}
}

const char *topo_nearness(const struct claim *claim)
{
	static const char *const words[] = {
		[NEAR_UNKNOWN] = "at an unknown distance",
		[NEAR_MACHINE] = "no nearer than any other",
		[NEAR_CPUS] = "on the same CPUs",
		[NEAR_SWITCH] = "on the same PCIe switch",
	};

	return words[claim->nearness];
}

bool topo_gpu(const struct topo *t, uint32_t n, char bus_id[16])
{
	for (hwloc_obj_t pci = NULL; (pci = hwloc_get_next_pcidev(HWLOC(t), pci));) {
		const struct hwloc_pcidev_attr_s *a = &pci->attr->pcidev;

		if (a->vendor_id == 0x10de && a->class_id >> 8 == 3 && !n--)
			return snprintf(bus_id, 16, "%04x:%02x:%02x.%x", a->domain & 0xffff, a->bus,
					a->dev, a->func);
	}
	return false;
}

void topo_cpus(const struct topo *t, cpu_set_t *cpus)
{
	CPU_ZERO(cpus);
	cpus_from(hwloc_get_root_obj(HWLOC(t))->cpuset, cpus);
}

void topo_cpus_text(const cpu_set_t *cpus, char *text, size_t bytes)
{
	hwloc_bitmap_t set = hwloc_bitmap_alloc();

	*text = 0;
	for (unsigned cpu = 0; set && cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, cpus))
			hwloc_bitmap_set(set, cpu);
	if (set)
		hwloc_bitmap_list_snprintf(text, bytes, set);
	hwloc_bitmap_free(set);
}
