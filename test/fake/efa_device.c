/* SPDX-License-Identifier: MIT */
/* The fake EFA devices, their address handles and their memory regions. */
#include "test/fake/efa.h"
#include "util/arith.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* The header has these as macros over the functions. */
#undef ibv_reg_mr

struct handle {
	uint64_t name;
	uint32_t users;
};

static struct device {
	struct ibv_device verbs;
	uint64_t name;
	struct handle handles[1024];
} devices[FAKE_NICS];

struct region {
	struct ibv_mr verbs;
	struct region *next;
	unsigned access;
};

static struct region *regions;
static bool fork_is_prepared;

uint32_t efa_capabilities(void)
{
	const uint32_t oldest = CAN_READ | CAN_RETRY | CAN_NAME_SENDER;

	if (variable_names("FAKE_NIC", "efa-read"))
		return oldest;
	if (variable_names("FAKE_NIC", "efa-write"))
		return oldest | CAN_WRITE;
	RULE(variable_names("FAKE_NIC", "efa-unsolicited"),
	     "FAKE_NIC must start with efa-read, efa-write or efa-unsolicited");
	return oldest | CAN_WRITE | CAN_SKIP_RECEIVE;
}

static struct device *device_of(const struct ibv_context *context)
{
	return (struct device *)context->device;
}

uint32_t efa_nic(const struct ibv_context *context)
{
	return (uint32_t)(device_of(context) - devices);
}

uint64_t efa_name(const struct ibv_context *context)
{
	return device_of(context)->name;
}

union ibv_gid efa_gid(uint64_t name)
{
	return (union ibv_gid){.global = {htobe64(UINT64_C(0xfe80) << 48), name}};
}

/* ---- Devices ---- */

/*
 * The provider reads the verbs' version and a NIC's address in sysfs. This one is beside the
 * library. It is named as that loads, since later a rank's thread may be in getenv().
 */
__attribute__((constructor)) static void sysfs_name(void)
{
	char path[PATH_MAX];
	Dl_info library = {0};

	dladdr(devices, &library);
	snprintf(path, sizeof(path), "%s.sysfs", library.dli_fname);
	setenv("SYSFS_PATH", path, 1);
}

static void sysfs_make(struct ibv_device *device, struct pci_address pci)
{
	const char *sysfs = getenv("SYSFS_PATH");
	char path[PATH_MAX];
	int root, version;

	RULE(sysfs, "SYSFS_PATH has been unset");
	mkdir(sysfs, ACCESSPERMS);
	root = open(sysfs, O_PATH | O_CLOEXEC);
	mkdirat(root, "class", ACCESSPERMS);
	mkdirat(root, "class/infiniband_verbs", ACCESSPERMS);
	version = openat(root, "class/infiniband_verbs/abi_version", O_WRONLY | O_CREAT | O_CLOEXEC,
			 DEFFILEMODE);
	RULE(dprintf(version, "6\n") > 0, "cannot write in %s", sysfs);
	close(version);
	close(root);

	snprintf(device->ibdev_path, sizeof(device->ibdev_path), "%s/%04x:%02x:%02x.0", sysfs,
		 pci.domain, pci.bus, pci.device);
	mkdir(device->ibdev_path, ACCESSPERMS);
	for (const char *const *link = (const char *[]){"device", "driver", NULL}; *link; link++) {
		snprintf(path, sizeof(path), "%s/%s", device->ibdev_path, *link);
		RULE(!symlink(".", path) || errno == EEXIST, "cannot make %s", path);
	}
}

EXPORTED struct ibv_device **ibv_get_device_list(int *count)
{
	const uint32_t nics = fake_plan()->nics;
	struct ibv_device **list = zeroed(sizeof(void *) * (nics + 1));

	for (uint32_t nic = 0; nic < nics; nic++) {
		struct device *d = &devices[nic];

		list[nic] = &d->verbs;
		if (d->name)
			continue;
		d->name = (uint64_t)getpid() * FAKE_NICS + nic;
		snprintf(d->verbs.name, sizeof(d->verbs.name), "rdmap%us0", nic);
		sysfs_make(&d->verbs, nic_address(nic));
	}
	if (count)
		*count = (int)nics;
	return list;
}

EXPORTED void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

EXPORTED const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

static int port_query(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
		      size_t bytes)
{
	const bool is_down = fake_plan()->down >> efa_nic(context) & 1;
	const struct ibv_port_attr all = {.state = is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
					  .max_mtu = IBV_MTU_4096,
					  .active_mtu = IBV_MTU_4096,
					  .gid_tbl_len = 1,
					  .max_msg_sz = MTU,
					  .active_width = 2,   /* four lanes */
					  .active_speed = 32}; /* of 25 Gb/s */

	memcpy(attr, &all, MIN(bytes, sizeof(all)));
	return port == 1 ? 0 : EINVAL;
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct verbs_context *v = zeroed(sizeof(*v));

	v->sz = sizeof(*v);
	v->query_port = port_query;
	v->create_cq_ex = cq_create;
	v->context.device = device;
	v->context.ops.post_send = sends_post;
	v->context.ops.post_recv = receives_post;
	v->context.cmd_fd = v->context.async_fd = -1;
	v->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	return &v->context;
}

