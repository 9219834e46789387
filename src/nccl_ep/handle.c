/* SPDX-License-Identifier: MIT */
/* A handle is a route's description. Its memory is the send part, and then the receive part. */
#include "nccl_ep/layer.h"
#include <stdlib.h>

/* Describes the largest route of a layout. Returns the bytes of its parts. */
static size_t handle_plan(ncclEpHandle_t h, ncclEpLayout_t layout,
			  const ncclEpHandleConfig_t *config, int topk)
{
	const ncclEpGroupConfig_t *k = &h->group->config;
	uint64_t most = k->max_dispatch_tokens_per_rank, all = most * h->group->ranks;
	bool experts = layout == NCCL_EP_LAYOUT_EXPERT_MAJOR;
	ncclEpHandleConfig_t options = {0};
	uint64_t rows, align;
	size_t send_bytes = 0, recv_bytes = 0;

	READ(options, config, 16);
	h->fast = k->algorithm == NCCL_EP_ALGO_LOW_LATENCY;
	h->eager = !h->fast && !k->max_recv_tokens_per_rank;
	h->most_topk = topk > 0 ? (uint32_t)topk : (k->num_topk ? k->num_topk : FERRY_MAX_TOPK);
	align = experts && !h->fast ? options.dispatch_output_per_expert_alignment : 0;
	rows = h->fast && experts ? most * k->num_experts : all;
	rows = h->fast || h->eager ? rows : k->max_recv_tokens_per_rank;
	ARGUMENT(experts || layout == (h->fast ? NCCL_EP_LAYOUT_RANK_MAJOR : NCCL_EP_LAYOUT_FLAT),
		 "layout is %u, which this group's algorithm does not have", layout);
	ARGUMENT(topk > 0 || !h->fast, "num_topk is %d, but low latency needs it", topk);
	ARGUMENT(!k->num_topk || h->most_topk <= k->num_topk,
		 "num_topk is %d, but the group's is %u", topk, k->num_topk);
	ARGUMENT(!(align & (align - 1)) && align <= INT32_MAX,
		 "the alignment is %zu: expected a power of two, up to 2^30", (size_t)align);
	USAGE(rows <= INT32_MAX, "the outputs would have %zu rows: the limit is %d", (size_t)rows,
	      INT32_MAX);
	h->route = (struct ferry_route){
		.size = sizeof(h->route),
		.tokens = (uint32_t)most,
		.max_tokens = (uint32_t)most,
		.experts = k->num_experts,
		.topk = h->most_topk,
		.layout = experts ? FERRY_PER_EXPERT : FERRY_PER_RANK,
		.align = (uint32_t)align,
		.stride = h->fast ? (uint32_t)(experts ? all : most) : 0,
		.rows = (uint32_t)rows,
		.flags = (layout == NCCL_EP_LAYOUT_FLAT ? FERRY_SORT_SLOTS : 0) |
			 (!h->fast && k->overflow_policy == NCCL_EP_OVERFLOW_DROP ? FERRY_DROP : 0),
	};
	if (!RESULT)
		ferry_ep_note(
			ferry_route_bytes(h->group->core, &h->route, &send_bytes, &recv_bytes));
	h->route.topk = topk > 0 ? h->most_topk : 0;
	return send_bytes + recv_bytes;
}

/* It depends on the route's own top-K, so that any handle over a copy finds it. */
static void recv_part_place(ncclEpGroup_t group, struct ferry_route *r)
{
	struct ferry_route largest = *r;
	size_t send_bytes = 0;

	largest.tokens = r->max_tokens;
	if (!RESULT && r->topk)
		ferry_ep_note(ferry_route_bytes(group->core, &largest, &send_bytes, NULL));
	r->recv_part = (char *)r->send_part + send_bytes;
}

ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t group, ncclEpLayout_t layout,
				 const ncclEpHandleConfig_t *config, size_t *bytes, int num_topk)
{
	ENTER;
	if (GIVEN(group) && GIVEN(bytes))
		*bytes = handle_plan(&(struct ncclEpHandle){.group = group}, layout, config,
				     num_topk);
	return RESULT;
}

static cudaError_t memory_take(const ncclEpAllocConfig_t *by, void **at, size_t bytes)
{
	return by->alloc_fn ? by->alloc_fn(at, bytes, by->context) : cudaMalloc(at, bytes);
}

ncclResult_t ncclEpInitHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
			      const ncclEpHandleConfig_t *config, int num_topk,
			      const ncclEpTensor_t *handle_mem)
{
	struct ncclEpHandle h = {.group = group, .owned = !handle_mem};
	struct form form = {TYPE(ncclUint8), 1, .slack = true};

	ENTER;
	if (!GIVEN(handle) || !WITHIN(group))
		return RESULT;
	form.sizes[0] = handle_plan(&h, layout, config, num_topk);
	h.route.send_part = OPTIONAL(handle_mem, &form);
	if (!RESULT && h.owned)
		ferry_ep_holds(
			!memory_take(&group->config.alloc, &h.route.send_part, form.sizes[0]),
			ncclUnhandledCudaError, "cannot allocate %zu bytes", form.sizes[0]);
	if (RESULT || !(*handle = malloc(sizeof(h))))
		return RESULT ? RESULT : ncclSystemError;
	recv_part_place(group, &h.route);
	**handle = h;
	return ncclSuccess;
}

