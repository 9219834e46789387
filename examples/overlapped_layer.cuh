/* SPDX-License-Identifier: MIT */
/* A mixture-of-experts layer on made-up numbers, whose GEMM may overlap both of its transfers. */
#ifndef OVERLAPPED_LAYER_CUH
#define OVERLAPPED_LAYER_CUH

#include "expert_gemm.cuh"
#include "must.cuh"
#include <math.h>

enum {
	TOKENS = 128,
	HIDDEN = 7168,
	EXPERTS = 256,
	TOPK = 8,
	MOST_DEPTH = 1024,
};

struct layer {
	struct ferry_group *group;
	struct ferry_device dev;
	ferry_route_t route;
	ferry_dispatch_t dispatch;
	ferry_combine_t combine;
	struct gemm gemm;
	size_t words; /* of `arrived` and `answered`, which lie together */

	/* On the host. */
	int64_t ids[TOKENS][TOPK];
	float weights[TOKENS][TOPK];
	bf16 x[TOKENS][HIDDEN], y[TOKENS][HIDDEN];
};

/* ---- The three steps. With `early`, each tells the next what is ready. ---- */

static inline void layer_dispatch(const struct layer *l, uint32_t sms, bool early, cudaStream_t s,
				  uint32_t *call = NULL)
{
	ferry_dispatch_t dispatch = l->dispatch;

	dispatch.sms = sms;
	if (early)
		dispatch.out_ready = l->gemm.arrived;
	must(ferry_dispatch(l->group, &l->route, &dispatch, s, call), NULL);
}

static inline void layer_experts(const struct layer *l, uint32_t sms, bool early, cudaStream_t s)
{
	struct gemm gemm = l->gemm;

	if (!early)
		gemm.arrived = gemm.answered = NULL;
	expert_gemm<<<sms, 32 * GEMM_WARPS, 0, s>>>(l->dev, gemm);
	CUDA(cudaGetLastError());
}

static inline void layer_combine(const struct layer *l, uint32_t sms, bool early, cudaStream_t s,
				 uint32_t *call = NULL)
{
	ferry_combine_t combine = l->combine;

	combine.sms = sms;
	if (early) {
		combine.ready = l->gemm.answered;
		combine.ready_rows = SIDE;
		combine.ready_value = HIDDEN / STRIP_COLUMNS;
	}
	must(ferry_combine(l->group, &l->route, &combine, s, call), NULL);
}

/* The transfers' stream and the GEMM's, and the SMs of each. Both must fit the GPU at once. */
struct lanes {
	cudaStream_t transfers, experts;
	cudaEvent_t event;
	uint32_t transfer_sms, expert_sms;
};

static inline void stream_follow(cudaStream_t later, cudaStream_t earlier, cudaEvent_t event)
{
	CUDA(cudaEventRecord(event, earlier));
	CUDA(cudaStreamWaitEvent(later, event));
}

static inline void layer_in_turn(const struct layer *l, const struct lanes &on)
{
	const uint32_t sms = on.transfer_sms + on.expert_sms;

	layer_dispatch(l, sms, false, on.transfers);
	layer_experts(l, sms, false, on.transfers);
	layer_combine(l, sms, false, on.transfers);
}

/* Each kernel waits only for those launched before it, so it is safe if CUDA runs them in turn. */
static inline void layer_overlapped(const struct layer *l, const struct lanes &on)
{
	CUDA(cudaMemsetAsync(l->gemm.arrived, 0, l->words * sizeof(uint32_t), on.transfers));
	stream_follow(on.experts, on.transfers, on.event);
	layer_dispatch(l, on.transfer_sms, true, on.transfers);
	layer_experts(l, on.expert_sms, true, on.experts);
	layer_combine(l, on.transfer_sms, true, on.transfers);
	stream_follow(on.transfers, on.experts, on.event);
}

/* ---- Its numbers ---- */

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

static __global__ void weights_fill(bf16 *weights, size_t n, uint64_t first)
{
	for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
		weights[i] = __float2bfloat16(made_up(first + i));
}

/* Gives this rank's experts weights of so many rows. */
static inline void layer_deepen(struct layer *l, uint32_t depth)
{
	const size_t n = (size_t)l->gemm.experts * depth * HIDDEN;

	l->gemm.depth = depth;
	weights_fill<<<64, 256>>>((bf16 *)l->gemm.weights, n, l->dev.rank * n);
	CUDA(cudaStreamSynchronize(NULL));
}

static inline void *gpu_copy(const void *from, size_t bytes)
{
	void *to;

	CUDA(cudaMalloc(&to, bytes));
	CUDA(from ? cudaMemcpy(to, from, bytes, cudaMemcpyDefault) : cudaMemset(to, 0, bytes));
	return to;
}

static inline void tokens_make(struct layer *l, uint64_t seed)
{
	for (uint64_t t = 0, n = seed << 32; t < TOKENS; t++) {
		bool is_chosen[EXPERTS] = {};

		for (int k = 0; k < TOPK; k++) {
			do
				l->ids[t][k] = mixed(n++) % EXPERTS;
			while (is_chosen[l->ids[t][k]]);
			is_chosen[l->ids[t][k]] = true;
			l->weights[t][k] = made_up(n++);
		}
		for (int h = 0; h < HIDDEN; h++)
			l->x[t][h] = __float2bfloat16(made_up(n++));
	}
}

