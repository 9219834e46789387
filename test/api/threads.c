/* SPDX-License-Identifier: MIT */
/* Where the proxy threads run, and what they cost while there is nothing to do. */
#include "test/support/round_trip.h"
#include <dirent.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

TestSuite(threads, .timeout = 300, .init = settings_clear);

enum {
	MAX_THREADS = 256
};

/* This process's threads: all, or only the proxies. */
static int threads_list(pid_t ids[MAX_THREADS], bool proxies)
{
	DIR *folder = opendir("/proc/self/task");
	int n = 0;

	for (struct dirent *entry; folder && n < MAX_THREADS && (entry = readdir(folder));) {
		char path[300], name[32] = "";
		FILE *file;

		snprintf(path, sizeof(path), "/proc/self/task/%s/comm", entry->d_name);
		file = fopen(path, "re");
		if (file && fgets(name, sizeof(name), file) && *entry->d_name != '.' &&
		    (!proxies || !strncmp(name, "ferry-proxy-", 12)))
			ids[n++] = (pid_t)strtol(entry->d_name, NULL, 10);
		if (file)
			fclose(file);
	}
	if (folder)
		closedir(folder);
	return n;
}

/* Leaves the n-th CPU of this thread's mask, and returns it. */
static int mask_narrow(cpu_set_t *mask, uint32_t n)
{
	int cpu = -1;

	sched_getaffinity(0, sizeof(*mask), mask);
	for (n = n % (uint32_t)CPU_COUNT(mask) + 1; n; n -= !!CPU_ISSET(cpu, mask))
		cpu++;
	CPU_ZERO(mask);
	CPU_SET(cpu, mask);
	return cpu;
}

static void confined(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	pid_t old[MAX_THREADS], ids[MAX_THREADS];
	int olds = threads_list(old, false), fresh = 0;
	cpu_set_t mask, theirs;

	mask_narrow(&mask, r->id);
	CHECK(r, !sched_setaffinity(0, sizeof(mask), &mask), "cannot set the mask");
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
	for (int n = threads_list(ids, false); n--;) {
		if (memmem(old, sizeof(*old) * (size_t)olds, &ids[n], sizeof(*ids)))
			continue;
		fresh++;
		CHECK(r,
		      !sched_getaffinity(ids[n], sizeof(theirs), &theirs) &&
			      CPU_EQUAL(&mask, &theirs),
		      "a thread has left the mask");
	}
	CHECK(r, fresh, "no thread was started");
}

Test(threads, no_thread_leaves_a_mask_of_one_cpu)
{
	team_run((struct team){.processes = true, .no_group = true, .sms = 2}, confined);
}

static void placed_by_hand(struct rank *r)
{
	pid_t ids[MAX_THREADS];
	cpu_set_t theirs;

	CHECK(r, threads_list(ids, true) == 4, "a proxy thread for each rank");
	sched_getaffinity(ids[r->id], sizeof(theirs), &theirs);
	CHECK(r, CPU_EQUAL(&theirs, (const cpu_set_t *)r->team->arg), "the proxy's CPUs");
	round_trip_default(r);
}

Test(threads, a_variable_can_name_the_proxies_cpus)
{
	cpu_set_t mask;
	char text[16];

	snprintf(text, sizeof(text), "%d", mask_narrow(&mask, 1));
	setenv("FERRY_PROXY_CPUS", text, 1);
	team_run((struct team){.arg = &mask}, placed_by_hand);
	setenv("FERRY_PROXY_CPUS", "9998-9999", 1);
	team_refused((struct team){0}, EINVAL, "FERRY_PROXY_CPUS names CPUs");
}

static void on_signal(int number)
{
	(void)number;
}

Test(threads, loading_libfabric_leaves_the_programs_signal_handlers)
{
	signal(SIGINT, on_signal);
	team_run((struct team){0}, round_trip_default);
	cr_assert(signal(SIGINT, SIG_DFL) == on_signal);
}

static double seconds_of(clockid_t clock)
{
	struct timespec now = {0};

	clock_gettime(clock, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Each rank is a process, and its own thread sleeps, so its time on a CPU is the proxy's. */
static void long_idle(struct rank *r)
{
	double wall, busy;

	round_trip_default(r);
	rank_sleep_ms(1000);
	wall = seconds_of(CLOCK_MONOTONIC), busy = seconds_of(CLOCK_PROCESS_CPUTIME_ID);
	rank_sleep_ms(getenv("TEST_LONG") ? 149000 : 3000);
	wall = seconds_of(CLOCK_MONOTONIC) - wall,
	busy = seconds_of(CLOCK_PROCESS_CPUTIME_ID) - busy;
	snprintf(r->note, sizeof(r->note), ", busy for %.2f%%", 100 * busy / wall);
	if (!r->id)
		fprintf(stderr, "idle for %.0f s%s of a core\n", wall + 1, r->note);
	CHECK(r, busy < 0.05 * wall, "an idle proxy is busy");
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, (struct shape){0});
		round_trip_open(r, &t);
		rank_sleep_ms(r->id ? 1000 : 0);
		round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(threads, an_idle_proxy_rests_and_misses_nothing)
{
	team_run((struct team){.processes = true}, long_idle);
}
