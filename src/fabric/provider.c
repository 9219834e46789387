/* SPDX-License-Identifier: MIT */
#include "fabric/provider.h"
#include "fabric/library.h"
#include "util/error.h"
#include "util/names.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct query {
	const char *provider; /* or NULL for all */
	const char *source;   /* an address of this machine, or NULL */
	uint32_t address_format;
	bool immediates, gpu;
	bool gives_receives; /* an immediate may take a posted receive */
};

/* One set of hints suits every provider; the endpoint obeys the modes that come back. */
static struct fi_info *query_run(struct query q)
{
	struct fi_info *hints = library.fi_dupinfo(NULL), *infos = NULL;

	if (!hints)
		return NULL;
	hints->caps = FI_MSG | FI_RMA | (q.gpu ? FI_HMEM : 0);
	hints->mode = FI_CONTEXT | FI_CONTEXT2 | (q.gives_receives ? FI_RX_CQ_DATA : 0);
	hints->addr_format = q.address_format;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED |
				      FI_MR_PROV_KEY | FI_MR_ENDPOINT | (q.gpu ? FI_MR_HMEM : 0);
	hints->domain_attr->cq_data_size = q.immediates ? sizeof(uint32_t) : 0;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->fabric_attr->prov_name = q.provider ? strdup(q.provider) : NULL;
	if (library.fi_getinfo(library.api, q.source, NULL, q.source ? FI_SOURCE : 0, hints,
			       &infos))
		infos = NULL;
	library.fi_freeinfo(hints);
	return infos;
}

static bool fabric_is_direct(const struct fi_info *info)
{
	return info->fabric_attr->name && !strcmp(info->fabric_attr->name, "efa-direct");
}

static bool domain_ends_in(const struct fi_info *info, const char *suffix)
{
	const char *last = strrchr(info->domain_attr->name, '-');

	return last && !strcmp(last, suffix);
}

/* verbs may list a NIC again for XRC, which rxm then needs of every peer. */
static bool info_is_a_nic(const struct provider *p, const struct fi_info *info)
{
	return info->domain_attr->name && fabric_is_direct(info) == p->rules->direct_fabric &&
	       !domain_ends_in(info, "-xrc");
}

static void nic_describe(struct nic *nic, struct fi_info *info)
{
	const struct fi_bus_attr *bus = info->nic ? info->nic->bus_attr : NULL;
	const struct fi_link_attr *link = info->nic ? info->nic->link_attr : NULL;
	size_t length = strlen(info->domain_attr->name);

	/* efa names a domain after its device and the endpoint's type. */
	if (domain_ends_in(info, "-rdm"))
		length -= strlen("-rdm");
	*nic = (struct nic){.info = info, .bits_per_s = link ? link->speed : 0};
	snprintf(nic->name, sizeof(nic->name), "%.*s", (int)length, info->domain_attr->name);
	if (bus && bus->bus_type == FI_BUS_PCI)
		snprintf(nic->bus_id, sizeof(nic->bus_id), "%04x:%02x:%02x.%x",
			 bus->attr.pci.domain_id, bus->attr.pci.bus_id, bus->attr.pci.device_id,
			 bus->attr.pci.function_id);
	if (link && link->state == FI_LINK_DOWN)
		nic->left_out = "its link is down";
}

/* Interfaces may be on different networks, so tcp takes only one unless the user names some. */
static const char *nic_filter(const struct provider *p, const struct nic *nic,
			      const struct settings *s, bool loopback)
{
	const char *interfaces = s->text[SET_SOCKET_IFNAME];

	if (!names_match(s->text[SET_NIC], nic->name))
		return "FERRY_NIC leaves it out";
	if (!p->rules->sockets)
		return NULL;
	if (!names_match(interfaces, nic->name))
		return "FERRY_SOCKET_IFNAME leaves it out";
	if ((*interfaces && *interfaces != '^') || (*s->text[SET_NIC] && *s->text[SET_NIC] != '^'))
		return NULL;
	if (!loopback && (!strcmp(nic->name, "lo") || names_match("docker,virbr", nic->name)))
		return "it does not lead to other machines";
	return p->usable ? "FERRY_SOCKET_IFNAME does not name it" : NULL;
}

