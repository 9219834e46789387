/* SPDX-License-Identifier: MIT */
/* The row operations of kernel/rows.h that copy or quantise, on a GPU. */
#ifndef FERRY_KERNEL_ARCH_CUDA_MOVE_CUH
#define FERRY_KERNEL_ARCH_CUDA_MOVE_CUH

#include "kernel/arch/cuda_pieces.cuh"
#include "kernel/fp8.h"
#include <cuda_bf16.h>
#include <cuda_fp8.h>

enum {
	QUANTISE_VECS = 4,
	PIECE_SCALES = 2, /* of a thread */
};

DEV_INLINE void rows_fill(char *at, uint32_t bytes, uint8_t byte)
{
	const uint32_t word = byte * 0x01010101U;
	enum access how = ((uintptr_t)at | bytes) % VEC_BYTES ? RAGGED : KEPT;

	ROLLED
	for (uint32_t offset = tid() * VEC_BYTES; offset < bytes;
	     offset += COOP_THREADS * VEC_BYTES)
		vec_store(how, at, offset, bytes, make_uint4(word, word, word, word));
}

/* Deals the pieces of the rows that have partners to the warps, in turn. */
struct deal {
	uint32_t rows, piece;
};

DEV_INLINE struct deal deal_begin(const struct batch *b, uint32_t n)
{
	return {__ballot_sync(~0U, tid() % WARP < n && b->count[tid() % WARP]), tid() / WARP};
}

/* Finds the row of the warp's next piece, as the lowest of `rows`. False if there is none. */
DEV_INLINE bool deal_next(struct deal *d, uint32_t pieces)
{
	ROLLED
	for (; d->rows && d->piece >= pieces; d->rows &= d->rows - 1)
		d->piece -= pieces;
	return d->rows;
}

/* `bytes` is a constant where it matters. */
DEV_INLINE void scales_store(const struct batch *b, uint32_t first, uint32_t end, struct scales s,
			     uint32_t bytes, uint32_t nth, const uint32_t *scales)
{
	thread_for (j, first, end) {
		UNROLL
		for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
			if (n < s.count)
				scale_store(b->many_scales[j] + n * s.to_step, bytes, scales[u]);
	}
}

/* Long pieces take scales along. Short ones spread few rows widely, and scales have their own. */
DEV_INLINE void move_pieces(const struct batch *b, struct flow f, struct scales s, uint32_t vecs,
			    bool aligned)
{
	uint32_t of_rows = DIV_UP(f.bytes, vecs * WARP_BYTES), scales_from = vecs > 1 ? 0 : of_rows;
	uint32_t pieces = MAX(of_rows, scales_from + DIV_UP(s.count, PIECE_SCALES * WARP));

	ROLLED
	for (struct deal d = deal_begin(b, f.n); deal_next(&d, pieces); d.piece += WARPS) {
		uint32_t i = lowest_bit(d.rows), scales[PIECE_SCALES] = {};
		uint32_t first = i * f.width, end = first + MIN(b->count[i], f.most);
		uint32_t at = (d.piece * vecs * WARP + tid() % WARP) * VEC_BYTES;
		uint32_t nth = (d.piece - scales_from) * PIECE_SCALES * WARP + tid() % WARP;
		uint4 v[PIECE_VECS];

		piece_load(aligned, f.uncached & FROM_CALLER, v, vecs, b->one[i] + at,
			   f.bytes - at);
		UNROLL
		for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
			if (nth < s.count && n < s.count)
				scales[u] = scale_load(b->one_scales[i] + n * s.from_step, s.bytes);
		thread_for (j, first, d.piece < of_rows ? end : first)
			piece_store(aligned, vecs > 1 && f.uncached & TO_CALLER, v, vecs,
				    b->many[j] + at, f.bytes - at);
		if (nth < s.count && s.bytes == 4)
			scales_store(b, first, end, s, 4, nth, scales);
		else if (nth < s.count)
			scales_store(b, first, end, s, s.bytes, nth, scales);
	}
}

DEV_NOINLINE void rows_move(const struct batch *b, struct flow f, struct scales s)
{
	if (!f.aligned)
		move_pieces(b, f, s, 1, false);
	else if (f.n * f.bytes > 2 * COOP_THREADS * VEC_BYTES)
		move_pieces(b, f, s, PIECE_VECS, true);
	else
		move_pieces(b, f, s, 1, true);
}

