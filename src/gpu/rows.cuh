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
	PIECE_SCALES = 2, /* of a lane */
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

/* A constant at each use. Rows that pass through leave the cache to those that are read again. */
enum access {
	RAGGED,
	KEPT,
	PASSING,
};

#define VEC_ACCESS(instruction, v, at, inside) \
	asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " instruction "; }" \
		     : "+r"((v).x), "+r"((v).y), "+r"((v).z), "+r"((v).w) \
		     : "l"(at), "r"((uint32_t)(inside)))

/* The 16 bytes at `offset`, where `left` remain of the row from `at`. Past its end, `v`. */
STEP uint4 vec_load(enum access how, const char *at, int32_t offset, int32_t left, uint4 v = {})
{
	if (how == RAGGED)
		return offset < left ? vec_load_ragged(at + offset, left - offset) : v;
	if (how == KEPT)
		VEC_ACCESS("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]", v, at + offset, offset < left);
	else
		VEC_ACCESS("ld.global." LD_PASS ".v4.u32 {%0, %1, %2, %3}, [%4]", v, at + offset, offset < left);
	return v;
}

STEP void vec_store(enum access how, char *at, int32_t offset, int32_t left, uint4 v)
{
	if (how == RAGGED)
		vec_store_ragged(at + offset, MAX(left - offset, 0), v);
	else if (how == KEPT)
		VEC_ACCESS("st.global.v4.u32 [%4], {%0, %1, %2, %3}", v, at + offset, offset < left);
	else
		VEC_ACCESS("st.global.cs.v4.u32 [%4], {%0, %1, %2, %3}", v, at + offset, offset < left);
}

/* A lane's share of a piece is `vecs` vectors, WARP_BYTES apart. `vecs` is a constant too. */
STEP void piece_load(bool aligned, bool passing, uint4 *v, uint32_t vecs, const char *at, int32_t left)
{
	if (aligned && passing) {
		UNROLL
		for (uint32_t u = 0; u < vecs; u++)
			v[u] = vec_load(PASSING, at, u * WARP_BYTES, left);
		return;
	}
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = vec_load(aligned ? KEPT : RAGGED, at, u * WARP_BYTES, left);
}

STEP void piece_store(bool aligned, bool passing, const uint4 *v, uint32_t vecs, char *at, int32_t left)
{
	if (aligned && passing) {
		UNROLL
		for (uint32_t u = 0; u < vecs; u++)
			vec_store(PASSING, at, u * WARP_BYTES, left, v[u]);
		return;
	}
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		vec_store(aligned ? KEPT : RAGGED, at, u * WARP_BYTES, left, v[u]);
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
	enum access how = ((uintptr_t)at | bytes) % VEC_BYTES ? RAGGED : KEPT;

	ROLLED
	for (uint32_t offset = lane() * VEC_BYTES; offset < bytes; offset += LANES * VEC_BYTES)
		vec_store(how, at, offset, bytes, make_uint4(0, 0, 0, 0));
}

/* Deals the pieces of the rows that have partners to the warps, in turn. */
struct deal {
	uint32_t rows, piece;
};

STEP struct deal deal_begin(const struct batch *b, uint32_t n)
{
	return {__ballot_sync(~0U, lane() % WARP < n && b->count[lane() % WARP]), lane() / WARP};
}

/* Finds the row of the warp's next piece, as the lowest of `rows`. False if there is none. */
STEP bool deal_next(struct deal *d, uint32_t pieces)
{
	ROLLED
	for (; d->rows && d->piece >= pieces; d->rows &= d->rows - 1)
		d->piece -= pieces;
	return d->rows;
}

/* `bytes` is a constant where it matters. */
STEP void scales_store(const struct batch *b, uint32_t first, uint32_t end, struct scales s,
		       uint32_t bytes, uint32_t nth, const uint32_t *scales)
{
	each_in (j, first, end) {
		UNROLL
		for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
			if (n < s.count)
				scale_store(b->many_scales[j] + n * s.to_step, bytes, scales[u]);
	}
}

