/* SPDX-License-Identifier: MIT */
/* A proxy whose own core is wanted by a thread that has no lease. */
#include "test/support/round_trip.h"
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(crowding, .timeout = 120, .init = settings_clear);

enum {
	MOST_STEPS = 300
};

struct scene {
	int cpus[2];
	bool over;
};

static cpu_set_t proxy_mask(struct rank *r)
{
	cpu_set_t mask = {0};
	glob_t names;

	CHECK(r, !glob("/proc/self/task/*/comm", 0, NULL, &names), "no threads");
	for (size_t i = 0; i < names.gl_pathc; i++) {
		long id = strtol(names.gl_pathv[i] + strlen("/proc/self/task/"), NULL, 10);

		if (lines_count(names.gl_pathv[i], "ferry-proxy-0"))
			sched_getaffinity((pid_t)id, sizeof(mask), &mask);
	}
	globfree(&names);
	return mask;
}

/* As a proxy in another container would. */
static void *stranger_spin(void *arg)
{
	const struct scene *scene = arg;
	cpu_set_t mask = {0};

	CPU_SET(scene->cpus[1], &mask);
	sched_setaffinity(0, sizeof(mask), &mask);
	while (!__atomic_load_n(&scene->over, __ATOMIC_RELAXED))
		sched_yield();
	return NULL;
}

/* Rank 0's proxy may use both CPUs, and gets the second. Rank 1's has only the first. */
static void crowded(struct rank *r)
{
	struct scene *scene = (struct scene *)r->team->arg;
	struct ferry_opts opts = rank_opts(r);
	bool moved[2] = {0};
	char text[32];

	snprintf(text, sizeof(text), "%d,%d", scene->cpus[0], scene->cpus[1 - r->id]);
	setenv("FERRY_PROXY_CPUS", text, 1);
	OK(r, ferry_group_create(&opts, &r->group));
	for (int step = 0; step < MOST_STEPS && !moved[0]; step++) {
		struct round_trip t;
		cpu_set_t mask;
		bool mine;

		round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 1});
		round_trip_once(r, &t);
		rank_sleep_ms(10);
		mask = proxy_mask(r);
		mine = CPU_COUNT(&mask) == 2;
		rank_gather(r, &mine, moved, sizeof(mine));
	}
	CHECK(r, moved[0], "the proxy has stayed on its crowded core");
	CHECK(r, !moved[1], "a proxy has left its CPUs");
}

Test(crowding, a_proxy_may_leave_a_core_that_stays_crowded)
{
	struct scene scene = {0};
	pthread_t stranger;
	cpu_set_t mask;
	char words[64];

	cr_assert(!sched_getaffinity(0, sizeof(mask), &mask));
	if (CPU_COUNT(&mask) < 2)
		cr_skip_test("it needs two CPUs");
	for (int cpu = 0, found = 0; found < 2; cpu++)
		if (CPU_ISSET(cpu, &mask))
			scene.cpus[found++] = cpu;
	log_capture();
	setenv("FERRY_DEBUG", "info", 1);
	cr_assert(!pthread_create(&stranger, NULL, stranger_spin, &scene));
	team_run((struct team){.ranks = 2,
			       .per_node = 1,
			       .provider = "tcp",
			       .processes = true,
			       .no_group = true,
			       .arg = &scene},
		 crowded);
	__atomic_store_n(&scene.over, true, __ATOMIC_RELAXED);
	pthread_join(stranger, NULL);
	snprintf(words, sizeof(words), "proxy on CPUs %d\n", scene.cpus[1]);
	if (!log_count(words))
		cr_skip_test("the proxy did not get the second CPU as a core of its own");
}
