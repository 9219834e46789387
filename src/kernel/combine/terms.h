/* SPDX-License-Identifier: MIT */
/*
 * What each slot of a batch adds to its token's sum at one level: a row of this rank's, or what
 * another rank has added up or lent. This file has the first kind. A warp calls these, and each
 * lane has its own slots' terms.
 */
#ifndef FERRY_KERNEL_COMBINE_TERMS_H
#define FERRY_KERNEL_COMBINE_TERMS_H

#include "kernel/batch.h"
#include "kernel/combine/gate.h"
#include "kernel/header.h"
#include "kernel/weights.h"

enum {
	PLACES_IN_SIGHT = 96 /* where a search looks at once for the start of a chunk */
};

enum term_kind {
	TERM_NONE, /* the slot is no part of this sum */
	TERM_DROPPED,
	TERM_OWN,
	TERM_PARTIAL, /* `row` has the sum of its group */
	TERM_LENT,
};

/* A token's slots that have the same `last` are a group, and are rounded together. */
struct term {
	enum term_kind kind;
	uint32_t last;
	bool adds;    /* its row is an operand; of slots that share one, only the last's is */
	uint32_t fp8; /* 0, or for another node's: IS_FP8 or ENDS_IN_FP8 */
	char *row;
	float weight;
	int32_t own_row;
	struct recv_entry *kept;
};

DEV_INLINE struct term no_term(void)
{
	const struct term term = {TERM_NONE, 0, false, 0, NULL, 0, 0, NULL};

	return term;
}

/* Whether the sums between this rank's node and another go as FP8, if it `is_another`. */
DEV_INLINE bool crosses_in_fp8(const struct kernel_args *args, bool is_another)
{
	return IN_CONVERTING(args->combine.formats.fp8_row.bytes && is_another);
}

DEV_INLINE const struct row_layout *sum_layout(const struct kernel_args *args, bool is_fp8)
{
	return IN_CONVERTING(is_fp8) ? &args->combine.formats.fp8_row : &args->row;
}

/* A source's places in a route that has none for tokens that did not come. */
DEV_INLINE struct places places_of(const struct coop *coop, uint32_t source)
{
	const struct route *route = &coop->args->route;
	struct places places = {0, 0};

	if (IN_LONG(!route->dense_tokens) && !is_masked(comm_of(coop->args), source)) {
		places.first = *plan_offsets(route, plan_of(coop), source);
		places.n = plan_count(route, plan_of(coop), source, 0);
	}
	return places;
}

/*
 * Finds the places of a slice's chunk among those of a source that has `tokens` in all. It looks
 * where they would be if routing were even, and then halves the rest on whichever side is left.
 */
DEV_INLINE void places_find(const struct coop *coop, struct places places, uint32_t tokens,
			    struct slice s)
{
	const uint32_t token = s.token - s.offset,
		       *all = coop->args->route.recv_tokens + places.first;
	uint32_t *found = coop->shmem->sum.place;
	uint32_t low = 0, high = places.n,
		 middle = (uint32_t)((float)token / (float)tokens * (float)places.n);

	coop_for (i, s.chunk_n)
		found[i] = UINT32_MAX;
	coop_sync();
	for (;; middle = (low + high) / 2) {
		const uint32_t first = MAX(middle, PLACES_IN_SIGHT / 2) - PLACES_IN_SIGHT / 2;
		const uint32_t end = MIN(first + PLACES_IN_SIGHT + GROUP_TOKENS, places.n);
		bool too_high = false, too_low = false;

		coop_for (nth, MAX(end, first) - first) {
			const uint32_t place = first + nth, its_token = all[place];

			if (its_token - token < s.chunk_n)
				found[its_token - token] = places.first + place;
			too_high |= !nth && place && its_token > token;
			too_low |= place + 1 == end && end < places.n &&
				   its_token + 1 < token + s.chunk_n;
		}
		if (!coop_any(too_high || too_low))
			return;
		if (coop_any(too_high))
			high = first;
		else
			low = end - GROUP_TOKENS;
		if (low > high)
			return;
	}
}

/*
 * One thread: what the caller gives for a slot of a received row, be that a gradient or a weight.
 */
DEV_INLINE float row_value(const struct kernel_args *args, size_t row, uint32_t slot)
{
	const struct route *route = &args->route;

	if (IN_FULL(route->sorted_columns))
		slot = route->sorted_columns[row * route->topk + slot] % route->topk;
	return args->combine.row_values[route->per_expert ? row : row * route->topk + slot];
}

/* One thread: the new weight of a slot of a source's token, in a combine that has such weights. */
DEV_INLINE float new_weight(const struct kernel_args *args, uint32_t source, uint32_t token,
			    uint32_t slot)
{
	if (source == comm_of(args)->rank)
		return own_weight(args, token, slot);
	return ((const float *)(header_from(&args->transport, source) +
				1))[token * args->route.topk + slot];
}

