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

/* The 16 bytes at `offset`, where `left` remain of the row from `at`. Zeros past its end. */
STEP uint4 vec_load(enum access how, const char *at, int32_t offset, int32_t left)
{
	uint4 v = {};

	if (how == RAGGED)
		return vec_load_ragged(at + offset, MAX(left - offset, 0));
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

/* Short pieces spread few rows widely. */
STEP void move_pieces(const struct batch *b, struct flow f, struct scales s, uint32_t vecs, bool aligned)
{
	uint32_t pieces = MAX(DIV_UP(f.bytes, vecs * WARP_BYTES), DIV_UP(s.count, PIECE_SCALES * WARP));

	ROLLED
	for (struct deal d = deal_begin(b, f.n); deal_next(&d, pieces); d.piece += WARPS) {
		uint32_t i = lowest_bit(d.rows), scales[PIECE_SCALES];
		uint32_t at = (d.piece * vecs * WARP + lane() % WARP) * VEC_BYTES;
		uint32_t nth = d.piece * PIECE_SCALES * WARP + lane() % WARP;
		uint4 v[MOVE_VECS];

		piece_load(aligned, f.uncached & FROM_CALLER, v, vecs, b->one[i] + at, f.bytes - at);
		UNROLL
		for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
			scales[u] = n < s.count ? scale_load(b->one_scales[i] + n * s.from_step, s.bytes) : 0;
		each_in (j, i * f.width, i * f.width + MIN(b->count[i], f.most)) {
			char *to_scales = b->many_scales[j];

			piece_store(aligned, f.uncached & TO_CALLER, v, vecs, b->many[j] + at, f.bytes - at);
			UNROLL
			for (uint32_t u = 0, n = nth; u < PIECE_SCALES; u++, n += WARP)
				if (n < s.count)
					scale_store(to_scales + n * s.to_step, s.bytes, scales[u]);
		}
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
STEP void vec_add(float *sum, uint4 v, float weight)
{
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		sum[i] = __fadd_rn(sum[i], __fmul_rn(weight, vec_value(v, i)));
}

/* A warp's piece of a sum: the batch's terms from `first`, and this lane's place in their rows. */
struct piece {
	uint32_t first, count, at;
	int32_t left;
};

/* Loads `vecs` vectors of each of `terms` terms, as far as there are any. */
STEP void terms_load(const struct batch *b, struct piece p, uint4 *v, uint32_t vecs, uint32_t terms,
		     bool aligned)
{
	UNROLL
	for (uint32_t t = 0; t < terms; t++)
		piece_load(aligned, true, v + t * vecs, vecs, b->many[p.first + t] + p.at,
			   t < p.count ? p.left : 0);
}

/* Adds a run of terms to `vecs` vectors a lane, with all in flight at once. */
STEP void terms_add(const struct batch *b, struct piece p, float sum[][8], uint32_t vecs,
		    uint32_t terms, bool aligned)
{
	uint4 v[SUM_LOADS];

	terms_load(b, p, v, vecs, terms, aligned);
	UNROLL
	for (uint32_t t = 0; t < terms && t < p.count; t++) {
		UNROLL
		for (uint32_t u = 0; u < vecs; u++)
			vec_add(sum[u], v[t * vecs + u], b->weight[p.first + t]);
	}
}

/* These leave a piece's sum in v. This is for one or two terms, not weighted. */
STEP void sum_plain(const struct batch *b, struct piece p, uint4 *v, uint32_t vecs, uint32_t terms)
{
	p.count = terms;
	terms_load(b, p, v, vecs, terms, true);
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = terms > 1 ? vec_add_bf16(vec_add_bf16(v[u], {}), v[vecs + u]) : vec_add_bf16(v[u], {});
}

/* Four terms at most, all inner or none. */
STEP void sum_few(const struct batch *b, struct piece p, uint4 *v, bool inner)
{
	float sum[4][8] = {};

	terms_add(b, p, sum, 4, 4, true);
	UNROLL
	for (uint32_t u = 0; u < 4; u++)
		v[u] = inner ? vec_add_bf16(vec_round(sum[u]), {}) : vec_round(sum[u]);
}

/* Any terms, in three runs: before the inner ones, those, and the rest. */
STEP void sum_many(const struct batch *b, struct piece p, uint4 *v, uint32_t inner, uint32_t inners,
		   uint32_t vecs, uint32_t terms, bool aligned)
{
	uint32_t last = p.first + p.count, outer = inner + inners;
	float sum[2][8] = {}, kept[2][8] = {};

	ROLLED
	for (; p.first < last; p.first += p.count) {
		bool nested = p.first - inner < inners;

		p.count = MIN((nested ? outer : (p.first < inner && inners ? inner : last)) - p.first, terms);
		terms_add(b, p, sum, vecs, terms, aligned);
		if (!inners || (p.first + p.count != inner && p.first + p.count != outer))
			continue;
		UNROLL
		for (uint32_t u = 0; u < vecs; u++) {
			uint4 rounded = vec_round(sum[u]);

			UNROLL
			for (uint32_t j = 0; j < 8; j++) {
				float next = nested ? kept[u][j] + vec_value(rounded, j) : 0;

				kept[u][j] = sum[u][j];
				sum[u][j] = next;
			}
		}
	}
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = vec_round(sum[u]);
}

/* Sums the pieces of row i from the nth, and counts on into the next row, whose pieces may differ. */
STEP uint32_t sum_pieces(const struct batch *b, struct flow f, uint32_t i, uint32_t nth, uint32_t vecs)
{
	uint32_t pieces = DIV_UP(f.bytes, vecs * WARP_BYTES);

	ROLLED
	for (; nth < pieces; nth += WARPS) {
		uint32_t at = (nth * vecs * WARP + lane() % WARP) * VEC_BYTES;
		struct piece p = {i * f.width, b->count[i], at, (int32_t)(f.bytes - at)};
		uint4 v[MOVE_VECS];

		if (vecs > 4)
			sum_plain(b, p, v, vecs, MOVE_VECS / vecs);
		else if (vecs == 4)
			sum_few(b, p, v, b->inner_count[i]);
		else
			sum_many(b, p, v, p.first + b->inner_first[i], b->inner_count[i], vecs,
				 vecs > 1 ? SUM_LOADS / vecs : 1, vecs > 1);
		piece_store(vecs > 1, f.uncached & TO_CALLER, v, vecs, b->one[i] + at, p.left);
	}
	return nth - pieces;
}

RARE void rows_sum(const struct batch *b, struct flow f)
{
	uint32_t nth = lane() / WARP;

	each_in (i, 0, f.n) {
		uint32_t count = b->count[i], inners = b->inner_count[i];

		if (!b->one[i])
			continue;
		if (!f.aligned)
			nth = sum_pieces(b, f, i, nth, 1);
		else if (count == 1 && !inners)
			nth = sum_pieces(b, f, i, nth, MOVE_VECS);
		else if (count == 2 && !inners)
			nth = sum_pieces(b, f, i, nth, MOVE_VECS / 2);
		else if (count <= 4 && (!inners || inners == count))
			nth = sum_pieces(b, f, i, nth, 4);
		else
			nth = sum_pieces(b, f, i, nth, 2);
	}
}

#endif
