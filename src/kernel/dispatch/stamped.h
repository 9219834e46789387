/* SPDX-License-Identifier: MIT */
/* A stamped dispatch: see kernel/stamped.h. */
#ifndef FERRY_KERNEL_DISPATCH_STAMPED_H
#define FERRY_KERNEL_DISPATCH_STAMPED_H

#include "kernel/dispatch/deliver.h"
#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/report.h"
#include "kernel/stamped.h"

/* Before the launch may begin. A barrier must follow. */
DEV_INLINE void stamped_counts_clear(const struct coop *coop)
{
	coop_for_from_last (i, coop->args->route.plan_words)
		coop->shmem->own.plan[i] = 0;
}

/* It also keeps the route's send part. */
DEV_INLINE void dispatch_slots_post(const struct coop *coop)
{
	const struct route *route = &coop->args->route;

	intent_send(coop, INTENT_STAMPED + route->tokens);
	coop_for (p, BOX_SLOTS) {
		const struct division at = divide(p, route->by_topk);
		struct send_entry entry = {DST_NO_EXPERT, 0, NOBODY, NOBODY};

		if (at.quotient < route->tokens)
			entry = entry_send(coop, at.quotient, at.remainder);
		slot_post(coop, p, entry.dst_index, entry.weight);
	}
}

/* Sends a part of the pieces of this rank's tokens to the ranks that want them. */
DEV_INLINE void tokens_post(const struct coop *coop, uint32_t part, uint32_t parts)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct flow flow = flow_of_cells(coop, flow_of_tokens(args, 1, 0));

	warp_of_coops_for(unit, args->route.tokens * args->chunk.box_pieces.n, part, parts)
	{
		const struct division at = divide(unit, args->chunk.box_pieces);
		struct recipients to = {box_row(args, 0, comm->rank, 0) +
						(size_t)(unit * PIECE_CELLS),
					comm->device.bytes, 0};

		lane_for (rank, comm->ranks)
			to.ranks |= vote(has_bit(own_tile(coop).bins[rank], at.quotient), rank);
		to.ranks = warp_bits(to.ranks);
		piece_post(flow, array_row(&args->in, at.quotient), at.remainder, to);
	}
}

/* Copies all ranks' slots, and counts this rank's. Each thread has its own result. */
DEV_INLINE bool dispatch_slots_fetch(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	struct own_route *own = &coop->shmem->own;

	coop_for (nth, comm_of(coop->args)->ranks * BOX_SLOTS) {
		const uint32_t source = nth / BOX_SLOTS, p = nth % BOX_SLOTS;
		uint32_t *counts = plan_unsummed(route, own->plan, source, 0), expert;
		struct boxed_slot slot;

		if (!slot_fetch(coop, source, p, &slot))
			return false;
		own->dst_index[source][p] = slot.dst_index;
		own->weight[source][p] = slot.weight;
		if (!p)
			own->plan[source] = slot.tokens;
		expert = local_expert(route, slot.dst_index);
		if (expert < route->local_experts) {
			coop_atomic_max(counts, dst_in_rank(slot.dst_index) + 1);
			coop_atomic_add(&counts[1 + expert], 1);
		}
	}
	return true;
}

/* Delivers a slice of a source's tokens. Each warp has its own result. */
DEV_INLINE void tokens_fetch(const struct coop *coop, uint32_t source, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct own_route *own = &coop->shmem->own;
	const struct moves *moves = &coop->shmem->pull.moves;
	const uint64_t *rows = box_row(args, comm_of(args)->rank, source, s.token);
	const uint32_t topk = args->route.topk;
	const struct flow flow = flow_of_cells(coop, flow_of_tokens(args, 1, 0));

	batch_for (b, &args->route, 0, s.n) {
		struct arrival arrivals[LANE_TURNS] = {{0, 0, 0}};

		slot_for (p, b) {
			const uint32_t nth = (s.token + b.first) * topk + p;
			const struct arrival a = {own->dst_index[source][nth],
						  own->weight[source][nth],
						  s.token + slot_of(&args->route, b, p).i};

			arrivals[lane_turn(p)] = a;
		}
		deliver(coop, source, b, arrivals);
	}
	coop_sync();
	warp_for (unit, s.n * args->chunk.box_pieces.n) {
		const struct division at = divide(unit, args->chunk.box_pieces);
		const uint64_t *cells = rows + (size_t)(unit * PIECE_CELLS);
		const uint32_t copies = moves->copies[at.quotient];

		ROLLED
		for (uint32_t tries = 0;
		     copies && !piece_fetch(flow, cells, at.remainder,
					    &moves->copy[(size_t)(at.quotient * topk)], copies);
		     tries++)
			if (!cells_await(coop, cells, PIECE_CELLS, tries, FAULT_WAIT_ROWS, source))
				return;
	}
}

/* As in a lone dispatch, the report fails the group if a slot has no seat. */
DEV_INLINE void stamped_receive(struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;
	const struct schedule *schedule = &args->schedule;
	const uint32_t fill =
		rotate(place.index, schedule->coops - schedule->stamped_workers, schedule->coops);
	const uint32_t items = comm_of(args)->ranks * schedule->stamped_parts.n;

	if (place.last || fill < schedule->fills || !has_fixed_sections(args))
		plan_sum(coop);
	ROLLED
	for (uint32_t nth = place.index; place.index < schedule->stamped_workers && nth < items;
	     nth += schedule->stamped_workers, coop_sync()) {
		const struct division at = divide(nth, schedule->stamped_parts);

		tokens_fetch(coop, at.quotient,
			     slice_of(&args->chunk, 0, at.remainder, schedule->stamped_parts,
				      source_tokens(coop, at.quotient)));
	}
	if (fill < schedule->fills)
		padding_fill(coop, fill);
	if (place.last)
		own_plan_report(coop);
}

/* False if the coop is to go on with the work list, from the ticket that it has. */
DEV_INLINE bool stamped_dispatch(struct coop *coop, struct coop_place place)
{
	const bool tries = stamped_begin(coop);

	send_for(nth, coop)
	{
		if (tries && nth) {
			tokens_post(coop, nth - 1, stamped_sends(coop->args) - 1);
		} else if (tries) {
			dispatch_slots_post(coop);
			own_tile_keep(coop);
		}
	}
	if (!tries || !coop_all(dispatch_slots_fetch(coop)))
		return false;
	stream_release();
	stamped_receive(coop, place);
	return true;
}

#endif
