/* SPDX-License-Identifier: MIT */
#include "topo/topo.h"
#include "util/arith.h"
#include "util/error.h"
#include "util/hash.h"
#include <stdio.h>
#include <string.h>

static int topo_load(const char *xml, hwloc_topology_t *out)
{
	/* x86 moves the calling thread over all CPUs, and the others start vendors' drivers. */
	static const char *const unwanted[] = {"x86",  "cuda", "nvml",	   "opencl",
					       "rsmi", "gl",   "levelzero"};
	hwloc_topology_t topo;

	if (hwloc_topology_init(&topo))
		return error_system("start hwloc");
	for (size_t i = 0; i < ARRAY_LENGTH(unwanted); i++)
		hwloc_topology_set_components(topo, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
					      unwanted[i]);
	hwloc_topology_set_io_types_filter(topo, HWLOC_TYPE_FILTER_KEEP_ALL);
	hwloc_topology_set_flags(topo, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
	if ((*xml && hwloc_topology_set_xml(topo, xml)) || hwloc_topology_load(topo)) {
		int code = errno;

		hwloc_topology_destroy(topo);
		if (!*xml)
			return error_set(EIO, "hwloc cannot read this machine: %s", strerror(code));
		return error_set(EINVAL,
				 "FERRY_TOPO_FILE=%.300s: expected a readable file from "
				 "'lstopo --whole-io FILE.xml'",
				 xml);
	}
	*out = topo;
	return 0;
}

/* Ranks may be threads, and the libraries under hwloc keep state for the whole process. */
int topo_open(const char *xml, hwloc_topology_t *out)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	int err;

	pthread_mutex_lock(&lock);
	err = topo_load(xml, out);
	pthread_mutex_unlock(&lock);
	return err;
}

void topo_close(hwloc_topology_t topo)
{
	if (topo)
		hwloc_topology_destroy(topo);
}

static hwloc_obj_t nic_find(hwloc_topology_t topo, const char *name, const char *bus_id)
{
	hwloc_obj_t pci = hwloc_get_pcidev_by_busidstring(topo, bus_id);

	if (pci)
		return pci;
	/* Some providers give no address, but the kernel's name for the device leads to it. */
	for (hwloc_obj_t os = NULL; (os = hwloc_get_next_osdev(topo, os));)
		if (os->name && !strcmp(os->name, name))
			return os;
	return NULL;
}

/* Its GPU, or the smallest part of the machine that holds all its CPUs. */
static hwloc_obj_t rank_find(hwloc_topology_t topo, const char *gpu, hwloc_const_bitmap_t cpus)
{
	hwloc_obj_t found = NULL, pu = NULL;

	if (*gpu)
		return hwloc_get_pcidev_by_busidstring(topo, gpu);
	while ((pu = hwloc_get_next_obj_inside_cpuset_by_type(topo, cpus, HWLOC_OBJ_PU, pu)))
		found = hwloc_get_common_ancestor_obj(topo, OR_DEFAULT(found, pu), pu);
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

static int depth_of(hwloc_obj_t object)
{
	int depth = 0;

	for (; object && object->parent; object = object->parent)
		depth++;
	return depth;
}

static enum nearness nearness_of(hwloc_obj_t shared)
{
	if (!shared)
		return NEAR_UNKNOWN;
	if (!shared->parent)
		return NEAR_MACHINE;
	if (shared->type == HWLOC_OBJ_BRIDGE &&
	    shared->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI)
		return NEAR_SWITCH;
	return NEAR_CPUS;
}

hwloc_obj_t topo_core_from_end(hwloc_topology_t topo, hwloc_const_bitmap_t cpus, uint32_t n)
{
	int depth = hwloc_get_type_or_below_depth(topo, HWLOC_OBJ_CORE);

	for (unsigned i = hwloc_get_nbobjs_by_depth(topo, depth); i--;) {
		hwloc_obj_t core = hwloc_get_obj_by_depth(topo, depth, i);

		if (hwloc_bitmap_intersects(core->cpuset, cpus) && n-- == 0)
			return core;
	}
	return NULL;
}

static uint32_t cores_count(hwloc_topology_t topo, hwloc_const_bitmap_t cpus)
{
	uint32_t cores = 0;

	while (topo_core_from_end(topo, cpus, cores))
		cores++;
	return cores;
}

/* Claims the NICs with which the rank shares the deepest part of the tree, and gives their CPUs. */
static void nics_claim(hwloc_topology_t topo, hwloc_obj_t rank, const struct topo_nics *nics,
		       hwloc_bitmap_t near, struct claim *claim)
{
	int deepest = -1;

	for (uint32_t i = 0; i < nics->count; i++) {
		hwloc_obj_t nic = nic_find(topo, nics->nic[i].name, nics->nic[i].bus_id);
		hwloc_obj_t shared = ancestor_shared(rank, nic);

		if (!nics->nic[i].usable || depth_of(shared) < deepest)
			continue;
		if (depth_of(shared) > deepest) {
			deepest = depth_of(shared);
			*claim = (struct claim){claim->machine, .nearness = nearness_of(shared)};
			hwloc_bitmap_zero(near);
		}
		claim->nics |= UINT64_C(1) << i;
		claim->nics_hash = hash_text(claim->nics_hash + 1, nics->nic[i].name);
		if (nic)
			hwloc_bitmap_or(near, near,
					hwloc_get_non_io_ancestor_obj(topo, nic)->cpuset);
	}
}

int topo_claim(hwloc_topology_t topo, const char *gpu, const struct topo_nics *nics,
	       hwloc_bitmap_t cpus, struct claim *claim)
{
	const bool bound = !hwloc_bitmap_isincluded(hwloc_topology_get_topology_cpuset(topo), cpus);
	hwloc_bitmap_t near = hwloc_bitmap_alloc();

	if (!near)
		return error_memory();
	nics_claim(topo, rank_find(topo, gpu, cpus), nics, near, claim);
	if (hwloc_bitmap_intersects(cpus, near))
		hwloc_bitmap_and(cpus, cpus, near);
	hwloc_bitmap_free(near);
	for (int cpu = hwloc_bitmap_first(cpus); cpu >= 0; cpu = hwloc_bitmap_next(cpus, cpu))
		claim->cpus_hash = hash_add(claim->cpus_hash + 1, (uint32_t)cpu);
	claim->cores = cores_count(topo, cpus);
	if (nics->sockets)
		claim->flags |= CLAIM_SOCKETS;
	if (bound)
		claim->flags |= CLAIM_BOUND;
	return 0;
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

bool topo_gpu(hwloc_topology_t topo, uint32_t n, char bus_id[16])
{
	enum {
		VENDOR_NVIDIA = 0x10de,
		CLASS_DISPLAY = 3,
	};

	for (hwloc_obj_t pci = NULL; (pci = hwloc_get_next_pcidev(topo, pci));) {
		const struct hwloc_pcidev_attr_s *a = &pci->attr->pcidev;

		if (a->vendor_id == VENDOR_NVIDIA && a->class_id >> 8 == CLASS_DISPLAY &&
		    n-- == 0) {
			snprintf(bus_id, 16, "%04x:%02x:%02x.%x", a->domain & 0xffff, a->bus,
				 a->dev, a->func);
			return true;
		}
	}
	return false;
}
