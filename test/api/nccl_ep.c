/* SPDX-License-Identifier: MIT */
/* NCCL EP's interface against the reference. A communicator is slow to make, so one serves all. */
#include "test/support/ep_team.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(nccl_ep, .timeout = 240);

#define each_ep_mode(m) for (enum ep_mode m = 0; (m) < EP_MODES; (m)++)

enum {
	LOCAL = 3 /* experts of a rank */
};

static void backward_dispatch(struct ep_round_trip *p)
{
	p->e.dispatch.pass_direction = NCCL_EP_BWD_PASS;
	p->e.dispatch_in.topk_weights = p->e.dispatch_out.topk_weights = NULL;
	p->e.dispatch_out.topk_idx = NULL;
	exchange_ignore(&p->t.x, OUT_IDS);
	exchange_ignore(&p->t.x, OUT_WEIGHTS);
	round_trip_renew(&p->t);
	ep_round_trip_run(p);
}

/*
 * The variants are plain; FP8, FP16 sums and halves, or eager; forwarded scales, FP32 sums and
 * global ids, with SMs for each call; MXFP8 and a quantised combine.
 */
static void layouts_run(struct rank *r)
{
	for (uint32_t i = 0; i < 4 * EP_MODES; i++) {
		const uint32_t formats[] = {FERRY_BF16, FERRY_FP8 + i % 2, FERRY_BYTES,
					    FERRY_BYTES};
		const uint32_t sum_formats[] = {FERRY_BF16, FERRY_FP16, FERRY_FP32, FERRY_BF16};
		uint32_t variant = i / EP_MODES;
		enum ep_mode mode = i % EP_MODES;
		struct ep_round_trip p;

		ep_round_trip_plan(r, &p);
		p.t.job.format = formats[variant];
		p.t.job.scale_count = variant < 2 ? 0 : (variant == 2 ? 4 : 16);
		p.t.job.scale_bytes = variant == 3;
		p.t.job.id_bytes = variant % 2 ? 4 : 8;
		p.t.job.global_ids = variant == 2;
		p.t.job.grads = variant % 2;
		p.t.job.sum_format = sum_formats[variant];
		p.t.job.sums = variant == 3 ? FERRY_FP8_SUMS : 0;
		p.t.job.rows = variant == 1 ? 0 : p.t.job.rows;
		/* With eager outputs, rank 3's are empty. */
		for (size_t at = 0; variant == 1 && at < job_slots(&p.t.job, r->ranks, 0); at++)
			p.t.job.ids[at] = p.t.job.ids[at] / LOCAL == 3 ? -1 : p.t.job.ids[at];
		ep_round_trip_shape(&p, mode);
		p.config.max_num_sms = variant == 2;
		p.config.combine_num_sms = variant == 2 ? 2 : 0;
		ep_round_trip_open(&p, mode);
		p.e.dispatch.send_only = p.e.combine.send_only = variant == 1;
		EP(r, ep_update(&p.e));
		ep_round_trip_run(&p);
		if (mode >= HT_FLAT)
			backward_dispatch(&p);
		ep_round_trip_close(&p);
	}
}

static int64_t number_at(const char *numbers, size_t bytes, size_t at)
{
	return bytes == 4 ? ((const int32_t *)numbers)[at] : ((const int64_t *)numbers)[at];
}

/* Updates the handle, checks the counts and offsets, and returns the total. */
static int64_t counted_update(struct ep_round_trip *p, size_t bytes)
{
	ncclDataType_t type = bytes == 4 ? ncclInt32 : ncclInt64;
	int64_t room[2 * LOCAL + 1];
	char *numbers = stream_alloc(p->r->stream, sizeof(room)), *got = (char *)room;
	const uint32_t *starts = p->t.x.starts;
	struct ep_tensor t[3];

	p->e.at_update.recv_total_counter = ep_tensor(&t[0], type, numbers, 1, 1, 0, 0);
	if (p->e.mode == HT_EXPERTS) {
		p->e.at_update.expert_counters =
			ep_tensor(&t[1], type, numbers + bytes, 1, LOCAL, 0, 0);
		p->e.at_update.expert_offsets =
			ep_tensor(&t[2], type, numbers + (1 + LOCAL) * bytes, 1, LOCAL, 0, 0);
	}
	EP(p->r, ep_update(&p->e));
	stream_copy(p->r->stream, got, numbers, sizeof(room));
	for (size_t i = 0; p->e.mode == HT_EXPERTS && i < LOCAL; i++)
		CHECK(p->r,
		      number_at(got, bytes, 1 + i) == starts[i + 1] - starts[i] &&
			      number_at(got, bytes, 1 + LOCAL + i) == starts[i],
		      "an expert's zone");
	stream_free(p->r->stream, numbers);
	p->e.at_update = NCCL_EP_LAYOUT_INFO_INIT;
	return number_at(got, bytes, 0);
}

