/* SPDX-License-Identifier: MIT */
/*
 * The operations of kernel/rows.h on boxes, on a GPU. A piece travels as it lies in a warp's
 * registers, so each access moves a pair of cells for each lane.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_CELLS_CUH
#define FERRY_KERNEL_ARCH_CUDA_CELLS_CUH

#include "kernel/arch/cuda_move.cuh"
#include "kernel/arch/cuda_sum.cuh"

enum {
	WARP_CELLS = 2 * LANES,
	SCALES_AT = PIECE_STRIPS * STRIP_CELLS,
	POSTED_OPERANDS = 4, /* in flight. A rank seldom has more of a token's rows. */
};

static_assert(STRIP_BYTES == (uint32_t)WARP_BYTES && PIECE_SCALE_CELLS == PIECE_SCALES * LANES,
	      "a box has room for a warp's piece");

/* A thread's share of a strip. */
struct stamped_vec {
	struct cell_pair low, high;
};

DEV_INLINE void strip_store(uint64_t *strip, uint32_t stamp, uint4 v)
{
	pair_store(strip + 2 * lane(), stamp, v.x, v.y);
	pair_store(strip + 2 * lane() + WARP_CELLS, stamp, v.z, v.w);
}

DEV_INLINE struct stamped_vec strip_load(const uint64_t *strip)
{
	return {pair_load(strip + 2 * lane()), pair_load(strip + 2 * lane() + WARP_CELLS)};
}

DEV_INLINE uint32_t vec_staleness(struct stamped_vec v, uint32_t stamp)
{
	return pair_staleness(v.low, stamp) | pair_staleness(v.high, stamp);
}

DEV_INLINE uint4 vec_unstamped(struct stamped_vec v)
{
	return make_uint4(v.low.first, v.low.second, v.high.first, v.high.second);
}

DEV_INLINE void piece_post(struct flow f, struct row_ref from, uint32_t nth, struct recipients to)
{
	struct piece p;

	p.scales[1] = 0;
	if (f.format != FERRY_BYTES)
		codes_read({PIECE_STRIPS, true, false}, &p, f, from.row, nth);
	else
		copy_read({PIECE_STRIPS, false, false}, &p, f, from, nth);
	ROLLED
	for (; to.ranks; to.ranks &= to.ranks - 1) {
		uint64_t *cells = lowest_recipient(to);

		UNROLL
		for (uint32_t u = 0; u < PIECE_STRIPS; u++)
			strip_store(cells + u * STRIP_CELLS, f.stamp, p.v[u]);
		pair_store(cells + SCALES_AT + 2 * lane(), f.stamp, p.scales[0], p.scales[1]);
	}
}

DEV_INLINE bool piece_fetch(struct flow f, const uint64_t *cells, uint32_t nth,
			    const struct row_ref *to, uint32_t copies)
{
	const struct cut cut = {PIECE_STRIPS, f.format != FERRY_BYTES, false};
	const struct cell_pair scales = pair_load(cells + SCALES_AT + 2 * lane());
	struct stamped_vec strips[PIECE_STRIPS];
	uint32_t staleness = 0;
	struct piece p;

	UNROLL
	for (uint32_t u = 0; u < PIECE_STRIPS; u++)
		strips[u] = strip_load(cells + u * STRIP_CELLS);
	piece_place(cut, &p, nth);
	UNROLL
	for (uint32_t u = 0; u < PIECE_STRIPS; u++) {
		staleness |= vec_staleness(strips[u], f.stamp);
		p.v[u] = vec_unstamped(strips[u]);
	}
	if (warp_bits(staleness || pair_staleness(scales, f.stamp)))
		return false;
	p.scales[0] = (uint32_t)scales.first;
	p.scales[1] = (uint32_t)scales.second;
	if (cut.quantises)
		codes_write(cut, &p, f, to, copies);
	else
		short_copy_write(cut, &p, f, to, copies);
	return true;
}

DEV_INLINE void sum_post(struct flow f, const struct operand *operands, struct sum sum,
			 uint32_t nth)
{
	const struct run r = run_of(f, operands, sum, nth);
	float total[PIECE_STRIPS][8] = {};

	ROLLED
	for (uint32_t first = 0; first < r.count; first += POSTED_OPERANDS) {
		struct flight flight;

		flight_load(&flight, r, KEPT, first, POSTED_OPERANDS, PIECE_STRIPS);
		UNROLL
		for (uint32_t t = 0; t < POSTED_OPERANDS && (!t || first + t < r.count); t++) {
			UNROLL
			for (uint32_t u = 0; u < PIECE_STRIPS; u++)
				vec_add(total[u], flight.v[t * PIECE_STRIPS + u], true,
					flight.weight[t]);
		}
	}
	UNROLL
	for (uint32_t u = 0; u < PIECE_STRIPS; u++)
		strip_store((uint64_t *)sum.to + (nth * PIECE_STRIPS + u) * STRIP_CELLS, f.stamp,
			    vec_round(total[u]));
}

DEV_INLINE uint32_t sum_fetch(struct flow f, const struct operand *operands, struct sum sum,
			      uint32_t nth)
{
	const uint32_t at = piece_at(nth, 1);
	struct stamped_vec strips[BOX_RANKS] = {};
	uint32_t stale = 0;
	float total[8] = {};

	UNROLL
	for (uint32_t t = 0; t < BOX_RANKS && t < sum.count; t++)
		strips[t] = strip_load((const uint64_t *)operands[sum.first + t].row +
				       nth * STRIP_CELLS);
	UNROLL
	for (uint32_t t = 0; t < BOX_RANKS && t < sum.count; t++) {
		stale |= bit_if(vec_staleness(strips[t], f.stamp), t);
		vec_add(total, vec_unstamped(strips[t]), false, 1);
	}
	stale = __reduce_or_sync(~0U, stale);
	vec_store(KEPT, sum.to + at, 0, stale ? 0 : f.bytes - at, vec_round(total));
	return stale;
}

#endif