DEV_INLINE __nv_bfloat162 pair_of(uint32_t bits)
{
	return __nv_bfloat162_raw{(uint16_t)bits, (uint16_t)(bits >> 16)};
}

DEV_INLINE __nv_bfloat162 vec_largest(uint4 v)
{
	return __hmax2(__hmax2(__habs2(pair_of(v.x)), __habs2(pair_of(v.y))),
		       __hmax2(__habs2(pair_of(v.z)), __habs2(pair_of(v.w))));
}

/* The largest magnitude in a block, of which each of eight threads holds 16 values. NaNs lose. */
DEV_INLINE float block_largest(uint4 low, uint4 high)
{
	__nv_bfloat162 pair = __hmax2(vec_largest(low), vec_largest(high));
	float largest = fmaxf(fmaxf(__low2float(pair), __high2float(pair)), 0);

	UNROLL
	for (uint32_t other = 1; other < 8; other *= 2)
		largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, other));
	return largest;
}

/* Four values of a vector, from value i, as E4M3. Below sm_89, CUDA's own goes through doubles. */
DEV_INLINE uint32_t quad_quantise(uint4 v, uint32_t i, float factor)
{
#if __CUDA_ARCH__ >= 890
	return __nv_fp8x4_e4m3(make_float4(vec_value(v, i) * factor, vec_value(v, i + 1) * factor,
					   vec_value(v, i + 2) * factor,
					   vec_value(v, i + 3) * factor))
		.__x;
#else
	uint32_t codes = 0;

	/* __fmul_rn() keeps the product from being fused with the sum that rounds it. */
	UNROLL
	for (uint32_t n = 0; n < 4; n++)
		codes |= e4m3_round(__fmul_rn(vec_value(v, i + n), factor)) << 8 * n;
	return codes;
#endif
}

DEV_INLINE void quantise_pieces(const struct batch *b, struct flow f, uint32_t format,
				uint32_t vecs, bool aligned)
{
	uint32_t pieces = DIV_UP(f.bytes, vecs * WARP_BYTES), blocks = fp8_blocks(f.bytes, format);
	enum access how = aligned ? KEPT : RAGGED;

	ROLLED
	for (struct deal d = deal_begin(b, f.n); deal_next(&d, pieces); d.piece += WARPS) {
		uint32_t i = lowest_bit(d.rows),
			 at = (d.piece * vecs * WARP + tid() % WARP) * VEC_BYTES;
		int32_t left = f.bytes - at;
		const char *from = b->one[i] + 2 * at;
		uint4 low[QUANTISE_VECS], high[QUANTISE_VECS], codes[QUANTISE_VECS];
		float scale[QUANTISE_VECS];

		UNROLL
		for (int32_t u = 0, offset = 0; u < (int32_t)vecs; u++, offset += 2 * WARP_BYTES) {
			low[u] = vec_load(how, from, offset, 2 * left);
			high[u] = vec_load(how, from, offset + VEC_BYTES, 2 * left);
		}
		UNROLL
		for (uint32_t u = 0; u < vecs; u++) {
			struct fp8_scale s = fp8_scale_for(block_largest(low[u], high[u]), format);

			scale[u] = at + u * WARP_BYTES < f.bytes ? s.scale : 0;
			codes[u] = make_uint4(quad_quantise(low[u], 0, s.factor),
					      quad_quantise(low[u], 4, s.factor),
					      quad_quantise(high[u], 0, s.factor),
					      quad_quantise(high[u], 4, s.factor));
		}
		thread_for (j, i * f.width, i * f.width + b->count[i]) {
			char *to = b->many[j] + at, *scales = b->many_scales[j];

			UNROLL
			for (uint32_t u = 0; u < vecs; u++) {
				uint32_t column = at + u * WARP_BYTES;

				vec_store(how, to, u * WARP_BYTES, left, codes[u]);
				if (column % FP8_BLOCK == 0 && column / FP8_BLOCK < blocks)
					fp8_scale_store(scales, column / FP8_BLOCK, scale[u],
							format);
			}
		}
	}
}

DEV_NOINLINE void rows_quantise(const struct batch *b, struct flow f, uint32_t format)
{
	if (!f.aligned)
		quantise_pieces(b, f, format, 1, false);
	else if (f.n * f.bytes > 2 * COOP_THREADS * VEC_BYTES)
		quantise_pieces(b, f, format, QUANTISE_VECS, true);
	else
		quantise_pieces(b, f, format, 1, true);
}

#endif