/* An endpoint takes only addresses of its own kind, so all NICs must use one: IPv4 if any can. */
static uint32_t format_choose(const struct provider *p, const struct settings *s)
{
	uint32_t format = FI_FORMAT_UNSPEC;

	for (struct fi_info *info = p->infos; info; info = info->next) {
		struct nic nic;

		if (!info_is_a_nic(p, info))
			continue;
		nic_describe(&nic, info);
		if (nic.left_out || nic_filter(p, &nic, s, false))
			continue;
		if (format == FI_FORMAT_UNSPEC || info->addr_format == FI_SOCKADDR_IN)
			format = info->addr_format;
	}
	return format;
}

/* NULL if it is listed already, or there is no room. */
static struct nic *nic_add(struct provider *p, struct fi_info *info)
{
	struct nic *nic = &p->nic[p->nics];

	if (p->nics == MAX_NICS || !info_is_a_nic(p, info))
		return NULL;
	nic_describe(nic, info);
	for (uint32_t i = 0; i < p->nics; i++)
		if (!strcmp(p->nic[i].name, nic->name))
			return NULL;
	p->nics++;
	return nic;
}

/* libfabric lists a NIC once for each of its addresses and protocols, the best first. */
void provider_list_nics(struct provider *p, const struct settings *s, bool loopback)
{
	const uint32_t format = format_choose(p, s);
	struct nic *nic;

	for (struct fi_info *info = p->infos; info; info = info->next) {
		if (format != FI_FORMAT_UNSPEC && info->addr_format != format)
			continue;
		nic = nic_add(p, info);
		if (nic && !nic->left_out)
			nic->left_out = nic_filter(p, nic, s, loopback);
		if (nic && !nic->left_out)
			p->usable++;
	}
	for (struct fi_info *info = p->infos; info; info = info->next) {
		nic = nic_add(p, info);
		if (nic)
			nic->left_out = "it lacks the others' kind of address: give its interface "
					"an IPv4 one";
	}
}

static void query_list(struct provider *p, const struct settings *s, bool loopback, struct query q)
{
	provider_close(p);
	p->infos = query_run(q);
	provider_list_nics(p, s, loopback);
}

static void provider_list(struct provider *p, const struct settings *s, bool loopback, bool gpu)
{
	const char *asked = s->text[SET_PROVIDER];
	struct query q = {
		.provider = strchr(asked, ';') || !p->rules->query ? asked : p->rules->query,
		.immediates = s->number[SET_SIGNAL] != SIGNAL_BY_MESSAGE,
		.gpu = gpu,
	};

	if (p->rules->sockets) {
		q.address_format = FI_SOCKADDR_IN;
		if (loopback && !*s->text[SET_SOCKET_IFNAME] && !*s->text[SET_NIC])
			q.source = "127.0.0.1";
	}
	pthread_mutex_lock(&library_lock);
	rules_prepare(s);
	query_list(p, s, loopback, q);
	/* Machines with IPv6 alone. */
	if (p->rules->sockets && !p->usable && !loopback) {
		q.address_format = FI_FORMAT_UNSPEC;
		query_list(p, s, loopback, q);
	}
	/* Offered at once, this would also make the newer EFA devices take receives. */
	if (p->rules->direct_fabric && !p->nics) {
		q.gives_receives = true;
		query_list(p, s, loopback, q);
	}
	pthread_mutex_unlock(&library_lock);
}

