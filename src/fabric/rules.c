/* SPDX-License-Identifier: MIT */
#include "fabric/rules.h"
#include "fabric/library.h"
#include "util/environment.h"
#include "util/log.h"
#include "util/names.h"
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
const struct rules rules_table[] = {
	{"cxi", "cxi", "cxi", "/sys/class/cxi", .gpudirect = true, .cassini = true,
	 .doorbells = true, .claims_hmem = true,
	 .list_cure = "a container needs the host's network; is cxi_rh running? See FI_LOG_LEVEL=warn",
	 .domain_cure = "the job probably has no VNI: start it with srun, with "
			"--network=single_node_vni on one node, and pass the SLINGSHOT_ variables "
			"into any container"},
	{"efa-direct", "efa", "efa", .reuses_queues = true, .direct_fabric = true, .gpudirect = true,
	 .dmabuf = true, .doorbells = true},
	{"efa-rdm", "efa", "efa", .reuses_queues = true, .gpudirect = true, .dmabuf = true,
	 .copies = true, .forgets = true},
	{"verbs", "verbs", "verbs;ofi_rxm", .gpudirect = true, .dmabuf = true, .rxm = true,
	 .claims_hmem = true, .quiet_ms = 100,
	 .hmem_cure = "up to libfabric 2.6, the device's name must also have mlx or bnxt_re in it",
	 .enable_cure = "its queues may be too large for the NIC: set FI_UNIVERSE_SIZE to the "
			"number of ranks"},
	{"tcp", "tcp", "tcp", .sockets = true},
	{.name = NULL, .quiet_ms = 10}, /* shm unmaps what a peer in the same process still writes to */
};
/* clang-format on */

/* In libfabric's own spellings. */
#define ON "1,true,yes,on"
#define OFF "0,false,no,off"

static bool variable_is(const char *name, const char *words)
{
	const char *value = getenv(name);

	return value && names_have(words, value, strlen(value));
}

static bool demands_immediates(const struct settings *s)
{
	return s->number[SET_SIGNAL] == SIGNAL_BY_IMMEDIATE;
}

static bool wants_gpudirect(const struct settings *s)
{
	return s->number[SET_GDR] != CHOICE_OFF;
}

/* From Linux 5.13 the kernel copies pinned pages on fork. Beside huge pages, efa would abort. */
static bool fork_needs_help(const struct settings *s)
{
	const int unneeded = 2; /* rdma-core's IBV_FORK_UNNEEDED */
	int (*status)(void) = dlsym(RTLD_DEFAULT, "ibv_is_fork_initialized");

	(void)s;
	return !(status && status() == unneeded) && !variable_is("FI_EFA_USE_HUGE_PAGE", ON);
}

const struct need need_table[] = {
	{"cxi", "FI_CXI_ENABLE_WRITEDATA", "1", "FERRY_SIGNAL=immediate", demands_immediates},
	{"cxi", NEED_NO_CUDA_CALL, "1", "no CUDA call while a kernel waits", wants_gpudirect},
	{"efa", "FI_EFA_FORK_SAFE", "1", "a fork before Linux 5.13", fork_needs_help},
	{"verbs", "RDMAV_FORK_SAFE", "1", "a fork before Linux 5.13", fork_needs_help},
	{.name = NULL},
};

bool rules_admit(const struct rules *rules, const char *asked)
{
	size_t core = strcspn(asked, ";");

	return !*asked || names_have(rules->name, asked, core) ||
	       names_have(rules->family, asked, core);
}

bool rules_need(const struct need *need, const struct settings *s)
{
	for (const struct rules *r = rules_table; r->name; r++)
		if (!strcmp(need->family, r->family) && rules_admit(r, s->text[SET_PROVIDER]))
			return need->applies(s);
	return false;
}

void rules_prepare(const struct settings *s)
{
	if (library_has_started())
		return;
	for (const struct need *need = need_table; need->name; need++)
		if (rules_need(need, s))
			environment_add(need->name, need->value);
}

bool rules_pin_through_cuda(const struct rules *rules)
{
	return rules->cassini && !variable_is(NEED_NO_CUDA_CALL, ON);
}

/* Then cxi holds any number of early messages. */
bool rules_match_in_software(const struct rules *rules)
{
	return rules->cassini && variable_is("FI_CXI_RX_MATCH_MODE", "hybrid,software");
}

/* Given an address, efa makes a dmabuf of its own unless this variable forbids it. */
bool rules_take_dmabuf(const struct rules *rules)
{
	return rules->dmabuf && library.api >= FI_VERSION(1, 20) &&
	       !variable_is("FI_HMEM_CUDA_USE_DMABUF", OFF);
}

/* verbs labels all that comes by a shared queue as a message, and rxm then reads a stale one. */
bool rules_lose_immediates(const struct rules *rules)
{
	return rules->rxm && variable_is("FI_OFI_RXM_USE_SRX", ON);
}

void rules_report(const struct rules *rules, const struct log *log)
{
	const bool has_no_cache = variable_is("FI_MR_CACHE_MONITOR", "disabled") ||
				  variable_is("FI_MR_CACHE_MAX_COUNT", "0");

	if (rules->cassini && has_no_cache && !log->rank)
		log_warn(log, "without its MR cache, cxi registers memory for every message that "
			      "ferry receives: export FI_MR_CACHE_MONITOR=userfaultfd, and no "
			      "FI_MR_CACHE_MAX_COUNT=0");
}
