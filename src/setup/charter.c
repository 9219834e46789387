/* SPDX-License-Identifier: MIT */
#include "setup/comm.h"
#include "setup/mirror.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void charter_write(struct charter *charter, const struct comm *c, const struct claim *claims)
{
	const struct ferry_opts *o = &c->config.opts;

	*charter = (struct charter){
		.group_id = c->id,
		.ranks = c->map.ranks,
		.max_tokens = o->max_tokens,
		.hidden = o->hidden,
		.experts = o->experts,
		.topk = o->topk,
		.is_gpu = device_is_gpu(c->device),
		.gpu_ranks = c->placement.gpu_ranks,
		.machines = c->placement.machines,
		.rails = c->rails.count,
		.direct = c->rails.direct,
		.immediates = c->net.immediates,
		.room = c->net.room,
		.device_bytes = c->windows.plan.device.bytes,
		.host_bytes = c->windows.plan.host.bytes,
	};
	memcpy(charter->settings, c->info.settings, sizeof(charter->settings));
	memcpy(charter->provider, c->rails.provider.name, sizeof(charter->provider));
	for (uint32_t rank = 0; rank < c->map.ranks; rank++) {
		charter->places[rank].node = c->map.places[rank].node;
		if (claims)
			charter->places[rank].claim = claims[rank];
	}
}

/* A rank that joins has heard nobody. */
static int gather_alone(const void *mine, void *all, size_t bytes, void *charter)
{
	for (uint32_t rank = 0; rank < ((const struct charter *)charter)->ranks; rank++)
		memcpy((char *)all + rank * bytes, mine, bytes);
	return 0;
}

int charter_configure(const struct charter *charter, struct ferry_opts *opts,
		      struct settings *settings)
{
	int err = 0;

	if (opts->rank >= charter->ranks)
		return error_set(EINVAL, "rank %u cannot join: the group has room for %u",
				 opts->rank, charter->ranks);
	opts->ranks = opts->capacity = charter->ranks;
	opts->max_tokens = charter->max_tokens;
	opts->hidden = charter->hidden;
	opts->experts = charter->experts;
	opts->topk = charter->topk;
	opts->masks = 1;
	opts->allgather = gather_alone;
	opts->context = (void *)charter;
	for (enum setting_id id = 0; !err && id < COMMON_SETTINGS; id++)
		err = settings_put(settings, id, charter->settings[id]);
	return err;
}

int charter_map(struct comm *c)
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
	return 0;
}

int charter_claims(struct comm *c, struct claim **claims)
{
	*claims = calloc(c->map.ranks, sizeof(**claims));
	if (!*claims)
		return error_memory();
	for (uint32_t rank = 0; rank < c->map.ranks; rank++)
		(*claims)[rank] = c->charter->places[rank].claim;
	(*claims)[c->map.rank] = c->rails.claim;
	c->rails.direct &= c->charter->direct;
	return 0;
}

int charter_check(const struct comm *c)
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
	return 0;
}

int claims_extend(const struct rank_map *map, uint32_t founders, struct claim **claims)
{
	int err = mirror_gathered(map, founders, sizeof(**claims), (void **)claims);

	for (uint32_t rank = founders; !err && rank < map->ranks; rank++) {
		const uint32_t node = map->places[rank].node;
		const uint32_t first = map->members[map->node_infos[node].first];

		(*claims)[rank].machine = first < founders ? (*claims)[first].machine : first;
	}
	return err;
}
