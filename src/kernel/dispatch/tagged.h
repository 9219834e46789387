/* SPDX-License-Identifier: MIT */
/*
 * A stamped dispatch of more tokens than a box holds. Each rank packs its tokens into its own
 * buffer, and tags each at every rank with whether that wants it. Its counts go as words.
 * Between ranks whose slots have made offers, only a row's tail goes by the buffer.
 */
#ifndef FERRY_KERNEL_DISPATCH_TAGGED_H
#define FERRY_KERNEL_DISPATCH_TAGGED_H

#include "kernel/dispatch/arrivals.h"
#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/report.h"
#include "kernel/slices.h"
#include "kernel/stamped.h"

static_assert((int)SHORT_PLAN_WORDS <= TAGGED_SLOTS, "a box has a word for each count");

/* A rank with a few tokens has sent its slots, and has seen to the route, before it gets here. */
DEV_INLINE void counts_post(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const uint64_t *offer = coop->shmem->offers[comm_of(coop->args)->rank].words;
	const bool is_first_send = !coop->args->schedule.boxed_sends;

	if (is_first_send) {
		intent_send(coop, INTENT_STAMPED + route->tokens);
		coop_for_from_last (p, BOX_SLOTS)
			slot_post(coop, p, p < OFFER_WORDS ? offer[p] : 0, 0);
	}
	coop_for (p, comm_of(coop->args)->ranks * route->header_columns.n) {
		const struct division at = divide(p, route->header_columns);

		word_post(coop, at.quotient, at.remainder,
			  own_count(coop, at.quotient, at.remainder));
	}
	if (is_first_send)
		own_tile_keep(coop);
}

DEV_INLINE void run_pack(const struct coop *coop, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct array from = array_from(args->in, s.token);
	char *rows = tagged_row(args, comm_of(args)->rank, comm_of(args)->rank, s.token);

	batch_for (b, &args->route, 0, s.n) {
		struct departure departures[LANE_TURNS] = {{{0, 0, 0, 0}, 0, 0, NULL, NULL}};

		slot_for (p, b) {
			const struct slot slot = slot_of(b, p);
			struct departure *d = &departures[lane_turn(p)];

			d->entry = entry_send(coop, s.token + slot.i, slot.k);
			d->at = rows + (size_t)(slot.i * args->row.bytes);
			row_dst_indices(args, d->at)[slot.k] = d->entry.dst_index;
			row_weights(args, d->at)[slot.k] = d->entry.weight;
		}
		copies_list_by_offers(coop, b, departures);
	}
	rows_move(flow_of_tokens(args, s.n, args->schedule.stamped_offer ? TO_CALLER : 0), &from,
		  NULL, &coop->shmem->pack.moves, args->route.topk);
}

DEV_INLINE void tokens_tag(const struct coop *coop, struct slice part)
{
	const struct route *route = &coop->args->route;
	const struct dev_comm *comm = comm_of(coop->args);

	coop_for (p, part.n * comm->ranks) {
		const struct division at = divide(p, comm->by_local_ranks);
		const uint32_t token = part.token + at.quotient, holder = at.remainder;
		const struct division in = divide(token, route->group_tokens);

		tag_post(coop, holder, token,
			 has_bit(own_tile(coop).bins[in.quotient * route->bins + holder],
				 in.remainder));
	}
}

/* As plan_collect(). The first warp may still be at its fence. */
DEV_INLINE bool counts_fetch(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	uint32_t *plan = coop->shmem->own.plan;
	bool ok = true;

	coop_for_from_last (p, comm_of(coop->args)->ranks * route->columns.n) {
		const struct division at = divide(p, route->columns);
		const uint32_t source = at.quotient, column = at.remainder;

		ok = ok && cell_fetch(coop, source, BOX_WORDS_AT + column, FAULT_WAIT_HEADER,
				      plan_unsummed(route, plan, source, column));
		if (!column)
			plan[source] = coop->shmem->intents[source];
	}
	return ok;
}

/* For a warp: waits for the tags of a run of a source's tokens, and takes those wanted in hand. */
DEV_INLINE bool tags_list(const struct coop *coop, uint32_t source, struct slice s)
{
	struct lot lot = {source, s.token, 0, ~0U, 0};
	bool ok = true;

	lane_for (i, s.n) {
		uint32_t is_wanted = 0;

		ok = ok && cell_fetch(coop, source, BOX_TAGS_AT + s.token + i, FAULT_WAIT_ROWS,
				      &is_wanted);
		lot.listed |= vote(is_wanted, i);
	}
	lot.listed = warp_bits(lot.listed);
	lane_for (i, s.n)
		if (has_bit(lot.listed, i))
			token_take(coop, bits_before(lot.listed, i), lot, i,
				   tagged_row(coop->args, source, source, s.token));
	if (!lane())
		*coop->shmem->roster = lot;
	return ok;
}

/* If a token has no seat, the report fails the group. */
DEV_INLINE bool run_pull(const struct coop *coop, uint32_t source, struct slice s)
{
	const struct lot *lot = coop->shmem->roster;

	if (!coop_all(!is_last_warp() || tags_list(coop, source, s)))
		return false;
	batches_deliver(coop, bit_count(lot->listed), false);
	if (!has_offered(coop, source))
		arrivals_move(coop, bit_count(lot->listed));
	if (is_spare_warp())
		absent_record(&coop->args->route, *lot, s.n);
	coop_sync();
	return true;
}

/* The last coop reports the plan, and those before it fill the padding. */
DEV_INLINE void tagged_receive(struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;
	const struct schedule *schedule = &args->schedule;
	const uint32_t fill = fill_of(args, place, 1);

	if (!has_fixed_sections(args) || place.last || fill < schedule->fills) {
		if (!coop_all(counts_fetch(coop)))
			return;
		plan_sum(coop);
		coop_sync();
	}
	ROLLED
	for (uint32_t nth = place.index; nth < comm_of(args)->ranks * schedule->source_parts.n;
	     nth += schedule->coops) {
		const struct division at = divide(nth, comm_of(args)->by_local_ranks);
		const struct slice part = part_of(coop->shmem->intents[at.remainder], at.quotient,
						  schedule->source_parts);

		run_for (s, &args->route, part)
			if (!run_pull(coop, at.remainder, s))
				return;
	}
	if (fill < schedule->fills)
		padding_fill(coop, fill);
	if (place.last)
		own_plan_report(coop);
}

/* As stamped_dispatch(), once the boxed sends have been drawn. */
DEV_INLINE bool tagged_dispatch(struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;

	ROLLED
	for (uint32_t nth; tagged_send_take(coop, &nth);) {
		const struct slice part =
			part_of(args->route.tokens, nth, args->schedule.send_parts);

		if (is_trying(coop) && !nth)
			counts_post(coop);
		if (args->schedule.stamped_offer)
			ranks_agree(coop);
		run_for (s, &args->route, part) {
			if (s.token > part.token)
				coop_sync();
			if (is_trying(coop))
				run_pack(coop, s);
		}
		if (ranks_agree(coop))
			tokens_tag(coop, part);
	}
	if (!ranks_have_agreed(coop))
		return false;
	stream_release();
	tagged_receive(coop, place);
	return true;
}

#endif
