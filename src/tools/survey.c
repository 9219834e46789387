/* SPDX-License-Identifier: MIT */
/* Lists the settings, or what a group with a rank on each of this machine's GPUs would choose. */
#include "fabric/library.h"
#include "proto/device.h"
#include "setup/net.h"
#include "tools/info.h"
#include "tools/print.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/names.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MAX_GPUS = 64
};

struct machine {
	const struct settings *s;
	struct provider provider;
	hwloc_topology_t topo;
	uint32_t gpus;
	bool described; /* the GPUs come from hwloc, not from CUDA */
	struct device gpu[MAX_GPUS];
	struct claim claims[MAX_GPUS];
	hwloc_bitmap_t cpus[MAX_GPUS];
	struct rail_place places[MAX_GPUS][MAX_RAILS];
};

int survey_variables(const struct settings *s)
{
	print_list("variables");
	for (enum setting_id id = 0; id < SETTINGS; id++) {
		const struct setting *setting = &setting_table[id];

		print_record("variable");
		print_text("name", "%s", setting->name);
		print_text("help", "%s", setting->help);
		print_text("takes", "%s", setting->expected);
		print_text("default", "%s", setting->fallback);
		print_text("value", "%s", s->text[id]);
		print_bool("same_on_all_ranks", id < COMMON_SETTINGS);
		print_close();
	}
	print_close();
	library_load();
	print_list("libfabric_variables");
	for (const struct need *need = need_table; need->name; need++) {
		print_record("libfabric variable");
		print_text("name", "%s", need->name);
		print_text("provider", "%s", need->family);
		print_text("ferry_sets", "%s", need->value);
		print_text("for", "%s", need->reason);
		print_bool("needed_here", rules_need(need, s));
		if (getenv(need->name))
			print_text("user_set", "%s", getenv(need->name));
		print_close();
	}
	return EXIT_SUCCESS;
}

static void mr_mode_print(int mode)
{
	static const struct {
		int bit;
		const char *name;
	} bits[] = {
		{FI_MR_LOCAL, "FI_MR_LOCAL"},	      {FI_MR_VIRT_ADDR, "FI_MR_VIRT_ADDR"},
		{FI_MR_ALLOCATED, "FI_MR_ALLOCATED"}, {FI_MR_PROV_KEY, "FI_MR_PROV_KEY"},
		{FI_MR_ENDPOINT, "FI_MR_ENDPOINT"},
	};
	char names[128] = "";

	for (size_t i = 0; i < ARRAY_LENGTH(bits); i++)
		if (mode & bits[i].bit)
			text_add(names, sizeof(names), " %s", bits[i].name);
	print_text("mr_mode", "[%s ]", names);
}

static void nic_print(const struct nic *nic, bool verbose)
{
	const struct fi_info *info = nic->info;

	print_record("nic");
	print_text("name", "%s", nic->name);
	if (*nic->bus_id)
		print_text("bus_id", "%s", nic->bus_id);
	if (nic->bits_per_s)
		print_number("gbit_per_s", (double)nic->bits_per_s / 1e9);
	print_bool("usable", !nic->left_out);
	if (nic->left_out)
		print_text("why", "%s", nic->left_out);
	if (verbose) {
		print_text("layers", "%s", info->fabric_attr->prov_name);
		print_text("fabric", "%s", info->fabric_attr->name);
		print_text("address_format", "%s",
			   library.fi_tostr(&info->addr_format, FI_TYPE_ADDR_FORMAT));
		mr_mode_print(info->domain_attr->mr_mode);
		print_number("cq_data_size", (double)info->domain_attr->cq_data_size);
		print_number("tx_size", (double)info->tx_attr->size);
		print_number("inject_size", (double)info->tx_attr->inject_size);
		print_number("max_msg_size", (double)info->ep_attr->max_msg_size);
	}
	print_close();
}

