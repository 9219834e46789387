/* SPDX-License-Identifier: MIT */
/* Connecting is a list of stages, and all ranks learn how each went before the next. */
#include "setup/comm.h"
#include "plan/chunking.h"
#include "plan/route_layout.h"
#include "setup/bootstrap.h"
#include "setup/echo.h"
#include "setup/host_info.h"
#include "setup/mirror.h"
#include "setup/reach.h"
#include "util/clock.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	LEAST_SECRET_BYTES = 16
};

/* What only the stages need. One that gathers does so first, so that all ranks get there. */
struct setup {
	struct comm *comm;
	struct peer_info *all; /* [ranks] */
	struct claim *claims;
	struct reach *reach; /* lasts through all the tries of a create */
};

static int room_check(const struct ferry_opts *o)
{
	if (o->capacity < o->ranks || o->capacity > FERRY_MAX_RANKS)
		return error_set(EINVAL, "capacity is %u: expected the %u ranks, or up to %d",
				 o->capacity, o->ranks, FERRY_MAX_RANKS);
	if (o->capacity > o->ranks && !o->secret)
		return error_set(EINVAL, "capacity is %u, but no rank could join without a secret",
				 o->capacity);
	if (o->secret && !o->masks)
		return error_set(EINVAL,
				 "a secret is given, but only a group with masks has joins");
	if (o->secret && strlen(o->secret) < LEAST_SECRET_BYTES)
		return error_set(EINVAL, "the secret has %zu bytes: give it %d or more, at random",
				 strlen(o->secret), LEAST_SECRET_BYTES);
	return 0;
}

int opts_check(const struct ferry_opts *o)
{
	if (o->device < FERRY_DEVICE_CPU)
		return error_set(EINVAL, "device is %d: use one of the FERRY_DEVICE_ values",
				 o->device);
	if (o->masks > 1 || o->profile > 1)
		return error_set(EINVAL, "masks is %u and profile is %u: expected 0 or 1", o->masks,
				 o->profile);
	if (o->traps > 1 || (o->traps && o->masks))
		return error_set(EINVAL, "traps is %u: expected 0, or 1 in a group without masks",
				 o->traps);
	if (o->signals > FERRY_MAX_SIGNALS)
		return error_set(EINVAL, "signals is %u: the limit is %d", o->signals,
				 FERRY_MAX_SIGNALS);
	if (o->signals && o->masks)
		return error_set(EINVAL, "signals is %u, but a group with masks cannot put",
				 o->signals);
	return room_check(o);
}

static int device_open(const struct config *config, struct device **out)
{
	const struct ferry_opts *o = &config->opts;
	enum build least = BUILD_PLAIN;
	int err;

	if (o->device == FERRY_DEVICE_CPU)
		return cpu_open(o->sms, out);
	if (o->masks)
		least = BUILD_MASKED;
	else if (config_wants_profile(config))
		least = BUILD_PROFILED;
	err = gpu_open(o->device, least, out);
	if (err == -ENODEV && o->device == FERRY_DEVICE_AUTO)
		return cpu_open(o->sms, out);
	return err;
}

static int stage_device(struct setup *s)
{
	struct comm *c = s->comm;
	int err = settings_open_log(&c->config.settings, c->config.opts.rank, &c->config.log);

	if (err)
		return err;
	settings_report(&c->config.settings, &c->config.log);
	err = opts_check(&c->config.opts);
	if (!err)
		err = device_open(&c->config, &c->device);
	if (!err)
		err = share_listen(&c->info.share, &c->files.listener);
	if (!err)
		peer_info_fill(&c->config, c->device, &c->info);
	c->info.reach = *s->reach;
	return err;
}

static int founders_map(struct setup *s)
{
	struct comm *c = s->comm;
	int err = bootstrap_gather(&c->config.opts, &c->info, sizeof(c->info), (void **)&s->all);

	if (!err)
		err = peer_infos_read(&c->config, c->device, s->all, &c->map, &c->placement);
	if (err)
		return err;
	reach_warn(&c->config, s->all, &c->map);
	for (uint32_t rank = 0; rank < c->config.opts.ranks; rank++) {
		rank_set_add(&c->present, rank);
		c->windows.present += c->map.places[rank].node == c->map.node;
	}
	if (c->config.settings.mirrored_nodes)
		return mirror_map(&c->map, c->config.settings.mirrored_nodes);
	return 0;
}

static int stage_nodes(struct setup *s)
{
	struct comm *c = s->comm;
	int err = c->joins ? charter_map(c) : founders_map(s);

	if (!err && c->map.links)
		err = rails_survey(&c->rails, &c->config, c->device, &c->placement);
	c->device->nics_on_switch = c->rails.claim.nearness == NEAR_SWITCH;
	return err;
}