/* Long pieces take scales along. Short ones spread few rows widely, and scales have their own. */
STEP void move_pieces(const struct batch *b, struct flow f, struct scales s, uint32_t vecs, bool aligned)
{
	uint32_t of_rows = DIV_UP(f.bytes, vecs * WARP_BYTES), scales_from = vecs > 1 ? 0 : of_rows;
	uint32_t pieces = MAX(of_rows, scales_from + DIV_UP(s.count, PIECE_SCALES * WARP));

	ROLLED
	for (struct deal d = deal_begin(b, f.n); deal_next(&d, pieces); d.piece += WARPS) {
		uint32_t i = lowest_bit(d.rows), scales[PIECE_SCALES] = {};
		uint32_t first = i * f.width, end = first + MIN(b->count[i], f.most);
		uint32_t at = (d.piece * vecs * WARP + lane() % WARP) * VEC_BYTES;
		uint32_t nth = (d.piece - scales_from) * PIECE_SCALES * WARP + lane() % WARP;
		uint4 v[MOVE_VECS];

		piece_load(aligned, f.uncached & FROM_CALLER, v, vecs, b->one[i] + at, f.bytes - at);
		UNROLL
		for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
			if (nth < s.count && n < s.count)
				scales[u] = scale_load(b->one_scales[i] + n * s.from_step, s.bytes);
		each_in (j, first, d.piece < of_rows ? end : first)
			piece_store(aligned, vecs > 1 && f.uncached & TO_CALLER, v, vecs, b->many[j] + at, f.bytes - at);
		if (nth < s.count && s.bytes == 4)
			scales_store(b, first, end, s, 4, nth, scales);
		else if (nth < s.count)
			scales_store(b, first, end, s, s.bytes, nth, scales);
	}
}

RARE void rows_move(const struct batch *b, struct flow f, struct scales s)
{
	if (!f.aligned)
		move_pieces(b, f, s, 1, false);
	else if (f.n * f.bytes > 2 * LANES * VEC_BYTES)
		move_pieces(b, f, s, MOVE_VECS, true);
	else
		move_pieces(b, f, s, 1, true);
}

STEP __nv_bfloat162 pair_of(uint32_t bits)
{
	return __nv_bfloat162_raw{(uint16_t)bits, (uint16_t)(bits >> 16)};
}

STEP __nv_bfloat162 vec_largest(uint4 v)
{
	return __hmax2(__hmax2(__habs2(pair_of(v.x)), __habs2(pair_of(v.y))),
		       __hmax2(__habs2(pair_of(v.z)), __habs2(pair_of(v.w))));
}

/* The largest magnitude in a block, of which each of eight lanes holds 16 values. NaNs lose. */
STEP float block_largest(uint4 low, uint4 high)
{
	__nv_bfloat162 pair = __hmax2(vec_largest(low), vec_largest(high));
	float largest = fmaxf(fmaxf(__low2float(pair), __high2float(pair)), 0);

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

STEP void quantise_pieces(const struct batch *b, struct flow f, uint32_t format, uint32_t vecs,
			  bool aligned)
{
	uint32_t pieces = DIV_UP(f.bytes, vecs * WARP_BYTES), blocks = fp8_blocks(f.bytes, format);
	enum access how = aligned ? KEPT : RAGGED;

	ROLLED
	for (struct deal d = deal_begin(b, f.n); deal_next(&d, pieces); d.piece += WARPS) {
		uint32_t i = lowest_bit(d.rows), at = (d.piece * vecs * WARP + lane() % WARP) * VEC_BYTES;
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
		each_in (j, i * f.width, i * f.width + b->count[i]) {
			char *to = b->many[j] + at, *scales = b->many_scales[j];

			UNROLL
			for (uint32_t u = 0; u < vecs; u++) {
				uint32_t column = at + u * WARP_BYTES;

				vec_store(how, to, u * WARP_BYTES, left, codes[u]);
				if (column % FP8_BLOCK == 0 && column / FP8_BLOCK < blocks)
					fp8_scale_store(scales, column / FP8_BLOCK, scale[u], format);
			}
		}
	}
}

RARE void rows_quantise(const struct batch *b, struct flow f, uint32_t format)
{
	if (!f.aligned)
		quantise_pieces(b, f, format, 1, false);
	else if (f.n * f.bytes > 2 * LANES * VEC_BYTES)
		quantise_pieces(b, f, format, QUANTISE_VECS, true);
	else
		quantise_pieces(b, f, format, 1, true);
}

/* Two BF16 add up to what their FP32 sum rounds to. Adding 0 does what starting from 0 does. */
STEP uint4 vec_add_bf16(uint4 a, uint4 b)
{
	uint32_t sum[] = {a.x, a.y, a.z, a.w}, other[] = {b.x, b.y, b.z, b.w};

	UNROLL
	for (uint32_t i = 0; i < 4; i++)
		asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(sum[i]) : "r"(0x3f803f80), "r"(other[i]));
	return make_uint4(sum[0], sum[1], sum[2], sum[3]);
}

/* The product is rounded before the sum, as on a CPU. */
STEP void vec_add(float *sum, uint4 v, bool weighted, float weight)
{
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		sum[i] = __fadd_rn(sum[i], weighted ? __fmul_rn(weight, vec_value(v, i)) : vec_value(v, i));
}

