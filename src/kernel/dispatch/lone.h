/* SPDX-License-Identifier: MIT */
/*
 * A short dispatch in a group of one rank. Nothing travels, so rows go straight from the caller's
 * tokens to the caller's output.
 */
#ifndef FERRY_KERNEL_DISPATCH_LONE_H
#define FERRY_KERNEL_DISPATCH_LONE_H

#include "kernel/dispatch/deliver.h"
#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/report.h"
#include "kernel/lone.h"

DEV_INLINE void lone_plan(struct coop *coop)
{
	const struct route *route = &coop->args->route;
	uint32_t *plan = plan_of(coop);

	coop_for (column, route->columns.n)
		*plan_unsummed(route, plan, 0, column) = own_count(coop, 0, column);
	if (is_last_thread())
		plan[0] = route->tokens;
	coop_sync();
	plan_sum(coop);
	coop_sync();
}

/* A batch with a slot that has no seat is left out, and the report fails the group. */
DEV_INLINE void lone_deliver(const struct coop *coop, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct array from = array_from(args->in, s.token);

	batch_for (b, &args->route, 0, s.n) {
		struct arrival arrivals[LANE_TURNS] = {{0, 0, 0, 0}};

		slot_for (p, b) {
			const struct slot slot = slot_of(b, p);
			const struct send_entry entry = entry_send(coop, s.token + slot.i, slot.k);
			const struct arrival a = {entry.dst_index, entry.weight, 0,
						  s.token + slot.i};

			arrivals[lane_turn(p)] = a;
		}
		deliver(coop, b, arrivals);
	}
	rows_move(flow_of_tokens(args, s.n, TO_CALLER), &from, NULL, &coop->shmem->pull.moves,
		  args->route.topk);
}

DEV_INLINE void lone_dispatch(struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;
	const struct ids_in_flight ids = own_ids_load(args);
	const uint32_t fill = fill_of(args, place, 1);

	lone_load(coop, true);
	own_tile_fill(coop, ids);
	coop_sync();
	if (place.last || fill < args->schedule.fills || !has_fixed_sections(args))
		lone_plan(coop);
	slice_for (nth, args, place)
		lone_deliver(coop, own_slice(args, nth));
	if (fill < args->schedule.fills)
		padding_fill(coop, fill);
	if (place.last) {
		own_tile_keep(coop);
		own_plan_report(coop);
	}
}

#endif
