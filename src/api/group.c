/* SPDX-License-Identifier: MIT */
/* A group's life. Create is a list of stages, and all ranks learn how each went before the next. */
#include "api/sized.h"
#include "health/watchdog.h"
#include "profile/profile.h"
#include "proxy/proxy.h"
#include "setup/peer_info.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The first thing that ranks gather, so it is the same in every release. */
struct outcome {
	char version[16];
	int32_t err;
	char text[ERROR_BYTES];
};

/* What only create needs. */
struct boot {
	struct ferry_group *group;
	struct peer_info peer_info, *peer_infos; /* [ranks] */
	int listener, fds[SHARE_FILES];
};

const char *ferry_version(void)
{
	return PACKAGE_VERSION;
}

/* A rank that cannot take part has no way to tell the others, which is what ECOMM means. */
int group_gather(const struct ferry_group *g, const void *mine, size_t bytes, void **all)
{
	int err;

	*all = calloc(g->opts.ranks, bytes);
	if (!*all)
		return error_set(ECOMM, "out of host memory for an all-gather");
	err = g->opts.allgather(mine, *all, bytes, g->opts.context);
	return err ? error_set(ECOMM, "the caller's all-gather failed with %d", err) : 0;
}

static int outcome_check(const struct outcome *all, uint32_t rank)
{
	if (memcmp(all[rank].version, all->version, sizeof(all->version)) != 0)
		return error_set(EINVAL, "rank %u runs ferry %.16s, but rank 0 runs %.16s", rank,
				 all[rank].version, all->version);
	if (all[rank].err > 0 || all[rank].err < -MAX_ERRNO)
		return error_set(EPROTO, "the all-gather garbled what rank %u sent", rank);
	return 0;
}

/* The lowest rank's error. A timeout comes last, since it may be a wait for a rank that failed. */
static int outcome_choose(const struct outcome *all, uint32_t ranks)
{
	const struct outcome *chosen = all;

	for (const struct outcome *o = all; o < all + ranks; o++)
		if (!chosen->err || (chosen->err == -ETIMEDOUT && o->err && o->err != -ETIMEDOUT))
			chosen = o;
	if (!chosen->err)
		return 0;
	/* An error that the first and last ranks both have is nobody's in particular. */
	if (chosen == all && !memcmp(all, &all[ranks - 1], sizeof(*all)))
		error_text("%.*s", ERROR_BYTES, chosen->text);
	else
		error_text("rank %td: %.*s", chosen - all, ERROR_BYTES, chosen->text);
	return chosen->err;
}

/* Gives every rank the same error, if any has one. */
static int outcome_share(const struct ferry_group *g, int err)
{
	struct outcome mine = {PACKAGE_VERSION, .err = err}, *all = NULL;

	if (err == -ECOMM)
		return err;
	snprintf(mine.text, sizeof(mine.text), "%s", err ? ferry_last_error() : "");
	err = group_gather(g, &mine, sizeof(mine), (void **)&all);
	for (uint32_t rank = 0; !err && rank < g->opts.ranks; rank++)
		err = outcome_check(all, rank);
	if (!err)
		err = outcome_choose(all, g->opts.ranks);
	free(all);
	return err;
}

static int stage_device(struct boot *b)
{
	struct ferry_group *g = b->group;
	int32_t id = g->opts.device;
	enum build least = profile_is_wanted(g) ? BUILD_PROFILED : BUILD_PLAIN;
	int err = log_open(&g->log, &g->settings, g->opts.rank);

	if (!err)
		settings_report(&g->settings, &g->log);
	if (!err && id < FERRY_DEVICE_CPU)
		err = error_set(EINVAL, "device is %d: use one of the FERRY_DEVICE_ values", id);
	if (!err && (g->opts.masks > 1 || g->opts.profile > 1))
		err = error_set(EINVAL, "masks is %u and profile is %u: expected 0 or 1",
				g->opts.masks, g->opts.profile);
	if (!err && (g->opts.traps > 1 || (g->opts.traps && g->opts.masks)))
		err = error_set(EINVAL, "traps is %u: expected 0, or 1 in a group without masks",
				g->opts.traps);
	if (!err && id != FERRY_DEVICE_CPU)
		err = gpu_open(id, g->opts.masks ? BUILD_FULL : least, &g->device);
	if (id == FERRY_DEVICE_CPU ? !err : id == FERRY_DEVICE_AUTO && err == -ENODEV)
		err = cpu_open(g->opts.sms, &g->device);
	if (!err)
		err = share_listen(&b->peer_info.share, &b->listener);
	if (!err)
		peer_info_fill(g, &b->peer_info);
	return err;
}

static int stage_nodes(struct boot *b)
{
	struct ferry_group *g = b->group;
	int err = group_gather(g, &b->peer_info, sizeof(b->peer_info), (void **)&b->peer_infos);

	g->view.rank = g->opts.rank;
	g->view.ranks = g->opts.ranks;
	g->view.timeout_ns = g->opts.timeout_ms * NS_PER_MS;
	if (!err)
		err = peer_info_read(g, b->peer_infos);
	if (!err)
		err = nodes_derive(&g->nodes, &g->view, g->opts.masks);
	return err || !g->view.wires ? err : wire_survey(g);
}

