/* SPDX-License-Identifier: MIT */
/* Buffers in GPU memory, through the stand-in's FI_HMEM, and the way back to host memory. */
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static void gpu_needed(void)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	settings_clear();
	log_capture();
}

TestSuite(gpudirect, .timeout = 240, .init = gpu_needed);

static void rows_cross(struct rank *r)
{
	const struct standin_plan *plan = standin_own_plan();
	bool direct = r->team->arg;

	CHECK(r, rank_stats(r).gpudirect == direct, "where the buffers are");
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode,
				(struct shape){.tokens = mode ? 2048 : 128, .hidden = 2048});
		round_trip_once(r, &t);
	}
	CHECK(r, direct ? plan->gpu_bytes > 8 << 20 : !plan->gpu_bytes,
	      "bytes of GPU memory moved");
	if (!r->id && direct)
		fprintf(stderr, "%s: %u regions by dmabuf, %u by address\n", getenv("STANDIN"),
			plan->by_dmabuf, plan->by_address);
}

/* A small window, so that prefill runs in rounds. */
static void expect_direct(const char *personality, const char *fields)
{
	standin_start(personality, fields);
	team_run((struct team){.window_bytes = 12 << 20, .sms = STANDIN_SMS, .arg = "direct"},
		 rows_cross);
	cr_assert_eq(log_count("WARN"), 0);
}

Test(gpudirect, rows_cross_old_cxi_from_gpu_to_gpu)
{
	expect_direct("cxi-1.22", "");
}

Test(gpudirect, rows_cross_new_cxi_from_gpu_to_gpu)
{
	expect_direct("cxi-2.5", "");
}

Test(gpudirect, rows_cross_efa_on_two_nics)
{
	expect_direct("efa", "nics=8");
}

Test(gpudirect, a_refused_dmabuf_is_registered_by_address)
{
	expect_direct("efa", "no_register=1");
}

static void expect_host(const char *personality, const char *fields, const char *why)
{
	standin_start(personality, fields);
	for (int groups = 0; groups < 2; groups++)
		team_run((struct team){0}, rows_cross);
	cr_assert_eq(log_count("WARN no GPUDirect"), 1);
	cr_assert_eq(log_count(why), 1);
	setenv("FERRY_GDR", "on", 1);
	team_refused((struct team){0}, ENODEV, why);
}

Test(gpudirect, a_libfabric_without_cuda_gets_one_warning)
{
	expect_host("efa", "hmem=0", "built without CUDA");
}

Test(gpudirect, a_failed_registration_gets_one_warning)
{
	expect_host("cxi-2.5", "no_register=2", "cannot register GPU memory");
}

Test(gpudirect, efa_is_not_left_to_copy_through_cuda)
{
	expect_host("efa", "p2p=0", "without CUDA calls");
}

Test(gpudirect, it_can_be_turned_off_in_silence)
{
	setenv("FERRY_GDR", "0", 1);
	standin_start("cxi-2.5", "");
	team_run((struct team){0}, rows_cross);
	cr_assert_eq(log_count("WARN"), 0);
}
