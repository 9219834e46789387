/* SPDX-License-Identifier: MIT */
/*
 * The primitives that the protocol is written in. Each device defines them in arch/, and nothing
 * else in kernel/ depends on the device.
 *
 * A coop is COOP_THREADS threads that work on one item together:
 *   tid()                    the thread's number in its coop
 *   coop_sync()              a barrier, which passes on what each thread has written or acquired
 *   coop_count(yes)          the same, and counts the threads for which `yes` holds
 *   coop_atomic_add(), coop_atomic_or()   between a coop's threads; they return the old value
 *   coop_atomic_max()        likewise, but it returns nothing
 *
 * Its threads are warps of LANES each:
 *   warp_sync()              a warp's barrier
 *   warp_bits(votes)         gives every lane the bits that all have set, each by vote(yes, i) for
 *                            an i of its own in a lane_for()
 *   warp_match(keys, n, same)  gives each of a lane_for()'s n a bit for all that have its key
 *   warp_sum_through(n)      gives each lane the sum of its own and of those before it
 *
 * Atomics on 64-bit words are named by operation, order and scope. `gpu` is between the coops of
 * one rank, and `sys` also reaches other ranks and the host:
 *   load_acquire_sys, store_release_sys, store_release_gpu, add_release_gpu, add_acq_rel_gpu
 *   load_relaxed_gpu, add_relaxed_gpu, max_relaxed_gpu, cas_relaxed_gpu
 *
 * Two more follow the coop's reads before its last barrier, but not its writes. They are relaxed on
 * a GPU, where a thread has its loads by the barrier, and a fence would take 1 to 2 us:
 *   store_after_reads_sys, add_after_reads_gpu
 *
 * The cells of proto/box.h are relaxed atomics of the system's scope:
 *   pair_load(at), pair_store(at, stamp, first, second)
 *
 * A thread that has just passed ferry_ring_fence() needs no other fence:
 *   store_fenced_sys         a release
 *
 * A launch may start while the one before it in its stream is ending:
 *   stream_await()           waits for that. Until then, a kernel may only prefetch.
 *   stream_release()         lets the next launch start
 *
 * And the rest:
 *   clock_ns(), spin_idle(spins)
 *   bits_below(n), bit_count, lowest_bit, highest_bit, bits_of(float), float_of(bits)
 *   quotient_of(a, b)        rounded to nearest, for a positive b; both and the result are normal
 *   ROLLED and UNROLL, before a loop
 */
#ifndef FERRY_KERNEL_ARCH_H
#define FERRY_KERNEL_ARCH_H

#ifdef __CUDACC__
#include "kernel/arch/cuda.cuh"
#else
#include "kernel/arch/cpu.h"
#endif

/* One thread's own loop. */
#define thread_for(i, first, end)                                                                  \
	ROLLED                                                                                     \
	for (uint32_t i = (first); (i) < (end); (i)++)

/* Shares out 0 to n - 1 among a coop's threads. */
#define coop_for(i, n)                                                                             \
	ROLLED                                                                                     \
	for (uint32_t i = tid(); (i) < (n); (i) += COOP_THREADS)

/*
 * The same from the last thread, or from the middle, so that a GPU runs it beside a short
 * coop_for(), and not after it.
 */
#define coop_for_from_last(i, n)                                                                   \
	ROLLED                                                                                     \
	for (uint32_t i = COOP_THREADS - 1 - tid(); (i) < (n); (i) += COOP_THREADS)

#define coop_for_from_middle(i, n)                                                                 \
	ROLLED                                                                                     \
	for (uint32_t i = tid() ^ COOP_THREADS / 2; (i) < (n); (i) += COOP_THREADS)

/* Shares out 0 to n - 1 among a coop's warps. */
#define warp_for(i, n)                                                                             \
	ROLLED                                                                                     \
	for (uint32_t i = warp(); (i) < (n); (i) += WARPS)

/* The same from the last warp. */
#define warp_for_from_last(i, n)                                                                   \
	ROLLED                                                                                     \
	for (uint32_t i = WARPS - 1 - warp(); (i) < (n); (i) += WARPS)

/*
 * Shares out up to 32 among a warp's lanes. A lane keeps what it has for each in an array of
 * LANE_TURNS, at lane_turn(i): on a GPU, that is one register.
 */
#define lane_for(i, n)                                                                             \
	for (uint32_t i = lane(), i##_turn = 0; i##_turn < LANE_TURNS && (i) < (n);                \
	     i##_turn++, (i) += LANES)

#define WARPS (COOP_THREADS / LANES)

enum {
	LANE_TURNS = 32 / LANES,
	MAX_WARPS = MAX_COOP_THREADS / LANES,
};

DEV_INLINE uint32_t lane(void)
{
	return tid() % LANES;
}

DEV_INLINE uint32_t warp(void)
{
	return tid() / LANES;
}

DEV_INLINE uint32_t lane_turn(uint32_t i)
{
	return i / LANES % LANE_TURNS;
}

DEV_INLINE bool is_first_thread(void)
{
	return tid() == 0;
}

DEV_INLINE bool is_last_thread(void)
{
	return tid() == COOP_THREADS - 1;
}

DEV_INLINE bool is_last_warp(void)
{
	return warp() == WARPS - 1;
}

/* In a wide coop its warp has neither the first rows nor the first batches. */
DEV_INLINE bool is_spare_thread(void)
{
	return tid() == COOP_THREADS - 1 - COOP_THREADS / 4;
}

DEV_INLINE bool is_spare_warp(void)
{
	return warp() == (COOP_THREADS - 1 - COOP_THREADS / 4) / LANES;
}

/* Barriers that tell whether something holds for every thread, or for any. */
DEV_INLINE bool coop_all(bool yes)
{
	return coop_count(!yes) == 0;
}

DEV_INLINE bool coop_any(bool yes)
{
	return coop_count(yes) != 0;
}

/* The same for a warp, whose lanes then see what the others have acquired. */
DEV_INLINE bool warp_all(bool yes)
{
	warp_sync();
	return !warp_bits(vote(!yes, lane()));
}

DEV_INLINE bool has_bit(uint32_t bits, uint32_t n)
{
	return bits >> n & 1;
}

DEV_INLINE uint32_t bit_if(bool yes, uint32_t n)
{
	return (uint32_t)yes << n;
}

/* The bits that the numbers below n need; n is not 0. */
DEV_INLINE uint32_t bits_to_count(uint32_t n)
{
	return highest_bit(2 * n - 1);
}

/* The set bits below bit n: its place, if only the set ones are kept. */
DEV_INLINE uint32_t bits_before(uint32_t bits, uint32_t n)
{
	return bit_count(bits & bits_below(n));
}

/* Where the n-th of these bits is, if they count from 0. */
DEV_INLINE uint32_t nth_bit(uint32_t bits, uint32_t n)
{
	uint32_t at = 0;

	UNROLL
	for (uint32_t step = 16; step; step /= 2)
		at += bits_before(bits, at + step) <= n ? step : 0;
	return at;
}

/* Of `all` things, how many are among the `most` from `first`. */
DEV_INLINE uint32_t count_within(uint32_t all, uint32_t first, uint32_t most)
{
	return MIN(MAX(all, first) - first, most);
}

/* Counts on from `own`, around n. If all start from themselves, no two turn to the same at once. */
DEV_INLINE uint32_t rotate(uint32_t own, uint32_t steps, uint32_t n)
{
	return own + steps - (own + steps < n ? 0 : n);
}

#endif
