/* SPDX-License-Identifier: MIT */
/* The primitives of kernel/arch.h on a CPU. */
#ifndef FERRY_KERNEL_ARCH_CPU_H
#define FERRY_KERNEL_ARCH_CPU_H

#include "kernel/arch/cpu_coop.h"
#include "kernel/arch/public.h"
#include "proto/box.h"
#include "proto/host_window.h"
#include "util/clock.h"
#include <string.h>

#define UNROLL
#define ROLLED
#define HOST_LOGS_MEANWHILE false /* a failure: here the caller does, as it returns */

enum {
	QUICK_SPINS = 1,      /* of a wait, before it keeps any time */
	QUICK_FETCHES = 1,    /* from a box, before they wait */
	SPINS_PER_TIMING = 1, /* of a wait, for the profile */
	CALLS_PER_REPORT = 1, /* of progress, where no proxy needs it */
};

/* Only a build for GPUs has one. */
DEV_INLINE char *table_copy(void)
{
	return NULL;
}

/* A CPU rank's launches do not overlap. */
DEV_INLINE void stream_await(void)
{
}

DEV_INLINE void stream_release(void)
{
}

DEV_INLINE uint64_t add_acq_rel_gpu(uint64_t *at, uint64_t n)
{
	return __atomic_fetch_add(at, n, __ATOMIC_ACQ_REL);
}

DEV_INLINE void add_release_gpu(uint64_t *at, uint64_t n)
{
	__atomic_fetch_add(at, n, __ATOMIC_RELEASE);
}

DEV_INLINE void add_relaxed_gpu(uint64_t *at, uint64_t n)
{
	__atomic_fetch_add(at, n, __ATOMIC_RELAXED);
}

DEV_INLINE uint64_t max_relaxed_gpu(uint64_t *at, uint64_t value)
{
	uint64_t was = load_relaxed_gpu(at);

	while (was < value && !cas_relaxed_gpu(at, was, value))
		was = load_relaxed_gpu(at);
	return was;
}

DEV_INLINE void store_after_reads_sys(uint64_t *at, uint64_t value)
{
	__atomic_store_n(at, value, AFTER_READS_STORE);
}

DEV_INLINE uint64_t add_after_reads_gpu(uint64_t *at, uint64_t n)
{
	return __atomic_fetch_add(at, n, AFTER_READS_ADD);
}

DEV_INLINE struct cell_pair pair_load(const uint64_t *at)
{
	return (struct cell_pair){load_relaxed_gpu(at), load_relaxed_gpu(at + 1)};
}

DEV_INLINE void pair_store(uint64_t *at, uint32_t stamp, uint32_t first, uint32_t second)
{
	__atomic_store_n(at, cell_of(stamp, first), __ATOMIC_RELAXED);
	__atomic_store_n(at + 1, cell_of(stamp, second), __ATOMIC_RELAXED);
}

DEV_INLINE void store_fenced_sys(uint64_t *at, uint64_t value)
{
	store_release_sys(at, value);
}

DEV_INLINE uint32_t vote(bool yes, uint32_t n)
{
	return (uint32_t)yes << n;
}

DEV_INLINE uint32_t bits_below(uint32_t n)
{
	return (uint32_t)((UINT64_C(1) << n) - 1);
}

DEV_INLINE uint32_t bit_count(uint32_t bits)
{
	return (uint32_t)__builtin_popcount(bits);
}

DEV_INLINE uint32_t lowest_bit(uint32_t bits)
{
	return (uint32_t)__builtin_ctz(bits);
}

DEV_INLINE uint32_t highest_bit(uint32_t bits)
{
	return 31 - (uint32_t)__builtin_clz(bits);
}

DEV_INLINE uint32_t bits_of(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

DEV_INLINE float quotient_of(float a, float b)
{
	return a / b;
}

DEV_INLINE float float_of(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

#endif
