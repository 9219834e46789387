/* SPDX-License-Identifier: MIT */
/* NCCL EP's zero_copy: tensors in the group's own memory, and others, which are copied. */
#include "nccl_ep/layer.h"
#include "test/support/ep_team.h"
#include <errno.h>

TestSuite(nccl_ep_zero_copy, .init = ep_log_capture, .timeout = 240);

#define COPIES "zero_copy is on, but rows are copied"

static const enum buffer_id moved[] = {OUT_ROWS, OUT_SCALES, IN_ANSWERS};

static void trip_open(struct rank *r, struct ep_round_trip *p, enum ep_mode mode,
		      ncclEpZeroCopyMode_t zero_copy)
{
	ep_round_trip_plan(r, p);
	p->t.job.format = FERRY_FP8;
	ep_round_trip_shape(p, mode);
	p->config.zero_copy = zero_copy;
	ep_round_trip_open(p, mode);
}

static void tensors_are_in_place(struct rank *r)
{
	for (enum ep_mode mode = 0; mode < EP_MODES; mode++) {
		struct ep_round_trip p;
		void *arrays[LENGTH(moved)];

		trip_open(r, &p, mode, mode % 2 ? NCCL_EP_ZERO_COPY_ON : NCCL_EP_ZERO_COPY_AUTO);
		for (size_t i = 0; i < LENGTH(moved); i++) {
			struct buffer *b = &p.t.x.buffers[moved[i]];

			EP(r, ncclEpFerryMemAlloc(p.group, &arrays[i], b->rows * b->row_bytes));
			stream_free(r->stream, b->at);
			p.e.tensors[moved[i]].t.data = b->at = arrays[i];
		}
		round_trip_renew(&p.t);
		rank_meet(r);
		EP(r, ep_update(&p.e));
		for (int send_only = 0; send_only < 2; send_only++) {
			p.e.dispatch.send_only = p.e.combine.send_only = send_only;
			ep_round_trip_run(&p);
		}
		/* They are the core's arrays. The last is left to the group's end. */
		OK(r, ferry_array_free(p.group->core, arrays[0]));
		EP(r, ncclEpFerryMemFree(p.group, arrays[1]));
		REFUSED(r, ferry_array_free(p.group->core, arrays[1]), EINVAL, "not the start");
		for (size_t i = 0; i < LENGTH(moved); i++)
			p.t.x.buffers[moved[i]].at = NULL;
		ep_round_trip_close(&p);
	}
}

Test(nccl_ep_zero_copy, tensors_in_the_groups_memory_are_exact_in_every_layout)
{
	ep_team_run((struct team){0}, tensors_are_in_place);
	cr_assert_eq(log_count(COPIES), 0);
}

static void tensors_are_copied(struct rank *r)
{
	for (ncclEpZeroCopyMode_t zero_copy = 0; zero_copy <= NCCL_EP_ZERO_COPY_ON; zero_copy++) {
		struct ep_round_trip p;

		trip_open(r, &p, HT_FLAT, zero_copy);
		EP(r, ep_update(&p.e));
		ep_round_trip_run(&p);
		ep_round_trip_run(&p);
		ep_round_trip_close(&p);
	}
}

Test(nccl_ep_zero_copy, other_memory_is_exact_and_each_rank_warns_once_if_it_is_on)
{
	ep_team_run((struct team){0}, tensors_are_copied);
	cr_assert_eq(log_count(COPIES), 4);
}

static void calls_are_refused(struct rank *r)
{
	struct ep_round_trip p;
	ncclEpGroup_t group;
	void *at;

	trip_open(r, &p, HT_FLAT, NCCL_EP_ZERO_COPY_AUTO);
	p.config.zero_copy = 3;
	CHECK(r, ncclEpCreateGroup(&group, ep_comm(r), &p.config) == ncclInvalidArgument, "mode");
	CHECK(r, ncclEpFerryMemAlloc(NULL, &at, 1) == ncclInvalidArgument, "no group");
	CHECK(r, ncclEpFerryMemFree(NULL, &at) == ncclInvalidArgument, "no group");
	CHECK(r, ncclEpFerryMemAlloc(p.group, &at, 1 + r->id) == ncclInvalidArgument, "sizes");
	CHECK(r, ncclEpFerryMemFree(p.group, &at) == ncclInvalidArgument, "other memory");
	EP(r, ep_update(&p.e));
	ep_round_trip_run(&p);
	ep_round_trip_close(&p);
}

Test(nccl_ep_zero_copy, bad_input_is_refused_with_its_reason)
{
	ep_team_run((struct team){0}, calls_are_refused);
	cr_assert_eq(log_count("zero_copy is 3"), 4);
	cr_assert_eq(log_count("group is NULL"), 8);
	cr_assert_eq(log_count("ncclEpFerryMemAlloc: ranks differ"), 4);
	cr_assert_eq(log_count("not the start of a live array"), 4);
}
