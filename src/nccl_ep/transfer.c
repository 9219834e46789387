/* SPDX-License-Identifier: MIT */
/* Dispatch, combine and complete: each is one call of ferry's. */
#include "nccl_ep/layer.h"
#include <string.h>

#define FLOATS TYPE(ncclFloat32)

/* The form of an array with a row for each received one, of `columns`, or of one number if 0. */
static struct form received(ncclEpHandle_t h, const struct ferry_route *r, unsigned types,
			    size_t columns)
{
	if (h->fast)
		return FORM(types, 3, r->rows / r->stride, r->stride, columns);
	return (struct form){types, 1 + !!columns, {r->rows, columns}, true, 0};
}

static size_t slots_of(const struct ferry_route *r)
{
	return r->layout == FERRY_PER_EXPERT ? 0 : r->topk;
}

/* A handle over copied memory learns its tokens from the tensors, and if eager its rows. */
static struct ferry_route route_of(ncclEpHandle_t h, ncclEpPassDir_t direction,
				   const ncclEpTensor_t *own, const ncclEpTensor_t *theirs)
{
	struct ferry_route r = h->route;
	size_t most = r.layout == FERRY_PER_EXPERT ? INT32_MAX : r.rows;

	if (!h->knows_tokens && own && own->sizes && own->ndim)
		r.tokens = own->sizes[0] < UINT32_MAX ? (uint32_t)own->sizes[0] : UINT32_MAX;
	if (!h->updated && h->eager && theirs && theirs->sizes && theirs->ndim)
		r.rows = (uint32_t)(theirs->sizes[0] < most ? theirs->sizes[0] : most);
	ARGUMENT(direction <= NCCL_EP_BWD_PASS, "pass_direction is %u", direction);
	USAGE(!direction || !h->fast, "low latency has no backward pass");
	USAGE(!h->call, "the handle awaits ncclEpComplete");
	USAGE(r.topk, "the handle has had neither a num_topk nor an update");
	return r;
}

/* Rows travel as bytes, so the ranks compare the name of their one type. */
static void dtype_name(char name[4], unsigned types)
{
	/* By ncclDataType_t. */
	static const char names[][5] = {"i8",  "u8",  "i32",  "u32",  "i64",  "u64", "f16",
					"f32", "f64", "bf16", "e4m3", "e5m2", "e2m1"};

	for (size_t type = 0; type < sizeof(names) / sizeof(*names); type++)
		if (types == TYPE(type))
			memcpy(name, names[type], 4);
}

static void rows_describe(ncclEpHandle_t h, const struct ferry_route *r,
			  const ncclEpDispatchInputs_t *inputs,
			  const ncclEpDispatchOutputs_t *outputs, ncclEpDispQuant_t recipe,
			  struct ferry_dispatch *d)
{
	bool quantises = recipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4;
	struct form in = FORM(quantises ? TYPE(ncclBfloat16) : ~0U, 2, r->tokens, ANY), out;

	ARGUMENT(recipe <= NCCL_EP_DISP_QUANT_DS_FP8E3M4, "quant_recipe is %u", recipe);
	ARGUMENT((!inputs->scales || recipe == NCCL_EP_DISP_QUANT_FWD) &&
			 (!outputs->scales || recipe),
		 "scales are given that quant_recipe %u does not take", recipe);
	d->x = TENSOR(inputs->tokens, &in);
	dtype_name(d->dtype, in.types);
	d->hidden = (uint32_t)in.sizes[1] * (quantises ? 1 : in.element_bytes);
	/* FP8 is type 10, which older headers do not name. */
	out = received(h, r, quantises ? TYPE(10) | TYPE(ncclUint8) : in.types, in.sizes[1]);
	d->out = TENSOR(outputs->tokens, &out);
	if (!recipe)
		return;
	in = FORM(quantises ? FLOATS : ~0U, 2, r->tokens,
		  quantises ? (d->hidden + 127) / 128 : ANY);
	if (!quantises) {
		d->scales = TENSOR(inputs->scales, &in);
		dtype_name(d->scale_dtype, in.types);
		/* Whole words move faster. */
		d->scale_count = (uint32_t)in.sizes[1] * in.element_bytes;
		d->scale_bytes = d->scale_count % 4 ? 1 : 4;
		d->scale_count /= d->scale_bytes;
	}
	out = received(h, r, in.types, in.sizes[1]);
	d->out_scales = TENSOR(outputs->scales, &out);
	if (quantises && h->fast && h->group->config.version < 2)
		d->out_scale_strides =
			(struct ferry_strides){1, r->stride, in.sizes[1] * r->stride};
}

