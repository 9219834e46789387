/* SPDX-License-Identifier: MIT */
/* Chooses a libfabric provider, and lists its NICs. */
#ifndef FERRY_FABRIC_PROVIDER_H
#define FERRY_FABRIC_PROVIDER_H

#include "fabric/rules.h"
#include <errno.h>

/* The NICs cannot reach the rank's own memory, but may reach the host's. */
#define ENODIRECT EMEDIUMTYPE
/* The same, of a provider whose NICs never can. */
#define ENOGPUNICS ENOMEDIUM

enum {
	MAX_NICS = 64
};

struct nic {
	char name[64];
	char bus_id[16];      /* as in 0000:c1:00.0, or empty */
	uint64_t bits_per_s;  /* or 0 */
	const char *left_out; /* why it is not to be used, or NULL */
	struct fi_info *info;
};

struct provider {
	char name[WORD_BYTES];
	const struct rules *rules;
	char passed_over[384]; /* why no better one was chosen */
	struct fi_info *infos;
	uint32_t nics, usable;
	struct nic nic[MAX_NICS];
};

/*
 * The one that FERRY_PROVIDER names, or the best with a usable NIC. With `loopback`, all ranks are
 * on one machine, and tcp stays there. Close it even if this fails.
 */
int provider_choose(struct provider *p, const struct settings *s, bool loopback);

/* Asks the chosen provider again, for NICs that reach GPU memory. Fails with one of those two. */
int provider_reach_gpu(struct provider *p, const struct settings *s);

/* Lists the NICs of the provider's `infos`. */
void provider_list_nics(struct provider *p, const struct settings *s, bool loopback);

void provider_close(struct provider *p);

/* The providers that could carry ferry's writes, each with a space before it. */
void provider_names(char *names, size_t bytes);

#endif
