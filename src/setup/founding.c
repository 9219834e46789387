/* SPDX-License-Identifier: MIT */
/* Create is a list of stages, and all ranks learn how each went before the next. */
#include "plan/chunking.h"
#include "plan/route_layout.h"
#include "setup/bootstrap.h"
#include "setup/echo.h"
#include "setup/host_info.h"
#include "setup/mirror.h"
#include "setup/reach.h"
#include "setup/steps.h"
#include "util/error.h"
#include <stdlib.h>
#include <unistd.h>

/* What only the stages need. One that gathers does so first, so that all ranks get there. */
struct setup {
	struct comm *comm;
	struct peer_info *all; /* [ranks] */
	struct claim *claims;
	struct reach *reach; /* lasts through all the tries of a create */
};

static int stage_device(struct setup *s)
{
	struct comm *c = s->comm;
	int err = comm_device_open(c);

	c->info.reach = *s->reach;
	return err ? err : share_listen(&c->info.share, &c->files.listener);
}

static int stage_nodes(struct setup *s)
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
		err = mirror_map(&c->map, c->config.settings.mirrored_nodes);
	return err ? err : comm_rails_survey(c);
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

/* Gives each free place the claim of a founder, as if it were on a machine like that one's. */
static int claims_extend(const struct rank_map *map, uint32_t founders, struct claim **claims)
{
	int err = mirror_gathered(map, founders, sizeof(**claims), (void **)claims);

	for (uint32_t rank = founders; !err && rank < map->ranks; rank++) {
		const uint32_t node = map->places[rank].node;
		const uint32_t first = map->members[map->node_infos[node].first];

		(*claims)[rank].machine = first < founders ? (*claims)[first].machine : first;
	}
	return err;
}

static int rails_find(struct setup *s)
{
	struct comm *c = s->comm;
	struct claims claims = {.ranks = c->config.opts.capacity};
	int err = rails_gather(&c->rails, &c->config, &s->claims);

	if (!err && c->config.opts.ranks < claims.ranks)
		err = claims_extend(&c->map, c->config.opts.ranks, &s->claims);
	if (err)
		return err;
	claims.all = s->claims;
	c->rails.count = topo_rails(claims, MAX_RAILS);
	return rails_choose(&c->rails, &c->config, c->device, &c->placement, claims);
}

static int stage_windows(struct setup *s)
{
	struct comm *c = s->comm;
	int err = 0;

	if (c->map.links)
		err = rails_find(s);
	if (!err)
		err = comm_windows_plan(c);
	if (!err)
		err = expected_shape_check(c);
	if (!err)
		err = windows_create(&c->windows, &c->map, c->device, &c->files);
	return err;
}

static int stage_share(struct setup *s)
{
	struct comm *c = s->comm;
	int err = windows_share(&c->windows, &c->map, c->device, &c->files, s->all, s->reach,
				c->config.opts.timeout_ms);

	return err ? err : echo_offer(&c->windows, c->device);
}

static int stage_echo(struct setup *s)
{
	struct comm *c = s->comm;

	return c->device->ops->echo(c->device, c->windows.present, c->windows.own);
}

static int stage_publish(struct setup *s)
{
	struct comm *c = s->comm;
	int err = echo_check(&c->windows, &c->map, c->device, s->reach);

	return err ? err : comm_publish(c);
}

static int stage_hosts(struct setup *s)
{
	struct comm *c = s->comm;
	const struct host_info own = host_info_find(&c->config, c->device, &c->rails);
	int err = bootstrap_gather(&c->config.opts, &own, sizeof(own), (void **)&c->hosts);

	if (err)
		return err;
	c->id = c->hosts->nonce;
	return mirror_gathered(&c->map, c->config.opts.ranks, sizeof(own), (void **)&c->hosts);
}

static int net_stages_run(struct comm *c)
{
	const struct ferry_opts *o = &c->config.opts;
	int err = bootstrap_agree(o, comm_net_open(c));

	if (!err)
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
	if (c->files.listener >= 0)
		close(c->files.listener);
	c->files.listener = -1;
	/* A rank that joins this node will need the windows' files. */
	if (!c->charter)
		window_files_close(&c->files);
	if (!err && c->rails.count)
		err = net_stages_run(c);
	if (!err && c->charter)
		charter_write(c->charter, c, s.claims);
	free(s.all);
	free(s.claims);
	return err;
}

static bool may_do_without_gpudirect(const struct settings *settings, int err)
{
	return err == -ENODIRECT && settings->number[SET_GDR] != CHOICE_ON;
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