/* Refuses now what the first call of the expected shape would refuse. */
static int expected_shape_check(const struct comm *c)
{
	const struct ferry_opts *o = &c->config.opts;
	const struct ferry_route expected = {.experts = MAX(o->experts, 1),
					     .topk = MAX(o->topk, 1)};
	const struct chunk_request request = {.payload_bytes = (uint64_t)BF16_BYTES * o->hidden};
	struct route route;
	struct row_layout row;
	struct chunk_layout chunk;
	int err = route_check_limits(o->max_tokens, expected.experts, expected.topk);

	if (err)
		return err;
	route_layout(&c->map, 0, &expected, &route);
	return chunking_make(&c->map, &c->windows.plan, &route, request, &row, &chunk);
}

static int windows_plan(struct comm *c)
{
	const struct window_request request = {
		.budget_bytes = c->config.settings.number[SET_WINDOW_BYTES],
		.max_tokens = c->config.opts.max_tokens,
		.hidden = c->config.opts.hidden,
		.topk = c->config.opts.topk,
		.granule_bytes = c->device->granule_bytes,
		.rails = c->rails.count,
		.direct = c->rails.direct,
		.signals = c->config.opts.signals,
	};

	return window_plan_make(&c->map, request, &c->windows.plan);
}

static int rails_find(struct setup *s)
{
	struct comm *c = s->comm;
	struct claims claims = {.ranks = c->config.opts.capacity};
	int err;

	if (c->joins)
		err = charter_claims(c, &s->claims);
	else
		err = rails_gather(&c->rails, &c->config, &s->claims);
	if (!err && c->config.opts.ranks < claims.ranks)
		err = claims_extend(&c->map, c->config.opts.ranks, &s->claims);
	if (err)
		return err;
	claims.all = s->claims;
	c->rails.count = c->joins ? c->charter->rails : topo_rails(claims, MAX_RAILS);
	return rails_choose(&c->rails, &c->config, c->device, &c->placement, claims);
}

static int stage_windows(struct setup *s)
{
	struct comm *c = s->comm;
	int err = 0;

	if (c->map.links)
		err = rails_find(s);
	if (!err)
		err = windows_plan(c);
	if (!err)
		err = c->joins ? charter_check(c) : expected_shape_check(c);
	if (!err)
		err = windows_create(&c->windows, &c->map, c->device, &c->files);
	return err;
}

static int stage_share(struct setup *s)
{
	struct comm *c = s->comm;
	int err = windows_share(&c->windows, &c->map, c->device, &c->files, s->all, s->reach,
				c->config.opts.timeout_ms);

	if (err || c->joins)
		return err;
	return echo_offer(&c->windows, c->device);
}

static int stage_echo(struct setup *s)
{
	struct comm *c = s->comm;

	return c->joins ? 0 : c->device->ops->echo(c->device, c->windows.present, c->windows.own);
}

static bool arrays_lie_on_host(const struct comm *c)
{
	const bool nics_need_them = c->config.opts.signals && c->rails.count;

	return !device_is_gpu(c->device) || (nics_need_them && !c->rails.direct);
}

static int stage_publish(struct setup *s)
{
	struct comm *c = s->comm;
	const struct ferry_opts *o = &c->config.opts;
	int err = c->joins ? 0 : echo_check(&c->windows, &c->map, c->device, s->reach);

	if (err)
		return err;
	c->dev.timeout_ns = o->timeout_ms * NS_PER_MS;
	c->dev.signals = o->signals;
	c->dev.traps = (uint16_t)o->traps;
	c->dev.trap_turn = (uint16_t)c->placement.gpu_turn;
	heap_init(&c->heap, c->device, &c->map, arrays_lie_on_host(c));
	c->dev.arrays_step = c->heap.step;
	/* A caller may take its struct ferry_device before it has any array. */
	if (o->signals)
		err = heap_reserve(&c->heap);
	if (err)
		return err;
	return windows_publish(&c->windows, &c->map, &c->present, c->device, &c->dev);
}

static int stage_hosts(struct setup *s)
{
	struct comm *c = s->comm;
	const struct host_info own = host_info_find(&c->config, c->device, &c->rails);
	int err = bootstrap_gather(&c->config.opts, &own, sizeof(own), (void **)&c->hosts);

	if (err)
		return err;
	c->id = c->joins ? c->charter->group_id : c->hosts->nonce;
	return mirror_gathered(&c->map, c->config.opts.ranks, sizeof(own), (void **)&c->hosts);
}

static int net_stages_run(struct comm *c)
{
	const struct ferry_opts *o = &c->config.opts;
	int err = bootstrap_agree(o, net_open(&c->net, &c->config, &c->map, &c->rails, &c->windows,
					      c->device, c->hosts[o->rank].life));

	if (!err && c->joins)
		err = net_connect_later(&c->net, &c->config, &c->map, c->charter->immediates,
					c->charter->room);
	else if (!err)
		err = bootstrap_agree(o, net_connect(&c->net, &c->config, &c->map));
	if (!err)
		err = bootstrap_agree(o, net_handshake(&c->net, &c->config));
	return err;
}

