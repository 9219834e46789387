/* SPDX-License-Identifier: MIT */
/* NCCL EP's structs, and what its calls refuse. */
#include "test/support/ep_team.h"

TestSuite(nccl_ep_errors, .init = ep_log_capture, .timeout = 120);

Test(nccl_ep_errors, structs_have_the_sizes_and_offsets_of_api_3)
{
	const size_t sizes[][2] = {
		{sizeof(ncclEpTensor_t), 48},
		{sizeof(ncclEpGroupConfig_t), 120},
		{sizeof(ncclEpLayoutInfo_t), 48},
		{sizeof(ncclEpHandleConfig_t), 16},
		{sizeof(ncclEpHandleState_t), 20},
		{sizeof(ncclEpDispatchInputs_t), 32},
		{sizeof(ncclEpDispatchOutputs_t), 40},
		{sizeof(ncclEpCombineInputs_t), 32},
		{sizeof(ncclEpCombineOutputs_t), 24},
		{sizeof(ncclEpDispatchConfig_t), 24},
		{sizeof(ncclEpCombineConfig_t), 20},
		{sizeof(ncclEpCompleteConfig_t), 8},
		{sizeof(ncclEpTensorAllocConfig_t), 8},
		{offsetof(ncclEpGroupConfig_t, alloc), 56},
		{offsetof(ncclEpGroupConfig_t, zero_copy), 96},
		{offsetof(ncclEpGroupConfig_t, dispatch_num_sms), 112},
		{offsetof(ncclEpLayoutInfo_t, recv_topk_idx_kind), 40},
		{offsetof(ncclEpCombineInputs_t, scales), 24},
		{offsetof(ncclEpDispatchConfig_t, quant_recipe), 20},
		{offsetof(ncclEpCombineConfig_t, quant_recipe), 16},
	};
	int version = 0;

	for (size_t i = 0; i < LENGTH(sizes); i++)
		cr_assert_eq(sizes[i][0], sizes[i][1], "line %zu of the table", i);
	cr_assert(!ncclEpGetVersion(&version) && version == 200);
}

Test(nccl_ep_errors, a_descriptor_copies_its_sizes_and_only_its_own_kind_is_destroyed)
{
	ncclEpTensor_t *t = NULL, own = NCCL_EP_TENSOR_INIT;
	size_t sizes[] = {3, 5};

	cr_assert_eq(ncclEpTensorAlloc(&t, 0, ncclInt32, sizes, NULL), ncclInvalidArgument);
	cr_assert_eq(ncclEpTensorAlloc(&t, 2, ncclInt32, sizes, NULL), ncclSuccess);
	sizes[1] = 0;
	cr_assert(t->magic == 0xBEEFBEEF && t->ndim == 2 && t->sizes[1] == 5 && !t->data);
	cr_assert_eq(ncclEpTensorDestroy(&own), ncclInvalidArgument);
	cr_assert(!ncclEpTensorDestroy(t) && !ncclEpTensorDestroy(NULL));
}

