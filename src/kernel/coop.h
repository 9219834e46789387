/* SPDX-License-Identifier: MIT */
/*
 * A crew is LANES threads that work on one item at a time. This file gives it tickets and a way
 * to fail. The device's lanes header and row operations come first.
 *
 * Unless it says otherwise, a step is called by all lanes and returns the same value to each:
 * false once the group has failed.
 */
#ifndef FERRY_KERNEL_COOP_H
#define FERRY_KERNEL_COOP_H

#include "kernel/batch.h"

#define each_lane(i, n)                                                                            \
	ROLLED                                                                                     \
	for (uint32_t i = lane(); (i) < (n); (i) += LANES)

/* From the other end, so that a GPU runs it beside a short each_lane(), not after it. */
#define each_last_lane(i, n)                                                                       \
	ROLLED                                                                                     \
	for (uint32_t i = LANES - 1 - lane(); (i) < (n); (i) += LANES)

/* A source's tokens, and its entries in the route. */
struct source {
	uint32_t rank, sent, first, entries;
};

/* Of a combine: combine.h says what it is. */
struct turn {
	uint64_t stamp;
	uint32_t chunk, slot; /* `slot` is in the staging rings */
	uint32_t landing;
	struct source from; /* `sent` is 0 if it has no such chunk, or if there is none */
};

/* The memory that a crew's lanes share. Nothing in the union outlives an item. */
struct desk {
	uint64_t round, turn; /* the channel's, as the call began */
	uint64_t ticket[2], planned, value, left;
	uint32_t mask, most_tokens, overflow;
	struct turn in_hand; /* a sum needs nearly all registers, and would spill this */
	union {
		struct {
			uint32_t tokens[MARKS]; /* of each rank, then of each expert */
			uint16_t expert[BATCH_TERMS];
		} count;
		uint64_t partial[MAX_LANES];
		bool absent[FERRY_MAX_RANKS]; /* the masks, at one moment */
		struct {
			struct batch batch;
			struct cell cell[BATCH_TERMS];
			uint16_t expert[BATCH_TERMS];
			uint32_t entry[MAX_SPAN], row[MAX_SPAN];
			uint32_t own_slots[MAX_SPAN], dropped_slots[MAX_SPAN], last_slots[MAX_SPAN];
		} rows;
	};
};

/* Each lane has its own copy, and all copies are equal. */
struct crew {
	const struct call *call;
	struct desk *desk;
	uint32_t room;	 /* 1 + this call's rounds that everyone is known to have consumed */
	uint32_t chunks; /* the most of any rank */
	bool counted, planned, odd;
};

STEP char *near_window(const struct view *v, uint32_t local)
{
	return v->near + local * v->near_bytes;
}

STEP char *far_window(const struct view *v, uint32_t local)
{
	return v->far + local * v->far_layout.bytes;
}

STEP struct mail *own_mail(const struct view *v)
{
	return (struct mail *)far_window(v, v->local);
}

STEP struct control *control_of(const struct view *v, uint32_t local)
{
	return (struct control *)near_window(v, local);
}

STEP struct channel *channel_of(const struct call *k)
{
	return &control_of(&k->view, k->view.local)->channel[k->channel];
}

/* Any one lane. A mask may be set at any moment of a call, and then stays. */
STEP bool is_masked(const struct view *v, uint32_t rank)
{
	return IN_FULL(v->masks) && flag_get(&v->masks[rank]);
}

STEP bool crew_masked(const struct view *v, uint32_t rank)
{
	return IN_FULL(v->masks) && crew_count(!lane() && is_masked(v, rank));
}

/* Any one lane. Only a reset takes an exclusion back. */
STEP void exclusion_heed(const struct view *v)
{
	if (flag_get(&own_mail(v)->excluded))
		counter_set(&control_of(v, v->local)->excluded, 1);
}

/* Any one lane: fails the group, unless it has failed already. Returns false. */
RARE bool fail(const struct view *v, enum fault_code code, uint32_t who, uint32_t field,
	       int64_t got, int64_t want)
{
	struct fault f = {got,
			  who,
			  (uint32_t)want,
			  (uint16_t)v->rank,
			  (uint8_t)code,
			  (uint8_t)field,
			  CAUSE_UNKNOWN,
			  0};

	if (counter_add(&control_of(v, v->local)->failed, 1))
		return false;
	/* This lane's crew has yet to leave, so the last one is sure to see it. */
	each_in (channel, 0, CHANNELS)
		counter_add(&control_of(v, v->local)->channel[channel].left, LEFT_FAILED);
	own_mail(v)->fault = f;
	/* Pairs with the acquire in fault_find(). */
	flag_set(&own_mail(v)->faulted, 1);
	return false;
}

/* A barrier that tells whether every lane is still well. */
STEP bool crew_all(bool ok)
{
	return crew_count(!ok) == 0;
}

/* The last lane draws it while the first may still be raising a flag. A barrier must follow. */
STEP void ticket_draw(struct crew *c)
{
	c->odd = !c->odd;
	if (lane() == LANES - 1)
		c->desk->ticket[c->odd] = counter_next(&channel_of(c->call)->ticket);
}

/* Ends an item, and draws the next. */
STEP void crew_next(struct crew *c)
{
	ticket_draw(c);
	crew_sync();
}

STEP uint64_t crew_ticket(const struct crew *c)
{
	return c->desk->ticket[c->odd];
}

/* Counts a finished part. True for the first lane of the crew that finishes the last. */
STEP bool lane_finishes(uint64_t *finished, uint32_t parts)
{
	crew_sync();
	if (lane() || parts == 1)
		return !lane();
	if (counter_add(finished, 1) + 1 != parts)
		return false;
	*finished = 0;
	return true;
}

/* The same for all lanes. Either then sees the work of all parts. */
STEP bool crew_finishes(uint64_t *finished, uint32_t parts)
{
	bool last = lane_finishes(finished, parts);

	return parts == 1 || crew_count(last);
}

RARE uint32_t quotient_long(uint64_t p, uint32_t n)
{
	return (uint32_t)(p / n);
}

/* As split(), for any p whose quotient has 32 bits. */
STEP struct split split_long(uint64_t p, struct divisor by)
{
	struct split s = split((uint32_t)p, by);

	if (p >= by.inverse) {
		s.whole = quotient_long(p, by.n);
		s.rest = (uint32_t)p - s.whole * by.n;
	}
	return s;
}

/* Counts on from `own`, around n. If all start from themselves, no two turn to the same at once. */
STEP uint32_t after(uint32_t own, uint32_t steps, uint32_t n)
{
	return own + steps - (own + steps < n ? 0 : n);
}

/* Walks a list of runs: true if item *i is among the next n, and otherwise skips them. */
STEP bool among(uint64_t *i, uint64_t n)
{
	if (*i < n)
		return true;
	*i -= n;
	return false;
}

#endif
