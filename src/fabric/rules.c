/* SPDX-License-Identifier: MIT */
#include "fabric/rules.h"
#include "fabric/library.h"
#include "util/log.h"
#include "util/names.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* clang-format off */
const struct rules rules_table[] = {
	{"cxi", "cxi", "cxi", "/sys/class/cxi", .gpudirect = true, .cassini = true,
	 .domain_cure = "the job probably has no VNI: start it with srun, with "
			"--network=single_node_vni on one node, and pass the SLINGSHOT_ variables "
			"into any container"},
	{"efa-direct", "efa", "efa", .direct_fabric = true, .gpudirect = true, .dmabuf = true},
	{"efa-rdm", "efa", "efa", .gpudirect = true, .dmabuf = true, .copies = true},
	{"verbs", "verbs", "verbs;ofi_rxm", .gpudirect = true, .dmabuf = true, .quiet_ms = 100,
	 .enable_cure = "its queues may be too large for the NIC: set FI_UNIVERSE_SIZE to the "
			"number of ranks"},
	{"tcp", "tcp", "tcp", .sockets = true},
	{.name = NULL, .quiet_ms = 10}, /* shm unmaps what a peer in the same process still writes to */
};

const struct need need_table[] = {
	{"cxi", "FI_CXI_ENABLE_WRITEDATA", "1", "immediates, from libfabric 2.5", .immediates = true},
	{"cxi", NEED_NO_CUDA_CALL, "1", "no CUDA call while a kernel waits", .unless = NULL},
	{"cxi", NEED_EARLY_MESSAGES, "hybrid", "no abort on many early messages", .unless = NULL},
	{"cxi", "FI_MR_CACHE_MAX_SIZE", "-1", "large windows stay registered", .shared = true},
	{"cxi", "CXI_FORK_SAFE", "1", "the program may fork", .unless = NULL},
	{"cxi", "CXI_FORK_SAFE_HP", "1", "the same with huge pages", .unless = NULL},
	{"efa", "FI_EFA_FORK_SAFE", "1", "the program may fork", .unless = "FI_EFA_USE_HUGE_PAGE"},
	{"verbs", "RDMAV_FORK_SAFE", "1", "the program may fork", .unless = "FI_EFA_USE_HUGE_PAGE"},
	{.name = NULL},
};
/* clang-format on */

bool rules_admit(const struct rules *rules, const char *asked)
{
	size_t core = strcspn(asked, ";");

	return !*asked || names_have(rules->name, asked, core) ||
	       names_have(rules->family, asked, core);
}

void rules_prepare(const struct settings *s)
{
	const char *asked = s->text[SET_PROVIDER];

	if (library_has_started())
		return;
	for (const struct rules *r = rules_table; r->name; r++) {
		bool likely = *asked || (r->hardware && !access(r->hardware, F_OK));

		for (const struct need *n = need_table; rules_admit(r, asked) && n->name; n++) {
			/* Immediates cost cxi its cheaper packets, even if none is sent. */
			bool idle = n->immediates && s->number[SET_SIGNAL] == SIGNAL_BY_MESSAGE;

			if (!strcmp(n->family, r->family) && !idle && (likely || !n->shared) &&
			    !(n->unless && getenv(n->unless)))
				setenv(n->name, n->value, 0);
		}
	}
}

static bool need_is_unmet(const struct need *n, const struct rules *rules)
{
	return rules->family && !strcmp(n->family, rules->family) && !getenv(n->name);
}

bool rules_lack(const struct rules *rules, const char *name)
{
	for (const struct need *n = need_table; n->name; n++)
		if (!strcmp(n->name, name))
			return need_is_unmet(n, rules);
	return false;
}

void rules_report(const struct rules *rules, const struct log *log)
{
	for (const struct need *n = need_table; n->name; n++)
		if (need_is_unmet(n, rules))
			log_info(log, LOG_NET, "libfabric has started without %s=%s (%s)", n->name,
				 n->value, n->reason);
}
