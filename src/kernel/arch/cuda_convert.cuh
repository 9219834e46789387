/* SPDX-License-Identifier: MIT */
/*
 * The sums on a GPU that cuda_sum.cuh leaves out: those of FP16, of FP32 or of ragged rows, and
 * those that read FP8.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_CONVERT_CUH
#define FERRY_KERNEL_ARCH_CUDA_CONVERT_CUH

#include "kernel/arch/cuda_floats.cuh"
#include "kernel/arch/cuda_pieces.cuh"

enum {
	WARP_COLUMNS = LANES * OWN_COLUMNS,
	MOST_OPERANDS = 4, /* in flight, for a thread */
	ANY_FORMAT = FERRY_BYTES,
};

/* ---- A thread's columns ---- */

struct values {
	float of[OWN_COLUMNS];
};

/* The same as a row has them. FP8 takes one vector, and only FP32 all four. */
struct stored {
	uint4 v[OWN_COLUMNS * sizeof(float) / VEC_BYTES];
	float weight; /* or scale */
};

DEV_INLINE uint32_t stored_word(const struct stored *s, uint32_t i)
{
	const uint4 v = s->v[i / 4];

	return i % 4 < 2 ? (i % 2 ? v.y : v.x) : (i % 2 ? v.w : v.z);
}

DEV_INLINE float product_add(float sum, float a, float b, bool fuses)
{
	return fuses ? __fmaf_rn(a, b, sum) : __fadd_rn(sum, __fmul_rn(a, b));
}

DEV_INLINE float2 stored_pair(const struct stored *s, uint32_t format, uint32_t pair)
{
	const uint32_t word = stored_word(s, pair);

	if (format == FERRY_FP8)
		return e4m3_pair_load(stored_word(s, pair / 2) >> pair % 2 * 16);
	if (format == FERRY_FP32)
		return make_float2(float_of(stored_word(s, 2 * pair)),
				   float_of(stored_word(s, 2 * pair + 1)));
	if (format == FERRY_FP16)
		return __half22float2(__half2_raw{(uint16_t)word, (uint16_t)(word >> 16)});
	return make_float2(float_of(word << 16), float_of(word & 0xffff0000));
}

/* `format` is a constant here, so that no branch is taken for each value. */
DEV_INLINE void stored_add_as(struct values *to, const struct stored *s, uint32_t format,
			      bool fuses)
{
	UNROLL
	for (uint32_t i = 0; i < OWN_COLUMNS; i += 2) {
		const float2 v = stored_pair(s, format, i / 2);

		to->of[i] = product_add(to->of[i], s->weight, v.x, fuses);
		to->of[i + 1] = product_add(to->of[i + 1], s->weight, v.y, fuses);
	}
}

DEV_INLINE void stored_add(struct values *to, const struct stored *s, uint32_t format, bool fuses)
{
	if (format == FERRY_BF16)
		stored_add_as(to, s, FERRY_BF16, fuses);
	else if (format == FERRY_FP16)
		stored_add_as(to, s, FERRY_FP16, fuses);
	else
		stored_add_as(to, s, FERRY_FP32, fuses);
}

DEV_INLINE struct stored values_round(const struct values *from, uint32_t format)
{
	struct stored s = {{}, 1};

	if (format == FERRY_FP32) {
		UNROLL
		for (uint32_t u = 0; u < 4; u++) {
			const float *f = from->of + 4 * u;

			s.v[u] = make_uint4(bits_of(f[0]), bits_of(f[1]), bits_of(f[2]),
					    bits_of(f[3]));
		}
		return s;
	}
	UNROLL
	for (uint32_t u = 0; u < 2; u++) {
		const float *f = from->of + 8 * u;

		s.v[u] = format == FERRY_BF16 ? vec_round(f)
					      : make_uint4(fp16_pair_round(f[0], f[1]),
							   fp16_pair_round(f[2], f[3]),
							   fp16_pair_round(f[4], f[5]),
							   fp16_pair_round(f[6], f[7]));
	}
	return s;
}

