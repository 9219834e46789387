/* SPDX-License-Identifier: MIT */
#include "fabric/provider.h"
#include "core/error.h"
#include <stdio.h>
#include <string.h>

void provider_name(const struct fi_info *info, char *name, size_t bytes)
{
	const char *layers = info->fabric_attr->prov_name;

	snprintf(name, bytes, "%.*s", (int)strcspn(layers, ";"), layers);
}

/* One set of hints suits every provider; the caller obeys the modes that come back. */
static struct fi_info *provider_query(const char *name, bool loopback)
{
	struct fi_info *hints = fi_allocinfo(), *info = NULL;
	bool bound = loopback && name && !strncmp(name, "tcp", 3);

	if (!hints)
		return NULL;
	hints->caps = FI_MSG | FI_RMA | FI_WRITE | FI_REMOTE_WRITE;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
	hints->domain_attr->cq_data_size = sizeof(uint32_t);
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = name ? strdup(name) : NULL;
	if (fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), bound ? "127.0.0.1" : NULL,
		       NULL, bound ? FI_SOURCE : 0, hints, &info))
		info = NULL;
	fi_freeinfo(hints);
	return info;
}

static int provider_missing(const char *wanted)
{
	struct fi_info *all = provider_query(NULL, false);
	char found[256] = " ";

	for (const struct fi_info *info = all; info; info = info->next) {
		char name[32], word[36];
		size_t used = strlen(found);

		provider_name(info, name, sizeof(name));
		snprintf(word, sizeof(word), " %s ", name);
		if (!strstr(found, word))
			snprintf(found + used, sizeof(found) - used, "%s ", name);
	}
	fi_freeinfo(all);
	found[strlen(found) - 1] = 0;
	return error_set(ENODEV,
			 "libfabric has no usable provider '%s' (FERRY_PROVIDER); it has:%s",
			 wanted, *found ? found : " none");
}

int provider_find(const char *name, bool loopback, struct fi_info **info)
{
	static const char *const best_first[] = {"cxi", "efa", "verbs;ofi_rxm"};

	*info = *name ? provider_query(name, loopback) : NULL;
	if (*name)
		return *info ? 0 : provider_missing(name);
	for (size_t i = 0; !*info && i < sizeof(best_first) / sizeof(*best_first); i++)
		*info = provider_query(best_first[i], loopback);
	if (*info)
		return 0;
	if (!loopback)
		fputs("ferry: found no RDMA provider, so using tcp, which is slow; "
		      "FERRY_PROVIDER=tcp silences this\n",
		      stderr);
	*info = provider_query("tcp", loopback);
	return *info ? 0 : provider_missing("tcp");
}
