/* SPDX-License-Identifier: MIT */
/*
 * How a warp loads and stores a piece of a row. It issues all of a piece's loads before it uses
 * one: pulling over NVLink needs some 75 KB in flight on an SM.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_PIECES_CUH
#define FERRY_KERNEL_ARCH_CUDA_PIECES_CUH

#include "kernel/flow.h"

enum {
	PIECE_VECS = 14, /* the most of one row that a thread holds */
	SHORT_VECS = 2,	 /* where a few rows are to be spread over all warps */
	VEC_BYTES = 16,
	WARP_BYTES = LANES * VEC_BYTES,
};

/* Only opaque rows can have odd addresses or lengths, and so must go byte by byte. */
DEV_INLINE bool is_in_halves(const char *at, uint32_t bytes)
{
	return ((uintptr_t)at | bytes) % sizeof(uint16_t) == 0;
}

DEV_INLINE uint32_t halves_load(const char *at, uint32_t offset, uint32_t bytes)
{
	const uint16_t *halves = (const uint16_t *)(at + offset);
	const uint32_t low = offset < bytes ? halves[0] : 0;
	const uint32_t high = offset + sizeof(*halves) < bytes ? halves[1] : 0;

	return low | high << 16;
}

DEV_INLINE void halves_store(char *at, uint32_t offset, uint32_t bytes, uint32_t word)
{
	uint16_t *halves = (uint16_t *)(at + offset);

	if (offset < bytes)
		halves[0] = (uint16_t)word;
	if (offset + sizeof(*halves) < bytes)
		halves[1] = (uint16_t)(word >> 16);
}

DEV_NOINLINE uint4 vec_load_ragged(const char *at, uint32_t bytes)
{
	uint64_t low = 0, high = 0;

	if (is_in_halves(at, bytes))
		return make_uint4(halves_load(at, 0, bytes), halves_load(at, 4, bytes),
				  halves_load(at, 8, bytes), halves_load(at, 12, bytes));
	thread_for (i, 0, MIN(bytes, (uint32_t)VEC_BYTES))
		(i < 8 ? low : high) |= (uint64_t)(uint8_t)at[i] << i % 8 * 8;
	return make_uint4(low, low >> 32, high, high >> 32);
}

DEV_NOINLINE void vec_store_ragged(char *at, uint32_t bytes, uint4 v)
{
	uint64_t low = v.x | (uint64_t)v.y << 32, high = v.z | (uint64_t)v.w << 32;

	if (is_in_halves(at, bytes)) {
		halves_store(at, 0, bytes, v.x);
		halves_store(at, 4, bytes, v.y);
		halves_store(at, 8, bytes, v.z);
		halves_store(at, 12, bytes, v.w);
		return;
	}
	thread_for (i, 0, MIN(bytes, (uint32_t)VEC_BYTES))
		at[i] = (char)((i < 8 ? low : high) >> i % 8 * 8);
}

/* A constant at each use. Rows that pass through leave the cache to those that are read again. */
enum access {
	RAGGED,
	NARROW, /* only a vector's first word, with a warp's side by side */
	KEPT,
	PASSING,
};

#define IF_INSIDE(instruction) "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " instruction "; }"
#define VEC_LOAD(how, v, at, inside)                                                               \
	asm volatile(IF_INSIDE("ld.global" how ".v4.u32 {%0, %1, %2, %3}, [%4]")                   \
		     : "+r"((v).x), "+r"((v).y), "+r"((v).z), "+r"((v).w)                          \
		     : "l"(at), "r"((uint32_t)(inside)))
#define VEC_STORE(how, v, at, inside)                                                              \
	asm volatile(IF_INSIDE("st.global" how ".v4.u32 [%4], {%0, %1, %2, %3}")::"r"((v).x),      \
		     "r"((v).y), "r"((v).z), "r"((v).w), "l"(at), "r"((uint32_t)(inside)))

/* The 16 bytes at `offset`, where `left` remain of the row from `at`. Past its end, zeros. */
DEV_INLINE uint4 vec_load(enum access how, const char *at, int32_t offset, int32_t left)
{
	uint4 v = {};

	if (how == RAGGED)
		return offset < left ? vec_load_ragged(at + offset, left - offset) : v;
	if (how == NARROW)
		v.x = offset < left ? *(const uint32_t *)(at + offset) : 0;
	else if (how == KEPT)
		VEC_LOAD(".L1::no_allocate", v, at + offset, offset < left);
	else
		VEC_LOAD(".cs", v, at + offset, offset < left);
	return v;
}

DEV_INLINE void vec_store(enum access how, char *at, int32_t offset, int32_t left, uint4 v)
{
	if (how == RAGGED)
		vec_store_ragged(at + offset, MAX(left - offset, 0), v);
	else if (how == KEPT)
		VEC_STORE("", v, at + offset, offset < left);
	else if (how == PASSING)
		VEC_STORE(".cs", v, at + offset, offset < left);
	else if (offset < left)
		*(uint32_t *)(at + offset) = v.x;
}

/* A thread's vectors lie WARP_BYTES apart. `vecs` is a constant too. */
DEV_INLINE void vecs_load(enum access how, uint4 *v, uint32_t vecs, const char *at, int32_t left)
{
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		v[u] = vec_load(how, at, u * WARP_BYTES, left);
}

DEV_INLINE void vecs_store(enum access how, const uint4 *v, uint32_t vecs, char *at, int32_t left)
{
	UNROLL
	for (uint32_t u = 0; u < vecs; u++)
		vec_store(how, at, u * WARP_BYTES, left, v[u]);
}

/* Where a thread's first vector of the n-th piece lies. */
DEV_INLINE uint32_t piece_at(uint32_t nth, uint32_t vecs)
{
	return (nth * vecs * LANES + lane()) * VEC_BYTES;
}

/* The bytes that a thread takes of each vector. */
DEV_INLINE uint32_t access_bytes(enum access how)
{
	return how == NARROW ? sizeof(uint32_t) : VEC_BYTES;
}

/* Whether short pieces would give a warp more than two. */
DEV_INLINE bool rows_are_many(struct flow f)
{
	return f.rows * f.bytes > 2 * SHORT_VECS * COOP_THREADS * VEC_BYTES;
}

DEV_INLINE bool pieces_are_whole(struct flow f)
{
	return HAS_LONG_CHAIN && f.bytes && f.bytes % (PIECE_VECS * WARP_BYTES) == 0;
}

/*
 * One lane's value. A shuffle, or a look at shared memory, would queue behind the rows in flight,
 * and leave the warp with none for as long.
 */
DEV_INLINE uint32_t from_lane(uint32_t value, uint32_t nth)
{
	return __reduce_or_sync(~0U, lane() == nth ? value : 0);
}

/* Exact below 2^20, in a fifth of an integer division's time. */
DEV_INLINE uint32_t small_quotient(uint32_t p, uint32_t n)
{
	return (uint32_t)__fdividef(p + 0.5F, n);
}

/* Value i of the eight BF16 in a vector. */
DEV_INLINE float vec_value(uint4 v, uint32_t i)
{
	uint32_t pair = i < 4 ? (i < 2 ? v.x : v.y) : (i < 6 ? v.z : v.w);

	return float_of(i % 2 ? pair & 0xffff0000 : pair << 16);
}

#endif