/* Opens a NIC, which also shows whether this job may. */
static int signal_print(const struct machine *m)
{
	static alignas(1 << 16) char pages[1 << 16];
	struct endpoint_opts opts = {
		.provider = &m->provider,
		.nic = m->provider.nic,
		.region = pages,
		.bytes = sizeof(pages),
		.recv_buffers_at = sizeof(pages) / 2,
		.smallest_write = MIN_WRITE_BYTES,
		.gpu = -1,
		.dmabuf = -1,
	};
	struct endpoint_address address;
	struct endpoint *f;
	int err;

	opts.immediates = m->s->number[SET_SIGNAL] != SIGNAL_BY_MESSAGE;
	opts.timeout_ms = (uint32_t)m->s->number[SET_TIMEOUT_MS];
	while (opts.nic->left_out)
		opts.nic++;
	err = endpoint_open(&opts, &address, &f);
	if (err)
		return err;
	endpoint_close(f);
	if (!address.immediate_room && m->s->number[SET_SIGNAL] == SIGNAL_BY_IMMEDIATE)
		return error_set(ENOSYS, "FERRY_SIGNAL is immediate, but there is " NO_IMMEDIATES);
	print_text("signal", "%s", address.immediate_room ? "immediate" : "message");
	if (!address.immediate_room)
		print_text("signal_why", "%s",
			   opts.immediates ? NO_IMMEDIATES : "FERRY_SIGNAL says so");
	return 0;
}

static int provider_print(struct machine *m, bool verbose)
{
	struct provider *p = &m->provider;
	int err = provider_choose(p, m->s, false);
	char names[256];

	/* A machine with no way out still serves nodes within itself. */
	if (err && library.api)
		err = provider_choose(p, m->s, true);
	if (!library.api)
		return err;
	provider_names(names, sizeof(names));
	print_text("libfabric", "%u.%u", FI_MAJOR(library.fi_version()),
		   FI_MINOR(library.fi_version()));
	print_text("library", "%s", library.path);
	print_text("providers", "%s", names + strspn(names, " "));
	if (err)
		return err;
	print_text("provider", "%s", p->name);
	print_text("provider_why", "%s%s%s",
		   *m->s->text[SET_PROVIDER] ? "it was asked for" : "the best with a usable NIC",
		   *p->passed_over ? "; " : "", p->passed_over);
	err = signal_print(m);
	print_list("nics");
	for (uint32_t i = 0; i < p->nics; i++)
		nic_print(&p->nic[i], verbose);
	print_close();
	return err;
}

/* A topology file may describe another machine, so its GPUs and CPUs are taken as it has them. */
static void gpus_find(struct machine *m)
{
	struct device *d;
	int err = 0;

	while (!*m->s->text[SET_TOPO_FILE] && m->gpus < MAX_GPUS &&
	       !(err = gpu_open(FERRY_DEVICE_GPU((int32_t)m->gpus), BUILD_FULL, &d))) {
		m->gpu[m->gpus++] = *d;
		d->ops->close(d);
	}
	if (err && (!m->gpus || err != -EINVAL))
		print_text("cuda", "%s", ferry_last_error());
	m->described = !m->gpus;
	while (m->described && m->gpus < MAX_GPUS &&
	       topo_gpu(m->topo, m->gpus, m->gpu[m->gpus].bus_id))
		m->gpus++;
}

static void rank_print(const struct machine *m, uint32_t rank, uint32_t rails)
{
	const struct rail_place *places = m->places[rank];

	print_record("rank");
	print_text("on", "%s%s", m->gpus ? "GPU " : "CPUs", m->gpu[rank].bus_id);
	print_text("nics_are", "%s", topo_nearness(&m->claims[rank]));
	if (!m->described)
		print_bool("flush", rails_need_flush(m->s->number[SET_GDR_FLUSH], &m->gpu[rank],
						     &m->claims[rank], m->gpus > 1));
	print_list("rails");
	for (uint32_t i = 0; i < rails; i++) {
		char cpus[256];

		hwloc_bitmap_list_snprintf(cpus, sizeof(cpus), places[i].cpus);
		print_record("rail");
		print_text("nic", "%s", m->provider.nic[places[i].nic].name);
		print_text("proxy_cpus", "%s", cpus);
		print_close();
	}
	print_close();
	print_close();
}