/* Refuses now what the first call of the expected shape would refuse. */
static int expected_shape_check(const struct ferry_group *g)
{
	struct kernel_args call = {
		.view = g->view, .shape[SHAPE_KIND] = CALL_DISPATCH, .moves = true};
	int err;

	call.route.experts = MAX(g->opts.experts, 1);
	call.route.header_columns.n = 1 + DIV_UP(call.route.experts, g->view.ranks);
	call.route.topk = MAX(g->opts.topk, 1);
	err = route_check_shape(g->opts.max_tokens, call.route.experts, call.route.topk);
	return err ? err : chunking_cut(g, &call, 2 * (uint64_t)g->opts.hidden);
}

static int stage_windows(struct boot *b)
{
	struct ferry_group *g = b->group;
	int err = g->view.wires ? wire_choose(g) : 0;

	if (!err)
		err = window_plan(g);
	if (!err)
		err = expected_shape_check(g);
	return err ? err : window_create(g, b->fds);
}

static void files_close(const int fds[SHARE_FILES])
{
	for (int i = 0; i < SHARE_FILES; i++)
		if (fds[i] >= 0)
			close(fds[i]);
}

/* Waits here, where it can poll, until a local peer has connected. */
static int window_receive(const struct boot *b, uint32_t *p2p_rank, int fds[SHARE_FILES])
{
	uint32_t timeout_ms = b->group->opts.timeout_ms;
	uint64_t deadline_ns = clock_ns() + timeout_ms * NS_PER_MS;

	while (poll(&(struct pollfd){b->listener, POLLIN, 0}, 1, INTERRUPT_MS) <= 0) {
		if (interrupt_poll())
			return error_set(ECOMM, "create was interrupted");
		if (clock_ns() > deadline_ns)
			return share_timeout(timeout_ms);
	}
	return share_receive(b->listener, p2p_rank, fds, timeout_ms);
}

/* One send for each receive keeps few files in flight. A failure to map leaves nobody waiting. */
static int stage_share(struct boot *b)
{
	struct ferry_group *g = b->group;
	const struct dev_comm *v = &g->view;
	const struct rank_map *n = &g->nodes;
	int unmapped = window_attach(g, v->p2p_rank, b->fds);

	for (uint32_t i = 1; i < n->p2p_ranks; i++) {
		const struct peer_info *to =
			&b->peer_infos[n->p2p_rank_ranks[(v->p2p_rank + i) % n->p2p_ranks]];
		int err = share_send(&to->share, v->p2p_rank, b->fds, g->opts.timeout_ms);
		int fds[SHARE_FILES] = {-1, -1};
		uint32_t p2p_rank = 0;

		if (!err)
			err = window_receive(b, &p2p_rank, fds);
		if (err)
			return err;
		unmapped = unmapped ? unmapped : window_attach(g, p2p_rank, fds);
		files_close(fds);
	}
	return unmapped ? unmapped : window_finish(g);
}

static int stage_watch(struct ferry_group *g)
{
	const struct host_info mine = home_find(g);
	int err = group_gather(g, &mine, sizeof(mine), (void **)&g->homes);

	if (!err)
		err = profile_open(g);
	return err ? err : watch_open(g);
}

/* `err` is this rank's failure so far, which the others must hear of too. */
static int boot_run(struct ferry_group *g, int err, bool proxied)
{
	static int (*const stages[])(struct boot *) = {stage_device, stage_nodes, stage_windows,
						       stage_share};
	/* Greeting is a stage of its own: efa refuses a rank that the target does not know yet. */
	static int (*const wire_stages[])(struct ferry_group *) = {wire_open, wire_connect,
								   net_handshake, wire_start};
	struct boot b = {.group = g, .listener = -1, .fds = {-1, -1}};

	err = outcome_share(g, err);
	for (size_t i = 0; !err && i < sizeof(stages) / sizeof(*stages); i++)
		err = outcome_share(g, stages[i](&b));
	files_close(b.fds);
	if (b.listener >= 0)
		close(b.listener);
	free(b.peer_infos);
	for (size_t i = 0;
	     g->wire.rails && i < sizeof(wire_stages) / sizeof(*wire_stages) - !proxied; i++)
		err = err ? err : outcome_share(g, wire_stages[i](g));
	return err ? err : outcome_share(g, stage_watch(g));
}

static int group_try(const struct ferry_opts *o, const struct settings *s, int err, bool proxied,
		     struct ferry_group **out)
{
	struct ferry_group *g = calloc(1, sizeof(*g));

