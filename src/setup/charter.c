/* SPDX-License-Identifier: MIT */
#include "setup/comm.h"
#include "util/error.h"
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