EXPORTED int ibv_close_device(struct ibv_context *context)
{
	free(CONTAINER(context, struct verbs_context, context));
	return 0;
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.max_mr_size = UINT64_C(1) << 40,
		.vendor_id = 0x1d0f,
		.vendor_part_id = efa_capabilities() & CAN_WRITE ? 0xefa1 : 0xefa0,
		.max_qp = QUEUE_PAIRS,
		.max_qp_wr = (int)fake_plan()->depth,
		.max_sge = 2,
		.max_sge_rd = 1,
		.max_cq = QUEUE_PAIRS,
		.max_cqe = MOST_ENTRIES,
		.max_mr = 1 << 18,
		.max_pd = 256,
		.max_ah = ARRAY_LENGTH(device_of(context)->handles),
		.phys_port_cnt = 1,
	};
	return 0;
}

EXPORTED int efadv_query_device(struct ibv_context *context, struct efa_device_attr *attr,
				uint32_t bytes)
{
	const struct efa_device_attr all = {.sends = fake_plan()->depth,
					    .receives = fake_plan()->receives,
					    .send_pieces = 2,
					    .receive_pieces = 3,
					    .inline_bytes = INLINE_BYTES,
					    .capabilities = efa_capabilities(),
					    .rdma_bytes = 1 << 30};

	(void)context;
	memset(attr, 0, bytes);
	memcpy(attr, &all, MIN(bytes, sizeof(all)));
	return 0;
}

EXPORTED int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	*gid = efa_gid(efa_name(context));
	return port == 1 && !index ? 0 : -1;
}

EXPORTED int ibv_fork_init(void)
{
	fork_is_prepared = true;
	return 0;
}

EXPORTED enum ibv_fork_status ibv_is_fork_initialized(void)
{
	if (!fake_plan()->old_kernel)
		return IBV_FORK_UNNEEDED;
	return fork_is_prepared ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

/* ---- Address handles: a NIC has one number for each peer, however often it is asked ---- */

uint64_t ah_name(const struct ibv_ah *ah)
{
	return device_of(ah->context)->handles[ah->handle].name;
}

uint16_t ah_find(const struct ibv_context *context, uint64_t name)
{
	const struct handle *handles = device_of(context)->handles;

	for (size_t i = 0; i < ARRAY_LENGTH(devices->handles) && handles[i].name; i++)
		if (handles[i].users && handles[i].name == name)
			return (uint16_t)i;
	return NO_HANDLE;
}

EXPORTED struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	const uint64_t name = attr->grh.dgid.global.interface_id;
	struct handle *handles = device_of(pd->context)->handles;
	struct ibv_ah *ah = zeroed(sizeof(*ah));
	uint32_t i;

	wire_lock();
	i = ah_find(pd->context, name);
	if (i == NO_HANDLE)
		for (i = 0; handles[i].users; i++)
			RULE(i + 1 < ARRAY_LENGTH(devices->handles), "out of address handles");
	handles[i].name = name;
	handles[i].users++;
	wire_unlock();
	*ah = (struct ibv_ah){pd->context, pd, i};
	return ah;
}

EXPORTED int ibv_destroy_ah(struct ibv_ah *ah)
{
	wire_lock();
	device_of(ah->context)->handles[ah->handle].users--;
	wire_unlock();
	free(ah);
	return 0;
}

EXPORTED int efadv_query_ah(struct ibv_ah *ah, struct efa_ah_attr *attr, uint32_t bytes)
{
	memset(attr, 0, bytes);
	attr->number = (uint16_t)ah->handle;
	return 0;
}

/* ---- Memory ---- */

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = zeroed(sizeof(*pd));

	pd->context = context;
	return pd;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}

char *mr_reach(const struct ibv_pd *pd, struct ibv_sge range, unsigned access)
{
	const struct region *r = regions;
	uint64_t offset;

	while (r && r->verbs.lkey != range.lkey)
		r = r->next;
	if (!r || r->verbs.pd != pd || (r->access & access) != access)
		return NULL;
	offset = range.addr - (uintptr_t)r->verbs.addr;
	if (offset > r->verbs.length || range.length > r->verbs.length - offset)
		return NULL;
	return (char *)r->verbs.addr + offset;
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *at, size_t bytes, int access)
{
	static uint32_t keys;
	struct region *r;

	errno = EOPNOTSUPP;
	if (access & IBV_ACCESS_REMOTE_WRITE && !(efa_capabilities() & CAN_WRITE))
		return NULL;
	errno = ENOMEM;
	if (bytes >> 20 >= fake_plan()->pin_mb || !wire_reaches(at))
		return NULL;
	r = zeroed(sizeof(*r));
	fake_plan()->registrations++;
	wire_lock();
	keys++;
	*r = (struct region){{pd->context, pd, at, bytes, keys, keys, keys}, regions, access};
	regions = r;
	wire_unlock();
	return &r->verbs;
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *at, size_t bytes, uint64_t iova,
					 unsigned access)
{
	RULE(iova == (uintptr_t)at, "a region is named by its own addresses");
	return ibv_reg_mr(pd, at, bytes, (int)access);
}

/* Beneath the CUDA stub, a GPU's addresses are the host's. */
EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t bytes,
					  uint64_t iova, int file, int access)
{
	(void)offset;
	RULE(!fstat(file, &(struct stat){0}), "the dmabuf is no open file");
	fake_plan()->dmabuf_bytes += bytes;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return ibv_reg_mr(pd, (void *)(uintptr_t)iova, bytes, access);
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct region **at = &regions;

	wire_lock();
	while (&(*at)->verbs != mr)
		at = &(*at)->next;
	*at = (*at)->next;
	wire_unlock();
	free(mr);
	return 0;
}

EXPORTED int efadv_query_mr(struct ibv_mr *mr, void *attr, uint32_t bytes)
{
	(void)mr;
	memset(attr, 0, bytes);
	return 0;
}
