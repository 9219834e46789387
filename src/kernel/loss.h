/* SPDX-License-Identifier: MIT */
/* What masks take from a route and from a call's outputs. One coop does this, while no other can.
 */
#ifndef FERRY_KERNEL_LOSS_H
#define FERRY_KERNEL_LOSS_H

#include "kernel/floats.h"
#include "kernel/spoil.h"

/* In place of a view's stamp: that of a call that was lost, or of its route. */
#define STAMP_LOST UINT64_MAX

/* No other view of this rank has the same, and none has 0. */
DEV_INLINE uint64_t view_stamp(const struct dev_comm *comm)
{
	return TABLE(comm, view)->round + 1;
}

DEV_INLINE bool has_kept_route(const struct kernel_args *args)
{
	return args->call.moves && !args->call.new_route;
}

/* Makes a kept route what it would be if the view's masked ranks had sent and got nothing. */
DEV_INLINE void route_prune(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	const uint32_t groups =
		divide(route->tokens + route->group_tokens.n - 1, route->group_tokens).quotient;

	coop_for (source, comm->ranks)
		if (is_masked(comm, source))
			route->plan[source] = 0;
	coop_for (i, groups * comm->nodes)
		route->token_bits[i] = 0;
	coop_sync();
	coop_for (group, groups) {
		const uint32_t first = group * route->group_tokens.n;

		thread_for (p, 0,
			    count_within(route->tokens, first, route->group_tokens.n) *
				    route->topk) {
			struct send_entry *entry = &route->send_entries[first * route->topk + p];

			if (entry->rank != NOBODY && is_masked(comm, entry->rank))
				entry->rank = entry->node = NOBODY;
			if (entry->rank != NOBODY)
				route->token_bits[(size_t)group * comm->nodes + entry->node] |=
					1U << divide(p, route->by_topk).quotient;
		}
	}
	if (is_first_thread())
		*route_view(route) = view_stamp(comm);
}

/* For a combine that has ended well. */
DEV_NOINLINE void lost_slots_write(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	coop_for (token, route->tokens) {
		uint32_t lost = 0;

		thread_for (slot, 0, route->own_topk) {
			const struct send_entry entry =
				route->send_entries[(size_t)token * route->topk + slot];

			lost |= bit_if(entry.rank == NOBODY &&
					       dst_expert(entry.dst_index) != DST_NO_EXPERT,
				       slot);
		}
		args->combine.out_lost[token] = lost;
	}
}

/* ---- A call that is lost ---- */

/* One thread: a column of a sum that has only its biases. */
DEV_INLINE void biases_store(const struct kernel_args *args, size_t token, uint32_t column)
{
	const uint32_t format = args->combine.formats.values;
	char *to = args->out.rows + token * args->out.row_step;
	float sum = 0;

	thread_for (nth, 0, args->combine.biases) {
		const char *row = args->combine.bias[nth] + token * args->row.payload_bytes;

		if (format == FERRY_FP32)
			sum += ((const float *)row)[column];
		else if (format == FERRY_FP16)
			sum += fp16_load(((const uint16_t *)row)[column]);
		else
			sum += bf16_load(((const uint16_t *)row)[column]);
	}
	if (format == FERRY_FP32)
		((float *)to)[column] = sum;
	else
		((uint16_t *)to)[column] = format == FERRY_FP16 ? fp16_round(sum) : bf16_round(sum);
}

DEV_INLINE void sums_lose(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	thread_for (token, 0, route->tokens)
		coop_for (column, args->call.shape[SHAPE_HIDDEN])
			biases_store(args, token, column);
	if (args->combine.out_grads)
		coop_for (p, route->tokens * route->topk)
			args->combine.out_grads[p] = 0;
	if (args->combine.out_lost)
		coop_for (token, route->tokens)
			args->combine.out_lost[token] = bits_below(route->own_topk);
}

/* The caller of a new route goes by its counts. Any other has them already. */
DEV_INLINE void rows_lose(const struct kernel_args *args)
{
	const struct route *route = &args->route;
	const struct dispatch_args *dispatch = &args->dispatch;

	if (!args->call.new_route)
		all_rows_fill(args, 0);
	rows_disown(args, 0, route->rows);
	if (dispatch->out_places && !args->call.new_route)
		coop_for (p, MIN(*plan_offsets(route, route->plan, comm_of(args)->ranks),
				 route->recv_room) *
				     route->topk)
			dispatch->out_places[p] = -1;
}

/* Later calls take it, and are lost too: other ranks may have all or none of theirs. */
DEV_INLINE void route_lose(const struct kernel_args *args)
{
	const struct route *route = &args->route;
	const struct route_head empty = {route_key(args), 0, 0, 0, 0, 0};

	coop_for (i, args->call.new_route ? route->plan_words : 0)
		route->plan[i] = 0;
	if (!is_first_thread())
		return;
	if (args->call.new_route)
		*route->head = empty;
	if (args->call.moves)
		route->head->filled = route->rows + 1;
	*route_view(route) = STAMP_LOST;
}

/* Gives the caller what it would get if no rank had a token or an expert. */
DEV_INLINE void call_lose(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;

	if (args->call.out_vote && is_first_thread())
		*args->call.out_vote = (int32_t)args->call.vote;
	if (kind_of(args) == CALL_BARRIER)
		return;
	route_lose(args);
	if (kind_of(args) == CALL_COMBINE) {
		sums_lose(args);
		return;
	}
	if (args->call.new_route)
		counts_clear(route, comm->ranks);
	if (args->call.moves && args->row.payload_bytes)
		rows_lose(args);
	numbers_clear(args->dispatch.host_counts, 4, comm->ranks + route->local_experts);
	coop_sync();
	if (args->dispatch.host_counts && is_first_thread())
		store_release_sys(&own_host_ctrl(comm)->routed, 1);
	ready_end(args);
}

#endif
