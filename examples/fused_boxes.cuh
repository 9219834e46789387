/* SPDX-License-Identifier: MIT */
/*
 * What the ranks of a fused layer send each other, and how. Boxes need no credits: a rank's sums
 * say that it has read the rows, and its next rows that it has read the sums.
 */
#ifndef FUSED_BOXES_CUH
#define FUSED_BOXES_CUH

#include "layer.cuh"
#include <cuda/atomic>

enum : uint32_t {
	LIST_SIGNAL,
	ROWS_SIGNALS, /* one for each slice, as are the next */
	SUMS_SIGNALS = ROWS_SIGNALS + SLICES,
	FUSED_SIGNALS = SUMS_SIGNALS + SLICES,
};

/* What makes up one sum, by slot. */
struct terms {
	alignas(16) uint32_t at[TOPK]; /* or NO_ROW */
	float weights[TOPK];
};

/* All that one rank sends to another. The tokens that it wants have the first places. */
struct box {
	struct list {
		uint32_t tokens;
		/* These name experts, until the receiver has given them rows. */
		struct terms terms[TOKENS];
	} list;
	alignas(128) bf16 rows[SLICES][TOKENS][SLICE];
	bf16 sums[SLICES][TOKENS][SLICE];
};

struct progress {
	uint64_t runs; /* so far, which tells a replay what its signals must reach */
	uint64_t packed, summed[SLICES]; /* warps, in all runs */
	uint32_t answered[SLICES];	 /* rise to FERRY_READY in each */
};

struct fused {
	struct layer l;
	struct lane on;
	uint32_t first_signal;
	struct box *in, *out; /* [ranks] registered */
	uint32_t *row_at;     /* [experts][stride] offsets from the first box's rows */
	struct terms *homes;  /* [TOKENS] offsets from its sums */
	struct progress *progress;
};

/* Ranks send in this order, so that they do not all begin at the same NIC. */
static __device__ inline uint32_t rank_after(const struct fused &f, uint32_t nth)
{
	return (f.l.dev.rank + nth) % f.l.dev.ranks;
}

/* A box for a rank of this node is written in place. */
static __device__ inline struct box *box_to(const struct fused &f, uint32_t rank)
{
	void *in_place = ferry_dev_peer(&f.l.dev, rank, &f.in[f.l.dev.rank]);

	return in_place ? (struct box *)in_place : &f.out[rank];
}

/* One thread. A failure shows in the next wait. Its own box is ordered by the stream. */
static __device__ inline void box_put(const struct fused &f, uint32_t rank, size_t offset,
				      size_t bytes, uint32_t signal)
{
	if (rank == f.l.dev.rank)
		return;
	ferry_dev_put(FERRY_THREAD, &f.l.dev, rank, &f.in[f.l.dev.rank], offset, &f.out[rank],
		      offset, box_to(f, rank) == &f.out[rank] ? bytes : 0, f.first_signal + signal);
}

/* A warp waits until every other rank has raised a signal in this run. */
static __device__ inline bool all_wait(const struct fused &f, uint32_t signal, uint64_t run)
{
	bool ok = true;

	for (uint32_t rank = threadIdx.x % 32; ok && rank < f.l.dev.ranks; rank += 32)
		if (rank != f.l.dev.rank)
			ok = ferry_dev_wait(FERRY_THREAD, &f.l.dev, rank, f.first_signal + signal,
					    run);
	__syncwarp();
	return __all_sync(~0U, ok);
}

/* True for the last of so many warps, whose puts then carry what all of them wrote. */
static __device__ inline bool warp_is_last(uint64_t &count, uint32_t warps)
{
	const cuda::atomic_ref<uint64_t, cuda::thread_scope_device> arrivals(count);
	bool is_last;

	__syncwarp();
	is_last = threadIdx.x % 32 == 0 &&
		  (arrivals.fetch_add(1, cuda::memory_order_acq_rel) + 1) % warps == 0;
	__syncwarp();
	return __any_sync(~0U, is_last);
}

#endif