static void counts_come_first(struct rank *r)
{
	for (int i = 0; i < 4; i++) {
		enum ep_mode mode = HT_FLAT + i % 2;
		bool drops = i >= 2;
		struct ep_round_trip p;
		uint32_t needed;

		ep_round_trip_plan(r, &p);
		p.t.job.plain = p.t.job.grads = true;
		for (size_t at = 0; at < job_slots(&p.t.job, r->ranks, 0); at++)
			p.t.job.weights[at] = 1;
		p.t.job.rows = 0;
		ep_round_trip_shape(&p, mode);
		round_trip_open(r, &p.t);
		needed = p.t.x.route.rows;
		if (drops) {
			exchange_close(&p.t.x);
			p.config.max_recv_tokens_per_rank = p.t.job.rows =
				mode == HT_FLAT ? 70 : 80;
			CHECK(r, r->id || needed > p.t.job.rows, "nothing overflows");
			p.config.overflow_policy = NCCL_EP_OVERFLOW_DROP;
			round_trip_open_losing(r, &p.t, job_lose_overflow);
		}
		ep_round_trip_open(&p, mode);
		if (drops)
			exchange_ignore(&p.t.x, OUT_EXPERT_ROWS);
		CHECK(r, counted_update(&p, i % 3 ? 8 : 4) == needed, "the total");
		ep_round_trip_run(&p);
		ep_round_trip_close(&p);
	}
}

/* Every token chooses the experts of one rank, so the others receive nothing. */
static void job_crowd(struct job *job, uint32_t rank)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++) {
		const uint32_t slot = at % job->topk;

		job->ids[at] = slot < LOCAL ? (int64_t)rank * LOCAL + slot : -1;
	}
}

/* Transformer Engine keeps a handle for each address, and updates it for any layer. */
static void eager_handles_are_updated_again(struct rank *r)
{
	for (enum ep_mode mode = HT_FLAT; mode < EP_MODES; mode++) {
		struct ep_round_trip first, next;

		ep_round_trip_plan(r, &first);
		first.t.job.rows = 0;
		ep_round_trip_shape(&first, mode);
		ep_round_trip_open(&first, mode);
		for (uint32_t step = 0; step < 3; step++) {
			ep_round_trip_plan(r, &next);
			next.t.job.rows = 0;
			next.t.job.grads = true;
			if (step)
				job_crowd(&next.t.job, step);
			ep_round_trip_shape(&next, mode);
			round_trip_open(r, &next.t);
			ep_describe(&next.e, &next.t.x, mode);
			next.e.handle = first.e.handle;
			CHECK(r, counted_update(&next, 8) == next.t.x.route.rows, "the total");
			ep_round_trip_run(&next);
			backward_dispatch(&next);
			round_trip_close(r, &next.t);
		}
		ep_round_trip_close(&first);
	}
}

static ncclEpHandle_t handle_over(struct ep_round_trip *p, void *memory, size_t bytes)
{
	ncclEpHandle_t handle = NULL;
	struct ep_tensor t;

	EP(p->r, ncclEpInitHandle(&handle, p->group, p->e.layout, &p->e.handle_config, 4,
				  ep_tensor(&t, ncclUint8, memory, 1, bytes, 0, 0)));
	return handle;
}

static void memory_moves(struct rank *r)
{
	each_ep_mode (mode) {
		struct ep_round_trip p;
		size_t bytes;
		void *memory[2];

		ep_round_trip_plan(r, &p);
		ep_round_trip_shape(&p, mode);
		ep_round_trip_open(&p, mode);
		EP(r, ncclEpHandleMemSize(p.group, p.e.layout, &p.e.handle_config, &bytes, 4));
		for (int i = 0; i < 2; i++) {
			memory[i] = stream_alloc(r->stream, bytes);
			EP(r, ncclEpHandleDestroy(p.e.handle));
			p.e.handle = handle_over(&p, memory[i], bytes);
			if (!i) {
				EP(r, ep_update(&p.e));
				ep_round_trip_run(&p);
			}
		}
		stream_copy(r->stream, memory[1], memory[0], bytes);
		stream_fill(r->stream, memory[0], 0xff, bytes);
		EP(r, ep_combine(&p.e));
		COMBINED(r, &p.t);
		if (mode >= HT_FLAT)
			backward_dispatch(&p);
		ep_round_trip_close(&p);
		for (int i = 0; i < 2; i++)
			stream_free(r->stream, memory[i]);
	}
}

