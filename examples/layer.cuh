/* SPDX-License-Identifier: MIT */
/* One batch of a mixture-of-experts layer on made-up numbers, and a check of its result. */
#ifndef LAYER_CUH
#define LAYER_CUH

#include "expert_gemm.cuh"
#include "must.cuh"
#include <ferry_device.cuh>
#include <math.h>

enum : uint32_t {
	TOKENS = 128,
	EXPERTS = 256,
	TOPK = 8,
	ROWS = EXPERTS * TOKENS, /* that a rank has room for */
};

struct batch {
	int64_t ids[TOKENS][TOPK];
	float weights[TOKENS][TOPK];
	bf16 x[TOKENS][HIDDEN], y[TOKENS][HIDDEN];
	uint32_t wrong; /* values of y */
};

/* Kernels take it by value. It lasts as long as the program. */
struct layer {
	struct ferry_group *group;
	struct ferry_device dev;
	struct experts experts;
	struct batch *batch;
};

/* Where a step runs. */
struct lane {
	cudaStream_t stream;
	uint32_t sms;
};

/* Zeroed. */
template <typename T> static T *gpu_array(size_t n)
{
	T *array;

	CUDA(cudaMalloc(&array, n * sizeof(T)));
	CUDA(cudaMemset(array, 0, n * sizeof(T)));
	CUDA(cudaStreamSynchronize(NULL));
	return array;
}

static __host__ __device__ inline uint32_t mixed(uint64_t n)
{
	n = (n ^ n >> 29) * 0x9e3779b97f4a7c15;
	return (uint32_t)((n ^ n >> 32) * 0xbf58476d1ce4e5b9 >> 32);
}

/* From -1 to 1, and exact in BF16. */
static __host__ __device__ inline float made_up(uint64_t n)
{
	return (float)(mixed(n) % 129) / 64 - 1;
}

/* Of the weights of all ranks' experts. */
static __host__ __device__ inline float weight_of(bool is_down, size_t at)
{
	return made_up(2 * at + is_down);
}

static __global__ void weights_fill(struct experts e, uint32_t rank)
{
	const size_t n = (size_t)e.count * WIDTH * HIDDEN;

	for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
		e.up[i] = weight_of(false, rank * n + i);
		e.down[i] = weight_of(true, rank * n + i);
	}
}

/* A block works out one token's result in the plainest way, and counts what is wrong in it. */
static __global__ void token_check(struct batch *b)
{
	__shared__ float inner[TOPK][WIDTH];
	const uint32_t t = blockIdx.x;

	for (uint32_t nth = threadIdx.x; nth < TOPK * WIDTH; nth += blockDim.x) {
		const uint32_t k = nth / WIDTH, w = nth % WIDTH;
		float sum = 0;

		for (uint32_t h = 0; h < HIDDEN; h++)
			sum += (float)b->x[t][h] *
			       weight_of(false, weight_at(b->ids[t][k] * WIDTH + w, h, HIDDEN));
		inner[k][w] = fmaxf(sum, 0);
	}
	__syncthreads();
	for (uint32_t h = threadIdx.x; h < HIDDEN; h += blockDim.x) {
		float want = 0, squares = 0;

		for (uint32_t nth = 0; nth < TOPK * WIDTH; nth++) {
			const uint32_t k = nth / WIDTH, w = nth % WIDTH;
			const float term =
				b->weights[t][k] * inner[k][w] *
				weight_of(true, weight_at(b->ids[t][k] * HIDDEN + h, w, WIDTH));

			want += term;
			squares += term * term;
		}
		if (!(fabsf((float)b->y[t][h] - want) <= sqrtf(squares) / 16))
			atomicAdd(&b->wrong, 1);
	}
}

/* A kernel that loads at its first launch waits for those that run, which may wait for it. */
template <typename Kernel> static void kernel_load(Kernel *kernel)
{
	cudaFuncAttributes attributes;

	CUDA(cudaFuncGetAttributes(&attributes, kernel));
}

static inline void batch_make(struct batch *b, uint64_t seed)
{
	for (uint64_t t = 0, n = seed << 32; t < TOKENS; t++) {
		bool is_chosen[EXPERTS] = {};

		for (uint32_t k = 0; k < TOPK; k++) {
			do
				b->ids[t][k] = mixed(n++) % EXPERTS;
			while (is_chosen[b->ids[t][k]]);
			is_chosen[b->ids[t][k]] = true;
			b->weights[t][k] = made_up(n++);
		}
		for (uint32_t h = 0; h < HIDDEN; h++)
			b->x[t][h] = made_up(n++);
	}
}

static inline struct layer layer_open(struct ferry_group *group, uint32_t nth_batch)
{
	static struct batch made;
	struct layer l = {group};
	struct experts &e = l.experts;

	must(ferry_device_get(group, &l.dev), NULL);
	must(EXPERTS % l.dev.ranks, "the ranks must divide 256");
	batch_make(&made, 1 + nth_batch * l.dev.ranks + l.dev.rank);
	l.batch = gpu_array<struct batch>(1);
	CUDA(cudaMemcpy(l.batch, &made, sizeof(made), cudaMemcpyDefault));

	e = {EXPERTS / l.dev.ranks, l.dev.ranks * TOKENS};
	e.rows = gpu_array<int32_t>(e.count);
	e.up = gpu_array<bf16>(e.count * WIDTH * HIDDEN);
	e.down = gpu_array<bf16>(e.count * WIDTH * HIDDEN);
	e.inner = gpu_array<bf16>(ROWS * WIDTH);
	e.answers = gpu_array<bf16>(ROWS * HIDDEN);
	kernel_load(token_check);
	weights_fill<<<32, 512>>>(e, l.dev.rank);
	CUDA(cudaStreamSynchronize(NULL));
	return l;
}

/* Once the stream has ended. It is good until the next call. */
static inline const struct batch &batch_fetch(const struct layer &l, cudaStream_t s)
{
	static struct batch b;

	CUDA(cudaMemcpyAsync(&b, l.batch, sizeof(b), cudaMemcpyDefault, s));
	CUDA(cudaStreamSynchronize(s));
	must(ferry_group_error(l.group), NULL);
	return b;
}

static inline void layer_check(const struct layer &l, cudaStream_t s)
{
	token_check<<<TOKENS, 256, 0, s>>>(l.batch);
	CUDA(cudaGetLastError());
	must(batch_fetch(l, s).wrong > 0, "a result is wrong");
}

/* Of all the result's bits. It then spoils what the experts and the sums write. */
static inline uint64_t layer_hash(const struct layer &l, cudaStream_t s)
{
	uint64_t hash = 0;

	for (const auto &row : batch_fetch(l, s).y)
		for (bf16 value : row)
			hash = hash * 0x100000001b3 + __bfloat16_as_ushort(value);
	CUDA(cudaMemsetAsync(l.batch->y, 0xff, sizeof(l.batch->y), s));
	CUDA(cudaMemsetAsync(l.experts.inner, 0xff, sizeof(bf16[ROWS][WIDTH]), s));
	CUDA(cudaMemsetAsync(l.experts.answers, 0xff, sizeof(bf16[ROWS][HIDDEN]), s));
	return hash;
}

#endif
