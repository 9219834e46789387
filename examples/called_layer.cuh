/* SPDX-License-Identifier: MIT */
/* The layer by a dispatch and a combine: in turn with the experts, or beside them. */
#ifndef CALLED_LAYER_CUH
#define CALLED_LAYER_CUH

#include "layer.cuh"

enum : uint32_t {
	GEMM_THREADS = 640 /* so that each tile of the first GEMM has a warp, also on fewer SMs */
};

struct called {
	struct layer l;
	ferry_route_t route;
	ferry_dispatch_t dispatch;
	ferry_combine_t combine;
	uint32_t *arrived, *answered; /* [experts] each, one after the other */
};

/* ---- The experts. With words, they wait for the dispatch and tell the combine. ---- */

struct dispatched_rows {
	const struct ferry_device *dev;
	const bf16 *rows;
	const uint32_t *arrived;

	__device__ bool expert_wait(uint32_t expert) const
	{
		return !arrived || ferry_dev_expert_wait(FERRY_WARP, dev, &arrived[expert]);
	}
	__device__ uint32_t row_at(uint32_t row) const
	{
		return row * HIDDEN;
	}
	__device__ const bf16 *slice_wait(uint32_t slice) const
	{
		return rows + slice * SLICE;
	}
};

static __global__ void __launch_bounds__(GEMM_THREADS, 1)
	called_up(const __grid_constant__ struct layer l, const bf16 *rows, const uint32_t *arrived)
{
	experts_up(l.experts, dispatched_rows{&l.dev, rows, arrived});
}

static __global__ void __launch_bounds__(GEMM_THREADS, 1)
	called_down(const __grid_constant__ struct experts e, uint32_t *answered)
{
	for (uint32_t nth = warp_id(); nth < e.count * STRIPS; nth += warp_count()) {
		strip_down(e, nth / STRIPS, nth % STRIPS);
		if (answered)
			ferry_dev_answers_ready(FERRY_WARP, &answered[nth / STRIPS]);
	}
}

/* ---- The steps ---- */

static inline void step_dispatch(const struct called &c, struct lane on, uint32_t *arrived = NULL,
				 uint32_t *call = NULL)
{
	ferry_dispatch_t dispatch = c.dispatch;

	dispatch.sms = on.sms;
	dispatch.out_ready = arrived;
	must(ferry_dispatch(c.l.group, &c.route, &dispatch, on.stream, call), NULL);
}

static inline void step_up(const struct called &c, struct lane on, const uint32_t *arrived = NULL)
{
	called_up<<<on.sms, GEMM_THREADS, 0, on.stream>>>(c.l, (bf16 *)c.dispatch.out, arrived);
	CUDA(cudaGetLastError());
}

static inline void step_down(const struct called &c, struct lane on, uint32_t *answered = NULL)
{
	called_down<<<on.sms, GEMM_THREADS, 0, on.stream>>>(c.l.experts, answered);
	CUDA(cudaGetLastError());
}

static inline void step_combine(const struct called &c, struct lane on,
				const uint32_t *answered = NULL, uint32_t *call = NULL)
{
	ferry_combine_t combine = c.combine;

	combine.sms = on.sms;
	combine.ready = answered;
	if (answered)
		combine.ready_value = STRIPS;
	must(ferry_combine(c.l.group, &c.route, &combine, on.stream, call), NULL);
}

static inline void called_in_turn(const struct called &c, struct lane on)
{
	step_dispatch(c, on);
	step_up(c, on);
	step_down(c, on);
	step_combine(c, on);
}

/* Both must fit the GPU at once. */
struct lanes {
	struct lane transfers, experts;
	cudaEvent_t event;
};

static inline void lane_follow(struct lane later, struct lane earlier, cudaEvent_t event)
{
	CUDA(cudaEventRecord(event, earlier.stream));
	CUDA(cudaStreamWaitEvent(later.stream, event));
}

/* Each kernel waits only for those launched before it, so it is safe if CUDA runs them in turn. */
static inline void called_overlapped(const struct called &c, const struct lanes &on)
{
	CUDA(cudaMemsetAsync(c.arrived, 0, 2 * c.l.experts.count * sizeof(uint32_t),
			     on.transfers.stream));
	lane_follow(on.experts, on.transfers, on.event);
	step_dispatch(c, on.transfers, c.arrived);
	step_up(c, on.experts, c.arrived);
	step_down(c, on.experts, c.answered);
	step_combine(c, on.transfers, c.answered);
	lane_follow(on.transfers, on.experts, on.event);
}

/* ---- Opening ---- */

static inline ferry_route_t route_open(const struct layer &l)
{
	ferry_route_t route = {sizeof(route), TOKENS, TOKENS, EXPERTS, TOPK};
	size_t send_bytes, recv_bytes;

	route.layout = FERRY_PER_EXPERT;
	route.stride = l.experts.stride;
	route.rows = ROWS;
	must(ferry_route_bytes(l.group, &route, &send_bytes, &recv_bytes), NULL);
	route.send_part = gpu_array<char>(send_bytes);
	route.recv_part = gpu_array<char>(recv_bytes);
	route.expert_rows = l.experts.rows;
	return route;
}

static inline struct called called_open(const struct layer &l)
{
	struct called c = {l, route_open(l)};

	kernel_load(called_up);
	kernel_load(called_down);
	c.arrived = gpu_array<uint32_t>(2 * l.experts.count);
	c.answered = c.arrived + l.experts.count;

	c.dispatch = {sizeof(c.dispatch), FERRY_NEW_ROUTE, FERRY_BF16, HIDDEN};
	c.dispatch.ids = l.batch->ids;
	c.dispatch.weights = l.batch->weights[0];
	c.dispatch.x = l.batch->x;
	c.dispatch.out = gpu_array<bf16>(ROWS * HIDDEN);
	c.combine = {sizeof(c.combine), FERRY_WEIGHTED, HIDDEN};
	c.combine.x = l.experts.answers;
	c.combine.out = l.batch->y;
	/* The fused layer has no node sums, and they would round differently. */
	if (stats_of(l.group).nodes < l.dev.ranks)
		c.combine.flags |= FERRY_NO_NODE_SUM;
	return c;
}

/* As layer_hash(), and it spoils the dispatched rows too. */
static inline uint64_t called_hash(const struct called &c, cudaStream_t s)
{
	CUDA(cudaMemsetAsync(c.dispatch.out, 0xff, sizeof(bf16[ROWS][HIDDEN]), s));
	return layer_hash(c.l, s);
}

/* A rank's SMs are those that the group gives it: a share, if ranks have one GPU together. */
static inline struct lanes lanes_open(struct ferry_group *group, uint32_t transfer_sms)
{
	const uint32_t sms = stats_of(group).sms;
	struct lanes on = {{NULL, transfer_sms}, {NULL, sms - transfer_sms}};

	must(sms <= transfer_sms, "no SM is left for the experts");
	CUDA(cudaStreamCreateWithFlags(&on.transfers.stream, cudaStreamNonBlocking));
	CUDA(cudaStreamCreateWithFlags(&on.experts.stream, cudaStreamNonBlocking));
	CUDA(cudaEventCreateWithFlags(&on.event, cudaEventDisableTiming));
	return on;
}

#endif
