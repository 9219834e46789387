/* SPDX-License-Identifier: MIT */
#include "api/group.h"
#include "fabric/library.h"
#include "proxy/proxy.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"
#include "util/names.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CXI_CACHED_BYTES (UINT64_C(3) << 29)

int proxy_cpus_allowed(const struct settings *s, cpu_set_t *cpus)
{
	if (*s->text[SET_PROXY_CPUS] ? settings_cpus(s->text[SET_PROXY_CPUS], cpus)
				     : !sched_getaffinity(0, sizeof(*cpus), cpus))
		return 0;
	return error_system("read this thread's CPU mask (FERRY_PROXY_CPUS can replace it)");
}

void wire_warn_indirect(const struct ferry_group *g)
{
	if (!g->opts.rank)
		log_warn(&g->log,
			 "no GPUDirect, so rows between nodes pass through host memory: %s; "
			 "FERRY_GDR=off silences this",
			 ferry_last_error());
}

/* Where the provider's name rules GPUDirect out, all ranks know it, and need not start again. */
static int gpu_reach(struct ferry_group *g)
{
	struct net *w = &g->wire;
	int err = provider_reach_gpu(&w->provider, &g->settings);

	if (w->provider.rules->gpudirect || g->settings.number[SET_GDR] == CHOICE_ON)
		return err;
	w->direct = false;
	wire_warn_indirect(g);
	return 0;
}

int wire_survey(struct ferry_group *g)
{
	const struct settings *s = &g->settings;
	struct net *w = &g->wire;
	struct provider *p = &w->provider;
	cpu_set_t allowed;
	int err = provider_choose(p, s, g->machines == 1);

	if (!err && p->rules->sockets && !*s->text[SET_PROVIDER] && !g->view.rank)
		log_warn(&g->log,
			 "using tcp between nodes, which is slow (%s); FERRY_PROVIDER=tcp "
			 "silences this",
			 p->passed_over);
	if (!err)
		rules_report(p->rules, &g->log);
	w->direct = s->number[SET_GDR] != CHOICE_OFF;
	if (!err && w->direct && g->device->id != FERRY_DEVICE_CPU)
		err = gpu_reach(g);
	if (!err)
		err = proxy_cpus_allowed(s, &allowed);
	if (!err)
		err = topo_open(s->text[SET_TOPO_FILE], &w->topo);
	w->claim.machine = g->machine;
	if (!err)
		topo_claim(w->topo, g->device->bus_id, &allowed, p, &w->claim);
	return err;
}

static int providers_compare(const struct ferry_group *g, char (*names)[WORD_BYTES])
{
	for (uint32_t rank = 1; rank < g->view.ranks; rank++)
		if (strncmp(names[rank], names[0], WORD_BYTES) != 0)
			return error_set(EINVAL,
					 "rank %u chose provider %.32s, but rank 0 chose %.32s: "
					 "ferry_info says why, and FERRY_PROVIDER chooses for both",
					 rank, names[rank], names[0]);
	return 0;
}

static void rails_deal(struct ferry_group *g, const struct claim *claims)
{
	struct net *w = &g->wire;
	uint64_t named = 0;

	w->rails = topo_rails(claims, g->view.ranks, MAX_RAILS);
	topo_deal(w->topo, claims, g->view.ranks, g->view.rank, w->rails, w->places);
	w->flush = w->direct && net_needs_flush(g->settings.number[SET_GDR_FLUSH], g->device,
						&w->claim, w->neighbour_gpus);
	for (uint32_t i = 0; i < w->rails; i++) {
		const char *name = w->provider.nic[w->places[i].nic].name;
		char cpus[256];

		if (!(named >> w->places[i].nic & 1))
			text_add(w->nics, sizeof(w->nics), "%s%s", i ? "," : "", name);
		named |= UINT64_C(1) << w->places[i].nic;
		topo_cpus_text(&w->places[i].cpus, cpus, sizeof(cpus));
		log_info(&g->log, LOG_TOPO, "rail %u is %s, %s, with its proxy on CPUs %s", i, name,
			 topo_nearness(&w->claim), cpus);
	}
	topo_close(w->topo);
	w->topo = NULL;
}

