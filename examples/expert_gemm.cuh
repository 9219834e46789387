/* SPDX-License-Identifier: MIT */
/*
 * The experts of a layer. Each is two GEMMs with a ReLU between: up, from HIDDEN columns to WIDTH,
 * and down again. A warp makes one tile at a time, and a row's bits do not depend on its place.
 */
#ifndef EXPERT_GEMM_CUH
#define EXPERT_GEMM_CUH

#include <cuda_bf16.h>
#include <stdint.h>

typedef __nv_bfloat16 bf16;

enum : uint32_t {
	HIDDEN = 7168,
	WIDTH = 224,
	SIDE = 32, /* a tile's rows and columns, and its step in depth */
	STRIPS = HIDDEN / SIDE,
	SLICE = 512, /* columns of a row that lie together, and arrive together */
	SLICES = HIDDEN / SLICE,
	NO_ROW = UINT32_MAX,
};

struct experts {
	uint32_t count, stride; /* of this rank's experts, and the rows that each has room for */
	int32_t *rows;		/* [count] */
	bf16 *up, *down;	/* by weight_at() */
	bf16 *inner, *answers;	/* [count][stride][WIDTH or HIDDEN] */
};

/* Weights lie in tiles, in the order in which a warp reads them. Columns count over all experts. */
static __host__ __device__ inline size_t weight_at(size_t column, uint32_t k, uint32_t depth)
{
	return (column / SIDE * depth + k / SIDE * SIDE + column % SIDE) * SIDE + k % SIDE;
}

/* Spreads the first items over all blocks. */
static __device__ inline uint32_t warp_id(void)
{
	return threadIdx.x / 32 * gridDim.x + blockIdx.x;
}

static __device__ inline uint32_t warp_count(void)
{
	return blockDim.x / 32 * gridDim.x;
}

/* A lane has eight adjacent columns of every eighth row. */
struct tile {
	uint32_t row_at[4]; /* offsets among the inputs, or NO_ROW */
	float sums[2][4][4];
};

static __device__ inline uint32_t tile_row(uint32_t first, uint32_t nth)
{
	return first + 8 * nth + threadIdx.x % 32 / 4;
}

/* The tile that begins at row `first`, of rows that stop at `end`. */
template <typename RowAt>
static __device__ inline struct tile tile_open(uint32_t first, uint32_t end, RowAt row_at)
{
	struct tile t = {};

	for (uint32_t i = 0; i < 4; i++)
		t.row_at[i] = tile_row(first, i) < end ? row_at(tile_row(first, i)) : NO_ROW;
	return t;
}

static __device__ inline void mma(float (&sums)[4], uint4 a, uint2 b)
{
	asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
	    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
	    : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
	    : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/* Both operands permute a step's depth alike, so that every load has 16 bytes. */
static __device__ inline void tile_add(struct tile &t, const bf16 *inputs, const bf16 *weights,
				       uint32_t depth)
{
	const uint32_t lane = threadIdx.x % 32, column = lane / 8 * 8 + lane / 4 % 2;

#pragma unroll 2
	for (uint32_t k = lane % 4 * 8; k < depth; k += SIDE) {
		const bf16 *step = weights + k / SIDE * SIDE * SIDE;
		uint4 a[4] = {}, b[4];

		for (uint32_t i = 0; i < 4; i++) {
			b[i] = __ldcs((const uint4 *)(step + (column + 2 * i) * SIDE + k % SIDE));
			if (t.row_at[i] != NO_ROW)
				a[i] = *(const uint4 *)(inputs + t.row_at[i] + k);
		}
		for (uint32_t m = 0; m < 2; m++) {
			const uint4 upper = a[2 * m], lower = a[2 * m + 1];

			for (uint32_t n = 0; n < 4; n++) {
				mma(t.sums[m][n], {upper.x, lower.x, upper.y, lower.y},
				    {b[n].x, b[n].y});
				mma(t.sums[m][n], {upper.z, lower.z, upper.w, lower.w},
				    {b[n].z, b[n].w});
			}
		}
	}
}

union eight {
	uint4 bits;
	bf16 values[8];
};

/* `to` is the tile's corner, in rows of `columns`. */
static __device__ inline void tile_store(const struct tile &t, bf16 *to, uint32_t columns,
					 bf16 least)
{
	for (uint32_t i = 0; i < 4; i++) {
		union eight out;

		for (uint32_t c = 0; c < 8; c++)
			out.values[c] = __hmax_nan(t.sums[i / 2][c / 2][i % 2 * 2 + c % 2], least);
		if (t.row_at[i] != NO_ROW)
			*(uint4 *)(to + tile_row(0, i) * columns + threadIdx.x % 4 * 8) = out.bits;
	}
}

/*
 * The whole grid's first GEMM. The source says when an expert's rows are there, where each begins
 * and where each slice lies. Both of its waits give up if the group has failed.
 */
template <typename Source>
static __device__ inline void experts_up(const struct experts &e, const Source &source)
{
	for (uint32_t nth = warp_id(); nth < e.count * WIDTH / SIDE; nth += warp_count()) {
		const uint32_t expert = nth * SIDE / WIDTH, base = expert * e.stride;

		if (!source.expert_wait(expert))
			return;
		for (uint32_t first = base, end = base + e.rows[expert]; first < end;
		     first += SIDE) {
			struct tile t = tile_open(first, end,
						  [&](uint32_t row) { return source.row_at(row); });

			for (uint32_t slice = 0; slice < SLICES; slice++) {
				const bf16 *inputs = source.slice_wait(slice);

				if (!inputs)
					return;
				tile_add(t, inputs,
					 e.up + weight_at(nth * SIDE, slice * SLICE, HIDDEN),
					 SLICE);
			}
			tile_store(t, e.inner + first * WIDTH + nth * SIDE % WIDTH, WIDTH, 0.0F);
		}
	}
}

/* A warp's share of the second GEMM: SIDE columns of one expert's answers. */
static __device__ inline void strip_down(const struct experts &e, uint32_t expert, uint32_t strip)
{
	const uint32_t base = expert * e.stride;

	for (uint32_t first = base, end = base + e.rows[expert]; first < end; first += SIDE) {
		struct tile t = tile_open(first, end, [](uint32_t row) { return row * WIDTH; });

		tile_add(t, e.inner, e.down + weight_at(expert * HIDDEN + strip * SIDE, 0, WIDTH),
			 WIDTH);
		tile_store(t, e.answers + first * HIDDEN + strip * SIDE, HIDDEN, -INFINITY);
	}
}

#endif
