/* SPDX-License-Identifier: MIT */
#include "check/ep.h"
#include "check/reference.h"

const char *const ep_mode_names[EP_MODES] = {
	"low latency, expert-major",
	"low latency, rank-major",
	"high throughput, flat",
	"high throughput, expert-major",
};

void ep_job(struct job *job, enum ep_mode mode)
{
	const uint32_t strides[EP_MODES] = {job->ranks * job->max_tokens, job->max_tokens};

	job->layout = mode == LL_EXPERTS || mode == HT_EXPERTS ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	job->stride = strides[mode];
	job->weighted = job->late_weights = job->bare = mode == LL_EXPERTS;
	job->out_id_bytes = mode == LL_RANKS ? 4 : 8;
	job->all_weights = mode == LL_RANKS;
	job->sorted = mode == HT_FLAT;
	job->align = mode == HT_EXPERTS ? job->align : 0;
	job->zero_pad = job->align > 1;
	job->rows = mode >= HT_FLAT ? job->rows : 0;
	job->grads &= mode >= HT_FLAT;
}

ncclEpGroupConfig_t ep_config(const struct job *job, enum ep_mode mode)
{
	ncclEpGroupConfig_t config = NCCL_EP_GROUP_CONFIG_INIT;

	config.algorithm = mode < HT_FLAT ? NCCL_EP_ALGO_LOW_LATENCY : NCCL_EP_ALGO_HIGH_THROUGHPUT;
	config.num_experts = job->experts;
	config.max_dispatch_tokens_per_rank = job->max_tokens;
	config.max_recv_tokens_per_rank = job->rows;
	config.max_token_bytes = 2 * job->hidden;
	return config;
}

ncclEpTensor_t *ep_tensor(struct ep_tensor *to, ncclDataType_t type, void *at, unsigned ndim,
			  size_t a, size_t b, size_t c)
{
	*to = (struct ep_tensor){{NCCL_EP_TENSOR_INIT_INLINE, ndim, type, at, .sizes = to->sizes},
				 {a, b, c}};
	return &to->t;
}

static ncclEpTensor_t *own(struct ep *e, enum buffer_id id, ncclDataType_t type, size_t columns)
{
	return ep_tensor(&e->tensors[id], type, e->x->buffers[id].at, 1 + !!columns,
			 e->x->buffers[id].rows, columns, 0);
}

static ncclEpTensor_t *received(struct ep *e, enum buffer_id id, ncclDataType_t type,
				size_t columns)
{
	if (e->mode >= HT_FLAT)
		return own(e, id, type, columns);
	return ep_tensor(&e->tensors[id], type, e->x->buffers[id].at, 3, e->x->sections,
			 e->x->job->stride, columns);
}

static void dispatch_describe(struct ep *e, const struct job *job, size_t slots)
{
	const ncclDataType_t fp8 = (ncclDataType_t)10,
			     scale = reference_scale_bytes(job) == 4 ? ncclFloat32 : ncclUint8;

	e->dispatch_in.tokens =
		own(e, IN_X, job->format == FERRY_BYTES ? fp8 : ncclBfloat16, job->hidden);
	e->dispatch_out.tokens =
		received(e, OUT_ROWS, job->format ? fp8 : ncclBfloat16, job->hidden);
	if (job->scale_count) {
		e->dispatch.quant_recipe = NCCL_EP_DISP_QUANT_FWD;
		e->dispatch_in.scales = own(e, IN_SCALES, scale, job->scale_count);
	}
	if (job->format >= FERRY_FP8)
		e->dispatch.quant_recipe = NCCL_EP_DISP_QUANT_DS_FP8E3M4;
	if (e->dispatch.quant_recipe)
		e->dispatch_out.scales = received(e, OUT_SCALES, scale, reference_scale_count(job));
	e->dispatch.round_scales = job->format == FERRY_FP8_POW2;
	e->at_dispatch.recv_topk_idx_kind =
		job->global_ids ? NCCL_EP_EXPERT_ID_GLOBAL : NCCL_EP_EXPERT_ID_AUTO;
	if (e->mode != LL_EXPERTS) {
		e->dispatch_in.topk_weights = own(e, IN_WEIGHTS, ncclFloat32, job->topk);
		e->dispatch_out.topk_weights = received(e, OUT_WEIGHTS, ncclFloat32, slots);
	}
	if (slots)
		e->dispatch_out.topk_idx =
			received(e, OUT_IDS, job->out_id_bytes == 4 ? ncclInt32 : ncclInt64, slots);
}