static int rank_claim(struct machine *m, uint32_t rank)
{
	bool takes_all_described = *m->s->text[SET_TOPO_FILE] && !*m->s->text[SET_PROXY_CPUS];
	hwloc_bitmap_t cpus = hwloc_bitmap_dup(hwloc_topology_get_topology_cpuset(m->topo));
	int err = 0;

	if (!cpus)
		return error_memory();
	m->cpus[rank] = cpus;
	if (!takes_all_described)
		err = proxy_cpus_allowed(m->s, cpus);
	if (!err)
		err = provider_claim(m->topo, m->s, &m->provider, m->gpu[rank].bus_id, cpus,
				     &m->claims[rank]);
	return err;
}

/* Live groups keep their cores, unless a file describes the machine: it may be another. */
static int ranks_print(struct machine *m, struct claims claims)
{
	const uint32_t rails = topo_rails(claims, MAX_RAILS);
	char pool[64] = CORE_POOL, shortage[SHORTAGE_BYTES];
	int err = 0;

	if (*m->s->text[SET_TOPO_FILE])
		snprintf(pool, sizeof(pool), "ferry-info-%d-%" PRIu64, getpid(), clock_ns());
	for (uint32_t rank = 0; !err && rank < claims.ranks; rank++) {
		err = topo_deal(claims, rank, m->cpus[rank], rails, m->places[rank]);
		if (!err)
			err = topo_lease_cores(m->topo, pool, claims, rank, rails, m->places[rank]);
	}
	print_list("ranks");
	for (uint32_t rank = 0; rank < claims.ranks; rank++) {
		if (!err)
			rank_print(m, rank, rails);
		topo_places_free(m->places[rank], rails);
	}
	print_close();
	shortage_describe(claims, rails, shortage);
	if (*shortage)
		print_text("too_few_cores", "%s", shortage);
	return err;
}

static int pairing_print(struct machine *m)
{
	struct claims claims = {.all = m->claims};
	int err = topo_open(m->s->text[SET_TOPO_FILE], &m->topo);

	if (err)
		return err;
	gpus_find(m);
	claims.ranks = MAX(m->gpus, 1);
	for (uint32_t rank = 0; !err && rank < claims.ranks; rank++)
		err = rank_claim(m, rank);
	if (!err)
		err = ranks_print(m, claims);
	return err;
}

static int gpudirect_print(struct machine *m)
{
	bool off = m->s->number[SET_GDR] == CHOICE_OFF;
	int err = off ? error_set(ENODIRECT, "FERRY_GDR is off")
		      : provider_reach_gpu(&m->provider, m->s);

	if (err) {
		print_bool("gpudirect", false);
		print_text("gpudirect_why", "%s", ferry_last_error());
	} else if (m->provider.rules->claims_hmem) {
		print_text("gpudirect", "unknown");
		print_text("gpudirect_why", "the provider offers FI_HMEM even if libfabric has no "
					    "CUDA; --selftest finds out");
	} else {
		print_bool("gpudirect", true);
		print_text("gpudirect_why", "the provider offers FI_HMEM; --selftest proves it");
	}
	return m->gpus && m->s->number[SET_GDR] == CHOICE_ON ? err : 0;
}

int survey_machine(const struct settings *s, bool verbose)
{
	static struct machine m;
	char problem[ERROR_BYTES] = "";
	int err;

	m.s = s;
	print_text("ferry", "%s", ferry_version());
	err = provider_print(&m, verbose);
	snprintf(problem, sizeof(problem), "%s", err ? ferry_last_error() : "");
	/* A NIC that will not open, as on a login node, can still be paired. */
	if (m.provider.usable)
		err = pairing_print(&m);
	if (!err)
		err = gpudirect_print(&m);
	if (err || *problem)
		print_text("problem", "%s", *problem ? problem : ferry_last_error());
	for (uint32_t rank = 0; rank < MAX_GPUS; rank++)
		hwloc_bitmap_free(m.cpus[rank]);
	topo_close(m.topo);
	provider_close(&m.provider);
	return err || *problem ? EXIT_FAILURE : EXIT_SUCCESS;
}
