/* SPDX-License-Identifier: MIT */
/* The fake Cassinis: their list, the job's service, interfaces, endpoints and mapped memory. */
#include "test/fake/cxi.h"
#include "util/arith.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	SERVICE = 1,
	VNI = 10,
	PAGE_BITS = 12,
};

/* A NIC's number on the network has 20 bits. Processes with the same one share its endpoints. */
static struct cxil_devinfo device_describe(uint32_t nic)
{
	static uint32_t machine;
	const struct pci_address pci = nic_address(nic);
	struct cxil_devinfo info = {
		.dev_id = nic,
		.pid_bits = PID_BITS,
		.pid_count = 1 << PID_BITS,
		.pid_granule = PID_GRANULE,
		.rdzv_get_idx = PID_GRANULE - 1,
		.driver_name = "cxi_ss1",
		.vendor_id = 0x17db,
		.device_id = 0x501,
		.device_platform = C_PLATFORM_ASIC,
		.cassini_version = CASSINI_1_1,
		.num_ptes = 2048,
		.num_txqs = 1024,
		.num_tgqs = 512,
		.num_eqs = 2047,
		.num_cts = 2047,
		.num_acs = 1022,
		.num_tles = 2048,
		.num_les = 16384,
		.link_mtu = 2112,
		.pct_eq = 1, /* its retry handler runs */
		.pci_domain = pci.domain,
		.pci_bus = pci.bus,
		.pci_device = pci.device,
	};

	if (!machine)
		machine = 1 + getpid() % 32000;
	info.nid = machine * FAKE_NICS + nic;
	snprintf(info.device_name, sizeof(info.device_name), "cxi%u", nic);
	return info;
}

int cxil_get_device_list(struct cxil_device_list **out)
{
	struct cxil_device_list *list = zeroed(sizeof(*list) + FAKE_NICS * sizeof(*list->info));

	for (; list->count < fake_plan()->nics; list->count++)
		list->info[list->count] = device_describe(list->count);
	*out = list;
	return 0;
}

void cxil_free_device_list(struct cxil_device_list *list)
{
	free(list);
}

int cxil_open_device(uint32_t nic, struct cxil_dev **out)
{
	*out = zeroed(sizeof(**out));
	(*out)->info = device_describe(nic);
	return 0;
}

void cxil_close_device(struct cxil_dev *device)
{
	free(device);
}

int cxil_get_amo_remap_to_pcie_fadd(struct cxil_dev *device, int *operation)
{
	(void)device;
	*operation = -1;
	return 0;
}

/* ---- The service, which Slurm would have made ---- */

int cxil_get_svc(struct cxil_dev *device, unsigned id, struct cxi_svc_desc *service)
{
	(void)device;
	*service = (struct cxi_svc_desc){.svc_id = SERVICE,
					 .enable = !fake_plan()->no_service,
					 .restricted_vnis = 1,
					 .num_vld_vnis = 1,
					 .vnis = {VNI}};
	return id == SERVICE ? 0 : -EINVAL;
}

int cxil_get_svc_list(struct cxil_dev *device, struct cxil_svc_list **out)
{
	*out = zeroed(sizeof(**out) + sizeof(struct cxi_svc_desc));
	(*out)->count = 1;
	return cxil_get_svc(device, SERVICE, (*out)->descs);
}

void cxil_free_svc_list(struct cxil_svc_list *list)
{
	free(list);
}

int cxil_get_svc_rsrc_use(struct cxil_dev *device, unsigned id, struct cxi_rsrc_use *use)
{
	(void)device, (void)id;
	*use = (struct cxi_rsrc_use){0};
	return 0;
}

/* ---- Interfaces ---- */

int cxil_alloc_lni(struct cxil_dev *device, struct cxil_lni **out, unsigned service)
{
	struct interface *i;

	if (service != SERVICE)
		return -EINVAL;
	i = zeroed(sizeof(*i));
	i->plan = fake_plan();
	i->nic = device->info.dev_id;
	i->nid = device->info.nid;
	*out = &i->lni;
	return 0;
}

int cxil_destroy_lni(struct cxil_lni *lni)
{
	RULE(!interface_of(lni)->has_endpoint, "a domain was closed before its endpoint");
	free(interface_of(lni));
	return 0;
}

int cxil_alloc_cp(struct cxil_lni *lni, unsigned vni, enum cxi_traffic_class class,
		  enum cxi_traffic_class_type type, struct cxi_cp **out)
{
	(void)lni;
	*out = zeroed(sizeof(**out));
	**out = (struct cxi_cp){.vni = vni, .tc = class, .tc_type = type, .lcid = type + 1};
	return 0;
}

int cxil_destroy_cp(struct cxi_cp *profile)
{
	free(profile);
	return 0;
}

int cxil_alloc_domain(struct cxil_lni *lni, unsigned vni, unsigned pid, struct cxil_domain **out)
{
	struct interface *i = interface_of(lni);

	RULE(!i->has_endpoint && pid == C_PID_ANY,
	     "the fake has one endpoint a domain, and names it");
	wire_lock();
	port_open(&i->port, i->nic, (uint64_t)i->nid << PID_BITS, C_PID_ANY);
	i->has_endpoint = true;
	wire_unlock();
	i->endpoint = (struct cxil_domain){.vni = vni, .pid = i->port.address % (1 << PID_BITS)};
	*out = &i->endpoint;
	return 0;
}

int cxil_destroy_domain(struct cxil_domain *endpoint)
{
	struct interface *i = CONTAINER(endpoint, struct interface, endpoint);

	wire_lock();
	i->has_endpoint = false;
	wire_unlock();
	port_close(&i->port);
	return 0;
}

/* ---- Memory: the NIC's addresses are the process's ---- */

struct mapping {
	struct cxi_md md;
	struct mapping *next;
	struct interface *interface;
	char *at;
	uint32_t flags;
};

char *mapping_reach(const struct interface *i, uint64_t iova, uint64_t bytes, uint32_t flag)
{
	for (const struct mapping *m = i->mappings; m; m = m->next)
		if (m->flags & flag && iova >= m->md.iova && iova + bytes <= m->md.iova + m->md.len)
			return m->at + (iova - m->md.iova);
	return NULL;
}

int cxil_map(struct cxil_lni *lni, void *at, size_t bytes, uint32_t flags,
	     struct cxi_md_hints *hints, struct cxi_md **out)
{
	const size_t page = (size_t)1 << PAGE_BITS, lead = (uintptr_t)at % page;
	struct interface *i = interface_of(lni);
	struct mapping *m;

	(void)hints;
	if (flags & CXI_MAP_ATS)
		return -EOPNOTSUPP;
	if (bytes >> 20 >= i->plan->pin_mb || !wire_reaches(at))
		return -ENOMEM;
	m = zeroed(sizeof(*m));
	*m = (struct mapping){.interface = i, .at = (char *)at - lead, .flags = flags};
	m->md.va = m->md.iova = (uintptr_t)m->at;
	m->md.len = ROUND_UP(lead + bytes, page);
	m->md.page_shift = PAGE_BITS;
	i->plan->registrations++;
	wire_lock();
	m->next = i->mappings;
	i->mappings = m;
	wire_unlock();
	*out = &m->md;
	return 0;
}

int cxil_unmap(struct cxi_md *md)
{
	struct mapping *m = (struct mapping *)md, **at = &m->interface->mappings;

	wire_lock();
	while (*at != m)
		at = &(*at)->next;
	*at = m->next;
	wire_unlock();
	free(m);
	return 0;
}
