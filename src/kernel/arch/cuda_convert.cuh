/* SPDX-License-Identifier: MIT */
/*
 * The sums on a GPU that cuda_sum.cuh leaves out: those of FP16, of FP32 or of ragged rows, and
 * those that read or write FP8. They branch for each operand, and so take several vectors of it at
 * once.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_CONVERT_CUH
#define FERRY_KERNEL_ARCH_CUDA_CONVERT_CUH

#include "kernel/arch/cuda_pieces.cuh"
#include "kernel/arch/cuda_values.cuh"

enum {
	WARP_COLUMNS = LANES * VEC_COLUMNS,
	WIDE_VECS = 4,
	MOST_OPERANDS = 4,
};

/* What a variant has registers for. Each use has constants. */
struct variant {
	enum access how;
	uint32_t operands, vecs; /* in flight, for a thread */
	uint32_t levels;	 /* the total, then groups, then inner groups */
};

/* The others serve no sum that is of FP32, is fused or ENDS_IN_FP8. */
DEV_INLINE bool serves_any(struct variant is)
{
	return is.levels == 3;
}

/* A thread's place in a row. */
struct place_in_row {
	uint32_t column, columns;
	uint32_t format, scales_at;
};

/* Calls `step` with the rows' format as a constant, so that no branch is taken for each value. */
#define WITH_FORMAT(is, format, step, ...)                                                         \
	((format) == FERRY_BF16			     ? step(is, FERRY_BF16, __VA_ARGS__)           \
	 : (format) == FERRY_FP16 || !serves_any(is) ? step(is, FERRY_FP16, __VA_ARGS__)           \
						     : step(is, FERRY_FP32, __VA_ARGS__))

DEV_INLINE uint32_t value_bytes_of(struct variant is, struct place_in_row p)
{
	return serves_any(is) ? format_value_bytes(p.format) : BF16_BYTES;
}

DEV_INLINE float *fp8_scale_of(const char *row, struct place_in_row p, uint32_t u)
{
	return (float *)(row + p.scales_at) + p.column / FP8_BLOCK + u * WARP_COLUMNS / FP8_BLOCK;
}

/* An FP8 row is aligned, and has room for a thread's last columns. */
DEV_INLINE void fp8_load(struct variant is, struct place_in_row p, const char *row, int32_t left,
			 struct stored *s)
{
	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++) {
		const bool exists = (int32_t)(u * WARP_COLUMNS) < left;
		const uint2 codes =
			exists ? __ldcs((uint2 *)(row + p.column) + u * LANES) : uint2{};
		const float scale = exists ? __ldcs(fp8_scale_of(row, p, u)) : 0;

		s[u] = {{{codes.x, codes.y, bits_of(scale)}}};
	}
}

DEV_INLINE void fp8_store(struct variant is, struct place_in_row p, char *row,
			  const struct values *total)
{
	const int32_t left = p.columns - p.column;

	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++) {
		const uint4 v = values_quantise(&total[u]).v[0];
		const bool exists = (int32_t)(u * WARP_COLUMNS) < left;

		if (exists)
			__stwb((uint2 *)(row + p.column) + u * LANES, {v.x, v.y});
		if (exists && p.column % FP8_BLOCK == 0)
			__stwb(fp8_scale_of(row, p, u), float_of(v.z));
	}
}

/* `left` is the row's columns from the thread's first on. */
DEV_INLINE void vectors_load(struct variant is, struct place_in_row p, const char *row,
			     int32_t left, struct stored *s)
{
	const int32_t value_bytes = value_bytes_of(is, p);
	const char *at = row + p.column * value_bytes;

	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++) {
		const int32_t offset = u * WARP_COLUMNS * value_bytes;

		s[u].v[0] = vec_load(is.how, at, offset, left * value_bytes);
		if (serves_any(is))
			s[u].v[1] = vec_load(is.how, at, offset + VEC_BYTES,
					     p.format == FERRY_FP32 ? left * value_bytes : 0);
	}
}