/* The first handle is made with no top-K. An eager one's rows are not in the state. */
static void memory_is_imported(struct rank *r)
{
	for (int i = 0; i < 4; i++) {
		const enum ep_mode mode = HT_FLAT + i % 2;
		ncclEpHandleState_t state = NCCL_EP_HANDLE_STATE_INIT;
		struct ep_round_trip p;
		struct ep_tensor t;
		size_t bytes;
		char *memory;

		ep_round_trip_plan(r, &p);
		p.t.job.id_bytes = i < 2 ? 4 : 8;
		p.t.job.rows = i < 2 ? 0 : p.t.job.rows;
		ep_round_trip_shape(&p, mode);
		ep_round_trip_open(&p, mode);
		EP(r, ncclEpHandleMemSize(p.group, p.e.layout, &p.e.handle_config, &bytes, -1));
		bytes += -bytes % 16;
		memory = stream_alloc(r->stream, 2 * bytes);
		EP(r, ncclEpHandleDestroy(p.e.handle));
		EP(r, ncclEpInitHandle(&p.e.handle, p.group, p.e.layout, &p.e.handle_config, -1,
				       ep_tensor(&t, ncclUint8, memory, 1, bytes, 0, 0)));
		EP(r, ep_update(&p.e));
		ep_round_trip_run(&p);
		EP(r, ncclEpHandleDestroy(p.e.handle));
		stream_copy(r->stream, memory + bytes, memory, bytes);
		stream_fill(r->stream, memory, 0xff, bytes);
		state.num_tokens = (int)p.e.tensors[IN_IDS].sizes[0];
		state.num_topk = (int)p.t.job.topk;
		state.topk_idx_datatype = p.e.tensors[IN_IDS].t.datatype;
		EP(r,
		   ncclEpImportHandle(&p.e.handle, p.group, p.e.layout, &p.e.handle_config, &state,
				      ep_tensor(&t, ncclUint8, memory + bytes, 1, bytes, 0, 0)));
		EP(r, ep_combine(&p.e));
		COMBINED(r, &p.t);
		backward_dispatch(&p);
		ep_round_trip_close(&p);
		stream_free(r->stream, memory);
	}
}

/* What lies beyond API 1's structs is not zero here. Its FP8 scales are column-major. */
static void first_api_runs(struct rank *r)
{
	struct ep_round_trip p;

	ep_round_trip_plan(r, &p);
	p.t.job.format = FERRY_FP8;
	p.t.job.column_scales = true;
	ep_round_trip_shape(&p, LL_EXPERTS);
	p.config.size = 96;
	p.config.version = 1;
	p.config.overflow_policy = 9;
	ep_round_trip_open(&p, LL_EXPERTS);
	p.e.at_dispatch.size = 40;
	p.e.dispatch.size = 20;
	p.e.combine.size = 16;
	p.e.combine_in.size = 24;
	p.e.at_dispatch.recv_topk_idx_kind = 9;
	p.e.dispatch.quant_recipe = 9;
	p.e.combine.quant_recipe = 9;
	p.e.combine_in.scales = p.e.combine_in.tokens;
	EP(r, ncclEpHandleDestroy(p.e.handle));
	EP(r, ncclEpCreateHandle(&p.e.handle, p.group, p.e.layout, &p.e.tensors[IN_IDS].t, NULL,
				 NULL, (void *)r->stream));
	ep_round_trip_run(&p);
	ep_round_trip_close(&p);
}

static void graphs_replay(struct rank *r)
{
	each_ep_mode (mode) {
		struct ep_round_trip p;
		void *graph;

		ep_round_trip_plan(r, &p);
		ep_round_trip_shape(&p, mode);
		ep_round_trip_open(&p, mode);
		stream_capture(r->stream);
		EP(r, ep_update(&p.e) || ep_dispatch(&p.e) || ep_combine(&p.e));
		graph = stream_capture_end(r->stream);
		CHECK(r, graph, "the capture was spoilt");
		for (int step = 0; step < 2; step++) {
			round_trip_renew(&p.t);
			stream_replay(r->stream, graph);
			round_trip_check(r, &p.t);
		}
		stream_graph_free(graph);
		ep_round_trip_close(&p);
	}
}