/* Tries a call with one thing changed. It returns that result, and logs these words. */
#define BAD(lvalue, value, call, result, words)                                                    \
	do {                                                                                       \
		__typeof__(lvalue) good = (lvalue);                                                \
		int before = log_count(words);                                                     \
                                                                                                   \
		(lvalue) = (value);                                                                \
		CHECK(r, (call) == ncclInvalid##result && log_count(words) == before + 1, words);  \
		(lvalue) = good;                                                                   \
	} while (0)

static void bad_groups(struct rank *r, struct ep_round_trip *p)
{
	ncclEpGroup_t g;

#define CREATE ncclEpCreateGroup(&g, ep_comm(r), &p->config)
	BAD(p->config.size, 92, CREATE, Argument, "config has size 92");
	BAD(p->config.magic, 0, CREATE, Argument, "from its _INIT macro");
	BAD(p->config.algorithm, 2, CREATE, Argument, "algorithm is 2");
	BAD(p->config.num_experts, 0, CREATE, Argument, "must not be 0");
	BAD(p->config.max_recv_tokens_per_rank, 69, CREATE, Argument, "is 69, below");
	BAD(p->config.alloc.free_fn, NULL, CREATE, Usage, "both alloc_fn and free_fn");
	p->config.overflow_policy = NCCL_EP_OVERFLOW_DROP;
	BAD(p->config.max_recv_tokens_per_rank, 0, CREATE, Usage, "DROP needs max_recv");
	BAD(g, NULL, ncclEpCreateGroup(&g, NULL, &p->config), Argument, "comm is NULL");
	BAD(g, p->group, ncclEpMaskClean(g, NULL), Usage, "without enable_mask");
	BAD(g, p->group, ncclEpGetAsyncError(g, &(int){0}), Usage, "without enable_mask");
}

static void bad_handles(struct rank *r, struct ep_round_trip *p)
{
	struct ep *e = &p->e;
	struct ep_tensor small, *ids = &e->tensors[IN_IDS];
	ncclEpTensor_t *memory = NULL;
	ncclEpHandle_t h;
	int topk = 4;

#define INIT ncclEpInitHandle(&h, p->group, e->layout, &e->handle_config, topk, memory)
	BAD(e->layout, NCCL_EP_LAYOUT_UNSET, INIT, Argument, "layout is 0");
	BAD(e->layout, NCCL_EP_LAYOUT_RANK_MAJOR, INIT, Argument, "layout is 2");
	BAD(topk, 33, INIT, Argument, "the limits are 1 and 32");
	BAD(e->handle_config.dispatch_output_per_expert_alignment, 24, INIT, Argument,
	    "a power of two");
	BAD(memory, ep_tensor(&small, ncclUint8, ids->t.data, 1, 64, 0, 0), INIT, Argument,
	    "handle_mem has size 64");
	BAD(ids->t.datatype, ncclFloat32, ep_update(e), Argument,
	    "topk_idx cannot have datatype 7");
	BAD(ids->sizes[0], 71, ep_update(e), Argument, "is for up to [70, 4]");
	BAD(ids->t.magic, 0, ep_update(e), Argument, "NCCL_EP_TENSOR_INIT");
	BAD(e->handle, NULL, ep_update(e), Argument, "handle is NULL");
}

static void bad_imports(struct rank *r, struct ep_round_trip *p)
{
	ncclEpHandleState_t state = {sizeof(state), NCCL_EP_MAGIC, 70, 4, ncclInt64};
	struct ep_tensor small;
	ncclEpTensor_t *memory =
		ep_tensor(&small, ncclUint8, p->e.tensors[IN_IDS].t.data, 1, 64, 0, 0);
	ncclEpHandle_t h = NULL;

#define IMPORT ncclEpImportHandle(&h, p->group, p->e.layout, &p->e.handle_config, &state, memory)
	BAD(h, NULL, IMPORT, Argument, "handle_mem has size 64");
	BAD(memory, NULL, IMPORT, Argument, "handle_mem is NULL");
	BAD(state.magic, 0, IMPORT, Argument, "state has size 20");
	BAD(state.num_tokens, 71, IMPORT, Argument, "num_tokens is 71");
	BAD(state.num_tokens, -1, IMPORT, Argument, "num_tokens is -1");
	BAD(state.num_topk, -1, IMPORT, Argument, "expected that of the update");
	BAD(state.topk_idx_datatype, ncclFloat32, IMPORT, Argument, "topk_idx_datatype is 7");
}

static void bad_transfers(struct rank *r, struct ep *e)
{
	struct ep_tensor *x = &e->tensors[IN_X], *rows = &e->tensors[OUT_ROWS];

	BAD(e->dispatch_in.tokens, NULL, ep_dispatch(e), Argument, "inputs->tokens is NULL");
	BAD(x->t.data, NULL, ep_dispatch(e), Argument, "neither data nor a window");
	BAD(x->t.ndim, 3, ep_dispatch(e), Argument, "has 3 dimensions: expected 2");
	BAD(x->sizes[0], 69, ep_dispatch(e), Argument, "has size 69 in dimension 0: expected 70");
	BAD(x->sizes[1], SIZE_MAX, ep_dispatch(e), Argument, "the limit is");
	BAD(rows->sizes[0], 319, ep_dispatch(e), Argument, "expected at least 320");
	BAD(rows->t.datatype, ncclFloat16, ep_dispatch(e), Argument, "outputs->tokens cannot");
	BAD(e->dispatch_in.topk_weights, NULL, ep_dispatch(e), Argument, "topk_weights is NULL");
	BAD(e->dispatch_out.topk_idx, &rows->t, ep_dispatch(e), Argument, "no outputs->topk_idx");
	BAD(e->dispatch_in.scales, &x->t, ep_dispatch(e), Argument, "scales are given");
	BAD(e->dispatch.quant_recipe, NCCL_EP_DISP_QUANT_FWD, ep_dispatch(e), Argument,
	    "inputs->scales is NULL");
	BAD(e->dispatch.pass_direction, NCCL_EP_BWD_PASS, ep_dispatch(e), Argument,
	    "a backward dispatch takes no");
	BAD(e->combine.pass_direction, NCCL_EP_BWD_PASS, ep_combine(e), Argument,
	    "topk_weights is NULL");
	BAD(e->combine_in.topk_weights, &x->t, ep_combine(e), Argument,
	    "a forward combine takes no");
	BAD(e->combine.quant_recipe, NCCL_EP_COMB_QUANT_NVFP4, ep_combine(e), Usage,
	    "only low latency quantises");
	BAD(e->combine.quant_recipe, 3, ep_combine(e), Argument, "quant_recipe is 3");
	BAD(e->tensors[OUT_SUMS].t.datatype, ncclFloat64, ep_combine(e), Argument,
	    "outputs->tokens cannot have datatype");
}

static void bad_halves(struct rank *r, struct ep *e)
{
	BAD(e->dispatch.pass_direction, NCCL_EP_BWD_PASS, ep_dispatch(e), Usage,
	    "no backward pass");
	BAD(e->combine_out.topk_weights, NULL, ep_combine(e), Argument, "topk_weights is NULL");
	e->dispatch.send_only = 1;
	EP(r, ep_dispatch(e));
	BAD(e->dispatch.send_only, 0, ep_dispatch(e), Usage, "awaits ncclEpComplete");
}

static void bad_eager_output(struct rank *r)
{
	struct ep_round_trip p;

	ep_round_trip_plan(r, &p);
	p.t.job.rows = 0;
	ep_round_trip_shape(&p, HT_FLAT);
	ep_round_trip_open(&p, HT_FLAT);
	EP(r, ep_update(&p.e));
	if (!r->id)
		BAD(p.e.tensors[OUT_ROWS].sizes[0], p.t.x.route.rows - 1, ep_dispatch(&p.e),
		    Argument, "expected at least");
	p.e.tensors[IN_ANSWERS].sizes[0] += 5;
	ep_round_trip_run(&p);
	ep_round_trip_close(&p);
}

static void mistakes_run(struct rank *r)
{
	for (enum ep_mode mode = LL_EXPERTS; mode <= HT_EXPERTS; mode += HT_EXPERTS) {
		struct ep_round_trip p;

		ep_round_trip_plan(r, &p);
		ep_round_trip_shape(&p, mode);
		ep_round_trip_open(&p, mode);
		EP(r, ep_update(&p.e));
		if (!r->id && mode == HT_EXPERTS) {
			bad_groups(r, &p);
			bad_handles(r, &p);
			bad_imports(r, &p);
			bad_transfers(r, &p.e);
		} else if (!r->id) {
			bad_halves(r, &p.e);
		} else if (mode == LL_EXPERTS) {
			EP(r, ep_dispatch(&p.e));
		}
		EP(r, ncclEpComplete(p.e.handle, NULL, NULL));
		ep_round_trip_run(&p);
		ep_round_trip_close(&p);
	}
	bad_eager_output(r);
}

Test(nccl_ep_errors, a_mistake_is_refused_with_its_reason_and_the_group_stays_usable)
{
	ep_team_run((struct team){0}, mistakes_run);
}

/* The test program exports this, and the layer finds it as it would find NCCL's. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **base);

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **base)
{
	*base = *(void **)window;
	return comm && *base ? ncclSuccess : ncclInvalidArgument;
}

static void window_serves(struct rank *r)
{
	ncclEpTensor_t *rows;
	struct ep_round_trip p;
	char *base;

	ep_round_trip_plan(r, &p);
	ep_round_trip_shape(&p, HT_FLAT);
	ep_round_trip_open(&p, HT_FLAT);
	rows = p.e.dispatch_out.tokens;
	base = (char *)rows->data - 4096;
	*rows = (ncclEpTensor_t){NCCL_EP_TENSOR_INIT_INLINE, 2,	   ncclBfloat16, NULL,
				 (ncclWindow_t)&base,	     4096, rows->sizes};
	EP(r, ep_update(&p.e));
	if (!r->id)
		BAD(base, NULL, ep_dispatch(&p.e), Argument, "outputs->tokens has a bad window");
	ep_round_trip_run(&p);
	ep_round_trip_close(&p);
}

Test(nccl_ep_errors, a_tensor_may_have_only_a_window)
{
	if (team_on_gpu())
		cr_skip_test("it stands in for NCCL");
	ep_team_run((struct team){0}, window_serves);
}
