/* SPDX-License-Identifier: MIT */
/*
 * The row operations of steps/batch.h on a GPU. A warp takes a piece of a row at a time, and issues
 * all of its loads before it uses one: pulling over NVLink needs some 75 KB in flight on an SM.
 */
#ifndef FERRY_GPU_ROWS_CUH
#define FERRY_GPU_ROWS_CUH

#include "gpu/lanes.cuh"
#include "steps/batch.h"
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#define WARPS (LANES / WARP)

enum {
	WARP = 32,
	MOVE_VECS = 14,
	QUANTISE_VECS = 4,
	SUM_LOADS = 16,
	VEC_BYTES = 16,
	WARP_BYTES = WARP * VEC_BYTES,
};

RARE uint4 vec_load_ragged(const char *at, uint32_t bytes)
{
	uint64_t low = 0, high = 0;

	each_in (i, 0, MIN(bytes, (uint32_t)VEC_BYTES))
		(i < 8 ? low : high) |= (uint64_t)(uint8_t)at[i] << i % 8 * 8;
	return make_uint4(low, low >> 32, high, high >> 32);
}

RARE void vec_store_ragged(char *at, uint32_t bytes, uint4 v)
{
	uint64_t low = v.x | (uint64_t)v.y << 32, high = v.z | (uint64_t)v.w << 32;

	each_in (i, 0, MIN(bytes, (uint32_t)VEC_BYTES))
		at[i] = (char)((i < 8 ? low : high) >> i % 8 * 8);
}

/* The 16 bytes at `offset` in a row of `bytes`; zeros past its end. */
STEP uint4 vec_load(const char *row, uint32_t offset, uint32_t bytes, bool aligned)
{
	if (offset >= bytes)
		return make_uint4(0, 0, 0, 0);
	return aligned ? __ldcg((const uint4 *)(row + offset))
		       : vec_load_ragged(row + offset, bytes - offset);
}

STEP void vec_store(char *row, uint32_t offset, uint32_t bytes, bool aligned, uint4 v)
{
	if (offset < bytes && aligned)
		__stcg((uint4 *)(row + offset), v);
	else if (offset < bytes)
		vec_store_ragged(row + offset, bytes - offset, v);
}

/* Value i of the eight BF16 in a vector. */
STEP float vec_value(uint4 v, uint32_t i)
{
	uint32_t pair = i < 4 ? (i < 2 ? v.x : v.y) : (i < 6 ? v.z : v.w);

	return float_of(i % 2 ? pair & 0xffff0000 : pair << 16);
}

STEP uint32_t pair_round(float low, float high)
{
	__nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);

	return pair.x | (uint32_t)pair.y << 16;
}

STEP uint4 vec_round(const float *f)
{
	return make_uint4(pair_round(f[0], f[1]), pair_round(f[2], f[3]), pair_round(f[4], f[5]),
			  pair_round(f[6], f[7]));
}

STEP void rows_clear(char *at, uint32_t bytes)
{
	bool aligned = ((uintptr_t)at | bytes) % VEC_BYTES == 0;

	ROLLED
	for (uint32_t offset = lane() * VEC_BYTES; offset < bytes; offset += LANES * VEC_BYTES)
		vec_store(at, offset, bytes, aligned, make_uint4(0, 0, 0, 0));
}

/* `vecs` is a constant at each call, here and below. Short pieces spread few rows widely. */
STEP void move_pieces(const struct batch *b, uint32_t n, uint32_t bytes, uint32_t vecs,
		      bool aligned)
{
	uint32_t pieces = DIV_UP(bytes, vecs * WARP_BYTES);

	ROLLED
	for (uint32_t p = lane() / WARP; p < n * pieces; p += WARPS) {
		uint32_t i = p / pieces, count = b->count[i];
		uint32_t at = p % pieces * vecs * WARP_BYTES + lane() % WARP * VEC_BYTES;
		const char *from = b->one[i];
		uint4 v[MOVE_VECS];

		if (!count)
			continue;
		UNROLL
		for (uint32_t u = 0; u < vecs; u++)
			v[u] = vec_load(from, at + u * WARP_BYTES, bytes, aligned);
		each_in (j, 0, count) {
			char *to = b->many[i * b->width + j];

			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				vec_store(to, at + u * WARP_BYTES, bytes, aligned, v[u]);
		}
	}
}

