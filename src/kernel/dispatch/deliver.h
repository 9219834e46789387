/* SPDX-License-Identifier: MIT */
/*
 * A token's last step: from its slots to the places of its rows, to the caller's small outputs and
 * to the route's receive part. A warp takes it for a batch, and rows_move() then brings the rows.
 */
#ifndef FERRY_KERNEL_DISPATCH_DELIVER_H
#define FERRY_KERNEL_DISPATCH_DELIVER_H

#include "kernel/batch.h"
#include "kernel/dispatch/outputs.h"

/* A slot that has come. */
struct arrival {
	uint64_t dst_index;
	float weight;
	uint32_t source, token;
};

/* Where it goes. */
struct seat {
	uint32_t row;	/* with FERRY_PER_RANK, its token's; UINT32_MAX if there is none */
	uint32_t place; /* its token's, among those received */
	bool own;	/* it names one of this rank's experts */
	bool kept;	/* and FERRY_DROP has left its row */
};

DEV_INLINE uint32_t local_expert(const struct route *route, uint64_t dst_index)
{
	return dst_expert(dst_index) - route->first_in_node;
}

/* One thread: the n-th row that a source sends to a section, or UINT32_MAX if it sends fewer. */
DEV_INLINE uint32_t planned_row(const struct coop *coop, uint32_t source, uint32_t section,
				uint32_t nth)
{
	const struct route *route = &coop->args->route;
	const uint32_t *plan = plan_of(coop), column = route->per_expert ? 1 + section : 0;
	uint32_t first = section * route->stride, rows = route->stride;

	if (!has_fixed_sections(coop->args)) {
		first = plan_starts(route, plan)[section];
		rows = plan_count(route, plan, source, column);
		if (column)
			first += plan_offsets(route, plan, source)[column];
	}
	return nth < rows ? first + nth : UINT32_MAX;
}

/* One thread. `in_rank` is the token's position among those that its source sends here. */
DEV_INLINE struct seat seat_of(const struct coop *coop, struct arrival a, uint32_t in_rank)
{
	const struct route *route = &coop->args->route;
	const uint32_t expert = local_expert(route, a.dst_index);
	struct seat seat = {UINT32_MAX, in_rank, expert < route->local_experts, false};

	if (!route->per_expert)
		seat.row = planned_row(coop, a.source, a.source, in_rank);
	else if (seat.own)
		seat.row = planned_row(coop, a.source, expert, dst_in_expert(a.dst_index));
	if (!has_fixed_sections(coop->args))
		seat.place += *plan_offsets(route, plan_of(coop), a.source);
	seat.kept = seat.own && seat.row < route->rows;
	return seat;
}

DEV_INLINE struct row_ref seat_row(const struct kernel_args *args, struct arrival a,
				   struct seat seat)
{
	const struct route *route = &args->route;

	return received_row(args, seat.row,
			    route->per_expert ? local_expert(route, a.dst_index) : a.source);
}

/* One thread: whether a slot lies within the caller's arrays and the route. */
DEV_INLINE bool seat_exists(const struct route *route, struct arrival a, struct seat seat)
{
	if (route->dense_tokens && a.token >= route->dense_tokens)
		return false;
	return !seat.own ||
	       (seat.place < route->recv_room && (seat.kept || IN_FULL(route->flags & FERRY_DROP)));
}

/* One thread: a slot's place once its token's are sorted. */
DEV_NOINLINE uint32_t slot_sorted(const uint16_t *keys, uint32_t topk, uint32_t slot)
{
	uint32_t earlier = 0;

	thread_for (other, 0, topk)
		if (keys[other] < keys[slot] || (keys[other] == keys[slot] && other < slot))
			earlier++;
	return earlier;
}

/* One thread: gives the caller the id, weight and source of a slot whose token has a row. */
DEV_INLINE void slot_output(const struct coop *coop, struct slot slot, struct arrival a,
			    struct seat seat)
{
	const struct kernel_args *args = coop->args;
	const struct dispatch_args *dispatch = &args->dispatch;
	const struct route *route = &args->route;
	size_t at = route->per_expert ? seat.row : (size_t)seat.row * route->topk + slot.k;

