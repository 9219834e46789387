/* SPDX-License-Identifier: MIT */
/* A stamped dispatch of a few tokens: see kernel/stamped.h. tagged.h has the other case. */
#ifndef FERRY_KERNEL_DISPATCH_STAMPED_H
#define FERRY_KERNEL_DISPATCH_STAMPED_H

#include "kernel/dispatch/tagged.h"

/* Makes the plan of a call without tokens. */
DEV_INLINE void stamped_plan_clear(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	struct box_arrivals *arrivals = &coop->shmem->arrivals;

	coop_for_from_last (i, route->plan_words)
		coop->shmem->own.plan[i] =
			(MAX(i, route->starts_at) - route->starts_at) * route->stride;
	coop_for (i, BOX_TOKENS * BOX_RANKS)
		arrivals->token[i].own_slots = arrivals->token[i].in_rank =
			arrivals->token[i].copies = 0;
	if (is_spare_thread())
		arrivals->most_tokens = 0;
}

/* Before the launch may begin. A barrier must follow. */
DEV_INLINE void stamped_dispatch_begin(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	struct offer *offer = offer_from(coop, comm_of(args)->rank);

	if (args->schedule.boxed_sends) {
		stamped_plan_clear(coop);
	} else if (is_spare_thread()) {
		offer_make(args, offer);
		if (!args->schedule.stamped_offer)
			offer->stride = 0;
	}
}

/* It also keeps the route's send part, which may have more slots than the ids. */
DEV_INLINE void dispatch_slots_post(const struct coop *coop)
{
	const struct route *route = &coop->args->route;

	intent_send(coop, INTENT_STAMPED + route->tokens);
	coop_for (p, BOX_SLOTS) {
		const struct division at = divide(p, route->by_own_topk);
		struct send_entry entry = {DST_NO_EXPERT, 0, NOBODY, NOBODY};

		if (at.quotient < route->tokens)
			entry = entry_send(coop, at.quotient, at.remainder);
		slot_post(coop, p, entry.dst_index, entry.weight);
	}
	coop_for_from_last (p, route->tokens * route->topk) {
		const struct division at = divide(p, route->by_topk);
		const struct send_entry none = {
			DST_NO_EXPERT, coop->args->call.weights ? 0.0F : 1.0F, NOBODY, NOBODY};

		if (at.remainder >= route->own_topk)
			route->send_entries[p] = none;
	}
	own_tile_keep(coop);
}

/* Sends a part of the pieces of this rank's tokens to the ranks that want them. */
DEV_INLINE void tokens_post(const struct coop *coop, uint32_t part, uint32_t parts)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct flow flow = flow_of_cells(coop, flow_of_tokens(args, 1, 0));

	warp_of_coops_for (unit, args->route.tokens * args->chunk.box_pieces.n, part, parts) {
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

/* One thread: a source sends one more, so those after it start later. */
DEV_INLINE void plan_add(const struct coop *coop, uint32_t source, uint32_t column)
{
	const struct route *route = &coop->args->route;
	uint32_t *offset = plan_unsummed(route, coop->shmem->own.plan, source, column);

	UNROLL
	for (uint32_t later = 0; later < BOX_RANKS; later++)
		if (source + later < comm_of(coop->args)->ranks)
			coop_atomic_add(&offset[(size_t)(later * route->columns.n)], 1);
}

/* Copies all ranks' slots, and counts this rank's. Each thread has its own result. */
DEV_INLINE bool dispatch_slots_fetch(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const uint32_t ranks = comm_of(coop->args)->ranks;
	struct shmem *shmem = coop->shmem;
	struct box_arrivals *arrivals = &shmem->arrivals;

	coop_for (nth, ranks * BOX_SLOTS) {
		const uint32_t source = nth / BOX_SLOTS, p = nth % BOX_SLOTS;
		const struct division at = divide(p, route->by_own_topk);
		const uint32_t token = at.quotient * ranks + source;
		struct boxed_slot slot;
		uint32_t expert;

		if (!slot_fetch(coop, source, p, &slot) ||
		    slot.intent > coop->args->chunk.box_tokens)
			return false;
		arrivals->dst_index[nth] = slot.dst_index;
		arrivals->weight[nth] = slot.weight;
		if (!p) {
			shmem->own.plan[source] = slot.intent;
			coop_atomic_max(&arrivals->most_tokens, slot.intent);
		}
		expert = local_expert(route, slot.dst_index);
		if (expert >= route->local_experts)
			continue;
		plan_add(coop, source, 1 + expert);
		if (coop_atomic_or(&arrivals->token[token].own_slots, 1U << at.remainder))
			continue;
		plan_add(coop, source, 0);
		arrivals->token[token].in_rank = dst_in_rank(slot.dst_index);
	}
	return true;
}

/* Lists the copies of all tokens, and may record them. The report sees to a slot without a seat. */
DEV_INLINE void slots_seat(const struct coop *coop, bool records)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const struct dev_comm *comm = comm_of(args);
	const struct divisor width = records ? route->by_topk : route->by_own_topk;
	struct box_arrivals *arrivals = &coop->shmem->arrivals;

	coop_for (nth, arrivals->most_tokens * comm->ranks * width.n) {
		const struct division at = divide(nth, width);
		const struct division of = divide(at.quotient, comm->by_local_ranks);
		const uint32_t token = at.quotient, source = of.remainder;
		const struct slot slot = {of.quotient, at.remainder, 0, 0};
		const uint32_t p = source * BOX_SLOTS + slot.i * route->own_topk + slot.k;
		struct arrival a = {DST_NO_EXPERT, 0, source, slot.i};
		uint32_t own_slots;
		struct seat seat;

		if (slot.i >= source_tokens(coop, source))
			continue;
		if (slot.k < route->own_topk) {
			a.dst_index = arrivals->dst_index[p];
			a.weight = arrivals->weight[p];
		}
		own_slots = arrivals->token[token].own_slots;
		seat = seat_of(coop, a, arrivals->token[token].in_rank);
		if (own_slots && (seat.place >= route->recv_room ||
				  (seat.row >= route->rows && (seat.own || !route->per_expert))))
			continue;
		if (seat.own && (route->per_expert || slot.k == lowest_bit(own_slots)))
			coop->shmem->box_copy[p - slot.k +
					      coop_atomic_add(&arrivals->token[token].copies, 1)] =
				seat_row(args, a, seat);
		if (records)
			slot_record(coop, slot, a, seat, own_slots);
	}
	coop_sync();
}