int wire_choose(struct ferry_group *g)
{
	char(*names)[WORD_BYTES] = NULL;
	struct claim *claims = NULL;
	int err = group_gather(g, g->wire.provider.name, WORD_BYTES, (void **)&names);

	if (!err)
		err = group_gather(g, &g->wire.claim, sizeof(*claims), (void **)&claims);
	if (!err)
		err = providers_compare(g, names);
	if (!err)
		rails_deal(g, claims);
	free(names);
	free(claims);
	return err;
}

int wire_open(struct ferry_group *g)
{
	const struct host_layout *far = &g->view.host_layout;
	struct net *w = &g->wire;
	bool on_gpu = w->direct && g->device->id != FERRY_DEVICE_CPU;
	struct endpoint_opts opts = {
		.provider = &w->provider,
		.region = group_buffers(g),
		.bytes = g->buffers_bytes,
		.recv_buffers_at = net_buffer_at(far, 0, 0, RECV_BUFFER),
		.largest_write = far->buffer_bytes / ROUNDS,
		.gpu = on_gpu ? g->device->id - FERRY_DEVICE_GPU(0) : -1,
		.flush = w->flush,
		.immediates = g->settings.number[SET_SIGNAL] != SIGNAL_BY_MESSAGE,
		.timeout_ms = g->opts.timeout_ms,
	};
	int err = 0;

	if (w->provider.rules->cassini && library.fi_version() < FI_VERSION(2, 3) &&
	    opts.bytes > CXI_CACHED_BYTES && !g->view.rank)
		log_warn(&g->log, "before libfabric 2.3, cxi can be ten times slower with a window "
				  "over 1.5 GiB: lower FERRY_WINDOW_BYTES, or export "
				  "FI_MR_CACHE_MAX_SIZE=-1 before the program starts");
	opts.dmabuf = g->device->ops->lend(g->device, opts.region, on_gpu ? opts.bytes : 0);
	for (uint32_t i = 0; !err && i < w->rails; i++) {
		opts.nic = &w->provider.nic[w->places[i].nic];
		err = endpoint_open(&opts, &w->addresses[i], &w->endpoints[i]);
	}
	g->device->ops->lent(g->device);
	if (opts.dmabuf >= 0)
		close(opts.dmabuf);
	return err;
}

/* Immediates are used if every rail of every rank has them, and can hold two from each peer. */
static int signal_agree(struct ferry_group *g, struct endpoint_address *const all[MAX_RAILS],
			uint32_t *fewest)
{
	uint32_t poorest = 0;
	char why[200];

	*fewest = UINT32_MAX;
	for (uint32_t i = 0; i < g->wire.rails * g->view.ranks; i++) {
		uint32_t holds = all[i / g->view.ranks][i % g->view.ranks].immediates;

		poorest = holds < *fewest ? i % g->view.ranks : poorest;
		*fewest = MIN(*fewest, holds);
	}
	g->wire.immediates = *fewest >= 2 * g->nodes.most_wires;
	if (g->wire.immediates || g->settings.number[SET_SIGNAL] == SIGNAL_BY_MESSAGE)
		return 0;
	if (*fewest)
		snprintf(
			why, sizeof(why),
			"rank %u can hold only %u immediates from %u peers: raise FI_UNIVERSE_SIZE",
			poorest, *fewest, g->nodes.most_wires);
	else
		snprintf(why, sizeof(why), "rank %u has " NO_IMMEDIATES, poorest);
	*fewest = 0;
	log_info(&g->log, LOG_NET, "%s", why);
	if (g->settings.number[SET_SIGNAL] == SIGNAL_BY_IMMEDIATE)
		return error_set(ENOSYS, "FERRY_SIGNAL is immediate, but %s", why);
	return 0;
}