static int stages_run(struct comm *c, struct reach *reach, int err)
{
	static int (*const stages[])(struct setup *) = {
		stage_device, stage_nodes,   stage_windows, stage_share,
		stage_echo,   stage_publish, stage_hosts,
	};
	struct setup s = {.comm = c, .reach = reach};

	err = bootstrap_agree(&c->config.opts, err);
	for (size_t i = 0; !err && i < ARRAY_LENGTH(stages); i++)
		err = bootstrap_agree(&c->config.opts, stages[i](&s));
	/* A rank that joins this node will need the windows' files. */
	if (c->files.listener >= 0)
		close(c->files.listener);
	c->files.listener = -1;
	if (!c->charter)
		window_files_close(&c->files);
	if (!err && c->rails.count)
		err = net_stages_run(c);
	if (!err && c->charter && !c->joins)
		charter_write(c->charter, c, s.claims);
	free(s.all);
	free(s.claims);
	return err;
}

static bool may_do_without_gpudirect(const struct settings *settings, int err)
{
	return err == -ENODIRECT && settings->number[SET_GDR] != CHOICE_ON;
}

/* The secret itself is not kept beyond the stages. NULL if there is no memory. */
static struct comm *comm_new(const struct ferry_opts *opts, const struct settings *settings)
{
	struct comm *c = calloc(1, sizeof(*c));

	if (!c)
		return NULL;
	c->files = NO_WINDOW_FILES;
	c->config.opts = *opts;
	c->config.opts.capacity = OR_DEFAULT(opts->capacity, opts->ranks);
	c->config.opts.timeout_ms = (uint32_t)settings->number[SET_TIMEOUT_MS];
	c->config.opts.sms = (uint32_t)settings->number[SET_SMS];
	c->config.settings = *settings;
	if (!opts->secret)
		return c;
	c->seal = seal_from(opts->secret);
	c->charter = calloc(1, sizeof(*c->charter));
	if (c->charter)
		return c;
	free(c);
	return NULL;
}

static int comm_try(const struct ferry_opts *opts, const struct settings *settings,
		    struct reach *reach, int err, struct comm **out)
{
	struct comm *c = comm_new(opts, settings);

	if (!c)
		return error_memory();
	err = stages_run(c, reach, err);
	if (!err) {
		*out = c;
		return 0;
	}
	if (may_do_without_gpudirect(settings, err))
		warn_no_gpudirect(&c->config);
	log_info(&c->config.log, LOG_INIT, "create stopped: %s", ferry_last_error());
	comm_close(c);
	return err;
}

/* Only the windows prove that ranks reach each other. Each try parts more pairs, so this ends. */
static int comm_try_nodes(const struct ferry_opts *opts, const struct settings *settings,
			  struct reach *reach, int err, struct comm **out)
{
	err = comm_try(opts, settings, reach, err, out);
	while (err == -EUNREACHED)
		err = comm_try(opts, settings, reach, 0, out);
	return err;
}

/* Only a registration can prove GPUDirect, and by then the windows are made: so start again. */
int comm_open(const struct ferry_opts *opts, const struct settings *settings, int err,
	      struct comm **out)
{
	struct reach reach = {0};
	struct settings indirect;

	err = comm_try_nodes(opts, settings, &reach, err, out);
	if (!may_do_without_gpudirect(settings, err))
		return err;
	indirect = *settings;
	return comm_try_nodes(opts, &indirect, &reach, settings_put(&indirect, SET_GDR, "off"),
			      out);
}

int comm_join(const struct ferry_opts *opts, const struct settings *settings,
	      const struct charter *charter, struct comm **out)
{
	struct comm *c = comm_new(opts, settings);
	int err;

	if (!c)
		return error_memory();
	*c->charter = *charter;
	c->joins = true;
	rank_set_add(&c->present, opts->rank);
	err = stages_run(c, &(struct reach){0}, 0);
	if (err == -ENODIRECT)
		err = error_set(ENODEV, "the group has GPUDirect, but %s", ferry_last_error());
	if (err)
		comm_close(c);
	else
		*out = c;
	return err;
}

int comm_error_for_user(int err)
{
	if (err == -ENODIRECT || err == -ENOGPUNICS)
		return error_set(ENODEV, "FERRY_GDR is on, but %s", ferry_last_error());
	if (err == -ENOIMMEDIATES)
		return error_set(ENOSYS, "FERRY_SIGNAL is immediate, but %s", ferry_last_error());
	return err;
}

void comm_close(struct comm *c)
{
	if (!c)
		return;
	net_close(&c->net, c->device);
	rails_close(&c->rails);
	heap_release(&c->heap);
	window_files_close(&c->files);
	windows_close(&c->windows, c->device);
	free(c->charter);
	free(c->hosts);
	log_close(&c->config.log);
	free(c);
}