/* All of a warp's threads call it. */
DEV_INLINE struct stored values_quantise(const struct values *from)
{
	float f[OWN_COLUMNS], largest = 0;
	uint32_t codes[4];

	UNROLL
	for (uint32_t i = 0; i < OWN_COLUMNS; i++) {
		f[i] = finite_or_nan(from->of[i]);
		largest = fmaxf(largest, fabsf(f[i]));
	}

	const struct fp8_scale s = fp8_scale_for_sum(block_largest(largest));

	UNROLL
	for (uint32_t i = 0; i < OWN_COLUMNS; i += 4)
		codes[i / 4] =
			quad_quantise(make_float4(f[i], f[i + 1], f[i + 2], f[i + 3]), s.factor);
	return {{make_uint4(codes[0], codes[1], codes[2], codes[3])}, s.scale};
}

/* ---- Sums ---- */

/* What a variant serves. Each use has constants. */
struct variant {
	enum access how;
	uint32_t operands; /* in flight */
	uint32_t format;
};

/* The others have two vectors for an operand, and no sum that is nested, fused or ENDS_IN_FP8. */
DEV_INLINE bool serves_any(struct variant is)
{
	return is.format == ANY_FORMAT;
}

/* A thread's place in a row. */
struct place_in_row {
	uint32_t column, columns;
	uint32_t format, vecs, scales_at;
};

DEV_INLINE float *fp8_scale_of(const char *row, struct place_in_row p)
{
	return (float *)(row + p.scales_at) + p.column / FP8_BLOCK;
}

/* The bytes of a row from the thread's first column on. An FP8 row has room for a whole vector. */
DEV_INLINE int32_t bytes_from(struct place_in_row p, bool is_fp8)
{
	const int32_t columns = p.columns - p.column;

	return is_fp8 ? MIN(columns, 1) * VEC_BYTES : columns * (int32_t)p.vecs;
}

DEV_INLINE struct stored operand_load(struct variant is, struct place_in_row p,
				      struct operand operand, bool exists)
{
	const bool is_fp8 = operand.ends & IS_FP8;
	const char *at = operand.row + p.column * (is_fp8 ? 1 : p.vecs);
	const int32_t left = exists ? bytes_from(p, is_fp8) : 0;
	struct stored s = {{}, operand.weight};

	UNROLL
	for (uint32_t u = 0; u < (serves_any(is) ? 4 : 2); u++)
		s.v[u] = vec_load(is.how, at, u * VEC_BYTES, u < p.vecs ? left : 0);
	if (is_fp8 && left > 0)
		s.weight = __ldcs(fp8_scale_of(operand.row, p));
	return s;
}

DEV_INLINE void group_round(struct values *group, struct values *to, uint32_t format)
{
	const struct stored rounded = values_round(group, format);

	stored_add(to, &rounded, format, false);
	*group = {};
}

/* The three levels of a sum under way. */
struct levels {
	struct values inner, group, total;
};

DEV_INLINE void operand_add(struct variant is, struct flow f, uint32_t format,
			    const struct stored *s, uint32_t ends, struct levels *sums)
{
	if (ends & IS_FP8) {
		stored_add_as(&sums->total, s, FERRY_FP8, false);
		return;
	}
	stored_add(serves_any(is) ? &sums->inner : &sums->group, s, format,
		   serves_any(is) && f.formats->fuses);
	if (serves_any(is) && ends)
		group_round(&sums->inner, &sums->group,
			    f.is_nested ? format : (uint32_t)FERRY_FP32);
	if (serves_any(is) && ends & ENDS_IN_FP8) {
		const struct stored codes = values_quantise(&sums->group);

		stored_add_as(&sums->total, &codes, FERRY_FP8, false);
		sums->group = {};
	} else if (ends & ENDS_GROUP) {
		group_round(&sums->group, &sums->total, format);
	}
}

