/* SPDX-License-Identifier: MIT */
/* What the fabric carries, and what the window costs. */
#include "setup/rails.h"
#include "test/support/round_trip.h"

TestSuite(wire, .timeout = 240);

struct load {
	struct shape shape;
	uint32_t format;
	uint32_t most_writes; /* in the dispatch, if there is a limit */
	bool outgrows_window;
};

/* A credit leaves after its call has ended. A barrier would add writes, so wait for a lull. */
static struct ferry_stats stats_settled(struct rank *r)
{
	struct ferry_stats stats;

	stream_wait(r->stream);
	rank_meet(r);
	rank_sleep_ms(100);
	stats = rank_stats(r);
	rank_meet(r);
	return stats;
}

static void bytes_check(struct rank *r, double sent, double least)
{
	double mine[2] = {sent, least}, all[8][2];

	rank_gather(r, mine, all, sizeof(mine));
	sent = least = 0;
	for (uint32_t i = 0; i < r->ranks; i++)
		sent += all[i][0], least += all[i][1];
	CHECK(r, sent >= least && sent <= 1.05 * least, "bytes on the wire");
}

static void load_count(struct rank *r)
{
	const struct load *load = r->team->arg;
	struct ferry_stats dispatched, combined;
	struct round_trip t;
	double copies;

	round_trip_plan(r, &t, DECODE, load->shape);
	job_route_evenly(&t.job, 3);
	t.job.format = load->format;
	t.job.stride = 0;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	dispatched = stats_settled(r);
	COMBINE(r, &t, NULL);
	combined = stats_settled(r);
	round_trip_check(r, &t);
	copies = (double)reference_remote_copies(&t.job, r->id);
	bytes_check(r, (double)dispatched.wire_bytes,
		    copies * ((double)reference_payload_bytes(&t.job) +
			      4.0 * reference_scale_count(&t.job)));
	bytes_check(r, (double)(combined.wire_bytes - dispatched.wire_bytes),
		    copies * 2 * t.job.hidden);
	CHECK(r, !load->most_writes || dispatched.writes <= load->most_writes, "too many writes");
	CHECK(r, combined.window_bytes <= 256 << 20, "the window is too large");
	CHECK(r, !load->outgrows_window || dispatched.wire_bytes > combined.window_bytes,
	      "no rounds");
	round_trip_close(r, &t);
}

Test(wire, a_decode_dispatch_among_four_nodes_takes_at_most_32_writes)
{
	const struct load load = {{128, 7168, 256, 8, NULL}, FERRY_FP8, 32, false};

	team_run((struct team){.ranks = 4, .per_node = 1, .arg = &load}, load_count);
	team_run((struct team){.ranks = 8, .per_node = 2, .arg = &load}, load_count);
}

Test(wire, a_token_crosses_once_for_each_node_however_small_its_row)
{
	const struct load load = {{128, 2048, 64, 8, NULL}, FERRY_FP8, 0, false};

	team_run((struct team){.ranks = 8, .per_node = 4, .arg = &load}, load_count);
}

Test(wire, a_call_far_larger_than_the_window_runs_in_rounds)
{
	const struct load load = {{20000, 1024, 16, 2, NULL}, FERRY_BF16, 0, true};

	team_run((struct team){.window_bytes = 2 << 20, .sms = 2, .arg = &load}, load_count);
}

Test(wire, the_proxy_flushes_wherever_cuda_promises_no_order_to_a_reader)
{
	const struct device hopper = {.order = ORDER_FOR_OWNER}, old = {.order = ORDER_FOR_NONE};
	const struct device ordered = {.order = ORDER_FOR_ALL};
	const struct claim claim = {.nearness = NEAR_SWITCH};

	cr_assert(rails_need_flush(CHOICE_AUTO, &hopper, &claim, true));
	cr_assert(!rails_need_flush(CHOICE_AUTO, &hopper, &claim, false));
	cr_assert(rails_need_flush(CHOICE_AUTO, &old, &claim, false));
	cr_assert(!rails_need_flush(CHOICE_AUTO, &ordered, &claim, true));
	cr_assert(!rails_need_flush(CHOICE_OFF, &hopper, &claim, true));
}