	if (IN_FULL(route->sorted_columns)) {
		const uint32_t column =
			slot_sorted(&coop->shmem->pull.sort_key[(size_t)slot.i * route->topk],
				    route->topk, slot.k);

		route->sorted_columns[at] = (uint8_t)column;
		at = at - slot.k + column;
	}
	if (dispatch->out_ids) {
		const uint32_t id = dispatch->first_out_id + local_expert(route, a.dst_index);

		out_id_store(dispatch, at, seat.kept ? (int32_t)id : -1);
	}
	if (dispatch->out_weights)
		dispatch->out_weights[at] =
			seat.kept || args->call.flags & FERRY_ALL_WEIGHTS ? a.weight : 0;
	if (dispatch->out_sources && (route->per_expert || slot.k == 0)) {
		dispatch->out_sources[2 * (size_t)seat.row] = (int32_t)a.source;
		dispatch->out_sources[2 * (size_t)seat.row + 1] = (int32_t)a.token;
	}
}

/* One thread: records a slot in the route's receive part, and fills the small outputs. */
DEV_INLINE void slot_record(const struct coop *coop, struct slot slot, struct arrival a,
			    struct seat seat, bool token_is_kept)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const struct recv_entry entry = {seat.own ? (int32_t)seat.row : -1, a.weight};
	size_t place = seat.place;

	if (route->dense_tokens)
		place = (size_t)a.source * route->dense_tokens + a.token;
	else if (!token_is_kept)
		return;
	else if (slot.k == 0)
		route->recv_tokens[place] = a.token;
	route->recv_entries[place * route->topk + slot.k] = entry;
	if (token_is_kept && args->dispatch.out_places)
		args->dispatch.out_places[(size_t)seat.place * route->topk + slot.k] = entry.row;
	if (route->per_expert ? seat.kept : token_is_kept)
		slot_output(coop, slot, a, seat);
}

/* Tells all of a token's slots what only its own ones know. */
DEV_INLINE void own_slots_share(const struct coop *coop, struct batch b,
				const struct arrival *arrivals)
{
	const struct route *route = &coop->args->route;
	struct pull_tables *tables = &coop->shmem->pull;
	uint32_t own = 0;

	slot_for (p, b)
		own |= vote(local_expert(route, arrivals[lane_turn(p)].dst_index) <
				    route->local_experts,
			    p);
	own = warp_bits(own);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const uint64_t dst_index = arrivals[lane_turn(p)].dst_index;

		/* The last own slot, or else the first of all. */
		if (p == highest_bit((own & slot.siblings) | 1U << slot.shift))
			tables->in_rank[slot.i] = dst_in_rank(dst_index);
		if (IN_FULL(route->sorted_columns))
			tables->sort_key[slot.i * route->topk + slot.k] =
				(uint16_t)(has_bit(own, p) ? dst_expert(dst_index)
							   : (uint32_t)NOBODY);
	}
	warp_sync();
}

/* Lists the batch's moves, and records it, unless it returns a bit for each slot without a seat. */
DEV_INLINE uint32_t deliver(const struct coop *coop, struct batch b, const struct arrival *arrivals)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	struct pull_tables *tables = &coop->shmem->pull;
	struct seat seats[LANE_TURNS] = {{0, 0, false, false}};
	uint32_t kept = 0, lost = 0;

	own_slots_share(coop, b, arrivals);
	slot_for (p, b) {
		const struct arrival a = arrivals[lane_turn(p)];
		const struct seat seat = seat_of(coop, a, tables->in_rank[slot_of(b, p).i]);

		seats[lane_turn(p)] = seat;
		kept |= vote(seat.kept, p);
		lost |= vote(!seat_exists(route, a, seat), p);
	}
	lost = warp_bits(lost);
	kept = lost ? 0 : warp_bits(kept);
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		const struct arrival a = arrivals[lane_turn(p)];
		const struct seat seat = seats[lane_turn(p)];
		uint32_t copies = kept & slot.siblings;

		/* With FERRY_PER_RANK, the slots share one row. */
		if (!route->per_expert)
			copies &= -copies;
		if (has_bit(copies, p))
			tables->moves.copy[slot.i * route->topk + bits_before(copies, p)] =
				seat_row(args, a, seat);
		if (slot.k == 0)
			tables->moves.copies[slot.i] = (uint8_t)bit_count(copies);
		if (!lost)
			slot_record(coop, slot, a, seat, copies);
	}
	return lost & bits_below(b.slots);
}

#endif