static inline void route_make(struct layer *l)
{
	ferry_route_t *route = &l->route;
	size_t send_bytes, recv_bytes;

	route->size = sizeof(*route);
	route->tokens = route->max_tokens = TOKENS;
	route->experts = EXPERTS;
	route->topk = TOPK;
	route->layout = FERRY_PER_EXPERT;
	route->stride = l->dev.ranks * TOKENS;
	route->rows = EXPERTS * TOKENS;
	must(ferry_route_bytes(l->group, route, &send_bytes, &recv_bytes), NULL);
	route->send_part = gpu_copy(NULL, send_bytes);
	route->recv_part = gpu_copy(NULL, recv_bytes);
	route->expert_rows = (int32_t *)gpu_copy(NULL, sizeof(int32_t[EXPERTS]));
}

/* It lasts as long as the program. */
static inline struct layer *layer_open(struct ferry_group *group, uint32_t batch, uint32_t depth)
{
	const size_t rows_bytes = sizeof(bf16[EXPERTS][TOKENS][HIDDEN]);
	struct layer *l = (struct layer *)calloc(1, sizeof(*l));
	struct gemm *g = &l->gemm;
	cudaFuncAttributes attributes;

	/* This loads the GEMM, which at its first launch would wait for the running kernels. */
	CUDA(cudaFuncGetAttributes(&attributes, expert_gemm));
	must(!l, "out of memory");
	l->group = group;
	must(ferry_device_get(group, &l->dev), NULL);
	must(EXPERTS % l->dev.ranks, "the ranks must divide 256");
	tokens_make(l, 1 + batch * l->dev.ranks + l->dev.rank);
	route_make(l);

	*g = {EXPERTS / l->dev.ranks, l->route.stride, HIDDEN};
	g->rows = (bf16 *)gpu_copy(NULL, rows_bytes);
	g->answers = (bf16 *)gpu_copy(NULL, rows_bytes);
	g->weights = (bf16 *)gpu_copy(NULL, g->experts * sizeof(bf16[MOST_DEPTH][HIDDEN]));
	g->counts = l->route.expert_rows;
	l->words = g->experts + l->route.rows / SIDE;
	g->arrived = (uint32_t *)gpu_copy(NULL, l->words * sizeof(uint32_t));
	g->answered = g->arrived + g->experts;

	l->dispatch = {sizeof(l->dispatch), FERRY_NEW_ROUTE, FERRY_BF16, HIDDEN};
	l->dispatch.ids = gpu_copy(l->ids, sizeof(l->ids));
	l->dispatch.weights = (float *)gpu_copy(l->weights, sizeof(l->weights));
	l->dispatch.x = gpu_copy(l->x, sizeof(l->x));
	l->dispatch.out = (void *)g->rows;
	l->combine = {sizeof(l->combine), FERRY_WEIGHTED, HIDDEN};
	l->combine.x = g->answers;
	l->combine.out = gpu_copy(NULL, sizeof(l->y));
	layer_deepen(l, depth);
	return l;
}

/* One column of a token's result, and the sum of its terms' magnitudes. */
static inline float result_of(const struct layer *l, int t, uint64_t column, float *magnitude)
{
	const uint64_t depth = l->gemm.depth;
	float sum = *magnitude = 0;

	for (int k = 0; k < TOPK; k++) {
		const uint64_t strip = (l->ids[t][k] * HIDDEN + column) / STRIP_COLUMNS;
		float answer = 0;

		for (uint64_t d = 0; d < depth; d++)
			answer += __bfloat162float(l->x[t][d]) *
				  made_up((strip * depth + d) * STRIP_COLUMNS +
					  column % STRIP_COLUMNS);
		sum += l->weights[t][k] * answer;
		*magnitude += fabsf(l->weights[t][k] * answer);
	}
	return sum;
}

/* Checks some columns of each token, returns a hash of all bits, and spoils what a run writes. */
static inline uint64_t layer_check(struct layer *l, const struct lanes &on)
{
	const size_t rows_bytes = sizeof(bf16[EXPERTS][TOKENS][HIDDEN]);
	uint64_t hash = 0;

	CUDA(cudaMemcpyAsync(l->y, l->combine.out, sizeof(l->y), cudaMemcpyDefault, on.transfers));
	CUDA(cudaMemsetAsync(l->combine.out, 0xff, sizeof(l->y), on.transfers));
	CUDA(cudaMemsetAsync(l->dispatch.out, 0xff, rows_bytes, on.transfers));
	CUDA(cudaMemsetAsync(l->gemm.answers, 0xff, rows_bytes, on.transfers));
	CUDA(cudaStreamSynchronize(on.transfers));
	must(ferry_group_error(l->group), NULL);
	for (int t = 0; t < TOKENS; t++) {
		for (int h = t; h < HIDDEN; h += 1000) {
			float magnitude, want = result_of(l, t, h, &magnitude);

			must(!(fabsf(__bfloat162float(l->y[t][h]) - want) <= magnitude / 64),
			     "a result is wrong");
		}
		for (int h = 0; h < HIDDEN; h++)
			hash = hash * 0x100000001b3 + __bfloat16_as_ushort(l->y[t][h]);
	}
	return hash;
}

/* A rank's SMs are those that the group gives it: a share, if ranks have one GPU together. */
static inline struct lanes lanes_open(struct ferry_group *group, uint32_t transfer_sms)
{
	struct ferry_stats stats = {sizeof(stats)};
	struct lanes on;

	must(ferry_group_stats(group, &stats), NULL);
	must(stats.sms <= transfer_sms, "no SM is left for the experts");
	on.transfer_sms = transfer_sms;
	on.expert_sms = stats.sms - transfer_sms;
	CUDA(cudaStreamCreateWithFlags(&on.transfers, cudaStreamNonBlocking));
	CUDA(cudaStreamCreateWithFlags(&on.experts, cudaStreamNonBlocking));
	CUDA(cudaEventCreateWithFlags(&on.event, cudaEventDisableTiming));
	return on;
}

#endif
