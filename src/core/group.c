/* SPDX-License-Identifier: MIT */
/* A group's life. Create is a list of stages, and all ranks learn how each went before the next. */
#include "core/clock.h"
#include "core/error.h"
#include "core/hello.h"
#include "fabric/fabric.h"
#include "proxy/proxy.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct outcome {
	int32_t err;
	char text[ERROR_BYTES];
};

/* What only create needs. The arrays have an element for each rank. */
struct boot {
	struct ferry_group *group;
	struct outcome *outcomes;
	struct hello hello, *hellos;
	struct fabric_address address, *addresses;
	int listener, fds[SHARE_FILES];
};

const char *ferry_version(void)
{
	return PACKAGE_VERSION;
}

static int gather(const struct ferry_opts *o, const void *mine, void *all, size_t bytes)
{
	int err = o->allgather(mine, all, bytes, o->context);

	return err ? error_set(ECOMM, "the caller's all-gather failed with %d", err) : 0;
}

/* Gives every rank the error of the lowest rank that has one. */
static int outcome_share(struct boot *b, int err)
{
	const struct ferry_opts *o = &b->group->opts;
	struct outcome mine = {.err = err};

	if (err == -ECOMM)
		return err;
	snprintf(mine.text, sizeof(mine.text), "%s", err ? ferry_last_error() : "");
	err = gather(o, &mine, b->outcomes, sizeof(mine));
	for (uint32_t rank = 0; !err && rank < o->ranks; rank++) {
		const struct outcome *theirs = &b->outcomes[rank];

		/* An error that the last rank has too is nobody's in particular. */
		if (theirs->err && !rank &&
		    !memcmp(theirs, &b->outcomes[o->ranks - 1], sizeof(mine)))
			error_text("%.*s", ERROR_BYTES, theirs->text);
		else if (theirs->err)
			error_text("rank %u: %.*s", rank, ERROR_BYTES, theirs->text);
		err = theirs->err;
	}
	return err;
}

static int stage_device(struct boot *b)
{
	struct ferry_group *g = b->group;
	int32_t id = g->opts.device;
	int err = settings_fill(&g->opts, g->provider);

	if (!err && id < FERRY_DEVICE_CPU)
		err = error_set(EINVAL, "device is %d: use one of the FERRY_DEVICE_ values", id);
	if (!err && id != FERRY_DEVICE_CPU)
		err = gpu_open(id, &g->device);
	if (id == FERRY_DEVICE_CPU ? !err : id == FERRY_DEVICE_AUTO && err == -ENODEV)
		err = cpu_open(g->opts.sms, &g->device);
	if (!err)
		err = share_listen(&b->hello.share, &b->listener);
	if (!err)
		hello_fill(g, &b->hello);
	return err;
}

/* Refuses now what the first call of the expected shape would refuse. */
static int expected_shape_check(const struct ferry_group *g)
{
	struct call call = {.view = g->view, .shape[SHAPE_KIND] = CALL_DISPATCH, .moves = true};
	int err;

	call.route.experts = MAX(g->opts.experts, 1);
	call.route.topk = MAX(g->opts.topk, 1);
	err = route_check_shape(g->opts.max_tokens, call.route.experts, call.route.topk);
	return err ? err : geometry_cut(g, &call, 2 * (uint64_t)g->opts.hidden);
}

