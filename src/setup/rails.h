/* SPDX-License-Identifier: MIT */
/* Chooses a rank's way to other nodes: a provider, and a NIC and CPUs for each rail. */
#ifndef FERRY_SETUP_RAILS_H
#define FERRY_SETUP_RAILS_H

#include "fabric/provider.h"
#include "setup/peer_info.h"
#include "topo/deal.h"

enum {
	SHORTAGE_BYTES = 320
};

/* Rail i meets the peers' rail i. */
struct rails {
	struct provider provider;
	uint32_t count; /* 0 if all ranks map each other's windows */
	struct rail_place places[MAX_RAILS];
	char nics[MAX_RAILS * sizeof(((struct nic *)0)->name)]; /* their names, parted by commas */
	bool direct; /* the NICs reach the rank's own memory, and not only the host's */
	bool flush;
	hwloc_bitmap_t cpus;	       /* all that its proxies may use */
	char shortage[SHORTAGE_BYTES]; /* of cores, on any rank; or empty */

	/* Between the two stages. */
	hwloc_topology_t topo;
	struct claim claim;
};

/* Two stages of create. The first is local, and the second gathers what it has found. */
int rails_survey(struct rails *rails, const struct config *config, const struct device *device,
		 const struct placement *placement);
int rails_gather(const struct rails *rails, const struct config *config, struct claim **claims);

/* Ends the second, once `count` is set. */
int rails_choose(struct rails *rails, const struct config *config, const struct device *device,
		 const struct placement *placement, struct claims claims);
void rails_close(struct rails *rails);

static inline const struct nic *rail_nic(const struct rails *rails, uint32_t rail)
{
	return &rails->provider.nic[rails->places[rail].nic];
}

/* Says on rank 0 that the group does without GPUDirect, for the cause in the last error. */
void warn_no_gpudirect(const struct config *config);

/* ---- What ferry_info needs to show the same choices ---- */

/* The CPUs that proxy threads may use. */
int proxy_cpus_allowed(const struct settings *s, hwloc_bitmap_t cpus);

int provider_claim(hwloc_topology_t topo, const struct settings *s, const struct provider *provider,
		   const char *gpu, hwloc_bitmap_t cpus, struct claim *claim);

/*
 * Describes a rank that has too few cores, or leaves the text empty. Returns whether that rank is
 * bound to a part of its machine, which the user can change.
 */
bool shortage_describe(struct claims claims, uint32_t rails, char text[SHORTAGE_BYTES]);

/*
 * Whether a NIC's writes to a device, from that near, need a flush before kernels read them, which
 * may include `other_gpus`. The rest is NCCL's rule: old GPUs, and those whose link to the CPU can
 * overtake their PCIe switch. Only those get a dmabuf that is mapped by PCIe: see gpu_dmabuf().
 */
static inline bool rails_need_flush(enum choice asked, const struct device *d,
				    const struct claim *claim, bool other_gpus)
{
	if (asked != CHOICE_AUTO)
		return asked == CHOICE_ON;
	if (d->order == ORDER_FOR_NONE || (d->order == ORDER_FOR_OWNER && other_gpus))
		return true;
	return d->coherent && claim->nearness == NEAR_SWITCH;
}

#endif
