/* SPDX-License-Identifier: MIT */
/* The primitives of kernel/arch.h on a GPU. A coop is one row of a block. */
#ifndef FERRY_KERNEL_ARCH_CUDA_CUH
#define FERRY_KERNEL_ARCH_CUDA_CUH

#include "kernel/arch/public.h"
#include "proto/block.h"
#include "proto/box.h"
#include "proto/builds.h"
#include "proto/host_window.h"

#define COOP_THREADS (HAS_LONG_CHAIN ? blockDim.x : (uint32_t)BLOCK_THREADS)
#define COOP_IN_BLOCK (HAS_LONG_CHAIN ? threadIdx.y : 0)
#define clock_ns ferry_clock_ns
#define UNROLL _Pragma("unroll")
/* A small call runs each instruction about once, so its time follows the size of its code. */
#define ROLLED _Pragma("unroll 1")

enum {
	LANES = 32,
	MAX_COOP_THREADS = BLOCK_THREADS,
	QUICK_SPINS = 128,
	QUICK_FETCHES = 8,
	SPINS_PER_TIMING = 8,
	CALLS_PER_REPORT = 64,
};

#define HOST_LOGS_MEANWHILE true

extern __shared__ __align__(16) char block_shmem[];

DEV_INLINE char *table_copy(void)
{
	return block_shmem + SHMEM_BYTES;
}

/* Some builds read it at each use, or they would spill what follows from it. */
DEV_INLINE uint32_t tid(void)
{
	uint32_t x = threadIdx.x;

	if (BUILD >= BUILD_FULL || (IS_SHORT_OF_REGISTERS && !HAS_LONG_CHAIN))
		asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
	return x;
}

/*
 * PTX defines bar.sync only where a whole block runs it, but the hardware asks that only of a warp,
 * and a coop is whole warps with a barrier of its own. barrier.sync, which allows a divided warp,
 * adds a tenth to the instructions and makes the combine spill.
 */
DEV_INLINE void coop_sync(void)
{
	asm volatile("bar.sync %0, %1;" ::"r"(COOP_IN_BLOCK), "r"(COOP_THREADS) : "memory");
}

DEV_INLINE uint32_t bits_below(uint32_t n)
{
	return __funnelshift_lc(~0U, 0, n);
}

DEV_INLINE void warp_sync(void)
{
	__syncwarp();
}

DEV_INLINE uint32_t vote(bool yes, uint32_t)
{
	return yes;
}

DEV_INLINE uint32_t warp_bits(uint32_t bits)
{
	return __ballot_sync(~0U, bits);
}

DEV_INLINE void warp_match(const uint32_t *keys, uint32_t n, uint32_t *same)
{
	*same = __match_any_sync(~0U, *keys) & bits_below(n);
}

DEV_INLINE uint64_t warp_sum_through(uint64_t n)
{
	UNROLL
	for (uint32_t step = 1; step < LANES; step *= 2) {
		uint64_t earlier = __shfl_up_sync(~0U, n, step);

		if (tid() % LANES >= step)
			n += earlier;
	}
	return n;
}

/* Below sm_90, launches do not overlap. */
DEV_INLINE void stream_await(void)
{
#if __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEV_INLINE void stream_release(void)
{
#if __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEV_INLINE uint32_t coop_count(bool yes)
{
	uint32_t n;

	asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p; }"
		     : "=r"(n)
		     : "r"(COOP_IN_BLOCK), "r"(COOP_THREADS), "r"((uint32_t)yes)
		     : "memory");
	return n;
}

DEV_INLINE uint32_t coop_atomic_add(uint32_t *at, uint32_t n)
{
	return atomicAdd(at, n);
}

DEV_INLINE uint32_t coop_atomic_or(uint32_t *at, uint32_t bits)
{
	return atomicOr(at, bits);
}

DEV_INLINE void coop_atomic_max(uint32_t *at, uint32_t n)
{
	atomicMax(at, n);
}

DEV_INLINE uint64_t add_acq_rel_gpu(uint64_t *at, uint64_t n)
{
	uint64_t old;

	asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
		     : "=l"(old)
		     : "l"(at), "l"(n)
		     : "memory");
	return old;
}

DEV_INLINE uint64_t add_after_reads_gpu(uint64_t *at, uint64_t n)
{
	/* atomicAdd() would first gather the warp's. */
	return ferry_add_relaxed_gpu(at, n);
}

DEV_INLINE void add_release_gpu(uint64_t *at, uint64_t n)
{
	asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(n) : "memory");
}

DEV_INLINE void add_relaxed_gpu(uint64_t *at, uint64_t n)
{
	asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(n));
}

DEV_INLINE uint64_t max_relaxed_gpu(uint64_t *at, uint64_t value)
{
	return atomicMax((unsigned long long *)at, value);
}

DEV_INLINE void store_after_reads_sys(uint64_t *at, uint64_t value)
{
	ferry_store_relaxed_sys(at, value);
}

DEV_INLINE struct cell_pair pair_load(const uint64_t *at)
{
	struct cell_pair pair;

	asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
		     : "=l"(pair.first), "=l"(pair.second)
		     : "l"(at));
	return pair;
}

DEV_INLINE void pair_store(uint64_t *at, uint32_t stamp, uint32_t first, uint32_t second)
{
	asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at),
		     "l"(cell_of(stamp, first)), "l"(cell_of(stamp, second)));
}

DEV_INLINE void store_fenced_sys(uint64_t *at, uint64_t value)
{
	store_after_reads_sys(at, value);
}

DEV_INLINE uint32_t bit_count(uint32_t bits)
{
	return __popc(bits);
}

DEV_INLINE uint32_t lowest_bit(uint32_t bits)
{
	return __ffs(bits) - 1;
}

DEV_INLINE uint32_t highest_bit(uint32_t bits)
{
	return 31 - __clz(bits);
}

DEV_INLINE uint32_t bits_of(float value)
{
	return __float_as_uint(value);
}

DEV_INLINE float float_of(uint32_t bits)
{
	return __uint_as_float(bits);
}

/* Newton's steps on b's mantissa. A division would branch to look for other cases. */
DEV_INLINE float quotient_of(float a, float b)
{
	const uint32_t exponent = (bits_of(b) & 0x7f800000) - bits_of(1);
	const float mantissa = float_of(bits_of(b) - exponent);
	float inverse, q;

	asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(mantissa));
	inverse = __fmaf_rn(inverse, __fmaf_rn(-mantissa, inverse, 1), inverse);
	q = __fmul_rn(a, inverse);
	q = __fmaf_rn(inverse, __fmaf_rn(-mantissa, q, a), q);
	return float_of(bits_of(q) - exponent);
}

#endif
