/* SPDX-License-Identifier: MIT */
/* The calls that ask how a group is, and the one that aborts it. None takes the group's lock. */
#include "api/group.h"
#include "api/sized.h"
#include "profile/profile.h"
#include "util/error.h"

int ferry_group_error(struct ferry_group *g)
{
	int err = group_check(g);

	return err ? err : health_check(&g->health);
}

int ferry_group_abort(struct ferry_group *g)
{
	int err = group_check(g);

	if (!err)
		health_abort(&g->health);
	return err;
}

static void net_stats(const struct comm *c, struct ferry_nic wire, struct ferry_stats *stats)
{
	stats->provider = c->rails.provider.name;
	stats->signal = c->net.immediates ? "immediate" : "message";
	stats->gpudirect = c->net.on_gpu;
	stats->flush = c->rails.flush;
	stats->wire_bytes = wire.bytes;
	stats->writes = wire.writes;
}

int ferry_group_stats(struct ferry_group *g, struct ferry_stats *stats)
{
	int err;

	if (!g || !stats || stats->size < sizeof(*stats))
		return error_set(EINVAL, "stats need a group, and a struct with its size set");
	err = group_check(g);
	if (err)
		return err;
	*stats = (struct ferry_stats){
		.size = stats->size,
		.device = g->comm->device->id,
		.node = g->comm->map.node,
		.nodes = g->comm->map.nodes,
		.sms = budget_sms(&g->budget),
		.lost_calls =
			(uint32_t)__atomic_load_n(&g->health.ctrl->lost_calls, __ATOMIC_RELAXED),
		.provider = "none",
		.window_bytes = window_plan_bytes(&g->comm->windows.plan),
		.nics = g->comm->rails.nics,
		.signal = "none",
		.culprit = health_culprit(&g->health),
		.lapses = __atomic_load_n(&g->health.lapses, __ATOMIC_RELAXED),
	};
	if (g->comm->rails.count)
		net_stats(g->comm, proxy_count(g->proxy), stats);
	return 0;
}

int ferry_group_nodes(struct ferry_group *g, uint32_t *nodes)
{
	int err = group_check(g);

	if (!err && !nodes)
		err = error_set(EINVAL, "nodes is NULL");
	for (uint32_t rank = 0; !err && rank < g->comm->map.ranks; rank++)
		nodes[rank] = g->comm->map.places[rank].node;
	return err;
}

int ferry_group_profile(struct ferry_group *g, struct ferry_profile *profile)
{
	struct ferry_profile checked;
	int err = group_check(g);

	if (!err)
		err = sized_copy(&checked, profile, SIZED_PROFILE);
	if (err)
		return err;
	if (!g->profile)
		return error_set(ENOTSUP, "the group keeps no profile: set FERRY_PROFILE, or its "
					  "option `profile`");
	return profile_read(g->profile, profile);
}