DEV_INLINE void vectors_store(struct variant is, uint32_t format, struct place_in_row p, char *row,
			      const struct values *total)
{
	const enum access how = is.how == RAGGED ? RAGGED : KEPT;
	const int32_t value_bytes = format_value_bytes(format);
	const int32_t left = (int32_t)(p.columns - p.column) * value_bytes;
	char *at = row + p.column * value_bytes;

	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++) {
		const struct stored s = values_round(&total[u], format);
		const int32_t offset = u * WARP_COLUMNS * value_bytes;

		vec_store(how, at, offset, left, s.v[0]);
		if (format == FERRY_FP32)
			vec_store(how, at, offset + VEC_BYTES, left, s.v[1]);
	}
}

DEV_INLINE void vectors_add(struct variant is, uint32_t format, struct values *to,
			    const struct stored *s, float weight, bool fuses)
{
	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++)
		stored_add(&to[u], &s[u], format, weight, fuses);
}

DEV_INLINE void groups_pass(struct variant is, uint32_t format, struct values *groups,
			    struct values *to)
{
	UNROLL
	for (uint32_t u = 0; u < is.vecs; u++)
		group_pass(&groups[u], &to[u], format);
}

/* A sum under way: the total, a group, and an inner group. */
struct levels {
	struct values of[3][WIDE_VECS];
};

DEV_INLINE void operand_add(struct variant is, struct flow f, uint32_t format,
			    const struct stored *s, float weight, uint32_t ends,
			    struct levels *sums)
{
	struct values *total = sums->of[0], *group = sums->of[1], *inner = sums->of[2];

	if (ends & IS_FP8) {
		vectors_add(is, FERRY_FP8, total, s, 0, false);
		return;
	}
	WITH_FORMAT(is, format, vectors_add, sums->of[is.levels - 1], s, weight,
		    serves_any(is) && f.formats->fuses);
	if (serves_any(is) && ends)
		WITH_FORMAT(is, f.is_nested ? format : (uint32_t)FERRY_FP32, groups_pass, inner,
			    group);
	if (serves_any(is) && ends & ENDS_IN_FP8)
		groups_pass(is, FERRY_FP8, group, total);
	else if (is.levels > 1 && ends & ENDS_GROUP)
		WITH_FORMAT(is, format, groups_pass, group, total);
}

DEV_INLINE void columns_sum(struct variant is, struct flow f, struct place_in_row p,
			    const struct operand *operands, const struct sum *sum)
{
	const uint32_t count = sum->count;
	struct levels sums = {};

	ROLLED
	for (uint32_t first = 0; first < count; first += is.operands) {
		struct stored flight[MOST_OPERANDS][WIDE_VECS];
		struct operand listed[MOST_OPERANDS];

		UNROLL
		for (uint32_t t = 0; t < is.operands; t++)
			listed[t] = operands[MIN(first + t, count - 1)];
		UNROLL
		for (uint32_t t = 0; t < is.operands; t++) {
			const int32_t left = first + t < count ? p.columns - p.column : 0;

			if (listed[t].ends & IS_FP8)
				fp8_load(is, p, listed[t].row, left, flight[t]);
			else
				vectors_load(is, p, listed[t].row, left, flight[t]);
		}
		UNROLL
		for (uint32_t t = 0; t < is.operands && first + t < count; t++)
			operand_add(is, f, p.format, flight[t], listed[t].weight, listed[t].ends,
				    &sums);
	}
	if (sum->kind & SUM_TO_FP8)
		fp8_store(is, p, sum->to, sums.of[0]);
	else
		WITH_FORMAT(is, p.format, vectors_store, p, sum->to, sums.of[0]);
}

/* A node sum of up to MOST_OPERANDS in BF16, in one trip: it adds up a vector at a time. */
DEV_INLINE void few_to_fp8(struct place_in_row p, const struct operand *operands,
			   const struct sum *sum)
{
	const struct variant wide = {PASSING, MOST_OPERANDS, WIDE_VECS, 2},
			     narrow = {PASSING, 1, 1, 2};
	const uint32_t count = sum->count;
	struct stored flight[MOST_OPERANDS][WIDE_VECS];
	float weights[MOST_OPERANDS];
	uint32_t ends = 0;

	UNROLL
	for (uint32_t t = 0; t < MOST_OPERANDS; t++) {
		const struct operand operand = operands[t];

		vectors_load(wide, p, operand.row, t < count ? p.columns - p.column : 0, flight[t]);
		weights[t] = operand.weight;
		ends |= bit_if(operand.ends, t);
	}
	UNROLL
	for (uint32_t u = 0; u < WIDE_VECS; u++, p.column += WARP_COLUMNS) {
		struct values group = {}, total = {};

		UNROLL
		for (uint32_t t = 0; t < MOST_OPERANDS && t < count; t++) {
			stored_add(&group, &flight[t][u], FERRY_BF16, weights[t], false);
			if (has_bit(ends, t))
				group_pass(&group, &total, FERRY_BF16);
		}
		fp8_store(narrow, p, sum->to, &total);
	}
}

