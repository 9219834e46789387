/* SPDX-License-Identifier: MIT */
/* The weights that a call brings for this rank's own tokens, in the order of the route's slots. */
#ifndef FERRY_KERNEL_WEIGHTS_H
#define FERRY_KERNEL_WEIGHTS_H

#include "kernel/flow.h"
#include "kernel/transport/fail.h"

/* The bits of the weight of a slot that a combine's ids leave out: a NaN that no sum makes. */
#define WEIGHT_DROPPED 0xffa5a5a5U

/* One thread, as are all but the last function here. */
DEV_INLINE float given_weight(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	uint32_t own_topk = args->route.own_topk;

	return slot < own_topk ? args->call.weights[(size_t)token * own_topk + slot] : 0;
}

/* The id that a slot had when the route was made. */
DEV_INLINE int32_t routed_id(const struct route *route, uint32_t token, uint32_t slot)
{
	uint32_t expert =
		dst_expert(route->send_entries[(size_t)token * route->topk + slot].dst_index);

	return expert == DST_NO_EXPERT ? -1 : (int32_t)expert;
}

DEV_INLINE bool slot_has_changed(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	const struct route *route = &args->route;

	return route_id(route, args->call.late_ids, token, slot) != routed_id(route, token, slot);
}

/* Of the slots that a combine's ids have changed, the first that was routed to `id`; else topk. */
DEV_INLINE uint32_t slot_vacated(const struct kernel_args *args, uint32_t token, int64_t id)
{
	thread_for (slot, 0, args->route.topk)
		if (routed_id(&args->route, token, slot) == id &&
		    slot_has_changed(args, token, slot))
			return slot;
	return args->route.topk;
}

/* For a slot that has changed: the weights of those that name its expert now, if any do. */
DEV_NOINLINE float weight_moved(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	const struct route *route = &args->route;
	bool named = false;
	float weight = 0;

	thread_for (other, 0, route->own_topk) {
		int64_t id = route_id(route, args->call.late_ids, token, other);
		uint32_t routed;

		if (id == -1 || !slot_has_changed(args, token, other))
			continue;
		routed = slot_vacated(args, token, id);
		if (routed == route->topk)
			fail_id(comm_of(args), FAULT_LATE_ID, token, id, route->experts);
		if (routed == slot) {
			named = true;
			weight += given_weight(args, token, other);
		}
	}
	return named ? weight : float_of(WEIGHT_DROPPED);
}

/* A bad id fails the group, and the launch's last coop sees to that. */
DEV_INLINE float own_weight(const struct kernel_args *args, uint32_t token, uint32_t slot)
{
	float weight = given_weight(args, token, slot);

	if (args->call.late_ids && RARELY(slot_has_changed(args, token, slot)))
		return weight_moved(args, token, slot);
	return weight;
}

/* Gives the route any new weights of a combine, for later calls. */
DEV_INLINE void own_weights_keep(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	coop_for (p, args->chunk.header_weights ? route->tokens * route->topk : 0) {
		const struct division at = divide(p, route->by_topk);

		route->send_entries[p].weight = own_weight(args, at.quotient, at.remainder);
	}
}

#endif