/* A run of the batch's terms, and a lane's place in their rows. `inners` from `inner` count as one. */
struct run {
	uint32_t first, count, inner, inners, at;
	int32_t left;
};

/* One or two terms, not weighted. */
STEP void sum_plain(const struct batch *b, struct run r, uint4 *v, uint32_t vecs, uint32_t terms)
{
	UNROLL
	for (uint32_t t = 0; t < terms; t++)
		piece_load(true, true, v + t * vecs, vecs, b->many[r.first + t] + r.at, r.left);
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = terms > 1 ? vec_add_bf16(vec_add_bf16(v[u], {}), v[vecs + u]) : vec_add_bf16(v[u], {});
}

/*
 * Adds up a run into `out`, which comes with the sum of any inner terms. All but `r` are constants.
 * `terms` are in flight at once, and long pieces have no more. Starting from -0 costs nothing.
 */
STEP void sum_run(const struct batch *b, struct run r, uint4 *out, uint32_t vecs, uint32_t terms,
		  bool weighted)
{
	float sum[MOVE_VECS / 2][8];
	uint32_t done = 0;

	UNROLL
	for (uint32_t u = 0; u < 8 * vecs; u++)
		sum[u / 8][u % 8] = -0.0F;
	ROLLED
	do {
		uint4 v[SUM_LOADS];

		UNROLL
		for (uint32_t t = 0, n = done; t < terms; t++, n++) {
			const char *from = b->many[r.first + n + (n > r.inner ? r.inners - 1 : 0)] + r.at;
			int32_t left = n < r.count && n != r.inner ? r.left : 0;

			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				v[t * vecs + u] = vec_load(vecs > 1 ? PASSING : RAGGED, from, u * WARP_BYTES, left, out[u]);
		}
		UNROLL
		for (uint32_t t = 0; t < terms && (!t || done + t < r.count); t++) {
			UNROLL
			for (uint32_t u = 0; u < vecs; u++)
				vec_add(sum[u], v[t * vecs + u], weighted, b->weight[r.first + done + t]);
		}
	} while (vecs <= 2 && (done += terms) < r.count);
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		out[u] = vec_add_bf16(vec_round(sum[u]), {});
}

/* Sums the pieces of row i from the nth, and counts on into the next row, whose pieces may differ. */
STEP uint32_t sum_pieces(const struct batch *b, struct flow f, uint32_t i, uint32_t nth, uint32_t vecs, bool plain)
{
	uint32_t pieces = DIV_UP(f.bytes, vecs * WARP_BYTES), terms = vecs > 1 ? SUM_LOADS / vecs : 1;

	ROLLED
	for (; nth < pieces; nth += WARPS) {
		uint32_t at = (nth * vecs * WARP + lane() % WARP) * VEC_BYTES, count = b->count[i];
		uint32_t inners = b->inner_count[i], inner = b->inner_first[i], first = i * f.width;
		int32_t left = f.bytes - at;
		uint4 v[MOVE_VECS] = {};

		if (plain)
			sum_plain(b, {first, count, 0, 0, at, left}, v, vecs, terms);
		if (!plain && inners)
			sum_run(b, {first + inner, inners, UINT32_MAX, 0, at, left}, v, vecs, terms, true);
		if (!plain && inners < count)
			sum_run(b, {first, count - inners + !!inners, inners ? inner : UINT32_MAX, inners, at, left}, v, vecs, terms, false);
		piece_store(vecs > 1, f.uncached & TO_CALLER, v, vecs, b->one[i] + at, left);
	}
	return nth - pieces;
}

/* The fewer terms a row has, the longer its pieces are, so that as many loads are in flight. */
RARE void rows_sum(const struct batch *b, struct flow f)
{
	uint32_t nth = lane() / WARP;

	each_in (i, 0, f.n) {
		uint32_t count = b->count[i], inners = b->inner_count[i];
		uint32_t terms = MAX(inners, count - inners + !!inners);

		if (!b->one[i])
			continue;
		if (!f.aligned)
			nth = sum_pieces(b, f, i, nth, 1, false);
		else if (count == 1 && !inners)
			nth = sum_pieces(b, f, i, nth, MOVE_VECS, true);
		else if (count == 2 && !inners)
			nth = sum_pieces(b, f, i, nth, MOVE_VECS / 2, true);
		else if (terms <= 2)
			nth = sum_pieces(b, f, i, nth, MOVE_VECS / 2, false);
		else if (terms <= 4)
			nth = sum_pieces(b, f, i, nth, 4, false);
		else
			nth = sum_pieces(b, f, i, nth, 2, false);
	}
}

#endif