ncclResult_t ncclEpImportHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
				const ncclEpHandleConfig_t *config,
				const ncclEpHandleState_t *state, const ncclEpTensor_t *handle_mem)
{
	ncclEpHandleState_t s = {0};

	ENTER;
	READ(s, state, 20);
	if (!GIVEN(group) || !GIVEN(state) || !GIVEN(handle_mem))
		return RESULT;
	USAGE(group->config.algorithm == NCCL_EP_ALGO_HIGH_THROUGHPUT,
	      "only high throughput imports a handle");
	ARGUMENT((unsigned)s.num_tokens <= group->config.max_dispatch_tokens_per_rank,
		 "num_tokens is %d, but the group is for up to %u", s.num_tokens,
		 group->config.max_dispatch_tokens_per_rank);
	ARGUMENT(s.num_topk > 0, "num_topk is %d: expected that of the update", s.num_topk);
	ARGUMENT(s.topk_idx_datatype == ncclInt32 || s.topk_idx_datatype == ncclInt64,
		 "topk_idx_datatype is %d: expected ncclInt32 or ncclInt64", s.topk_idx_datatype);
	if (RESULT || ncclEpInitHandle(handle, group, layout, config, s.num_topk, handle_mem))
		return RESULT ? RESULT : ncclSystemError;
	(*handle)->route.tokens = (uint32_t)s.num_tokens;
	(*handle)->route.id_bytes = s.topk_idx_datatype == ncclInt32 ? 4 : 8;
	(*handle)->knows_tokens = true;
	return ncclSuccess;
}

/* All but a flat layout's expert counters have one type. */
static void counters_describe(uint32_t ranks, ncclEpLayoutInfo_t *layout_info,
			      struct ferry_route *r)
{
	struct form form = {INTEGERS, 1, {r->experts / ranks}, false, 4};

	if (r->layout == FERRY_PER_EXPERT) {
		r->section_sizes = OPTIONAL(layout_info->expert_counters, &form);
		r->section_firsts = OPTIONAL(layout_info->expert_offsets, &form);
	} else {
		r->expert_rows = OPTIONAL(layout_info->expert_counters,
					  &FORM(TYPE(ncclInt32), 1, form.sizes[0]));
		ARGUMENT(!layout_info->expert_offsets, "a flat layout has no expert_offsets");
	}
	form.sizes[0] = 1;
	r->rows_needed = OPTIONAL(layout_info->recv_total_counter, &form);
	r->extent_bytes = form.element_bytes;
}

ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t *topk_idx,
				const ncclEpLayoutInfo_t *layout_info, cudaStream_t stream)
{
	struct form form = FORM(INTEGERS, 2, ANY, ANY);
	ncclEpLayoutInfo_t info = {0};
	struct ferry_counts counts = {.size = sizeof(counts)};
	struct ferry_route r, counted;
	const void *ids;

	ENTER;
	if (!GIVEN(handle) || !WITHIN(handle->group))
		return RESULT;
	READ(info, layout_info, 40);
	ids = TENSOR(topk_idx, &form);
	ARGUMENT(form.sizes[0] <= handle->route.max_tokens && form.sizes[1] &&
			 form.sizes[1] <= handle->most_topk,
		 "topk_idx is [%zu, %zu], but the handle is for up to [%u, %u]", form.sizes[0],
		 form.sizes[1], handle->route.max_tokens, handle->most_topk);
	ARGUMENT(!handle->fast || !layout_info,
		 "with low latency, layout_info is ncclEpDispatch's");
	USAGE(!handle->call, "the handle awaits ncclEpComplete");
	r = handle->route;
	r.tokens = (uint32_t)form.sizes[0];
	r.topk = (uint32_t)form.sizes[1];
	r.id_bytes = form.element_bytes;
	recv_part_place(handle->group, &r);
	counted = r;
	counters_describe(handle->group->ranks, &info, &counted);
	if (!RESULT && !handle->fast)
		ferry_ep_note(ferry_route(handle->group->core, &counted, ids,
					  handle->eager ? &counts : NULL, stream));
	if (RESULT)
		return RESULT;
	handle->route = r;
	handle->route.rows = handle->eager ? counts.rows : r.rows;
	handle->ids = ids;
	handle->updated = handle->knows_tokens = true;
	return ncclSuccess;
}

ncclResult_t ncclEpCreateHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
				const ncclEpTensor_t *topk_idx,
				const ncclEpLayoutInfo_t *layout_info,
				const ncclEpHandleConfig_t *config, cudaStream_t stream)
{
	struct form form = FORM(INTEGERS, 2, ANY, ANY);
	ncclResult_t result;

	ENTER;
	if (WITHIN(group))
		TENSOR(topk_idx, &form);
	if (RESULT || ncclEpInitHandle(handle, group, layout, config, (int)form.sizes[1], NULL))
		return RESULT;
	result = ncclEpUpdateHandle(*handle, topk_idx, layout_info, stream);
	if (result) {
		ncclEpHandleDestroy(*handle);
		*handle = NULL;
	}
	return result;
}

ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle)
{
	/* A call that stayed open would keep one of the group's two channels. */
	ncclResult_t result = handle ? ncclEpComplete(handle, NULL, NULL) : ncclSuccess;
	void *own = handle && handle->owned ? handle->route.send_part : NULL;
	const ncclEpAllocConfig_t *by = own ? &handle->group->config.alloc : NULL;

	if (own && (by->free_fn ? by->free_fn(own, by->context) : cudaFree(own)))
		result = ncclUnhandledCudaError;
	free(handle);
	return result;
}
