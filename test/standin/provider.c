/* SPDX-License-Identifier: MIT */
/* The stand-in's entry point, its plans, and what it tells fi_getinfo(). */
#include "test/standin/standin.h"
#include "util/arith.h"
#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>
#include <stdio.h>

#define STANDIN_FIELD_ENTRY(name, fallback) {#name, &plan->name, fallback},

struct personality personality;
__typeof__(fi_dupinfo) *info_copy;

/* A plan outlives its thread, since its domains may. */
static struct standin_plan *plan_make(void)
{
	static struct standin_plan *all;
	struct standin_plan *plan = zeroed(sizeof(*plan));
	const struct field fields[] = {STANDIN_FIELDS(STANDIN_FIELD_ENTRY)};

	fields_read("STANDIN", fields, ARRAY_LENGTH(fields));
	RULE(plan->mb_per_s, "a link needs a rate");
	plan->next = __atomic_exchange_n(&all, plan, __ATOMIC_RELAXED);
	return plan;
}

EXPORTED struct standin_plan *standin_plan(void)
{
	static _Thread_local struct standin_plan *plan;

	if (!plan)
		plan = plan_make();
	return plan;
}

struct nic {
	struct fid_nic fid;
	struct fi_device_attr device;
	struct fi_bus_attr bus;
	struct fi_link_attr link;
};

static int nic_close(struct fid *fid)
{
	free(fid);
	return 0;
}

static struct fid_nic *nic_copy(const struct nic *from);

static int nic_control(struct fid *fid, int command, void *copy)
{
	if (command == FI_DUP)
		*(struct fid_nic **)copy = nic_copy((struct nic *)fid);
	return command == FI_DUP ? 0 : -FI_ENOSYS;
}

static struct fid_nic *nic_copy(const struct nic *from)
{
	static struct fi_ops ops = {sizeof(ops), .close = nic_close, .control = nic_control};
	struct nic *nic = zeroed(sizeof(*nic));

	*nic = *from;
	nic->fid = (struct fid_nic){
		{FI_CLASS_NIC, .ops = &ops}, &nic->device, &nic->bus, &nic->link, NULL};
	return &nic->fid;
}

static struct fid_nic *nic_make(uint32_t index)
{
	const struct pci_address pci = nic_address(index);
	struct nic nic = {.bus = {FI_BUS_PCI, {{pci.domain, pci.bus, pci.device, 0}}}};

	nic.link.speed = standin_plan()->mb_per_s * UINT64_C(8000000);
	nic.link.state = FI_LINK_UP;
	return nic_copy(&nic);
}

static struct fi_info *info_make(const struct fi_info *hints, uint32_t nic)
{
	struct fi_info *info = info_copy(NULL);
	char name[32];

	RULE(info, "out of memory");
	snprintf(name, sizeof(name), personality.cxi ? "cxi%u" : "rdmap%us0-rdm", nic);
	info->caps = hints->caps;
	info->ep_attr->type = FI_EP_RDM;
	info->ep_attr->max_msg_size = MOST_BYTES;
	info->tx_attr->size = MAX_SENDS;
	info->tx_attr->inject_size = INJECT_BYTES;
	info->rx_attr->size = MAX_RECEIVES;
	info->domain_attr->name = strdup(name);
	info->domain_attr->threading = FI_THREAD_DOMAIN;
	info->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY |
				     (personality.cxi ? FI_MR_ENDPOINT : FI_MR_VIRT_ADDR);
	info->domain_attr->cq_data_size = sizeof(uint64_t);
	info->fabric_attr->name = strdup(personality.cxi ? "cxi" : "efa");
	info->nic = nic_make(nic);
	return info;
}

static int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		   const struct fi_info *hints, struct fi_info **infos)
{
	struct fi_info **last = infos;

	(void)version, (void)service, (void)flags;
	*infos = NULL;
	/* Otherwise rxm would stack itself on top. */
	if (node || !hints || !hints->ep_attr || hints->ep_attr->type != FI_EP_RDM)
		return -FI_ENODATA;
	if (hints->caps & FI_HMEM && !standin_plan()->hmem)
		return -FI_ENODATA;
	for (uint32_t nic = 0; nic < standin_plan()->nics; nic++) {
		*last = info_make(hints, nic);
		last = &(*last)->next;
	}
	return *infos ? 0 : -FI_ENODATA;
}

FI_EXT_INI;
FI_EXT_INI
{
	/* A high version displaces a provider of the same name that is built in. */
	static struct fi_provider provider = {FI_VERSION(999, 0), .getinfo = getinfo,
					      .fabric = fabric_open};
	const bool is_old_cxi = variable_names("STANDIN", "cxi-1.22");

	if (!getenv("STANDIN"))
		return NULL;
	personality = (struct personality){
		.cxi = is_old_cxi || variable_names("STANDIN", "cxi-2.5"),
		.writedata = !is_old_cxi,
		.host_register = !getenv("FI_CXI_DISABLE_HOST_REGISTER"),
	};
	RULE(personality.cxi || variable_names("STANDIN", "efa"),
	     "STANDIN must start with cxi-1.22, cxi-2.5 or efa");
	info_copy = dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD), "fi_dupinfo");
	provider.name = personality.cxi ? "cxi" : "efa";
	provider.fi_version = fi_version();
	return &provider;
}