	if (!g)
		return error_memory();
	g->opts = *o;
	g->opts.timeout_ms = (uint32_t)s->number[SET_TIMEOUT_MS];
	g->opts.sms = (uint32_t)s->number[SET_SMS];
	g->settings = *s;
	group_guard(g);
	pthread_mutex_init(&g->error_lock, NULL);
	interrupt_set(g);
	err = boot_run(g, err, proxied);
	interrupt_set(NULL);
	if (err == -ENODIRECT && s->number[SET_GDR] == CHOICE_ON)
		err = error_set(ENODEV, "FERRY_GDR is on, but %s", ferry_last_error());
	else if (err == -ENODIRECT)
		wire_warn_indirect(g);
	if (err) {
		log_info(&g->log, LOG_INIT, "create stopped: %s", ferry_last_error());
		ferry_group_destroy(g);
		return err;
	}
	log_info(&g->log, LOG_INIT,
		 "rank %u of %u is on node %u of %u, on %s%s, with a window of %" PRIu64 " bytes",
		 o->rank, o->ranks, g->view.node, g->view.nodes,
		 *g->device->bus_id ? "GPU " : "CPUs", g->device->bus_id,
		 g->view.near_bytes + g->view.host_layout.bytes);
	budget_join(g);
	*out = g;
	return 0;
}

/* Only a registration can prove GPUDirect, and by then the windows are made: so start again. */
int group_open(const struct ferry_opts *o, struct settings *s, int err, bool proxied,
	       struct ferry_group **out)
{
	err = group_try(o, s, err, proxied, out);
	if (err == -ENODIRECT)
		err = group_try(o, s, settings_put(s, SET_GDR, "off"), proxied, out);
	return err;
}

int ferry_group_create(const struct ferry_opts *opts, struct ferry_group **group)
{
	struct settings s = {0};
	struct ferry_opts o;
	int err = sized_copy_from(&o, sizeof(o), opts, offsetof(struct ferry_opts, masks),
				  "ferry_opts");

	if (err)
		return err;
	if (!group || !o.allgather)
		return error_set(EINVAL, "%s is NULL", group ? "allgather" : "the group's address");
	if (o.rank >= o.ranks || o.ranks > FERRY_MAX_RANKS)
		return error_set(EINVAL, "rank %u of %u: ranks count from 0, and the limit is %d",
				 o.rank, o.ranks, FERRY_MAX_RANKS);
	return group_open(&o, &s, settings_read(&s, &o), true, group);
}

static void *device_drain(void *device)
{
	((struct device *)device)->ops->drain(device);
	return NULL;
}

void ferry_group_destroy(struct ferry_group *g)
{
	if (!g || group_check(g))
		return;
	interrupt_set(g);
	if (g->view.far)
		interrupt_during(device_drain, g->device);
	interrupt_set(NULL);
	budget_leave(g);
	watch_close(g->watch);
	proxy_close(g->proxy);
	profile_close(g->profile);
	if (g->device) {
		g->device->ops->lend(g->device, NULL, 0);
		wire_close(&g->wire);
		g->device->ops->lent(g->device);
		g->device->ops->close(g->device);
	}
	if (g->far)
		munmap(g->far, g->nodes.p2p_ranks * g->view.host_layout.bytes);
	pthread_mutex_destroy(&g->lock);
	pthread_mutex_destroy(&g->error_lock);
	free(g->homes);
	log_close(&g->log);
	free(g->nodes.sources);
	free(g);
}

static int32_t culprit_find(struct ferry_group *g)
{
	const struct fault *failure = fault_find(g);

	if (failure)
		return (int32_t)fault_culprit(failure);
	return exclusion_check(g) ? (int32_t)g->view.rank : -1;
}

int ferry_group_stats(struct ferry_group *g, struct ferry_stats *stats)
{
	struct ferry_stats all;
	int err;

	if (!g || !stats || stats->size < offsetof(struct ferry_stats, nics))
		return error_set(EINVAL, "stats need a group, and a struct with its size set");
	err = group_check(g);
	if (err)
		return err;
	all = (struct ferry_stats){
		.size = stats->size,
		.device = g->device->id,
		.node = g->view.node,
		.nodes = g->view.nodes,
		.sms = group_sms(g),
		.provider = g->wire.rails ? g->wire.provider.name : "none",
		.window_bytes = g->view.near_bytes + g->view.host_layout.bytes,
		.nics = g->wire.nics,
		.signal = g->wire.rails ? (g->wire.immediates ? "immediate" : "message") : "none",
		.gpudirect = g->wire.direct && g->device->id != FERRY_DEVICE_CPU,
		.flush = g->wire.flush,
		.culprit = culprit_find(g),
		.lapses = __atomic_load_n(&g->watch->lapses, __ATOMIC_RELAXED),
	};
	for (uint32_t i = 0; i < g->wire.rails; i++) {
		struct ferry_nic nic = endpoint_count(g->wire.endpoints[i]);

		all.wire_bytes += nic.bytes;
		all.writes += nic.writes;
	}
	memcpy(stats, &all, MIN(stats->size, sizeof(all)));
	return 0;
}
