/* SPDX-License-Identifier: MIT */
/* A group's life. */
#include "api/group.h"
#include "api/sized.h"
#include "profile/profile.h"
#include "setup/bootstrap.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static int proxy_start(struct ferry_group *g)
{
	const struct comm *c = g->comm;
	const struct host_layout *layout = &c->windows.plan.host;
	struct proxy_opts opts = {
		.near_cpus = c->rails.cpus,
		.layout = *layout,
		.windows = c->windows.host,
		.local_rank = c->map.local_rank,
		.local_ranks = c->map.local_ranks,
		.links = c->map.endpoint_links,
		.stream_links = c->map.links,
		.masks = c->map.masks,
		.regular = c->map.regular,
		.local_members = local_members_of(&c->map),
		.peers = c->map.peers,
		.back_links = c->map.back_links,
		.timeout_ms = c->config.opts.timeout_ms,
		.puts = c->windows.plan.puts,
		.arrays = heap_own(&c->heap),
	};

	for (uint32_t i = 0; i < c->rails.count; i++) {
		opts.rails[i].endpoint = c->net.endpoints[i];
		opts.rails[i].cpus = c->rails.places[i].cpus;
	}
	return proxy_open(&opts, &g->proxy);
}

static int profile_start(struct ferry_group *g)
{
	struct comm *c = g->comm;
	const struct profile_opts opts = {
		.log = &c->config.log,
		.folder = c->config.settings.text[SET_PROFILE],
		.device = c->device,
		/* Its counts begin later than the others', and must not replace its forerunner's.
		 */
		.group_id = c->id + (c->joins ? c->hosts[c->map.rank].life : 0),
		.rank = c->map.rank,
		.ranks = c->map.ranks,
		.rails = c->rails.count,
		.host = &c->hosts[c->map.rank],
		.endpoints = c->net.endpoints,
	};

	return profile_open(&opts, &c->dev.counters, &g->profile);
}

static int health_start(struct ferry_group *g)
{
	const struct comm *c = g->comm;
	const struct health_opts opts = {
		.log = &c->config.log,
		.map = &c->map,
		.plan = &c->windows.plan,
		.group_id = c->id,
		.hosts = c->hosts,
		.present = c->present,
		.proxy = g->proxy,
		.rails = c->rails.count,
		.host_windows = c->windows.host,
		.timeout_ms = c->config.opts.timeout_ms,
		.traps = c->config.opts.traps,
		.joins = c->joins,
	};

	return health_open(&g->health, &opts);
}

/* The last two stages of create. */
static int threads_start(struct ferry_group *g)
{
	const struct config *config = &g->comm->config;
	int err = 0;

	if (g->comm->rails.count)
		err = bootstrap_agree(&config->opts, proxy_start(g));
	if (err)
		return err;
	if (config_wants_profile(config))
		err = profile_start(g);
	if (!err)
		err = health_start(g);
	return bootstrap_agree(&config->opts, err);
}

static void group_report(const struct comm *c)
{
	log_info(&c->config.log, LOG_INIT,
		 "rank %u of %u is on node %u of %u, on %s%s, with a window of %" PRIu64 " bytes",
		 c->map.rank, c->map.ranks, c->map.node, c->map.nodes,
		 device_is_gpu(c->device) ? "GPU " : "CPUs", c->device->bus_id,
		 window_plan_bytes(&c->windows.plan));
	if (c->config.settings.number[SET_COMBINE] == COMBINE_IN_FP8 && c->map.nodes > 1 &&
	    !c->map.rank)
		log_warn(
			&c->config.log,
			"FERRY_COMBINE is fp8: sums cross the network in 8 bits, and are not exact");
}

/* Accepts one that is half built. */
static void group_free(struct ferry_group *g)
{
	budget_leave(&g->budget);
	/* With masks a rank's end stops a view, so its last writes must have arrived by then. */
	if (g->proxy && g->comm->map.masks)
		proxy_stop(g->proxy);
	health_close(&g->health);
	proxy_close(g->proxy);
	profile_close(g->profile);
	comm_close(g->comm);
	pthread_mutex_destroy(&g->lock);
	pthread_mutex_destroy(&g->admitting);
	free(g);
}

static int group_open(const struct ferry_opts *opts, const struct settings *settings,
		      const struct charter *charter, int err, struct ferry_group **out)
{
	struct ferry_group *g = calloc(1, sizeof(*g));

	if (!g)
		return error_memory();
	group_guard(g);
	interrupt_begin((struct interrupt){opts->poll, .context = opts->poll_context});
	if (charter)
		err = comm_join(opts, settings, charter, &g->comm);
	else
		err = comm_open(opts, settings, err, &g->comm);
	err = comm_error_for_user(err);
	if (!err)
		err = threads_start(g);
	interrupt_end();
	if (err) {
		group_free(g);
		return err;
	}
	g->open.last_channel = 1;
	g->meetings = (struct meetings){.comm = g->comm, .health = &g->health};
	group_report(g->comm);
	budget_join(&g->budget, g->comm);
	*out = g;
	return 0;
}

int group_create(const struct ferry_opts *opts, const struct settings *settings, int err,
		 struct ferry_group **out)
{
	return group_open(opts, settings, NULL, err, out);
}

int group_join(const struct ferry_opts *opts, const struct settings *settings,
	       const struct charter *charter, struct ferry_group **out)
{
	return group_open(opts, settings, charter, 0, out);
}

int ferry_group_create(const struct ferry_opts *opts, struct ferry_group **group)
{
	struct settings settings = {0};
	struct ferry_opts o;
	int err = sized_copy(&o, opts, SIZED_OPTS);

	if (err)
		return err;
	if (!group)
		return error_set(EINVAL, "the group's address is NULL");
	if (!o.allgather)
		return error_set(EINVAL, "allgather is NULL");
	if (o.rank >= o.ranks || o.ranks > FERRY_MAX_RANKS)
		return error_set(EINVAL, "rank %u of %u: ranks count from 0, and the limit is %d",
				 o.rank, o.ranks, FERRY_MAX_RANKS);
	return group_create(&o, &settings, settings_read(&settings, &o), group);
}

/* Another thread may do the waiting, and an error's text is each thread's own. */
struct drain {
	struct device *device;
	int err;
	char text[ERROR_BYTES];
};

static void *drain_run(void *arg)
{
	struct drain *drain = arg;

	drain->err = drain->device->ops->drain(drain->device);
	snprintf(drain->text, sizeof(drain->text), "%s", ferry_last_error());
	return NULL;
}

int group_drain(struct ferry_group *g)
{
	struct drain drain = {.device = g->comm->device};

	interrupt_during(drain_run, &drain);
	if (drain.err)
		error_text("%s", drain.text);
	return drain.err;
}

void ferry_group_destroy(struct ferry_group *g)
{
	if (!g || group_check(g))
		return;
	interrupt_begin(group_interrupt(g));
	group_drain(g);
	interrupt_end();
	group_free(g);
}

int ferry_window_bytes(uint32_t ranks, uint64_t *bytes)
{
	struct settings settings;
	int err = settings_read(&settings, NULL);

	if (err)
		return err;
	if (!bytes || !ranks || ranks > FERRY_MAX_RANKS)
		return error_set(EINVAL, "a window needs 1 to %d ranks, and a place for its size",
				 FERRY_MAX_RANKS);
	*bytes = window_most_bytes(ranks, settings.number[SET_WINDOW_BYTES]);
	return 0;
}