int wire_connect(struct ferry_group *g)
{
	struct endpoint_address *all[MAX_RAILS] = {0};
	struct net *w = &g->wire;
	struct endpoint_peers peers = {
		.rank = g->view.rank,
		.links = g->view.wires,
		.peers = g->nodes.peers,
		.back_links = g->nodes.back_links,
		.most_links = g->nodes.most_wires,
		.notes = UINT32_MAX,
	};
	int err = 0;

	for (uint32_t i = 0; !err && i < w->rails; i++)
		err = group_gather(g, &w->addresses[i], sizeof(**all), (void **)&all[i]);
	if (!err)
		err = signal_agree(g, all, &peers.immediates);
	for (uint32_t rank = 0; !err && w->rails && rank < g->view.ranks; rank++)
		peers.notes = MIN(peers.notes, all[0][rank].notes);
	for (uint32_t i = 0; i < w->rails; i++) {
		peers.all = all[i];
		err = err ? err : endpoint_connect(w->endpoints[i], &peers);
		free(all[i]);
	}
	if (!err)
		log_info(&g->log, LOG_NET,
			 "provider %s%s%s%s, signals by %s, boxes in %s memory%s, from %s",
			 w->provider.name, *w->provider.passed_over ? " (" : "",
			 w->provider.passed_over, *w->provider.passed_over ? ")" : "",
			 w->immediates ? "immediate" : "message",
			 w->direct && g->device->id != FERRY_DEVICE_CPU ? "GPU" : "host",
			 w->flush ? " with a flush" : "", library.path);
	return err;
}

/* Connections take tens of milliseconds, or never come up: both belong in create. */
int net_handshake(struct ferry_group *g)
{
	const struct net *w = &g->wire;
	uint64_t deadline_ns = clock_ns() + g->opts.timeout_ms * NS_PER_MS, polls = 0;

	for (;; clock_idle(++polls)) {
		int awaited = -1;
		uint32_t rail = 0, imm_batch[ENDPOINT_BATCH], n;

		for (uint32_t i = 0; i < w->rails; i++) {
			int done = endpoint_poll(w->endpoints[i], imm_batch, &n);

			if (done < 0)
				return done;
			if (awaited < 0)
				awaited = endpoint_awaited(w->endpoints[rail = i]);
		}
		if (awaited < 0)
			return 0;
		if (interrupt_poll())
			return error_set(ECOMM, "create was interrupted");
		if (clock_ns() > deadline_ns)
			return error_set(ETIMEDOUT,
					 "heard nothing from rank %d on %s (provider %s) in %u ms: "
					 "%s chooses another way to it",
					 awaited, w->provider.nic[w->places[rail].nic].name,
					 w->provider.name, g->opts.timeout_ms,
					 w->provider.rules->sockets ? "FERRY_SOCKET_IFNAME"
								    : "FERRY_NIC");
	}
}

int wire_start(struct ferry_group *g)
{
	const struct dev_comm *v = &g->view;
	const struct net *w = &g->wire;
	struct proxy_opts opts = {
		.layout = v->host_layout,
		.windows = group_far(g) - v->local * v->host_layout.bytes,
		.local = v->local,
		.locals = v->locals,
		.links = v->wires,
		.masks = g->opts.masks,
		.peers = g->nodes.peers,
		.back_links = g->nodes.back_links,
		.timeout_ms = g->opts.timeout_ms,
	};

	for (uint32_t i = 0; i < w->rails; i++) {
		opts.rails[i].fabric = w->endpoints[i];
		opts.rails[i].cpus = w->places[i].cpus;
	}
	return proxy_open(&opts, &g->proxy);
}

void wire_close(struct net *w)
{
	for (uint32_t i = 0; i < w->rails; i++)
		endpoint_close(w->endpoints[i]);
	provider_close(&w->provider);
	topo_close(w->topo);
}
