/* SPDX-License-Identifier: MIT */
/* The row operations of kernel/rows.h that copy or quantise, on a GPU. */
#ifndef FERRY_KERNEL_ARCH_CUDA_MOVE_CUH
#define FERRY_KERNEL_ARCH_CUDA_MOVE_CUH

#include "kernel/arch/cuda_floats.cuh"
#include "kernel/arch/cuda_pieces.cuh"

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

/* How a row is cut. Each use has constants, or its pieces would spill. */
struct cut {
	uint32_t vecs; /* that a thread writes */
	bool quantises, ragged;
	bool whole; /* no piece is short, so no access needs a test */
};

/* A thread's share of a piece. A quantised one has a scale for each eight threads and vector. */
struct piece {
	uint4 v[PIECE_VECS];
	uint32_t scales[PIECE_SCALES];
	uint32_t at;	      /* in the row */
	uint32_t first_scale; /* the others follow LANES apart */
};

DEV_INLINE uint32_t pieces_of(struct cut cut, struct flow f)
{
	const uint32_t of_row = DIV_UP(f.bytes, cut.vecs * WARP_BYTES);

	return cut.quantises ? of_row : MAX(of_row, DIV_UP(f.scale_count, PIECE_SCALES * LANES));
}

DEV_INLINE void piece_place(struct cut cut, struct piece *p, uint32_t nth)
{
	p->at = piece_at(nth, cut.vecs);
	p->first_scale = cut.quantises ? (p->at + lane() % cut.vecs * WARP_BYTES) / FP8_BLOCK
				       : nth * PIECE_SCALES * LANES + lane();
}

DEV_INLINE int32_t bytes_left(struct cut cut, const struct piece *p, struct flow f)
{
	return cut.whole ? INT32_MAX : f.bytes - p->at;
}

DEV_INLINE enum access access_of(struct cut cut)
{
	return cut.ragged ? RAGGED : KEPT;
}

/* ---- Copying ---- */

DEV_INLINE void copy_read(struct cut cut, struct piece *p, struct flow f, struct row_ref from,
			  uint32_t nth)
{
	piece_place(cut, p, nth);
	if (cut.vecs > SHORT_VECS && f.uncached & FROM_CALLER)
		vecs_load(PASSING, p->v, cut.vecs, from.row + p->at, bytes_left(cut, p, f));
	else
		vecs_load(access_of(cut), p->v, cut.vecs, from.row + p->at, bytes_left(cut, p, f));
	UNROLL
	for (uint32_t u = 0, n = p->first_scale; u < PIECE_SCALES; u++, n += LANES)
		p->scales[u] = n < f.scale_count ? scale_load(from.scales + n * from.scale_step,
							      f.scale_bytes)
						 : 0;
}

/* A short piece's stores are too few to hide the look at each copy, so it takes several at once. */
DEV_INLINE void copies_store(struct cut cut, const struct piece *p, struct flow f,
			     const struct row_ref *to, uint32_t copies)
{
	const uint32_t at_once = cut.vecs == SHORT_VECS ? 4 : 1;

	ROLLED
	for (uint32_t first = 0; first < copies; first += at_once) {
		UNROLL
		for (uint32_t n = first; n < first + at_once; n++)
			vecs_store(access_of(cut), p->v, cut.vecs, to[n].row + p->at,
				   n < copies ? f.bytes - p->at : 0);
	}
}

/* `bytes` is a constant where it matters. */
DEV_INLINE void scales_store(const struct piece *p, struct flow f, uint32_t bytes,
			     struct row_ref copy)
{
	UNROLL
	for (uint32_t u = 0, n = p->first_scale; u < PIECE_SCALES; u++, n += LANES)
		if (n < f.scale_count)
			scale_store(copy.scales + n * copy.scale_step, bytes, p->scales[u]);
}

DEV_INLINE void scales_copy(const struct piece *p, struct flow f, struct row_ref copy)
{
	if (RARELY(f.scale_bytes != 4))
		scales_store(p, f, f.scale_bytes, copy);
	else
		scales_store(p, f, 4, copy);
}

DEV_INLINE void short_copy_write(struct cut cut, const struct piece *p, struct flow f,
				 const struct row_ref *to, uint32_t copies)
{
	copies_store(cut, p, f, to, copies);
	thread_for (n, 0, p->first_scale < f.scale_count ? copies : 0)
		scales_copy(p, f, to[n]);
}

/* The first copy, which is mostly the only one, is looked up while the piece is on its way. */
DEV_INLINE void long_copy_write(struct cut cut, const struct piece *p, struct flow f,
				const struct row_ref *to, uint32_t copies)
{
	struct row_ref copy = to[0];

	ROLLED
	for (uint32_t n = 0; n < copies; copy = to[n]) {
		if (f.uncached & TO_CALLER)
			vecs_store(PASSING, p->v, PIECE_VECS, copy.row + p->at,
				   bytes_left(cut, p, f));
		else
			vecs_store(KEPT, p->v, PIECE_VECS, copy.row + p->at, bytes_left(cut, p, f));
		scales_copy(p, f, copy);
		if (++n == copies)
			break;
	}
}

/* ---- Quantising ---- */

DEV_INLINE __nv_bfloat162 pair_of(uint32_t bits)
{
	return __nv_bfloat162_raw{(uint16_t)bits, (uint16_t)(bits >> 16)};
}

DEV_INLINE __nv_bfloat162 vec_largest(uint4 v)
{
	return __hmax2(__hmax2(__habs2(pair_of(v.x)), __habs2(pair_of(v.y))),
		       __hmax2(__habs2(pair_of(v.z)), __habs2(pair_of(v.w))));
}