/* As in "cxi: cxi0, cxi1 (its link is down), cxi2 (FERRY_NIC leaves it out)". */
static void provider_pass_over(struct provider *p)
{
	text_add(p->passed_over, sizeof(p->passed_over), "%s%s:%s", *p->passed_over ? "; " : "",
		 p->name, p->nics ? "" : " not found");
	if (!p->nics && p->rules->hardware && !access(p->rules->hardware, F_OK))
		text_add(p->passed_over, sizeof(p->passed_over), ", though %s exists (%s)",
			 p->rules->hardware, p->rules->list_cure);
	for (uint32_t i = 0; i < p->nics; i++) {
		if (i < 4 || i + 1 == p->nics)
			text_add(p->passed_over, sizeof(p->passed_over), "%s %s", i ? "," : "",
				 p->nic[i].name);
		if (i + 1 == p->nics || (i < 4 && p->nic[i].left_out != p->nic[i + 1].left_out))
			text_add(p->passed_over, sizeof(p->passed_over), " (%s)",
				 p->nic[i].left_out);
	}
}

static bool provider_try(struct provider *p, const struct rules *rules, const struct settings *s,
			 bool loopback)
{
	const char *name = rules->name ? rules->name : s->text[SET_PROVIDER];

	p->rules = rules;
	snprintf(p->name, sizeof(p->name), "%.*s", (int)strcspn(name, ";"), name);
	provider_list(p, s, loopback, false);
	if (!p->usable)
		provider_pass_over(p);
	return p->usable;
}

int provider_choose(struct provider *p, const struct settings *s, bool loopback)
{
	const char *asked = s->text[SET_PROVIDER];
	const struct rules *rules = rules_table;
	char names[128];
	int err = library_load();

	*p = (struct provider){0};
	if (err)
		return err;
	for (; rules->name; rules++)
		if (rules_admit(rules, asked) && provider_try(p, rules, s, loopback))
			return 0;
	if (!p->rules && provider_try(p, rules, s, loopback))
		return 0;
	provider_names(names, sizeof(names));
	return error_set(ENODEV, "libfabric has no usable provider%s%s%s (%s); it has:%s%s",
			 *asked ? " '" : "", asked, *asked ? "' for FERRY_PROVIDER" : "",
			 p->passed_over, *names ? names : " none",
			 getenv("FI_PROVIDER") ? ". FI_PROVIDER is set, and hides others" : "");
}

int provider_reach_gpu(struct provider *p, const struct settings *s)
{
	if (!p->rules->gpudirect)
		return error_set(ENOGPUNICS, "provider %s has no NIC that reaches GPU memory",
				 p->name);
	if (rules_pin_through_cuda(p->rules))
		return error_set(ENODIRECT,
				 "libfabric was started before ferry, as MPI or NCCL may do, or "
				 "otherwise without " NEED_NO_CUDA_CALL
				 "=1, so %s could deadlock on GPU "
				 "memory: export that in the job script",
				 p->name);
	provider_list(p, s, false, true);
	if (p->usable)
		return 0;
	error_text("provider %s offers no FI_HMEM: %s was built without CUDA, or the NIC has no "
		   "peer access to GPUs",
		   p->name, library.path);
	if (p->rules->hmem_cure)
		error_text("%s; %s", ferry_last_error(), p->rules->hmem_cure);
	return -ENODIRECT;
}

void provider_close(struct provider *p)
{
	if (p->infos)
		library.fi_freeinfo(p->infos);
	p->infos = NULL;
	p->nics = p->usable = 0;
}

void provider_names(char *names, size_t bytes)
{
	struct fi_info *all;

	pthread_mutex_lock(&library_lock);
	all = query_run((struct query){0});
	pthread_mutex_unlock(&library_lock);
	*names = 0;
	for (const struct fi_info *info = all; info; info = info->next) {
		const char *layers = info->fabric_attr->prov_name;
		size_t core = strcspn(layers, ";");
		const struct fi_info *first = all;

		while (strcspn(first->fabric_attr->prov_name, ";") != core ||
		       strncmp(first->fabric_attr->prov_name, layers, core) != 0)
			first = first->next;
		if (first == info)
			text_add(names, bytes, " %.*s", (int)core, layers);
	}
	library.fi_freeinfo(all);
}