RARE void rows_move(const struct batch *b, uint32_t n, uint32_t bytes, bool aligned)
{
	if (aligned && n * bytes > 2 * LANES * VEC_BYTES)
		move_pieces(b, n, bytes, MOVE_VECS, true);
	else
		move_pieces(b, n, bytes, 1, aligned);
}

/* The largest magnitude in a block, of which each of eight lanes holds 16 values. NaNs lose. */
STEP float block_largest(uint4 low, uint4 high)
{
	float largest = 0;

	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		largest =
			fmaxf(largest, fmaxf(fabsf(vec_value(low, i)), fabsf(vec_value(high, i))));
	UNROLL
	for (uint32_t other = 1; other < 8; other *= 2)
		largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, other));
	return largest;
}

/* Four values of a vector, from value i, as E4M3. */
STEP uint32_t quad_quantise(uint4 v, uint32_t i, float factor)
{
	return __nv_fp8x4_e4m3(make_float4(vec_value(v, i) * factor, vec_value(v, i + 1) * factor,
					   vec_value(v, i + 2) * factor,
					   vec_value(v, i + 3) * factor))
		.__x;
}

STEP void quantise_pieces(const struct batch *b, uint32_t n, uint32_t hidden, uint32_t format,
			  uint32_t vecs, bool aligned)
{
	uint32_t pieces = DIV_UP(hidden, vecs * WARP_BYTES), blocks = fp8_blocks(hidden, format);

	ROLLED
	for (uint32_t p = lane() / WARP; p < n * pieces; p += WARPS) {
		uint32_t i = p / pieces, count = b->count[i];
		uint32_t at = p % pieces * vecs * WARP_BYTES + lane() % WARP * VEC_BYTES;
		uint4 low[QUANTISE_VECS], high[QUANTISE_VECS], codes[QUANTISE_VECS];
		float scale[QUANTISE_VECS];

		if (!count)
			continue;
		UNROLL
		for (uint32_t u = 0; u < vecs; u++) {
			uint32_t from = 2 * (at + u * WARP_BYTES);

			low[u] = vec_load(b->one[i], from, 2 * hidden, aligned);
			high[u] = vec_load(b->one[i], from + VEC_BYTES, 2 * hidden, aligned);
		}
		UNROLL
		for (uint32_t u = 0; u < vecs; u++) {
			struct fp8_scale s = fp8_scale_for(block_largest(low[u], high[u]), format);

			scale[u] = at + u * WARP_BYTES < hidden ? s.scale : 0;
			codes[u] = make_uint4(quad_quantise(low[u], 0, s.factor),
					      quad_quantise(low[u], 4, s.factor),
					      quad_quantise(high[u], 0, s.factor),
					      quad_quantise(high[u], 4, s.factor));
		}
		each_in (j, i * b->width, i * b->width + count) {
			char *to = b->many[j], *scales = b->many_scales[j];

			UNROLL
			for (uint32_t u = 0; u < vecs; u++) {
				uint32_t column = at + u * WARP_BYTES;

				vec_store(to, column, hidden, aligned, codes[u]);
				if (column % FP8_BLOCK == 0 && column / FP8_BLOCK < blocks)
					fp8_scale_store(scales, column / FP8_BLOCK, scale[u],
							format);
			}
		}
	}
}

RARE void rows_quantise(const struct batch *b, uint32_t n, uint32_t hidden, uint32_t format,
			bool aligned)
{
	if (aligned && n * hidden > 2 * LANES * VEC_BYTES)
		quantise_pieces(b, n, hidden, format, QUANTISE_VECS, true);
	else
		quantise_pieces(b, n, hidden, format, 1, aligned);
}

/* The product is rounded before the sum, as on a CPU. */
STEP void vec_add(float *sum, uint4 v, float weight)
{
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		sum[i] = __fadd_rn(sum[i], __fmul_rn(weight, vec_value(v, i)));
}

