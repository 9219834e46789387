/* SPDX-License-Identifier: MIT */
/* The stand-in's entry point, its plans, and what it tells fi_getinfo(). */
#include "test/standin/standin.h"
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/providers/fi_prov.h>
#include <stdarg.h>
#include <stdio.h>

#define EXPORTED __attribute__((visibility("default")))

struct personality personality;
struct real real;

void breach(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("stand-in: breach: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

void *zeroed(size_t bytes)
{
	void *at = calloc(1, bytes);

	RULE(at, "out of memory");
	return at;
}

static void plan_read(struct standin_plan *plan, const char *text)
{
	char name[32];

	while ((text = strchr(text, ' '))) {
		size_t length = strcspn(++text, "= ");
		uint32_t value = (uint32_t)strtoul(text + length + (text[length] == '='), NULL, 0);
		bool known = !length;

		snprintf(name, sizeof(name), "%.*s", (int)length, text);
#define FIELD_READ(field, fallback)                                                                \
	if (!strcmp(name, #field)) {                                                               \
		plan->field = value;                                                               \
		known = true;                                                                      \
	}
		STANDIN_FIELDS(FIELD_READ)
		RULE(known, "STANDIN has no field '%s'", name);
	}
}

/* A plan outlives its thread, since its domains may. */
EXPORTED struct standin_plan *standin_plan(void)
{
	static struct standin_plan *all;
	static _Thread_local struct standin_plan *plan;
	const char *text = getenv("STANDIN");

	if (plan)
		return plan;
	plan = zeroed(sizeof(*plan));
#define FIELD_START(field, fallback) plan->field = (fallback);
	STANDIN_FIELDS(FIELD_START)
	plan_read(plan, text ? text : "");
	plan->next = __atomic_exchange_n(&all, plan, __ATOMIC_RELAXED);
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
	struct nic nic = {.bus = {FI_BUS_PCI, {{0xfff0, (uint8_t)index, 0, 0}}}};
	const char *bus = getenv("STANDIN_BUS");
	char *end;

	for (uint32_t i = 0; bus && i < index; i++)
		bus = strchr(bus, ',') ? strchr(bus, ',') + 1 : NULL;
	if (bus) {
		nic.bus.attr.pci.domain_id = (uint16_t)strtoul(bus, &end, 16);
		nic.bus.attr.pci.bus_id = (uint8_t)strtoul(end + 1, &end, 16);
		nic.bus.attr.pci.device_id = (uint8_t)strtoul(end + 1, &end, 16);
	}
	nic.link.speed = (personality.cxi ? 200 : 100) * UINT64_C(1000000000);
	nic.link.state = standin_plan()->down >> index & 1 ? FI_LINK_DOWN : FI_LINK_UP;
	return nic_copy(&nic);
}

static int modes_needed(const struct fi_info *hints, bool direct)
{
	int optional =
		hints->domain_attr->mr_mode & (personality.cxi ? FI_MR_PROV_KEY : FI_MR_LOCAL);

	if (personality.cxi)
		return FI_MR_ENDPOINT | FI_MR_ALLOCATED | optional;
	return FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
	       (direct ? FI_MR_LOCAL : optional) | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
}

static bool hints_suit(const struct fi_info *hints, bool direct)
{
	const uint64_t caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_WRITE |
			      FI_REMOTE_READ | FI_REMOTE_WRITE | FI_REMOTE_COMM | FI_LOCAL_COMM;

	return !(hints->caps & ~(caps | (standin_plan()->hmem ? FI_HMEM : 0))) &&
	       !(modes_needed(hints, direct) & ~hints->domain_attr->mr_mode) &&
	       (!direct || hints->mode & FI_CONTEXT2) && !hints->tx_attr->msg_order &&
	       hints->domain_attr->threading != FI_THREAD_ENDPOINT &&
	       hints->domain_attr->cq_data_size <= (personality.cxi ? 8 : 4);
}

static struct fi_info *info_make(const struct fi_info *hints, bool direct, uint32_t nic)
{
	struct fi_info *info = real.dupinfo(NULL);
	char name[32];

	RULE(info, "out of memory");
	RULE(!direct || !(hints->mode & FI_RX_CQ_DATA), "each immediate would take a receive");
	snprintf(name, sizeof(name), personality.cxi ? "cxi%u" : "rdmap%us0-rdm", nic);
	info->caps = hints->caps;
	info->mode = direct ? FI_CONTEXT2 : 0;
	info->ep_attr->type = FI_EP_RDM;
	info->ep_attr->max_msg_size = personality.cxi ? UINT32_MAX : 1 << 30;
	info->tx_attr->size = standin_plan()->depth;
	info->tx_attr->inject_size = direct ? 32 : 192;
	info->rx_attr->size = MAX_RECEIVES;
	info->domain_attr->name = strdup(name);
	info->domain_attr->threading = FI_THREAD_DOMAIN;
	info->domain_attr->mr_mode = modes_needed(hints, direct);
	/* cxi says so with or without fi_writedata(). */
	info->domain_attr->cq_data_size =
		hints->domain_attr->cq_data_size ? (personality.cxi ? 8 : 4) : 0;
	info->fabric_attr->name = strdup(personality.cxi ? "cxi" : (direct ? "efa-direct" : "efa"));
	info->nic = nic_make(nic);
	return info;
}

static int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		   const struct fi_info *hints, struct fi_info **infos)
{
	struct fi_info **last = infos;

	(void)service, (void)flags;
	*infos = NULL;
	/* Otherwise rxm would stack itself on top. */
	if (node || !hints || !hints->ep_attr || hints->ep_attr->type != FI_EP_RDM)
		return -FI_ENODATA;
	for (int direct = !personality.cxi && personality.recent; direct >= 0; direct--) {
		for (uint32_t nic = 0; hints_suit(hints, direct) && nic < standin_plan()->nics;
		     nic++) {
			RULE(personality.cxi || version >= FI_VERSION(1, 18) ||
				     version == fi_version(),
			     "below API 1.18, older EFA devices use no RDMA");
			*last = info_make(hints, direct, nic);
			last = &(*last)->next;
		}
	}
	return *infos ? 0 : -FI_ENODATA;
}

static void fork_check(void)
{
	RULE(personality.fork_safe || !open_domains,
	     "fork() without the provider's fork-safe variable");
}

FI_EXT_INI;
FI_EXT_INI
{
	/* A high version displaces a provider of the same name that is built in. */
	static struct fi_provider provider = {FI_VERSION(999, 0), .getinfo = getinfo,
					      .fabric = fabric_open};
	static const char *const personalities[] = {"efa", "efa-direct", "cxi-1.22", "cxi-2.5"};
	const char *text = getenv("STANDIN"), *universe = getenv("FI_UNIVERSE_SIZE");
	void *library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
	size_t i = 0;

	if (!text)
		return NULL;
	while (i < 4 && (strlen(personalities[i]) != strcspn(text, " ") ||
			 strncmp(text, personalities[i], strlen(personalities[i])) != 0))
		i++;
	RULE(i < 4, "STANDIN must start with efa, efa-direct, cxi-1.22 or cxi-2.5");
	personality = (struct personality){
		.cxi = i / 2,
		.recent = i % 2,
		.writedata = i != 2 && (i != 3 || getenv("FI_CXI_ENABLE_WRITEDATA")),
		.host_register = !getenv("FI_CXI_DISABLE_HOST_REGISTER"),
		.fork_safe = getenv(i / 2 ? "CXI_FORK_SAFE" : "FI_EFA_FORK_SAFE"),
		.universe = universe ? (uint32_t)strtoul(universe, NULL, 0) : 1024,
	};
	real = (struct real){dlsym(library, "fi_getinfo"), dlsym(library, "fi_dupinfo"),
			     dlsym(library, "fi_freeinfo")};
	pthread_atfork(fork_check, NULL, NULL);
	provider.name = personality.cxi ? "cxi" : "efa";
	provider.fi_version = fi_version();
	return &provider;
}
