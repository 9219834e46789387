/* SPDX-License-Identifier: MIT */
/* A dispatch's outputs where no token arrives: in padding, from a lost rank, or after a failure. */
#ifndef FERRY_KERNEL_DISPATCH_OUTPUTS_H
#define FERRY_KERNEL_DISPATCH_OUTPUTS_H

#include "kernel/coop.h"
#include "kernel/rows.h"

DEV_INLINE void out_id_store(const struct dispatch_args *dispatch, size_t at, int32_t id)
{
	number_store(dispatch->out_ids, dispatch->out_id_bytes, at, id);
}

/* The ids, or the weights, that each received row has. */
DEV_INLINE uint32_t slots_per_row(const struct route *route)
{
	return route->per_expert ? 1 : route->topk;
}

/* Sets every byte of a received row, of its scales and of its weights. */
DEV_INLINE void out_row_fill(const struct kernel_args *args, uint32_t row, uint32_t section,
			     uint8_t byte)
{
	const uint32_t word = byte * 0x01010101U, slots = slots_per_row(&args->route);
	const struct row_ref to = received_row(args, row, section);

	rows_fill(to.row, args->row.payload_bytes, byte);
	coop_for (i, args->row.scale_count)
		scale_store(to.scales + i * to.scale_step, args->row.scale_bytes, word);
	if (args->dispatch.out_weights)
		coop_for (i, slots)
			args->dispatch.out_weights[(size_t)row * slots + i] = float_of(word);
}

DEV_INLINE void all_rows_fill(const struct kernel_args *args, uint8_t byte)
{
	const struct route *route = &args->route;

	thread_for (row, 0, route->rows) {
		uint32_t section = route->stride ? row / route->stride : 0;

		if (section < route->sections)
			out_row_fill(args, row, section, byte);
	}
}

/* Gives a run of received rows ids and sources of -1. */
DEV_INLINE void rows_disown(const struct kernel_args *args, size_t first, uint32_t n)
{
	const uint32_t slots = slots_per_row(&args->route);

	coop_for (i, n) {
		thread_for (slot, 0, args->dispatch.out_ids ? slots : 0)
			out_id_store(&args->dispatch, (first + i) * slots + slot, -1);
		thread_for (nth, 0, args->dispatch.out_sources ? 2 : 0)
			args->dispatch.out_sources[2 * (first + i) + nth] = -1;
	}
}

/*
 * Fill: marks the rows that receive nothing, after each section and after the last. The n-th fill
 * takes every n-th section.
 *
 * Waits for  the plan
 * Writes     ids of -1 there, and with FERRY_ZERO_PAD zeros in each section's padding
 */
DEV_INLINE void padding_fill(const struct coop *coop, uint32_t nth)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t *plan = plan_of(coop), *starts = plan_starts(route, plan);
	const uint32_t slots = slots_per_row(route);

	ROLLED
	for (uint32_t section = nth; section <= route->sections; section += args->schedule.fills) {
		bool is_section = section < route->sections;
		uint32_t first = starts[section], end = route->rows;

		if (is_section) {
			first += plan_section_rows(route, plan, section);
			end = MIN(starts[section + 1], end);
		}
		if (args->dispatch.out_ids) {
			ROLLED
			for (size_t at = (size_t)first * slots + tid(); at < (size_t)end * slots;
			     at += COOP_THREADS)
				out_id_store(&args->dispatch, at, -1);
		}
		if (args->call.flags & FERRY_ZERO_PAD && is_section)
			thread_for (row, first, end)
				out_row_fill(args, row, section, 0);
	}
}

/* Without a work list, fills count back from the last coop, past so many that are `busy`. */
DEV_INLINE uint32_t fill_of(const struct kernel_args *args, struct coop_place place, uint32_t busy)
{
	const uint32_t coops = args->schedule.coops;

	return rotate(coops - 1 - place.index, coops - MIN(coops, busy), coops);
}

DEV_INLINE void rows_void(const struct kernel_args *args, uint32_t section, uint32_t offset,
			  uint32_t n)
{
	uint32_t first = plan_starts(&args->route, args->route.plan)[section] + offset;

	n = count_within(args->route.rows, first, n);
	thread_for (row, first, first + n)
		out_row_fill(args, row, section, 0);
	rows_disown(args, first, n);
}

DEV_INLINE void source_void(const struct kernel_args *args, uint32_t source)
{
	const struct route *route = &args->route;
	const uint32_t *plan = route->plan, *offsets = plan_offsets(route, plan, source);
	size_t end = (size_t)MIN(offsets[route->columns.n], route->recv_room) * route->topk;

	if (route->per_expert)
		thread_for (expert, 0, route->local_experts)
			rows_void(args, expert, offsets[1 + expert],
				  plan_count(route, plan, source, 1 + expert));
	else
		rows_void(args, source, 0, plan_count(route, plan, source, 0));
	if (!args->dispatch.out_places)
		return;
	ROLLED
	for (size_t at = (size_t)offsets[0] * route->topk + tid(); at < end; at += COOP_THREADS)
		args->dispatch.out_places[at] = -1;
}

/*
 * For the coop that ends a dispatch on a kept route. A source that has been masked since still has
 * places there. Its rows are cleared, so that none passes for a token.
 */
DEV_NOINLINE void masked_sources_void(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	bool any = false;

	coop_for (source, comm->ranks)
		any |= is_masked(comm, source) && plan_count(route, route->plan, source, 0);
	if (!coop_any(any))
		return;
	thread_for (source, 0, comm->ranks)
		if (is_masked(comm, source))
			source_void(args, source);
}

#endif
