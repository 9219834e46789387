/* SPDX-License-Identifier: MIT */
/*
 * A batch is as many consecutive tokens as a warp has lanes for, at a lane for each slot. So a
 * token's slots learn of each other by a vote, which needs neither a table nor a barrier.
 *
 * The last warps take the first batches. In a small call the others meanwhile load the rows.
 */
#ifndef FERRY_KERNEL_BATCH_H
#define FERRY_KERNEL_BATCH_H

#include "kernel/arch.h"
#include "proto/route.h"

enum {
	SLOT_BITS = 5
};

static_assert(FERRY_MAX_TOPK == 1 << SLOT_BITS, "they hold any slot's number");

struct batch {
	uint32_t first;	      /* token, of a chunk or a slice */
	uint32_t slots;	      /* of all its tokens; 0 if it has none */
	struct divisor width; /* a token's slots */
};

/* Where one of a batch's slots belongs. */
struct slot {
	uint32_t i, k;	   /* token i has it as its k-th */
	uint32_t shift;	   /* the batch's slots before that token's */
	uint32_t siblings; /* a bit for each of that token's */
};

DEV_INLINE struct batch batch_at(const struct route *route, uint32_t first, uint32_t end)
{
	const struct batch b = {first, count_within(end, first, route->batch_tokens) * route->topk,
				route->by_topk};

	return b;
}

/* A warp's share of the tokens from `first` up to `end`. */
DEV_INLINE struct batch batch_first(const struct route *route, uint32_t first, uint32_t end)
{
	return batch_at(route, first + (WARPS - 1 - warp()) * route->batch_tokens, end);
}

DEV_INLINE struct batch batch_next(const struct route *route, struct batch b, uint32_t end)
{
	return batch_at(route, b.first + WARPS * route->batch_tokens, end);
}

#define batch_for(b, route, first, end)                                                            \
	ROLLED                                                                                     \
	for (struct batch b = batch_first(route, first, end); (b).slots;                           \
	     (b) = batch_next(route, b, end))

/*
 * As lane_for(), over a batch that has slots. On a GPU, spare lanes repeat the last slot, so that
 * nothing branches. Their votes are among no token's siblings.
 */
#define slot_for(p, b)                                                                             \
	for (uint32_t p = LANE_TURNS > 1 ? lane() : MIN(lane(), (b).slots - 1), p##_turn = 0;      \
	     LANE_TURNS > 1 ? (p) < (b).slots : !p##_turn; p##_turn++, (p) += LANES)

DEV_INLINE struct slot slot_of(struct batch b, uint32_t p)
{
	const struct division at = divide(p, b.width);
	const struct slot slot = {b.first + at.quotient, at.remainder, p - at.remainder,
				  bits_below(b.width.n) << (p - at.remainder)};

	return slot;
}

/* A slot's number from each of a batch's slots, as a vote on each of its bits. */
struct slot_numbers {
	uint32_t have[SLOT_BITS];
};

/* Those with the same number as a given one, and those with lower ones. */
struct order {
	uint32_t group, before;
};

DEV_INLINE void number_vote(struct slot_numbers *numbers, uint32_t number, uint32_t p)
{
	UNROLL
	for (uint32_t bit = 0; bit < SLOT_BITS; bit++)
		numbers->have[bit] |= vote(has_bit(number, bit), p);
}

DEV_INLINE void numbers_share(struct slot_numbers *numbers)
{
	UNROLL
	for (uint32_t bit = 0; bit < SLOT_BITS; bit++)
		numbers->have[bit] = warp_bits(numbers->have[bit]);
}

/* One thread: compares a number with those of all these slots, a bit at a time. */
DEV_INLINE struct order order_among(const struct slot_numbers *numbers, uint32_t slots,
				    uint32_t number)
{
	struct order order = {slots, 0};

	UNROLL
	for (uint32_t bit = SLOT_BITS; bit--;) {
		const uint32_t own = has_bit(number, bit) ? ~0U : 0;

		order.before |= order.group & own & ~numbers->have[bit];
		order.group &= ~(own ^ numbers->have[bit]);
	}
	return order;
}

/* For warp_match(): equal only for slots of one token. `what` is below 2^24. */
DEV_INLINE uint32_t slot_key(struct slot slot, uint32_t what)
{
	return what << 8 | slot.i;
}

#endif
