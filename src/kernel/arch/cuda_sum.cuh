/* SPDX-License-Identifier: MIT */
/*
 * rows_sum() of kernel/rows.h on a GPU. No variant may spill a register: a reload queues behind the
 * rows in flight, and so takes as long as they do.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_SUM_CUH
#define FERRY_KERNEL_ARCH_CUDA_SUM_CUH

#include "kernel/arch/cuda_pieces.cuh"
#include <cuda_bf16.h>

enum {
	SUM_LOADS = 16 /* in flight, for a thread */
};

DEV_INLINE uint32_t pair_round(float low, float high)
{
	__nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);

	return pair.x | (uint32_t)pair.y << 16;
}

DEV_INLINE uint4 vec_round(const float *f)
{
	return make_uint4(pair_round(f[0], f[1]), pair_round(f[2], f[3]), pair_round(f[4], f[5]),
			  pair_round(f[6], f[7]));
}

/* Two BF16 add up to what their FP32 sum rounds to. Adding 0 does what starting from 0 does. */
DEV_INLINE uint4 vec_add_bf16(uint4 a, uint4 b)
{
	uint32_t sum[] = {a.x, a.y, a.z, a.w}, other[] = {b.x, b.y, b.z, b.w};

	UNROLL
	for (uint32_t i = 0; i < 4; i++)
		asm("fma.rn.bf16x2 %0, %0, %1, %2;"
		    : "+r"(sum[i])
		    : "r"(0x3f803f80), "r"(other[i]));
	return make_uint4(sum[0], sum[1], sum[2], sum[3]);
}

/* The product is rounded before the sum, as on a CPU. */
DEV_INLINE void vec_add(float *sum, uint4 v, bool weighted, float weight)
{
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		sum[i] = __fadd_rn(sum[i],
				   weighted ? __fmul_rn(weight, vec_value(v, i)) : vec_value(v, i));
}

/* A run of operands, and a thread's place in their rows. `inners` from `inner` count as one. */
struct run {
	uint32_t first, count, inner, inners, at;
	int32_t left;
};

/* One or two operands, not weighted. */
DEV_INLINE void sum_plain(const struct batch *b, struct run r, uint4 *v, uint32_t vecs,
			  uint32_t operands)
{
	UNROLL
	for (uint32_t t = 0; t < operands; t++)
		piece_load(true, true, v + t * vecs, vecs, b->many[r.first + t] + r.at, r.left);
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = operands > 1 ? vec_add_bf16(vec_add_bf16(v[u], {}), v[vecs + u])
				    : vec_add_bf16(v[u], {});
}

/*
 * Adds up a run into `out`, which comes with the sum of any inner operands. All but `r` are
 * constants. `operands` are in flight at once, and long pieces have no more. Starting from -0 costs
 * nothing.
 */
DEV_INLINE void sum_run(const struct batch *b, struct run r, uint4 *out, uint32_t vecs,
			uint32_t operands, bool weighted)
{
	float sum[PIECE_VECS / 2][8];
	uint32_t done = 0;

	UNROLL
	for (uint32_t u = 0; u < 8 * vecs; u++)
		sum[u / 8][u % 8] = -0.0F;
	ROLLED
	do {
		uint4 v[SUM_LOADS];

		UNROLL
		for (uint32_t t = 0, n = done; t < operands; t++, n++) {
			const char *from =
				b->many[r.first + n + (n > r.inner ? r.inners - 1 : 0)] + r.at;
			int32_t left = n < r.count && n != r.inner ? r.left : 0;

			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				v[t * vecs + u] = vec_load(vecs > 1 ? PASSING : RAGGED, from,
							   u * WARP_BYTES, left, out[u]);
		}
		UNROLL
		for (uint32_t t = 0; t < operands && (!t || done + t < r.count); t++) {
			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				vec_add(sum[u], v[t * vecs + u], weighted,
					b->weight[r.first + done + t]);
		}
	} while (vecs <= 2 && (done += operands) < r.count);
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		out[u] = vec_add_bf16(vec_round(sum[u]), {});
}

/* Sums row i's pieces from the nth, and counts on into the next row, whose pieces may differ. */
DEV_INLINE uint32_t sum_pieces(const struct batch *b, struct flow f, uint32_t i, uint32_t nth,
			       uint32_t vecs, bool plain)
{
	uint32_t pieces = DIV_UP(f.bytes, vecs * WARP_BYTES),
		 operands = vecs > 1 ? SUM_LOADS / vecs : 1;

	ROLLED
	for (; nth < pieces; nth += WARPS) {
		uint32_t at = (nth * vecs * WARP + tid() % WARP) * VEC_BYTES, count = b->count[i];
		uint32_t inners = b->inner_count[i], inner = b->inner_first[i], first = i * f.width;
		int32_t left = f.bytes - at;
		uint4 v[PIECE_VECS] = {};

		if (plain)
			sum_plain(b, {first, count, 0, 0, at, left}, v, vecs, operands);
		if (!plain && inners)
			sum_run(b, {first + inner, inners, UINT32_MAX, 0, at, left}, v, vecs,
				operands, true);
		if (!plain && inners < count)
			sum_run(b,
				{first, count - inners + !!inners, inners ? inner : UINT32_MAX,
				 inners, at, left},
				v, vecs, operands, false);
		piece_store(vecs > 1, f.uncached & TO_CALLER, v, vecs, b->one[i] + at, left);
	}
	return nth - pieces;
}

/* The fewer operands a row has, the longer its pieces are, so that as many loads are in flight. */
DEV_NOINLINE void rows_sum(const struct batch *b, struct flow f)
{
	uint32_t nth = tid() / WARP;

	thread_for (i, 0, f.n) {
		uint32_t count = b->count[i], inners = b->inner_count[i];
		uint32_t operands = MAX(inners, count - inners + !!inners);

		if (!b->one[i])
			continue;
		if (!f.aligned)
			nth = sum_pieces(b, f, i, nth, 1, false);
		else if (count == 1 && !inners)
			nth = sum_pieces(b, f, i, nth, PIECE_VECS, true);
		else if (count == 2 && !inners)
			nth = sum_pieces(b, f, i, nth, PIECE_VECS / 2, true);
		else if (operands <= 2)
			nth = sum_pieces(b, f, i, nth, PIECE_VECS / 2, false);
		else if (operands <= 4)
			nth = sum_pieces(b, f, i, nth, 4, false);
		else
			nth = sum_pieces(b, f, i, nth, 2, false);
	}
}

#endif