static void slots_describe(ncclEpHandle_t h, const struct ferry_route *r,
			   const ncclEpDispatchInputs_t *inputs,
			   const ncclEpDispatchOutputs_t *outputs, struct ferry_dispatch *d)
{
	struct form weights = received(h, r, FLOATS, slots_of(r)),
		    ids = received(h, r, INTEGERS, r->topk);

	d->weights = TENSOR(inputs->topk_weights, &FORM(FLOATS, 2, r->tokens, r->topk));
	d->out_weights = TENSOR(outputs->topk_weights, &weights);
	if (slots_of(r))
		d->out_ids = TENSOR(outputs->topk_idx, &ids);
	d->out_id_bytes = ids.element_bytes;
}

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t *inputs,
			    const ncclEpDispatchOutputs_t *outputs,
			    const ncclEpLayoutInfo_t *layout_info,
			    const ncclEpDispatchConfig_t *config, cudaStream_t stream)
{
	struct ferry_dispatch d = {sizeof(d), .format = FERRY_BYTES, .send_all = 1};
	ncclEpDispatchInputs_t in = {0};
	ncclEpDispatchOutputs_t out = {0};
	ncclEpDispatchConfig_t k = {0};
	ncclEpLayoutInfo_t info = {0};
	struct ferry_route r;

	ENTER;
	READ(in, inputs, 32);
	READ(out, outputs, 40);
	READ(info, layout_info, 40);
	READ(k, config, 20);
	if (!GIVEN(handle) || !WITHIN(handle->group) || !GIVEN(inputs) || !GIVEN(outputs))
		return RESULT;
	ferry_ep_warn_of_copies(handle->group);
	r = route_of(handle, k.pass_direction, in.tokens, out.tokens);
	d.sms = handle->group->config.dispatch_num_sms;
	/* API 1 has no recipes: the scales that are given choose. */
	if (handle->group->config.version < 2 && out.scales)
		k.quant_recipe = in.scales ? NCCL_EP_DISP_QUANT_FWD : NCCL_EP_DISP_QUANT_DS_FP8E3M4;
	if (k.quant_recipe == NCCL_EP_DISP_QUANT_DS_FP8E3M4)
		d.format = k.round_scales ? FERRY_FP8_POW2 : FERRY_FP8;
	rows_describe(handle, &r, &in, &out, k.quant_recipe, &d);
	ARGUMENT(!k.pass_direction || !(in.topk_weights || out.topk_weights || out.topk_idx),
		 "a backward dispatch takes no topk_weights and no topk_idx");
	ARGUMENT(slots_of(&r) || !out.topk_idx, "an expert-major layout has no outputs->topk_idx");
	ARGUMENT(info.recv_topk_idx_kind <= NCCL_EP_EXPERT_ID_GLOBAL, "recv_topk_idx_kind is %u",
		 info.recv_topk_idx_kind);
	if (!k.pass_direction && (slots_of(&r) || !handle->fast))
		slots_describe(handle, &r, &in, &out, &d);
	d.flags = (info.recv_topk_idx_kind == NCCL_EP_EXPERT_ID_GLOBAL ? FERRY_GLOBAL_IDS : 0) |
		  (r.align > 1 ? FERRY_ZERO_PAD : 0);
	if (handle->fast &&
	    USAGE(handle->updated, "a low-latency dispatch needs an update's topk_idx")) {
		d.flags |= FERRY_NEW_ROUTE | FERRY_ALL_WEIGHTS;
		d.ids = handle->ids;
		r.expert_rows =
			OPTIONAL(info.expert_counters,
				 &FORM(TYPE(ncclInt32), 1, r.experts / handle->group->ranks));
		r.rank_tokens = OPTIONAL(info.src_rank_counters,
					 &FORM(TYPE(ncclInt32), 1, handle->group->ranks));
	}
	if (!RESULT &&
	    !ferry_ep_note(ferry_dispatch(handle->group->core, &r, &d, stream,
					  k.send_only && handle->fast ? &handle->call : NULL)))
		handle->stream = stream;
	return RESULT;
}