DEV_INLINE void total_store(struct variant is, struct place_in_row p, struct sum sum,
			    const struct values *total)
{
	if (sum.kind == SUM_TO_FP8) {
		const struct stored s = values_quantise(total);

		vec_store(KEPT, sum.to + p.column, 0, bytes_from(p, true), s.v[0]);
		if (p.column % FP8_BLOCK == 0 && p.column < p.columns)
			*fp8_scale_of(sum.to, p) = s.weight;
		return;
	}

	const struct stored s = values_round(total, p.format);

	UNROLL
	for (uint32_t u = 0; u < (serves_any(is) ? 4 : 2); u++)
		vec_store(is.how == RAGGED ? RAGGED : KEPT, sum.to + p.column * p.vecs,
			  u * VEC_BYTES, u < p.vecs ? bytes_from(p, false) : 0, s.v[u]);
}

DEV_INLINE void columns_sum(struct variant is, struct flow f, struct place_in_row p,
			    const struct operand *operands, const struct sum *sum)
{
	const uint32_t count = sum->count;
	struct levels sums = {};

	ROLLED
	for (uint32_t first = 0; first < count; first += is.operands) {
		struct stored flight[MOST_OPERANDS];
		uint32_t ends = 0;

		UNROLL
		for (uint32_t t = 0; t < is.operands; t++) {
			const struct operand operand = operands[MIN(first + t, count - 1)];

			flight[t] = operand_load(is, p, operand, first + t < count);
			ends |= operand.ends << 4 * t;
		}
		UNROLL
		for (uint32_t t = 0; t < is.operands && first + t < count; t++)
			operand_add(is, f, p.format, &flight[t], ends >> 4 * t & 15, &sums);
	}
	total_store(is, p, *sum, &sums.total);
}

/* The warps take the pieces in turn, and count on from one row into the next. */
DEV_INLINE void rows_sum_as(struct variant is, struct flow f, const struct operand *operands,
			    const struct sum *sums, struct share share)
{
	const uint32_t format = serves_any(is) ? f.formats->values : is.format;
	/* A value has as many bytes as 16 of them have vectors. */
	const uint32_t vecs = format_value_bytes(format), columns = f.bytes >> vecs / 2;
	const uint32_t pieces = DIV_UP(columns, WARP_COLUMNS),
		       scales_at = f.formats->fp8_row.scales_at;

	ROLLED
	for (uint32_t unit = warp() * share.of + share.nth; unit < f.rows * pieces;
	     unit += WARPS * share.of) {
		const uint32_t i = small_quotient(unit, pieces);
		const uint32_t column = ((unit - i * pieces) * LANES + lane()) * OWN_COLUMNS;

		warp_sync();
		if (sums[i].to)
			columns_sum(is, f, {column, columns, format, vecs, scales_at},
				    operands + sums[i].first, &sums[i]);
	}
}

DEV_INLINE bool needs_converting(struct flow f)
{
	return !f.aligned || f.formats->values != FERRY_BF16 || f.is_final;
}

DEV_NOINLINE void rows_sum_converting(struct flow f, uint32_t operands_at, uint32_t sums_at,
				      struct share share)
{
	const struct operand *operands = (struct operand *)__cvta_shared_to_generic(operands_at);
	const struct sum *sums = (struct sum *)__cvta_shared_to_generic(sums_at);

	if (!f.aligned)
		rows_sum_as({RAGGED, 1, ANY_FORMAT}, f, operands, sums, share);
	else if (f.formats->values == FERRY_FP32 || f.is_urgent || f.formats->fuses)
		rows_sum_as({PASSING, 1, ANY_FORMAT}, f, operands, sums, share);
	else if (f.formats->values == FERRY_FP16)
		rows_sum_as({PASSING, MOST_OPERANDS, FERRY_FP16}, f, operands, sums, share);
	else
		rows_sum_as({PASSING, MOST_OPERANDS, FERRY_BF16}, f, operands, sums, share);
}

#endif
