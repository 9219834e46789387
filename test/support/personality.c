/* SPDX-License-Identifier: MIT */
#include "test/support/personality.h"
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct standin_plan *(*plan_of_thread)(void);

void personality_start(const char *personality, const char *fields)
{
	char program[PATH_MAX] = "", text[PATH_MAX + 32];
	void *standin;

	personality =
		personality ? personality : (getenv("STANDIN") ? getenv("STANDIN") : "cxi-2.5");
	snprintf(text, sizeof(text), "%s %s", personality, fields);
	setenv("STANDIN", text, 1);
	setenv("TEST_PROVIDER", *text == 'c' ? "cxi" : "efa", 1);
	/* libtool leaves the stand-in beside the real program. */
	cr_assert_gt(readlink("/proc/self/exe", program, sizeof(program) - 1), 0);
	setenv("FI_PROVIDER_PATH", dirname(program), 1);
	snprintf(text, sizeof(text), "%s/libstandin-fi.so", program);
	standin = dlopen(text, RTLD_NOW);
	cr_assert(standin, "%s", dlerror());
	plan_of_thread = dlsym(standin, "standin_plan");
}

struct standin_plan *personality_plan(void)
{
	return plan_of_thread();
}

struct stall {
	struct standin_plan *plan;
	uint32_t ms;
};

static void *stall_end(void *arg)
{
	struct stall *stall = arg;

	rank_sleep_ms(stall->ms);
	stall->plan->stall = 0;
	free(stall);
	return NULL;
}

pthread_t personality_stall(struct rank *r, uint32_t nics, uint32_t ms)
{
	struct stall *stall = host_alloc(sizeof(*stall));
	pthread_t timer;

	*stall = (struct stall){personality_plan(), ms};
	stall->plan->stall = nics;
	CHECK(r, !pthread_create(&timer, NULL, stall_end, stall), "no thread");
	return timer;
}

int personality_libfabric(void)
{
	uint32_t (*version)(void) = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "fi_version");

	return (int)((version() >> 16) * 100 + (version() & 0xffff));
}