static void everything_runs(struct rank *r)
{
	layouts_run(r);
	counts_come_first(r);
	eager_handles_are_updated_again(r);
	memory_moves(r);
	memory_is_imported(r);
	first_api_runs(r);
	if (r->stream)
		graphs_replay(r);
}

Test(nccl_ep, every_layout_direction_and_option_is_exact)
{
	ep_team_run((struct team){0}, everything_runs);
}

static void job_lose_rank_1(struct job *job)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		job->ids[at] = job->ids[at] / LOCAL == 1 ? -1 : job->ids[at];
}

static void masks_are(struct ep_round_trip *p, int *active, int second, int error)
{
	int got[4], failed = -1;

	EP(p->r, ncclEpMaskQuery(p->group, active, (void *)p->r->stream));
	stream_copy(p->r->stream, got, active, sizeof(got));
	EP(p->r, ncclEpGetAsyncError(p->group, &failed));
	CHECK(p->r, !memcmp(got, (int[]){1, second, 1, 1}, sizeof(got)), "the masks");
	CHECK(p->r, failed == error, error ? "no error was reported" : "an error was reported");
}

/* Rank 1 gives up once two ranks have masked it. Rank 3 hears of that before it has asked. */
static void mask_by_hand(struct ep_round_trip *p)
{
	struct rank *r = p->r;
	const int active[] = {1, 0, 1, 1};

	if (r->id == 0 || r->id == 2)
		EP(r, ncclEpMaskUpdate(p->group, active, (void *)r->stream));
	for (int error = 0; r->id == 3 && !error; usleep(1000))
		EP(r, ncclEpGetAsyncError(p->group, &error));
	if (r->id == 3)
		EP(r, ncclEpMaskUpdate(p->group, active, (void *)r->stream));
}

/* Rank 1 is masked at the deadline, and then by hand. */
static void one_is_masked(struct rank *r)
{
	int *active = stream_alloc(r->stream, 4 * sizeof(int));
	void *stream = r->stream;
	struct ep_round_trip p;

	ep_round_trip_plan(r, &p);
	ep_round_trip_shape(&p, LL_EXPERTS);
	p.config.enable_mask = 1;
	round_trip_open_losing(r, &p.t, job_lose_rank_1);
	ep_round_trip_open(&p, LL_EXPERTS);
	EP(r, ep_update(&p.e));
	for (int by_hand = 0; by_hand < 2; by_hand++) {
		const bool is_unasked = !by_hand || r->id == 3;

		masks_are(&p, active, 1, 0);
		rank_meet(r);
		if (r->id != 1) {
			if (by_hand)
				mask_by_hand(&p);
			ep_round_trip_run(&p);
			masks_are(&p, active, 0, is_unasked);
			CHECK(r,
			      ncclEpMaskUpdate(p.group, (int[]){1, 1, 1, 1}, stream) ==
				      ncclInvalidUsage,
			      "it was unmasked on one side");
		}
		rank_meet(r);
		EP(r, ncclEpMaskClean(p.group, stream));
		if (r->id != 1)
			masks_are(&p, active, 1, is_unasked);
		EP(r, ncclEpErrorClear(p.group));
		rank_meet(r);
	}
	ep_round_trip_close(&p);
	stream_free(r->stream, active);
}

Test(nccl_ep, a_silent_rank_is_masked_reported_and_readmitted)
{
	ep_log_capture();
	setenv("NCCL_EP_TIMEOUT_MS", "2000", 1);
	ep_team_run((struct team){.masks = true}, one_is_masked);
}

static void one_never_calls(struct rank *r)
{
	struct ep_round_trip p;

	ep_round_trip_plan(r, &p);
	ep_round_trip_shape(&p, LL_EXPERTS);
	ep_round_trip_open(&p, LL_EXPERTS);
	EP(r, ep_update(&p.e));
	ep_round_trip_run(&p);
	rank_meet(r);
	if (!r->id && r->stream)
		CHECK(r, !ep_dispatch(&p.e) && stream_has_trapped(r->stream), "it did not trap");
	if (!r->id) {
		CHECK(r, ep_combine(&p.e) == ncclRemoteError, "the failure was not returned");
		CHECK(r, *log_find("[0] FERRY ERROR rank "), "the failure was not logged");
	}
	rank_meet(r);
	if (r->stream)
		_exit(0);
	ep_round_trip_close(&p);
}

Test(nccl_ep, without_masks_a_failure_is_logged_and_stops_the_caller)
{
	ep_log_capture();
	setenv("NCCL_EP_TIMEOUT_MS", "3000", 1);
	ep_team_run((struct team){0}, one_never_calls);
}