/* The largest magnitude of a thread's 16 values. NaNs lose. */
DEV_INLINE float vecs_largest(uint4 low, uint4 high)
{
	__nv_bfloat162 pair = __hmax2(vec_largest(low), vec_largest(high));

	return fmaxf(fmaxf(__low2float(pair), __high2float(pair)), 0);
}

/* Four values of a vector, from value i. */
DEV_INLINE float4 vec_quad(uint4 v, uint32_t i)
{
	return make_float4(vec_value(v, i), vec_value(v, i + 1), vec_value(v, i + 2),
			   vec_value(v, i + 3));
}

/* The largest of a number that each of a block's eight threads has. */
DEV_INLINE float block_largest(float largest)
{
	UNROLL
	for (uint32_t other = 1; other < FP8_BLOCK / VEC_BYTES; other *= 2)
		largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, other));
	return largest;
}

/*
 * Each vector of codes comes from two of values. A block's eight threads all learn its scale, and
 * each is to store one vector's in some of the copies.
 */
DEV_INLINE void codes_read(struct cut cut, struct piece *p, struct flow f, const char *row,
			   uint32_t nth)
{
	const uint32_t own = lane() % cut.vecs;
	uint4 values[2 * QUANTISE_VECS];

	piece_place(cut, p, nth);
	p->scales[0] = 0;
	UNROLL
	for (uint32_t u = 0; u < 2 * cut.vecs; u++)
		values[u] = vec_load(access_of(cut), row + BF16_BYTES * p->at,
				     u / 2 * 2 * WARP_BYTES + u % 2 * VEC_BYTES,
				     BF16_BYTES * (f.bytes - p->at));
	UNROLL
	for (uint32_t u = 0; u < cut.vecs; u++) {
		const uint4 low = values[2 * u], high = values[2 * u + 1];
		const struct fp8_scale s =
			fp8_scale_for(block_largest(vecs_largest(low, high)), f.format);

		if (u == own && p->first_scale * FP8_BLOCK < f.bytes)
			p->scales[0] = bits_of(s.scale);
		p->v[u] = make_uint4(quad_quantise(vec_quad(low, 0), s.factor),
				     quad_quantise(vec_quad(low, 4), s.factor),
				     quad_quantise(vec_quad(high, 0), s.factor),
				     quad_quantise(vec_quad(high, 4), s.factor));
	}
}

DEV_INLINE void codes_write(struct cut cut, const struct piece *p, struct flow f,
			    const struct row_ref *to, uint32_t copies)
{
	copies_store(cut, p, f, to, copies);
	if (p->first_scale >= fp8_blocks(f.bytes, f.format))
		return;
	ROLLED
	for (uint32_t n = lane() % 8 / cut.vecs; n < copies; n += 8 / cut.vecs)
		fp8_scale_store(to[n].scales, to[n].scale_step, p->first_scale,
				float_of(p->scales[0]), f.format);
}

/* ---- Either ---- */

/* The warps take the pieces in turn, and count on from one row into the next. */
DEV_INLINE void pieces_move(struct cut cut, struct flow f, const struct array *from,
			    const uint64_t *offsets, const struct moves *moves, uint32_t width)
{
	const uint32_t pieces = pieces_of(cut, f), units = f.rows * pieces;
	const uint64_t own_at = offsets && lane() < f.rows ? offsets[lane()] : 0;

	if (warp() >= units && !f.is_listed)
		coop_sync();
	warp_for (unit, units) {
		const uint32_t i = small_quotient(unit, pieces), nth = unit - i * pieces;
		const struct row_ref row =
			offsets ? array_row_at(from, (uint64_t)from_lane(own_at >> 32, i) << 32 |
							     from_lane(own_at, i))
				: array_row(from, i);
		struct piece p;

		/* A load is three instructions unless the compiler sees that a warp is in step. */
		warp_sync();
		if (cut.quantises)
			codes_read(cut, &p, f, row.row, nth);
		else
			copy_read(cut, &p, f, row, nth);
		if (unit < WARPS && !f.is_listed)
			coop_sync();
		if (cut.quantises)
			codes_write(cut, &p, f, &moves->copy[i * width], moves->copies[i]);
		else if (cut.vecs == PIECE_VECS)
			long_copy_write(cut, &p, f, &moves->copy[i * width], moves->copies[i]);
		else
			short_copy_write(cut, &p, f, &moves->copy[i * width], moves->copies[i]);
	}
}

DEV_INLINE void rows_move(struct flow f, const struct array *from, const uint64_t *offsets,
			  const struct moves *moves, uint32_t width)
{
	const bool quantises = f.format != FERRY_BYTES;

	if (!f.aligned && quantises)
		pieces_move({1, true, true}, f, from, offsets, moves, width);
	else if (!f.aligned)
		pieces_move({1, false, true}, f, from, offsets, moves, width);
	else if (!rows_are_many(f) && quantises)
		pieces_move({SHORT_VECS, true, false}, f, from, offsets, moves, width);
	else if (!rows_are_many(f))
		pieces_move({SHORT_VECS, false, false}, f, from, offsets, moves, width);
	else if (quantises)
		pieces_move({QUANTISE_VECS, true, false}, f, from, offsets, moves, width);
	else if (pieces_are_whole(f) && f.scale_count <= PIECE_SCALES * LANES)
		pieces_move({PIECE_VECS, false, false, true}, f, from, offsets, moves, width);
	else
		pieces_move({PIECE_VECS, false, false}, f, from, offsets, moves, width);
}

#endif