DEV_INLINE float weight_if_asked(const struct kernel_args *args, float weight)
{
	return args->call.flags & FERRY_WEIGHTED ? weight : 1;
}

/* One thread: begins a slot's term with what the route says of it, if its token has a place. */
DEV_INLINE struct term term_load(const struct kernel_args *args, bool has_place, uint32_t place,
				 uint32_t slot)
{
	struct term term = {TERM_NONE, 0, false, 0, NULL, 1, -1, NULL};

	if (has_place) {
		term.kept = &args->route.recv_entries[(size_t)place * args->route.topk + slot];
		term.own_row = term.kept->row;
		if (!args->chunk.header_weights)
			term.weight = term.kept->weight;
	}
	return term;
}

/* The same for a batch of a source's tokens, which needs no wait. */
DEV_INLINE void terms_load(const struct coop *coop, uint32_t source, struct slice s, struct batch b,
			   struct term *terms)
{
	const struct route *route = &coop->args->route;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		uint32_t place = source * route->dense_tokens + s.token - s.offset + slot.i;

		if (IN_LONG(!route->dense_tokens))
			place = coop->shmem->sum.place[slot.i];
		terms[lane_turn(p)] =
			term_load(coop->args, !IN_LONG(place == UINT32_MAX), place, slot.k);
	}
}

/* One thread: finishes the term of a slot whose row this rank has received. */
DEV_INLINE void term_make_own(const struct kernel_args *args, struct slot slot, uint32_t own,
			      struct term *term)
{
	const struct route *route = &args->route;
	const bool overflowed = IN_FULL((uint32_t)term->own_row >= route->rows);

	if (IN_FULL(args->call.flags & FERRY_ROW_WEIGHTS) && !overflowed)
		term->weight = row_value(args, (size_t)term->own_row, slot.k);
	term->weight = weight_if_asked(args, term->weight);
	term->row = args->in.rows + (uint32_t)term->own_row * args->in.row_step;
	term->last = IN_FULL(args->chunk.slots_apart)
			     ? slot.k
			     : highest_bit(own & slot.siblings) - slot.shift;
	term->kind =
		overflowed || bits_of(term->weight) == WEIGHT_DROPPED ? TERM_DROPPED : TERM_OWN;
	term->adds =
		term->kind == TERM_OWN &&
		(route->per_expert || args->call.flags & FERRY_WEIGHTED || slot.k == term->last);
}

/* Once any new weights have come. With `keeps`, the route takes those of the slice. */
DEV_INLINE void terms_reweigh(const struct kernel_args *args, uint32_t source, struct slice s,
			      struct batch b, struct term *terms, bool keeps)
{
	if (!args->chunk.header_weights)
		return;
	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		struct term *term = &terms[lane_turn(p)];

		term->weight = new_weight(args, source, s.token - s.offset + slot.i, slot.k);
		if (keeps && slot.i - s.offset < s.n && !IN_LONG(!term->kept))
			term->kept->weight = term->weight;
	}
}

DEV_INLINE void terms_add_own(const struct kernel_args *args, struct batch b, struct term *terms)
{
	uint32_t own = 0;

	slot_for (p, b)
		answer_await(args, (uint32_t)terms[lane_turn(p)].own_row);
	slot_for (p, b)
		own |= vote((uint32_t)terms[lane_turn(p)].own_row < route_row_limit(&args->route),
			    p);
	own = warp_bits(own);
	slot_for (p, b)
		if (has_bit(own, p))
			term_make_own(args, slot_of(b, p), own, &terms[lane_turn(p)]);
}

/* One thread. */
DEV_INLINE void term_make_partial(struct slot slot, uint32_t last, char *row, struct term *term)
{
	term->kind = TERM_PARTIAL;
	term->last = last;
	term->adds = slot.k == last;
	term->row = row;
	term->weight = 1;
}

/*
 * A chunk has a position for each of its tokens. Without node sums it has one for each slot, and a
 * group's row lies at that of its last.
 */
DEV_INLINE uint32_t position_of(const struct kernel_args *args, uint32_t i, uint32_t slot)
{
	return IN_FULL(args->chunk.forwards) ? i * args->route.topk + slot : i;
}

/* For a batch of this rank's own tokens. */
DEV_INLINE struct send_entry *sent_entry_at(const struct route *route, struct slice s,
					    struct slot slot)
{
	return &route->send_entries[(size_t)(s.token - s.offset + slot.i) * route->topk + slot.k];
}

/* Only its rank and node: the header's coop may be giving it a new weight. */
DEV_INLINE struct send_entry sent_entry(const struct route *route, struct slice s, struct slot slot)
{
	const struct send_entry *kept = sent_entry_at(route, s, slot);
	struct send_entry entry = {0, 0, 0, 0};

	entry.rank = kept->rank;
	entry.node = kept->node;
	return entry;
}

#endif