/* Adds terms first..end to `vecs` vectors a lane, from `at`, with `terms` of them in flight. */
STEP void terms_add(const struct batch *b, uint32_t first, uint32_t end, float sum[][8],
		    uint32_t at, uint32_t bytes, uint32_t vecs, uint32_t terms, bool aligned)
{
	ROLLED
	for (; first < end; first += terms) {
		uint4 v[SUM_LOADS];

		UNROLL
		for (uint32_t t = 0; t < terms; t++) {
			const char *from = b->many[MIN(first + t, end - 1)];

			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				v[t * vecs + u] = vec_load(from, at + u * WARP_BYTES,
							   first + t < end ? bytes : 0, aligned);
		}
		UNROLL
		for (uint32_t t = 0; t < terms && first + t < end; t++) {
			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				vec_add(sum[u], v[t * vecs + u], b->weight[first + t]);
		}
	}
}

/* Sums a piece of row i in three runs of terms: before the inner ones, those, and the rest. */
STEP void sum_piece(const struct batch *b, uint32_t i, uint32_t at, uint32_t bytes, uint32_t vecs,
		    uint32_t terms, bool aligned)
{
	uint32_t first = i * b->width, last = first + b->count[i];
	uint32_t inner = first + b->inner_first[i], outer = inner + b->inner_count[i];
	float sum[2][8] = {}, kept[2][8];

	if (inner == outer)
		inner = outer = last;
	ROLLED
	while (first < last) {
		bool nested = first == inner;
		uint32_t end = first < inner ? inner : (nested ? outer : last);

		UNROLL
		for (uint32_t u = 0; u < 8 * vecs; u++) {
			kept[u / 8][u % 8] = sum[u / 8][u % 8];
			sum[u / 8][u % 8] = nested ? 0 : sum[u / 8][u % 8];
		}
		terms_add(b, first, end, sum, at, bytes, vecs, terms, aligned);
		UNROLL
		for (uint32_t u = 0; nested && u < vecs; u++) {
			uint4 rounded = vec_round(sum[u]);

			UNROLL
			for (uint32_t j = 0; j < 8; j++)
				sum[u][j] = kept[u][j] + vec_value(rounded, j);
		}
		first = end;
	}
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		vec_store(b->one[i], at + u * WARP_BYTES, bytes, aligned, vec_round(sum[u]));
}

/*
 * The same for a row of `terms` terms at most, none inner. They are all in flight at once, so one
 * vector's sums at a time need registers, and a piece can be long.
 */
STEP void sum_short_piece(const struct batch *b, uint32_t i, uint32_t at, uint32_t bytes,
			  uint32_t vecs, uint32_t terms)
{
	uint32_t first = i * b->width, count = b->count[i];
	uint4 v[SUM_LOADS];

	UNROLL
	for (uint32_t t = 0; t < terms; t++) {
		const char *from = b->many[first + t];

		UNROLL
		for (uint32_t u = 0; u < vecs; u++)
			v[t * vecs + u] =
				vec_load(from, at + u * WARP_BYTES, t < count ? bytes : 0, true);
	}
	UNROLL
	for (uint32_t u = 0; u < vecs; u++) {
		float total[8] = {};

		UNROLL
		for (uint32_t t = 0; t < terms; t++)
			vec_add(total, v[t * vecs + u], 1);
		vec_store(b->one[i], at + u * WARP_BYTES, bytes, true, vec_round(total));
	}
}

RARE void rows_sum(const struct batch *b, uint32_t n, uint32_t bytes, bool aligned)
{
	uint32_t offset = lane() % WARP * VEC_BYTES, p = lane() / WARP;

	/* Pieces are dealt to the warps in turn, through all rows, though their lengths differ. */
	each_in (i, 0, n) {
		uint32_t count = b->count[i], pieces;
		bool few = aligned && count <= 4 && !b->inner_count[i];
		uint32_t vecs = few ? (count <= 1 ? 14 : (count == 2 ? 7 : 4)) : (aligned ? 2 : 1);

		ROLLED
		for (pieces = b->one[i] ? DIV_UP(bytes, vecs * WARP_BYTES) : 0; p < pieces;
		     p += WARPS) {
			uint32_t at = p * vecs * WARP_BYTES + offset;

			if (vecs == 14)
				sum_short_piece(b, i, at, bytes, 14, 1);
			else if (vecs == 7)
				sum_short_piece(b, i, at, bytes, 7, 2);
			else if (vecs == 4)
				sum_short_piece(b, i, at, bytes, 4, 4);
			else if (aligned)
				sum_piece(b, i, at, bytes, 2, SUM_LOADS / 2, true);
			else
				sum_piece(b, i, at, bytes, 1, 1, false);
		}
		p -= pieces;
	}
}

#endif