void ep_describe(struct ep *e, struct exchange *x, enum ep_mode mode)
{
	static const ncclEpLayout_t layouts[] = {NCCL_EP_LAYOUT_EXPERT_MAJOR,
						 NCCL_EP_LAYOUT_RANK_MAJOR, NCCL_EP_LAYOUT_FLAT,
						 NCCL_EP_LAYOUT_EXPERT_MAJOR};
	static const ncclDataType_t types[] = {[FERRY_BF16] = ncclBfloat16,
					       [FERRY_FP16] = ncclFloat16,
					       [FERRY_FP32] = ncclFloat32};
	const struct job *job = x->job;
	size_t slots = job->layout == FERRY_PER_EXPERT ? 0 : job->topk;

	*e = (struct ep){x,
			 mode,
			 layouts[mode],
			 .handle_config = NCCL_EP_HANDLE_CONFIG_INIT,
			 .at_update = NCCL_EP_LAYOUT_INFO_INIT,
			 .at_dispatch = NCCL_EP_LAYOUT_INFO_INIT,
			 .dispatch_in = NCCL_EP_DISPATCH_INPUTS_INIT,
			 .dispatch_out = NCCL_EP_DISPATCH_OUTPUTS_INIT,
			 .dispatch = NCCL_EP_DISPATCH_CONFIG_INIT,
			 .combine_in = NCCL_EP_COMBINE_INPUTS_INIT,
			 .combine_out = NCCL_EP_COMBINE_OUTPUTS_INIT,
			 .combine = NCCL_EP_COMBINE_CONFIG_INIT};
	e->handle_config.dispatch_output_per_expert_alignment = job->align;
	own(e, IN_IDS, job->id_bytes == 4 ? ncclInt32 : ncclInt64, job->topk);
	dispatch_describe(e, job, slots);
	e->combine_in.tokens = received(e, IN_ANSWERS, types[job->sum_format], job->hidden);
	e->combine_out.tokens = own(e, OUT_SUMS, types[job->sum_format], job->hidden);
	if (job->sums == FERRY_FP8_SUMS)
		e->combine.quant_recipe =
			mode < HT_FLAT ? NCCL_EP_COMB_QUANT_NVFP4 : NCCL_EP_COMB_QUANT_MXFP8;
	if (mode == LL_EXPERTS)
		e->combine_out.topk_weights = own(e, IN_LATE_WEIGHTS, ncclFloat32, job->topk);
	if (job->grads) {
		e->combine.pass_direction = NCCL_EP_BWD_PASS;
		e->combine_in.topk_weights = received(e, IN_GRADS, ncclFloat32, slots);
		e->combine_out.topk_weights = own(e, OUT_GRADS, ncclFloat32, job->topk);
	}
	if (mode == LL_RANKS)
		e->at_dispatch.src_rank_counters = own(e, OUT_RANK_TOKENS, ncclInt32, 0);
	else
		exchange_ignore(x, OUT_RANK_TOKENS);
	if (mode == LL_EXPERTS || mode == HT_FLAT)
		(mode == HT_FLAT ? &e->at_update : &e->at_dispatch)->expert_counters =
			own(e, OUT_EXPERT_ROWS, ncclInt32, 0);
	else
		exchange_ignore(x, OUT_EXPERT_ROWS);
	if (!slots)
		exchange_ignore(x, OUT_IDS);
	exchange_ignore(x, OUT_SOURCE_ROWS);
	exchange_ignore(x, OUT_STARTS);
	exchange_ignore(x, OUT_SOURCES);
}

ncclResult_t ep_update(struct ep *e)
{
	return ncclEpUpdateHandle(e->handle, &e->tensors[IN_IDS].t,
				  e->mode < HT_FLAT ? NULL : &e->at_update, (void *)e->x->stream);
}

ncclResult_t ep_dispatch(struct ep *e)
{
	return ncclEpDispatch(e->handle, &e->dispatch_in, &e->dispatch_out, &e->at_dispatch,
			      &e->dispatch, (void *)e->x->stream);
}

ncclResult_t ep_combine(struct ep *e)
{
	return ncclEpCombine(e->handle, &e->combine_in, &e->combine_out, &e->combine,
			     (void *)e->x->stream);
}