static int stage_windows(struct boot *b)
{
	struct ferry_group *g = b->group;
	int err = gather(&g->opts, &b->hello, b->hellos, sizeof(b->hello));

	g->view.rank = g->opts.rank;
	g->view.ranks = g->opts.ranks;
	g->view.timeout_ns = g->opts.timeout_ms * NS_PER_MS;
	if (!err)
		err = hello_read(g, b->hellos);
	if (!err)
		err = nodes_derive(&g->nodes, &g->view);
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

/* One send for each receive keeps few files in flight. A failure to map leaves nobody waiting. */
static int stage_share(struct boot *b)
{
	struct ferry_group *g = b->group;
	const struct view *v = &g->view;
	const uint16_t *neighbours = g->nodes.members + g->nodes.node_at[v->node].first;
	int unmapped = window_attach(g, v->local, b->fds);

	for (uint32_t i = 1; i < v->locals; i++) {
		const struct hello *to = &b->hellos[neighbours[(v->local + i) % v->locals]];
		int fds[SHARE_FILES],
			err = share_send(&to->share, v->local, b->fds, g->opts.timeout_ms);
		uint32_t local;

		if (!err)
			err = share_receive(b->listener, &local, fds, g->opts.timeout_ms);
		if (err)
			return err;
		unmapped = unmapped ? unmapped : window_attach(g, local, fds);
		files_close(fds);
	}
	return unmapped ? unmapped : window_finish(g);
}

static int stage_fabric(struct boot *b)
{
	struct ferry_group *g = b->group;

	if (g->view.nodes == 1)
		return 0;
	return fabric_open(g->provider, hello_one_machine(b->hellos, g->view.ranks), group_far(g),
			   g->view.far_layout.bytes, &b->address, &g->fabric);
}

/* A stage of its own: efa refuses a write from a rank that the target does not know yet. */
static int stage_peers(struct boot *b)
{
	struct ferry_group *g = b->group;
	int err = g->fabric ? gather(&g->opts, &b->address, b->addresses, sizeof(b->address)) : 0;

	if (!err && g->fabric)
		err = fabric_connect(g->fabric, b->addresses, g->nodes.peers, g->view.links);
	return err;
}

static int stage_proxy(struct boot *b)
{
	struct ferry_group *g = b->group;
	const struct view *v = &g->view;
	const struct proxy_opts opts = {
		.fabric = g->fabric,
		.layout = v->far_layout,
		.windows = g->far,
		.rank = v->rank,
		.local = v->local,
		.locals = v->locals,
		.links = v->links,
		.peers = g->nodes.peers,
		.back_links = g->nodes.back_links,
		.timeout_ms = g->opts.timeout_ms,
	};

	return g->fabric ? proxy_open(&opts, &g->proxy) : 0;
}

static int boot_run(struct ferry_group *g)
{
	static int (*const stages[])(struct boot *) = {
		stage_device, stage_windows, stage_share, stage_fabric, stage_peers, stage_proxy,
	};
	struct boot b = {.group = g, .listener = -1, .fds = {-1, -1}};
	int err = 0;

	b.outcomes = calloc(g->opts.ranks, sizeof(*b.outcomes));
	b.hellos = calloc(g->opts.ranks, sizeof(*b.hellos));
	b.addresses = calloc(g->opts.ranks, sizeof(*b.addresses));
	if (!b.outcomes || !b.hellos || !b.addresses)
		err = error_memory();
	for (size_t i = 0; !err && i < sizeof(stages) / sizeof(*stages); i++)
		err = outcome_share(&b, stages[i](&b));
	files_close(b.fds);
	if (b.listener >= 0)
		close(b.listener);
	free(b.outcomes);
	free(b.hellos);
	free(b.addresses);
	return err;
}

int ferry_group_create(const struct ferry_opts *opts, struct ferry_group **group)
{
	struct ferry_opts o;
	struct ferry_group *g;
	int err = settings_copy(&o, sizeof(o), opts, "ferry_opts");

	if (err)
		return err;
	if (!group || !o.allgather)
		return error_set(EINVAL, "%s is NULL", group ? "allgather" : "the group's address");
	if (o.rank >= o.ranks || o.ranks > FERRY_MAX_RANKS)
		return error_set(EINVAL, "rank %u of %u: ranks count from 0, and the limit is %d",
				 o.rank, o.ranks, FERRY_MAX_RANKS);
	g = calloc(1, sizeof(*g));
	if (!g)
		return error_memory();
	g->opts = o;
	pthread_mutex_init(&g->lock, NULL);
	err = boot_run(g);
	if (err)
		ferry_group_destroy(g);
	else
		*group = g;
	return err;
}

void ferry_group_destroy(struct ferry_group *g)
{
	if (!g)
		return;
	if (g->view.far)
		g->device->ops->drain(g->device);
	proxy_close(g->proxy);
	fabric_close(g->fabric);
	if (g->device)
		g->device->ops->close(g->device);
	if (g->far)
		munmap(g->far, g->view.locals * g->view.far_layout.bytes);
	pthread_mutex_destroy(&g->lock);
	free(g->nodes.served);
	free(g);
}

int ferry_group_stats(struct ferry_group *g, struct ferry_stats *stats)
{
	if (!g || !stats || stats->size < sizeof(*stats))
		return error_set(EINVAL, "stats need a group, and a struct with its size set");
	*stats = (struct ferry_stats){
		.size = stats->size,
		.device = g->device->id,
		.node = g->view.node,
		.nodes = g->view.nodes,
		.sms = g->sms,
		.provider = g->fabric ? fabric_provider(g->fabric) : "none",
		.window_bytes = g->view.near_bytes + g->view.far_layout.bytes,
	};
	if (g->proxy)
		proxy_count(g->proxy, &stats->wire_bytes, &stats->writes);
	return 0;
}
