/* SPDX-License-Identifier: MIT */
/* A rank that joins connects with nobody at first, and makes the choices of its group's charter. */
#include "setup/host_info.h"
#include "setup/steps.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int stage_nodes(struct comm *c)
{
	const struct charter *charter = c->charter;
	uint16_t node_of[FERRY_MAX_RANKS];

	if (charter->is_gpu != device_is_gpu(c->device))
		return error_set(EINVAL, "the group's ranks are on %s, and this one is not",
				 charter->is_gpu ? "GPUs" : "CPUs");
	for (uint32_t rank = 0; rank < charter->ranks; rank++)
		node_of[rank] = (uint16_t)charter->places[rank].node;
	rank_map_make(&c->map, c->config.opts.rank, charter->ranks, node_of, true);
	c->placement = (struct placement){
		.machine = charter->places[c->map.rank].claim.machine,
		.machines = charter->machines,
		.gpu_ranks = charter->gpu_ranks,
		.node_has_other_gpus = charter->is_gpu && charter->gpu_ranks < c->map.local_ranks,
		.route_key = route_key_of(&c->map),
	};
	return comm_rails_survey(c);
}

static int stage_rails(struct comm *c)
{
	struct claim *claims;
	int err;

	if (!c->map.links)
		return 0;
	claims = calloc(c->map.ranks, sizeof(*claims));
	if (!claims)
		return error_memory();
	for (uint32_t rank = 0; rank < c->map.ranks; rank++)
		claims[rank] = c->charter->places[rank].claim;
	claims[c->map.rank] = c->rails.claim;
	c->rails.direct &= c->charter->direct;
	c->rails.count = c->charter->rails;
	err = rails_choose(&c->rails, &c->config, c->device, &c->placement,
			   (struct claims){.all = claims, .ranks = c->map.ranks});
	free(claims);
	return err;
}

static int stage_windows(struct comm *c)
{
	const struct charter *charter = c->charter;
	const struct window_plan *plan = &c->windows.plan;

	if (strncmp(charter->provider, c->rails.provider.name, WORD_BYTES) != 0)
		return error_set(EINVAL,
				 "this rank chose provider %s, but the group has %.32s: ferry_info "
				 "says why",
				 c->rails.provider.name, charter->provider);
	if (charter->device_bytes != plan->device.bytes || charter->host_bytes != plan->host.bytes)
		return error_set(EINVAL,
				 "this rank would have %" PRIu64 " bytes on its device, but the "
				 "group's have %" PRIu64
				 ": it needs their kind of GPU, and GPUDirect "
				 "if they have it",
				 plan->device.bytes, charter->device_bytes);
	return windows_create(&c->windows, &c->map, c->device, &c->files);
}

static int stage_attach(struct comm *c)
{
	return windows_attach_own(&c->windows, c->device, c->files.own);
}

/* It stands in for each of the others, until their cards come. */
static int stage_hosts(struct comm *c)
{
	const struct host_info own = host_info_find(&c->config, c->device, &c->rails);

	c->id = c->charter->group_id;
	c->hosts = calloc(c->map.ranks, sizeof(own));
	if (!c->hosts)
		return error_memory();
	for (uint32_t rank = 0; rank < c->map.ranks; rank++)
		c->hosts[rank] = own;
	return 0;
}

static int stage_net(struct comm *c)
{
	int err;

	if (!c->rails.count)
		return 0;
	err = comm_net_open(c);
	if (!err)
		err = net_connect_later(&c->net, &c->config, &c->map, c->charter->immediates,
					c->charter->room);
	return err ? err : net_handshake(&c->net, &c->config);
}

int comm_join(const struct ferry_opts *opts, const struct settings *settings,
	      const struct charter *charter, struct comm **out)
{
	static int (*const stages[])(struct comm *) = {
		comm_device_open, stage_nodes,	stage_rails, comm_windows_plan, stage_windows,
		stage_attach,	  comm_publish, stage_hosts, stage_net,
	};
	struct comm *c = comm_new(opts, settings);
	int err = 0;

	if (!c)
		return error_memory();
	*c->charter = *charter;
	c->joins = true;
	rank_set_add(&c->present, opts->rank);
	for (size_t i = 0; !err && i < ARRAY_LENGTH(stages); i++)
		err = stages[i](c);
	if (err == -ENODIRECT)
		err = error_set(ENODEV, "the group has GPUDirect, but %s", ferry_last_error());
	if (err)
		comm_close(c);
	else
		*out = c;
	return err;
}
