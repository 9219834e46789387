/* SPDX-License-Identifier: MIT */
/* An absurd size is refused with its limit, before anything of that size is allocated or done. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

TestSuite(limits, .timeout = 120);

/* CUDA and the sanitizers reserve far more addresses than this, so they run without the cap. */
static void memory_cap(void)
{
#ifndef __SANITIZE_ADDRESS__
	const struct rlimit cap = {UINT64_C(2) << 30, UINT64_C(2) << 30};

	cr_assert(team_on_gpu() || !setrlimit(RLIMIT_AS, &cap));
#endif
}

static void create_absurdly(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	BAD_CREATE(true, ranks, UINT32_MAX, EINVAL, "the limit is 2048");
	BAD_CREATE(true, max_tokens, UINT32_MAX, EINVAL, "the limit is 4194304");
	BAD_CREATE(true, hidden, UINT32_MAX, EMSGSIZE, "a limit of 16 MiB");
	BAD_CREATE(true, experts, UINT32_MAX, EINVAL, "the limits are 1 and 16384");
	BAD_CREATE(true, topk, UINT32_MAX, EINVAL, "the limits are 1 and 32");
	BAD_CREATE(true, window_bytes, UINT64_MAX, EINVAL, "up to 1024G");
	BAD_CREATE(true, window_bytes, 1, ENOBUFS, "set FERRY_WINDOW_BYTES to");
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
}

Test(limits, create_refuses_absurd_sizes_under_a_2_gib_cap)
{
	memory_cap();
	team_run((struct team){.window_bytes = 8 << 20,
			       .processes = !team_on_gpu(),
			       .no_group = true},
		 create_absurdly);
}

#define ABSURD_DISPATCH(part, field, code, words)                                                  \
	SPOIL(part, field, UINT32_MAX, exchange_dispatch(&bad, ROUTE_FUSED, NULL), code, words)

static void call_absurdly(struct rank *r)
{
	struct round_trip round_trip, *t = &round_trip;

	round_trip_plan(r, t, PREFILL, (struct shape){0});
	round_trip_open(r, t);
	round_trip_run(r, t);
	ABSURD_DISPATCH(route, tokens, EINVAL, "the limit is 4194304");
	ABSURD_DISPATCH(route, max_tokens, EINVAL, "the limit is 4194304");
	ABSURD_DISPATCH(route, experts, EINVAL, "the limits are 1 and 16384");
	ABSURD_DISPATCH(route, rows, EINVAL, "is 2147483647");
	ABSURD_DISPATCH(route, align, EINVAL, "is 2147483647");
	ABSURD_DISPATCH(route, stride, EINVAL, "is 2147483647");
	ABSURD_DISPATCH(dispatch, hidden, EMSGSIZE, "a limit of 16 MiB");
	SPOIL(combine, hidden, UINT32_MAX, exchange_combine(&bad, NULL), EMSGSIZE,
	      "a limit of 16 MiB");
	round_trip_renew(t);
	round_trip_run(r, t);
	round_trip_close(r, t);
}

Test(limits, calls_refuse_absurd_sizes_under_a_2_gib_cap)
{
	memory_cap();
	team_run((struct team){.window_bytes = 8 << 20, .processes = !team_on_gpu()},
		 call_absurdly);
}

static void memory_is_short(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	struct rlimit whole, files;

	/* A window in host memory is a file. */
	signal(SIGXFSZ, SIG_IGN);
	getrlimit(RLIMIT_FSIZE, &whole);
	files = (struct rlimit){r->id == 2 ? 4096 : whole.rlim_cur, whole.rlim_max};
	setrlimit(RLIMIT_FSIZE, &files);
	REFUSED(r, ferry_group_create(&opts, &r->group), EFBIG, "rank 2: ");
	CHECK(r, strstr(ferry_last_error(), " bytes"), ferry_last_error());
	setrlimit(RLIMIT_FSIZE, &whole);
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
}

Test(limits, a_window_that_one_rank_cannot_have_fails_all_with_its_size)
{
	team_run((struct team){.processes = true, .no_group = true}, memory_is_short);
}
