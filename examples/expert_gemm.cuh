/* SPDX-License-Identifier: MIT */
/*
 * A grouped GEMM that can run beside both of its layer's transfers. An expert's answers are the
 * first `depth` columns of its rows, times its weights. Each warp makes one strip of columns.
 */
#ifndef EXPERT_GEMM_CUH
#define EXPERT_GEMM_CUH

#include <cuda_bf16.h>
#include <ferry_device.cuh>
#include <mma.h>

typedef __nv_bfloat16 bf16;

enum {
	GEMM_WARPS = 16,
	SIDE = 16, /* of a tensor core's tile, and so the rows that one word of `answered` is for */
	STRIP_TILES = 4,
	STRIP_COLUMNS = STRIP_TILES * SIDE,
};

struct gemm {
	uint32_t experts, stride, hidden, depth; /* multiples of 1, SIDE, STRIP_COLUMNS and SIDE */
	const bf16 *rows;			 /* [experts][stride][hidden], as are the answers */
	const bf16 *weights; /* [experts][hidden / STRIP_COLUMNS][depth][STRIP_COLUMNS] */
	bf16 *answers;
	const int32_t *counts;

	/* Without these it must run between the transfers. */
	uint32_t *arrived;  /* [experts] the dispatch's out_ready */
	uint32_t *answered; /* [experts][stride / SIDE] the combine's ready */
};

/* SIDE rows of one strip. Those past an expert's count hold anything, and nobody reads them. */
static __device__ void strip_multiply(const struct gemm &g, const bf16 *rows, const bf16 *weights,
				      bf16 *answers, float (*staging)[SIDE])
{
	using namespace nvcuda::wmma;
	const uint32_t lane = threadIdx.x % 32;
	fragment<accumulator, SIDE, SIDE, SIDE, float> sums[STRIP_TILES];

	for (auto &sum : sums)
		fill_fragment(sum, 0);
#pragma unroll 4
	for (uint32_t k = 0; k < g.depth; k += SIDE) {
		fragment<matrix_a, SIDE, SIDE, SIDE, bf16, row_major> a;
		fragment<matrix_b, SIDE, SIDE, SIDE, bf16, row_major> b;

		load_matrix_sync(a, rows + k, g.hidden);
		for (uint32_t t = 0; t < STRIP_TILES; t++) {
			load_matrix_sync(b, weights + k * STRIP_COLUMNS + t * SIDE, STRIP_COLUMNS);
			mma_sync(sums[t], a, b, sums[t]);
		}
	}
	for (uint32_t t = 0; t < STRIP_TILES; t++) {
		store_matrix_sync(*staging, sums[t], SIDE, mem_row_major);
		__syncwarp();
		for (uint32_t i = lane; i < SIDE * SIDE; i += 32)
			answers[i / SIDE * g.hidden + t * SIDE + i % SIDE] =
				__float2bfloat16(staging[i / SIDE][i % SIDE]);
		__syncwarp();
	}
}

static __global__ void __launch_bounds__(32 * GEMM_WARPS, 1)
	expert_gemm(const __grid_constant__ struct ferry_device dev,
		    const __grid_constant__ struct gemm g)
{
	__shared__ __align__(32) float staging[GEMM_WARPS][SIDE][SIDE];
	const uint32_t warp = threadIdx.x / 32, strips = g.hidden / STRIP_COLUMNS;

	for (uint32_t nth = blockIdx.x * GEMM_WARPS + warp; nth < g.experts * strips;
	     nth += gridDim.x * GEMM_WARPS) {
		const uint32_t expert = nth / strips;
		const bf16 *weights = g.weights + (size_t)nth * g.depth * STRIP_COLUMNS;

		if (g.arrived && !ferry_dev_expert_wait(FERRY_WARP, &dev, &g.arrived[expert]))
			return;
		for (uint32_t i = 0, count = g.counts[expert]; i < count; i += SIDE) {
			const size_t row = (size_t)expert * g.stride + i;

			strip_multiply(g, g.rows + row * g.hidden, weights,
				       g.answers + row * g.hidden + nth % strips * STRIP_COLUMNS,
				       staging[warp]);
			if (g.answered)
				ferry_dev_answers_ready(FERRY_WARP, &g.answered[row / SIDE]);
		}
	}
}

#endif
