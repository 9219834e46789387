/* SPDX-License-Identifier: MIT */
/* What a call chooses about its items in the same way, with a work list or without. */
#ifndef FERRY_PLAN_ITEMS_H
#define FERRY_PLAN_ITEMS_H

#include "proto/kernel_args.h"

enum {
	SHARE_BYTES = 2 << 10, /* the least of a row that is worth a coop */
};

/* Where coops outnumber the sums that go to the output, several share the columns of each. */
static inline uint32_t shares_for(const struct kernel_args *args, uint32_t coops, uint64_t sums)
{
	return (uint32_t)MIN(MAX(coops / sums, 1), DIV_UP(args->row.payload_bytes, SHARE_BYTES));
}

/* Ids alone are little work, and must leave the coops to the rows. */
static inline uint32_t fills_for(const struct kernel_args *args, uint32_t coops)
{
	if (args->call.flags & FERRY_ZERO_PAD)
		return MIN(args->route.sections + 1, coops);
	if (args->dispatch.out_ids)
		return MIN(args->route.sections + 1, DIV_UP(coops, 4));
	return 0;
}

static inline bool sections_are_fixed(const struct kernel_args *args)
{
	const struct route *route = &args->route;

	return (!route->per_expert || comm_of(args)->ranks == 1) && route->stride &&
	       route->dense_tokens && !args->dispatch.out_places;
}

/* Such an offer needs no grant, so a stamped dispatch can make it. */
static inline bool can_offer_sections(const struct kernel_args *args)
{
	return args->call.registered && !args->route.per_expert && args->route.stride;
}

/* A combine needs the rest only to search a route. */
static inline uint32_t plan_words_for(const struct kernel_args *args, enum chain chain)
{
	const struct route *route = &args->route;
	const uint32_t ranks = comm_of(args)->ranks;
	const uint32_t room = chain == CHAIN_LONG ? COOP_PLAN_WORDS : SHORT_PLAN_WORDS;
	const bool needs_all = kind_of(args) != CALL_COMBINE || !route->dense_tokens;

	if (kind_of(args) == CALL_BARRIER)
		return 0;
	if (needs_all && route->plan_words <= room)
		return route->plan_words;
	return ranks <= room ? ranks : 0;
}

#endif