/*
 * For a warp: whether no operand of any sum is weighted, or rounded with another. Rows that differ
 * in that take one variant all the same, since two would not fit the cache of instructions.
 */
DEV_INLINE bool sums_are_flat(struct flow f, const struct operand *operands, const struct sum *sums)
{
	const struct sum *sum = &sums[lane()];

	return warp_all(lane() >= f.rows || !sum->to || !sum->count ||
			(sum->kind % SUM_TO_FP8 == SUM_PLAIN && operands[sum->first].ends));
}

/* A piece of WIDE_VECS. Its time is that of its trips to memory, so each kind takes the fewest. */
DEV_INLINE void wide_piece_sum(struct flow f, struct place_in_row p, const struct operand *operands,
			       const struct sum *sum, bool is_flat)
{
	if (is_flat) {
		columns_sum({PASSING, 2, WIDE_VECS, 1}, f, p, operands, sum);
	} else if (p.format == FERRY_BF16 && sum->kind & SUM_TO_FP8 &&
		   sum->count <= MOST_OPERANDS) {
		few_to_fp8(p, operands, sum);
	} else {
		thread_for (half, 0, 2) {
			columns_sum({PASSING, MOST_OPERANDS, WIDE_VECS / 2, 2}, f, p, operands,
				    sum);
			p.column += WIDE_VECS / 2 * WARP_COLUMNS;
		}
	}
}

/* The warps take the pieces in turn, and count on from one row into the next. */
DEV_INLINE void rows_sum_as(enum access how, uint32_t vecs, struct flow f,
			    const struct operand *operands, const struct sum *sums,
			    struct share share)
{
	const uint32_t format = f.formats->values, scales_at = f.formats->fp8_row.scales_at;
	const uint32_t columns = f.bytes >> highest_bit(format_value_bytes(format));
	const uint32_t pieces = DIV_UP(columns, vecs * WARP_COLUMNS);
	const bool are_flat = vecs == WIDE_VECS && sums_are_flat(f, operands, sums);

	ROLLED
	for (uint32_t unit = warp() * share.of + share.nth; unit < f.rows * pieces;
	     unit += WARPS * share.of) {
		const uint32_t i = small_quotient(unit, pieces), nth = unit - i * pieces;
		const struct place_in_row p = {(nth * vecs * LANES + lane()) * VEC_COLUMNS, columns,
					       format, scales_at};

		warp_sync();
		if (sums[i].to && vecs == WIDE_VECS)
			wide_piece_sum(f, p, operands + sums[i].first, &sums[i], are_flat);
		else if (sums[i].to)
			columns_sum({how, 1, vecs, 3}, f, p, operands + sums[i].first, &sums[i]);
	}
}

/* For a warp. */
DEV_INLINE bool needs_converting(struct flow f, const struct sum *sums)
{
	return !f.aligned || f.formats->values != FERRY_BF16 || f.is_final ||
	       warp_bits(lane() < f.rows && sums[lane()].kind & SUM_TO_FP8);
}

DEV_NOINLINE void rows_sum_converting(struct flow f, uint32_t operands_at, uint32_t sums_at,
				      struct share share)
{
	const struct operand *operands = (struct operand *)__cvta_shared_to_generic(operands_at);
	const struct sum *sums = (struct sum *)__cvta_shared_to_generic(sums_at);

	if (!f.aligned)
		rows_sum_as(RAGGED, 1, f, operands, sums, share);
	else if (f.formats->values == FERRY_FP32 || f.is_urgent || f.formats->fuses)
		rows_sum_as(PASSING, WIDE_VECS / 2, f, operands, sums, share);
	else
		rows_sum_as(PASSING, WIDE_VECS, f, operands, sums, share);
}

#endif