static uint32_t sum_format_of(unsigned types)
{
	if (types == TYPE(ncclFloat16))
		return FERRY_FP16;
	return types == FLOATS ? FERRY_FP32 : FERRY_BF16;
}

/* A node's sum has scales of its own, so those of the experts' rows are only checked. */
static void recipe_describe(ncclEpHandle_t h, const struct ferry_route *r,
			    const ncclEpCombineInputs_t *inputs, ncclEpCombQuant_t recipe,
			    struct ferry_combine *d)
{
	struct form scales = received(h, r, FLOATS, 1);

	ARGUMENT(recipe <= NCCL_EP_COMB_QUANT_MXFP8, "quant_recipe is %u", recipe);
	ARGUMENT(recipe == NCCL_EP_COMB_QUANT_NVFP4 || !inputs->scales,
		 "scales are given that quant_recipe %u does not take", recipe);
	USAGE(recipe != NCCL_EP_COMB_QUANT_NVFP4 || h->fast,
	      "only low latency quantises a combine to NVFP4");
	if (RESULT || !recipe)
		return;
	(void)OPTIONAL(inputs->scales, &scales);
	d->flags |= FERRY_FP8_SUMS;
}

static void sums_describe(ncclEpHandle_t h, const struct ferry_route *r,
			  const ncclEpCombineInputs_t *inputs,
			  const ncclEpCombineOutputs_t *outputs, bool backward,
			  struct ferry_combine *d)
{
	struct form out = FORM(TYPE(ncclBfloat16) | TYPE(ncclFloat16) | FLOATS, 2, r->tokens, ANY),
		    in, slots = FORM(FLOATS, 2, r->tokens, r->topk);

	d->out = TENSOR(outputs->tokens, &out);
	d->format = sum_format_of(out.types);
	d->hidden = (uint32_t)out.sizes[1];
	in = received(h, r, out.types, out.sizes[1]);
	d->x = TENSOR(inputs->tokens, &in);
	ARGUMENT(backward || h->fast || !inputs->topk_weights,
		 "a forward combine takes no inputs->topk_weights");
	if (backward) {
		in = received(h, r, FLOATS, slots_of(r));
		d->flags = FERRY_GRADS;
		d->grads = TENSOR(inputs->topk_weights, &in);
		d->out_grads = TENSOR(outputs->topk_weights, &slots);
	} else if (h->fast && !slots_of(r)) {
		d->flags = FERRY_WEIGHTED | FERRY_NEW_WEIGHTS;
		d->weights = TENSOR(outputs->topk_weights, &slots);
	}
}

ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t *inputs,
			   const ncclEpCombineOutputs_t *outputs,
			   const ncclEpCombineConfig_t *config, cudaStream_t stream)
{
	struct ferry_combine d = {.size = sizeof(d), .send_all = 1};
	ncclEpCombineInputs_t in = {0};
	ncclEpCombineOutputs_t out = {0};
	ncclEpCombineConfig_t k = {0};
	struct ferry_route r;

	ENTER;
	READ(in, inputs, 24);
	READ(out, outputs, 24);
	READ(k, config, 16);
	if (!GIVEN(handle) || !WITHIN(handle->group) || !GIVEN(inputs) || !GIVEN(outputs))
		return RESULT;
	r = route_of(handle, k.pass_direction, out.tokens, in.tokens);
	d.sms = handle->group->config.combine_num_sms;
	sums_describe(handle, &r, &in, &out, k.pass_direction, &d);
	recipe_describe(handle, &r, &in, k.quant_recipe, &d);
	if (!RESULT &&
	    !ferry_ep_note(ferry_combine(handle->group->core, &r, &d, stream,
					 k.send_only && handle->fast ? &handle->call : NULL)))
		handle->stream = stream;
	return RESULT;
}

ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t *config,
			    cudaStream_t stream)
{
	ncclEpCompleteConfig_t unused;

	ENTER;
	(void)stream;
	READ(unused, config, 8);
	if (GIVEN(handle) && handle->call &&
	    !ferry_ep_note(ferry_complete(handle->group->core, handle->call, handle->stream)))
		handle->call = 0;
	return RESULT;
}
