/* SPDX-License-Identifier: MIT */
/* A GPU thread's columns of a row, between FP32 and any format that a sum reads or writes. */
#ifndef FERRY_KERNEL_ARCH_CUDA_VALUES_CUH
#define FERRY_KERNEL_ARCH_CUDA_VALUES_CUH

#include "kernel/arch/cuda_floats.cuh"

enum {
	VEC_COLUMNS =
		8 /* so that a warp's accesses have no gaps, and half a warp has a block of FP8 */
};

struct values {
	float of[VEC_COLUMNS];
};

/* The same as a row has them. Only FP32 takes both vectors. FP8 has two words, and then its scale.
 */
struct stored {
	uint4 v[2];
};

DEV_INLINE uint32_t stored_word(const struct stored *s, uint32_t i)
{
	const uint4 v = s->v[i / 4];

	return i % 4 < 2 ? (i % 2 ? v.y : v.x) : (i % 2 ? v.w : v.z);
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

DEV_INLINE float product_add(float sum, float a, float b, bool fuses)
{
	return fuses ? __fmaf_rn(a, b, sum) : __fadd_rn(sum, __fmul_rn(a, b));
}

/* `format` is a constant, here and below. An FP8 row's weight is its scale. */
DEV_INLINE void stored_add(struct values *to, const struct stored *s, uint32_t format, float weight,
			   bool fuses)
{
	if (format == FERRY_FP8)
		weight = float_of(s->v[0].z);
	UNROLL
	for (uint32_t i = 0; i < VEC_COLUMNS; i += 2) {
		const float2 v = stored_pair(s, format, i / 2);

		to->of[i] = product_add(to->of[i], weight, v.x, fuses);
		to->of[i + 1] = product_add(to->of[i + 1], weight, v.y, fuses);
	}
}

/* The largest of a number that is not negative, and that each thread of half a warp has. */
DEV_INLINE float half_warp_largest(float largest)
{
	const bool is_low = lane() < LANES / 2;
	const uint32_t low = __reduce_max_sync(~0U, is_low ? bits_of(largest) : 0);
	const uint32_t high = __reduce_max_sync(~0U, is_low ? 0 : bits_of(largest));

	return float_of(is_low ? low : high);
}

DEV_INLINE struct stored values_quantise(const struct values *from)
{
	float f[VEC_COLUMNS], largest = 0;

	UNROLL
	for (uint32_t i = 0; i < VEC_COLUMNS; i++) {
		f[i] = finite_or_nan(from->of[i]);
		largest = fmaxf(largest, fabsf(f[i]));
	}

	const struct fp8_scale s = fp8_scale_for_sum(half_warp_largest(largest));

	return {{{quad_quantise({f[0], f[1], f[2], f[3]}, s.factor),
		  quad_quantise({f[4], f[5], f[6], f[7]}, s.factor), bits_of(s.scale)}}};
}

/* For FP8, all of a warp's threads call it. */
DEV_INLINE struct stored values_round(const struct values *from, uint32_t format)
{
	const float *f = from->of;

	if (format == FERRY_FP8)
		return values_quantise(from);
	if (format == FERRY_FP32)
		return {{{bits_of(f[0]), bits_of(f[1]), bits_of(f[2]), bits_of(f[3])},
			 {bits_of(f[4]), bits_of(f[5]), bits_of(f[6]), bits_of(f[7])}}};
	if (format == FERRY_FP16)
		return {{{fp16_pair_round(f[0], f[1]), fp16_pair_round(f[2], f[3]),
			  fp16_pair_round(f[4], f[5]), fp16_pair_round(f[6], f[7])}}};
	return {{vec_round(f)}};
}

/* Rounds a group, adds it to `to`, and begins the next. */
DEV_INLINE void group_pass(struct values *group, struct values *to, uint32_t format)
{
	const struct stored rounded = values_round(group, format);

	stored_add(to, &rounded, format, 1, format != FERRY_FP8);
	*group = {};
}

#endif
