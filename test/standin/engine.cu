/* SPDX-License-Identifier: MIT */
/*
 * A paced NIC's DMA engine: one block, in which a warp fetches copies from the host, another
 * reports those that are done, and the rest move the bytes. They share no barrier, so neither a
 * poll nor a fence holds up the next copy.
 */
#include "test/standin/engine.h"
#include <cuda/atomic>

#define ALL 0xffffffffU /* lanes of a warp */

enum {
	WARP = 32,
	MOVERS = ENGINE_LANES / WARP - 2,
	LOADS = 8, /* that a lane has in flight */
	PIECE_BYTES = WARP * LOADS * sizeof(uint4),
	FETCH = WARP / COPY_WORDS, /* copies that one load can find */
	BURST = 4,		   /* loads of a poll, if the last has found some */
	HELD = 4 * BURST * FETCH,
};

/* Counts start with the launch. `last` is the final count of copies plus one, once it is known. */
static __shared__ uint64_t held[HELD][COPY_WORDS];
static __shared__ uint32_t fetched, moved[MOVERS], done, last;

typedef cuda::atomic_ref<uint32_t, cuda::thread_scope_block> in_block;

DEV_INLINE uint32_t count_get(uint32_t *count)
{
	return in_block(*count).load(cuda::memory_order_acquire);
}

/* For a whole warp. Pairs with count_get(): all that its lanes did before is visible. */
DEV_INLINE void count_set(uint32_t *count, uint32_t value)
{
	__syncwarp();
	if (!threadIdx.x)
		in_block(*count).store(value, cuda::memory_order_release);
}

/* The same value for the whole warp, so that it stays together. */
DEV_INLINE uint32_t count_agreed(uint32_t *count)
{
	return __reduce_min_sync(ALL, count_get(count));
}

DEV_INLINE uint64_t host_get(const uint64_t *at)
{
	uint64_t value;

	asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
	return value;
}

DEV_INLINE void host_set(uint64_t *at, uint64_t value)
{
	asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

/* All ranks are on this GPU, so the wider fence would only slow theirs down. */
DEV_INLINE void gpu_fence(void)
{
	asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

DEV_INLINE uint64_t clock_ns(void)
{
	uint64_t now;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
	return now;
}

DEV_INLINE void copies_fetch(const struct engine_queue *q, uint64_t first, uint64_t idle_ns)
{
	const uint32_t ahead = threadIdx.x / COPY_WORDS, word = threadIdx.x % COPY_WORDS;
	uint64_t busy_ns = clock_ns();
	uint32_t n = 0, loads = 1;

	do {
		const uint32_t before = n;
		uint64_t values[BURST];

		if (n - count_agreed(&done) > HELD - BURST * FETCH)
			continue;
#pragma unroll
		for (uint32_t i = 0; i < BURST; i++) {
			const uint64_t at = first + n + i * FETCH + ahead;

			values[i] = i < loads ? host_get(&q->copies[at % ENGINE_COPIES][word]) : 0;
		}
#pragma unroll
		for (uint32_t i = 0; i < BURST && n == before + i * FETCH; i++) {
			const uint64_t value = values[i] ^ lap_of(first + n + ahead);
			const uint32_t stale = __ballot_sync(ALL, value >> LAP_SHIFT != 0);

			held[(n + ahead) % HELD][word] = value;
			n += stale ? (__ffs(stale) - 1) / COPY_WORDS : FETCH;
		}
		loads = n == before ? 1 : BURST;
		if (n != before) {
			count_set(&fetched, n);
			busy_ns = clock_ns();
		}
	} while (__any_sync(ALL, clock_ns() - busy_ns < idle_ns));
	count_set(&last, n + 1);
}

/* The loads pass this SM's cache by, since it may hold what the source was before. */
DEV_INLINE void piece_move(char *to, const char *from, uint32_t bytes)
{
	uint32_t vectors = ((uintptr_t)to | (uintptr_t)from) % 16 ? 0 : bytes / 16;
	uint4 v[LOADS];

#pragma unroll
	for (uint32_t i = 0; i < LOADS; i++)
		if (i * WARP + threadIdx.x < vectors)
			v[i] = __ldcg((const uint4 *)from + threadIdx.x + i * WARP);
#pragma unroll
	for (uint32_t i = 0; i < LOADS; i++)
		if (i * WARP + threadIdx.x < vectors)
			__stcg((uint4 *)to + threadIdx.x + i * WARP, v[i]);
#pragma unroll 1
	for (uint32_t i = vectors * 16 + threadIdx.x; i < bytes; i += WARP)
		to[i] = __ldcg(from + i);
}

/* The warps take pieces in turn, and the turns run on from one copy into the next. */
DEV_INLINE void copies_move(uint32_t mover)
{
	uint32_t at = mover * PIECE_BYTES;

	for (uint32_t n = 0, known = 0;; n++) {
		const uint64_t *copy = held[n % HELD];
		uint32_t bytes;

		if (n == known)
			count_set(&moved[mover], n);
		while (n == known && (known = count_agreed(&fetched)) == n) {
			if (count_agreed(&last) == n + 1)
				return;
			__nanosleep(40);
		}
		bytes = (uint32_t)copy[COPY_BYTES];
		if (at < bytes)
			count_set(&moved[mover], n);
		for (; at < bytes; at += MOVERS * PIECE_BYTES)
			piece_move((char *)copy[COPY_TO] + at, (char *)copy[COPY_FROM] + at,
				   MIN(bytes - at, (uint32_t)PIECE_BYTES));
		at -= ROUND_UP(bytes, PIECE_BYTES);
	}
}

DEV_INLINE void copies_report(struct engine_queue *q, uint64_t first)
{
	uint32_t n = 0;

	while (count_agreed(&last) != n + 1) {
		uint32_t least = count_agreed(&moved[threadIdx.x % MOVERS]);

		if (least == n)
			continue;
		count_set(&done, n = least);
		/* Pairs with the acquire in gpu_done(): the bytes are in place. */
		gpu_fence();
		if (!threadIdx.x)
			host_set(&q->state, 2 * (first + n));
	}
	if (!threadIdx.x)
		host_set(&q->state, 2 * (first + n) + 1);
}

extern "C" __global__ void __launch_bounds__(ENGINE_LANES, 1)
	standin_engine(struct engine_queue *q, uint64_t first, uint64_t idle_ns)
{
	if (!threadIdx.y && threadIdx.x < MOVERS)
		moved[threadIdx.x] = 0;
	if (!threadIdx.y && !threadIdx.x)
		fetched = done = last = 0;
	__syncthreads();
	if (threadIdx.y < MOVERS)
		copies_move(threadIdx.y);
	else if (threadIdx.y == MOVERS)
		copies_fetch(q, first, idle_ns);
	else
		copies_report(q, first);
}
