/* SPDX-License-Identifier: MIT */
/* An absurd size is refused with its limit, before anything of that size is allocated or done. */
#include "test/trip.h"
#include <errno.h>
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

#define ABSURD(field, value, code, words)                                                          \
	do {                                                                                       \
		struct ferry_opts opts = rank_opts(r);                                             \
		struct ferry_group *group;                                                         \
                                                                                                   \
		opts.field = (value);                                                              \
		REFUSED(r, ferry_group_create(&opts, &group), code, words);                        \
	} while (0)

static void create_absurdly(struct rank *r)
{
	ABSURD(ranks, UINT32_MAX, EINVAL, "the limit is 2048");
	ABSURD(max_tokens, UINT32_MAX, EINVAL, "the limit is 4194304");
	ABSURD(hidden, UINT32_MAX, EMSGSIZE, "a limit of 16 MiB");
	ABSURD(experts, UINT32_MAX, EINVAL, "the limits are 1 and 16384");
	ABSURD(topk, UINT32_MAX, EINVAL, "the limits are 1 and 32");
	ABSURD(window_bytes, UINT64_MAX, EINVAL, "up to 1024G");
	ABSURD(window_bytes, 1, ENOBUFS, "set FERRY_WINDOW_BYTES to");
	trip_default(r);
}

Test(limits, create_refuses_absurd_sizes_under_a_2_gib_cap)
{
	memory_cap();
	team_run((struct team){.window_bytes = 8 << 20, .processes = !team_on_gpu()},
		 create_absurdly);
}

#define ABSURD_CALL(part, field, code, words)                                                      \
	do {                                                                                       \
		struct exchange bad = t.x;                                                         \
                                                                                                   \
		bad.part.field = UINT32_MAX;                                                       \
		REFUSED(r,                                                                         \
			(void *)&bad.part == &bad.combine                                          \
				? exchange_combine(&bad, NULL)                                     \
				: exchange_dispatch(&bad, ROUTE_FUSED, NULL),                      \
			code, words);                                                              \
	} while (0)

static void call_absurdly(struct rank *r)
{
	struct trip t;

	trip_plan(r, &t, PREFILL, (struct shape){0});
	trip_open(r, &t);
	trip_run(r, &t);
	ABSURD_CALL(route, tokens, EINVAL, "the limit is 4194304");
	ABSURD_CALL(route, max_tokens, EINVAL, "the limit is 4194304");
	ABSURD_CALL(route, experts, EINVAL, "the limits are 1 and 16384");
	ABSURD_CALL(route, rows, EINVAL, "is 2147483647");
	ABSURD_CALL(route, align, EINVAL, "is 2147483647");
	ABSURD_CALL(route, stride, EINVAL, "is 2147483647");
	ABSURD_CALL(dispatch, hidden, EMSGSIZE, "a limit of 16 MiB");
	ABSURD_CALL(combine, hidden, EMSGSIZE, "a limit of 16 MiB");
	trip_renew(&t);
	trip_run(r, &t);
	trip_close(r, &t);
}

Test(limits, calls_refuse_absurd_sizes_under_a_2_gib_cap)
{
	memory_cap();
	team_run((struct team){.window_bytes = 8 << 20, .processes = !team_on_gpu()},
		 call_absurdly);
}
