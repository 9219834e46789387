/* SPDX-License-Identifier: MIT */
/* Bad arguments are refused and do no harm; failures under way end the call, and stick. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

TestSuite(errors, .timeout = 120);

#define BAD_DISPATCH(part, field, value, words)                                                    \
	SPOIL(part, field, value, exchange_dispatch(&bad, ROUTE_FUSED, NULL), EINVAL, words)
#define BAD_COMBINE(field, value, words)                                                           \
	SPOIL(combine, field, value, exchange_combine(&bad, NULL), EINVAL, words)

static void bad_routes(struct rank *r, struct round_trip *t)
{
	BAD_DISPATCH(route, size, 0, "ferry_route.size is 0");
	BAD_DISPATCH(route, topk, 0, "topk is 0");
	BAD_DISPATCH(route, topk, 33, "the limits are 1 and 32");
	BAD_DISPATCH(route, experts, 0, "experts is 0");
	BAD_DISPATCH(route, experts, 1 << 30, "the limits are 1 and 16384");
	BAD_DISPATCH(route, tokens, UINT32_MAX, "the limit is 4194304");
	BAD_DISPATCH(route, max_tokens, 7, "tokens is 8, but max_tokens is 7");
	BAD_DISPATCH(route, own_topk, 3, "own_topk is 3, but topk is 2");
	BAD_DISPATCH(route, id_bytes, 2, "id_bytes is 2");
	BAD_DISPATCH(route, flags, 4, "no enum ferry_route_flag");
	BAD_DISPATCH(route, flags, FERRY_DROP, "FERRY_DROP needs max_tokens");
	BAD_DISPATCH(route, flags, FERRY_SORT_SLOTS, "needs FERRY_PER_RANK");
	BAD_DISPATCH(route, extent_bytes, 2, "extent_bytes is 2");
	BAD_DISPATCH(route, layout, 2, "layout is 2");
	BAD_DISPATCH(route, align, 4, "align and stride are both set");
	BAD_DISPATCH(route, rows, 63, "too few for 2 sections at a stride of 32");
	BAD_DISPATCH(route, send_part, NULL, "send_part is NULL");
	BAD_DISPATCH(route, recv_part, (char *)t->x.route.recv_part + 8,
		     "recv_part is not aligned");
	REFUSED(r, ferry_route(r->group, &t->x.route, NULL, NULL, r->stream), EINVAL,
		"ids is NULL");
	REFUSED(r, ferry_route(NULL, &t->x.route, NULL, NULL, r->stream), EINVAL, "group is NULL");
	REFUSED(r, ferry_route_bytes(r->group, NULL, NULL, NULL), EINVAL, "ferry_route is NULL");
}

static void bad_transfers(struct rank *r, struct round_trip *t)
{
	BAD_DISPATCH(dispatch, size, 8, "ferry_dispatch.size is 8");
	BAD_DISPATCH(dispatch, flags, FERRY_GRADS, "which a dispatch does not take");
	BAD_DISPATCH(dispatch, out_id_bytes, 1, "out_id_bytes is 1");
	BAD_DISPATCH(dispatch, format, 99, "format is 99");
	BAD_DISPATCH(dispatch, format, FERRY_FP8, "out_scales is NULL");
	BAD_DISPATCH(dispatch, hidden, 0, "hidden is 0");
	BAD_DISPATCH(dispatch, ids, NULL, "ids is NULL");
	BAD_DISPATCH(dispatch, x, NULL, "x is NULL");
	BAD_DISPATCH(dispatch, x, (char *)t->x.dispatch.x + 1, "x is not aligned to 2 bytes");
	BAD_DISPATCH(dispatch, out, NULL, "out is NULL");
	BAD_DISPATCH(dispatch, out_stride_bytes, 510, "out_stride_bytes is 510");
	BAD_DISPATCH(dispatch, scale_count, 2, "scales is NULL");
	BAD_DISPATCH(dispatch, scale_bytes, 3, "scale_bytes is 3");
	BAD_DISPATCH(dispatch, scale_strides.section, 1, "scale_strides.section is only");
	SPOIL(dispatch, hidden, UINT32_MAX, exchange_dispatch(&bad, ROUTE_FUSED, NULL), EMSGSIZE,
	      "a limit of 16 MiB");
	REFUSED(r, ferry_dispatch(r->group, &t->x.route, &t->x.dispatch, r->stream, NULL), EINVAL,
		"ids are given without FERRY_NEW_ROUTE");
	BAD_COMBINE(x, NULL, "x is NULL");
	BAD_COMBINE(out, NULL, "out is NULL");
	BAD_COMBINE(flags, FERRY_GRADS, "grads is NULL");
	BAD_COMBINE(flags, FERRY_NEW_ROUTE, "which a combine does not take");
	BAD_COMBINE(weights, t->x.dispatch.weights, "without FERRY_NEW_WEIGHTS");
	BAD_COMBINE(ids, t->x.dispatch.ids, "ids need FERRY_NEW_WEIGHTS");
	BAD_COMBINE(flags, FERRY_ROW_WEIGHTS, "FERRY_ROW_WEIGHTS is given without FERRY_WEIGHTED");
	BAD_COMBINE(flags, FERRY_WEIGHTED | FERRY_ROW_WEIGHTS, "weights is NULL");
	BAD_COMBINE(missing_rows, 65, "missing_rows is 65");
	REFUSED(r, ferry_complete(r->group, 0, r->stream), EINVAL, "call 0 is not open");
}

static void bad_arguments(struct rank *r)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	if (r->id == 1) {
		bad_routes(r, &t);
		bad_transfers(r, &t);
		OK(r, ferry_group_stats(r->group, &stats));
		CHECK(r, !stats.writes, "a refused call sent something");
	}
	rank_meet(r);
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(errors, a_bad_argument_is_refused_and_the_group_stays_usable)
{
	team_run((struct team){0}, bad_arguments);
}

static void newer_struct(struct rank *r)
{
	struct {
		struct ferry_route route;
		uint64_t later;
	} newer = {{.size = sizeof(newer), .experts = 1, .topk = 1}, 0};

	OK(r, ferry_route_bytes(r->group, &newer.route, NULL, NULL));
	newer.later = 1;
	REFUSED(r, ferry_route_bytes(r->group, &newer.route, NULL, NULL), EINVAL, "does not have");
}

Test(errors, a_newer_struct_is_taken_unless_it_sets_an_unknown_field)
{
	team_run((struct team){.ranks = 1}, newer_struct);
}

/* The structs of ferry 0.1.0 end earlier, and what follows them is not theirs. */
static void older_structs(struct rank *r)
{
	struct ferry_counts counts = {.size = 24, .dispatch = (void *)r};
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	memset((char *)&t.x.route + (t.x.route.size = 120), 0xff, sizeof(t.x.route) - 120);
	memset((char *)&t.x.dispatch + (t.x.dispatch.size = 184), 0xff, sizeof(t.x.dispatch) - 184);
	memset((char *)&t.x.combine + (t.x.combine.size = 96), 0xff, sizeof(t.x.combine) - 96);
	OK(r, ferry_route(r->group, &t.x.route, t.x.dispatch.ids, &counts, r->stream));
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(errors, the_released_structs_are_still_taken)
{
	team_run((struct team){0}, older_structs);
}

static void window_is_advised(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	const char *advice = "set FERRY_WINDOW_BYTES to ";

	opts.hidden = 300000;
	REFUSED(r, ferry_group_create(&opts, &r->group), EMSGSIZE, advice);
	opts.window_bytes = strtoull(strstr(ferry_last_error(), advice) + strlen(advice), NULL, 10)
			    << 20;
	CHECK(r, opts.window_bytes < 32 << 20, ferry_last_error());
	OK(r, ferry_group_create(&opts, &r->group));
}

Test(errors, rows_that_are_too_long_get_the_size_of_a_window_that_takes_them)
{
	team_run((struct team){.window_bytes = 1 << 20, .no_group = true}, window_is_advised);
}

static const char *const shape_fields[] = {"max_tokens", "hidden", "experts", "topk"};

static void shapes_differ(struct rank *r)
{
	size_t field = *(const size_t *)r->team->arg;
	uint32_t more[4] = {0};
	struct round_trip t;

	more[field] = r->id == 2;
	round_trip_plan(r, &t, DECODE,
			(struct shape){8, 256 << more[1], 8 << more[2], 2 << more[3], NULL});
	t.job.max_tokens = 8 << more[0];
	round_trip_open(r, &t);
	REFUSED(r, rank_outcome(r, exchange_dispatch(&t.x, ROUTE_FUSED, NULL)), EINVAL,
		shape_fields[field]);
	round_trip_close(r, &t);
}

Test(errors, a_call_whose_shape_differs_on_one_rank_fails_on_all)
{
	for (size_t field = 0; field < LENGTH(shape_fields); field++)
		team_run((struct team){.arg = &field}, shapes_differ);
}

static void routes_differ(struct rank *r)
{
	struct round_trip t[2];

	for (int i = 0; i < 2; i++) {
		round_trip_plan(r, &t[i], PREFILL, (struct shape){0});
		round_trip_open(r, &t[i]);
		round_trip_run(r, &t[i]);
	}
	REFUSED(r, rank_outcome(r, exchange_combine(&t[r->id / 2].x, NULL)), EINVAL,
		"passed routes from different calls");
	for (int i = 0; i < 2; i++)
		round_trip_close(r, &t[i]);
}

Test(errors, ranks_that_pass_different_routes_fail)
{
	team_run((struct team){0}, routes_differ);
	team_run((struct team){.per_node = 4}, routes_differ);
}

enum mishap {
	TOO_FEW_ROWS,
	SHORT_STRIDE,
	/* A CPU rank's host can see the rest. */
	BAD_ID,
	UNMADE_ROUTE,
	UNFILLED_ROUTE,
	MISHAPS,
};

static int mishap_cause(struct rank *r, struct exchange x, enum mishap mishap)
{
	const int64_t id = (INT64_C(1) << 32) + 1;

	x.route.rows -= mishap == TOO_FEW_ROWS;
	x.route.stride = mishap == SHORT_STRIDE ? 1 : 0;
	if (mishap == BAD_ID)
		stream_copy(r->stream, x.buffers[IN_IDS].at + 7 * sizeof(id), &id, sizeof(id));
	if (mishap == UNFILLED_ROUTE)
		OK(r, ferry_route(r->group, &x.route, x.dispatch.ids, NULL, r->stream));
	return mishap >= UNMADE_ROUTE ? exchange_combine(&x, NULL)
				      : exchange_dispatch(&x, ROUTE_FUSED, NULL);
}

static void mishap_run(struct rank *r)
{
	static const char *const words[MISHAPS] = {
		"needs 8 rows, but the route's `rows` is 7",
		"needs 8 rows in one section",
		"token 3 has expert id 4294967297",
		"send_part holds no route",
		"recv_part was not filled",
	};
	enum mishap mishap = *(const enum mishap *)r->team->arg;
	int code = mishap < BAD_ID ? EOVERFLOW : EINVAL;
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	round_trip_open(r, &t);
	REFUSED(r, rank_outcome(r, mishap_cause(r, t.x, mishap)), code, words[mishap]);
	if (r->stream || mishap < BAD_ID) {
		REFUSED(r, ferry_barrier(r->group, r->stream), code, words[mishap]);
	} else {
		round_trip_renew(&t);
		round_trip_run(r, &t);
	}
	round_trip_close(r, &t);
}

Test(errors, too_many_rows_bad_ids_and_bad_routes_are_named)
{
	for (enum mishap mishap = 0; mishap < MISHAPS; mishap++)
		team_run((struct team){.ranks = 1, .arg = &mishap}, mishap_run);
}