/* Copies a part of the pieces that have come for this rank. A warp may fail alone. */
DEV_INLINE void tokens_fetch(const struct coop *coop, uint32_t part, uint32_t parts)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct divisor pieces = args->chunk.box_pieces;
	const struct flow flow = flow_of_cells(coop, flow_of_tokens(args, 1, 0));

	warp_of_coops_for (unit, coop->shmem->arrivals.most_tokens * comm->ranks * pieces.n, part,
			   parts) {
		const struct division at = divide(unit, pieces);
		const struct division of = divide(at.quotient, comm->by_local_ranks);
		const uint32_t source = of.remainder, i = of.quotient;
		const uint32_t copies = coop->shmem->arrivals.token[at.quotient].copies;
		const struct row_ref *to =
			&coop->shmem->box_copy[source * BOX_SLOTS + i * args->route.own_topk];
		const uint64_t *cells =
			box_row(args, comm->rank, source, i) + (size_t)(at.remainder * PIECE_CELLS);

		ROLLED
		for (uint32_t tries = 0;
		     copies && !piece_fetch(flow, cells, at.remainder, to, copies); tries++)
			if (!cells_await(coop, cells, PIECE_CELLS, tries, FAULT_WAIT_ROWS, source))
				return;
	}
}

/* The last coop reports the plan, the one before it records the tokens, and the first have rows. */
DEV_INLINE void boxed_receive(const struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;
	const uint32_t coops = args->schedule.coops, workers = args->schedule.stamped_workers;
	const uint32_t before_last = coops - 1 - place.index;
	const uint32_t fill = fill_of(args, place, 2);
	const bool has_rows = place.index < workers, records = before_last == MIN(coops - 1, 1U);

	if (!args->route.stride) {
		sections_pack(coop);
		coop_sync();
	}
	if (has_rows || records)
		slots_seat(coop, records);
	if (has_rows)
		tokens_fetch(coop, place.index, workers);
	if (fill < args->schedule.fills)
		padding_fill(coop, fill);
	if (place.last)
		own_plan_report(coop);
}

/* False if the coop is to go on with the work list, from the ticket that it has. */
DEV_INLINE bool stamped_dispatch(struct coop *coop, struct coop_place place)
{
	const uint32_t sends = coop->args->schedule.boxed_sends;

	stamped_begin(coop);
	boxed_send_for (nth, coop) {
		if (is_trying(coop) && nth)
			tokens_post(coop, nth - 1, sends - 1);
		else if (is_trying(coop))
			dispatch_slots_post(coop);
	}
	if (!sends || !is_trying(coop) || !coop_all(dispatch_slots_fetch(coop)))
		return tagged_dispatch(coop, place);
	stream_release();
	boxed_receive(coop, place);
	return true;
}

#endif
