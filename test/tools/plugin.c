/* SPDX-License-Identifier: MIT */
/* NCCL's profiler plugin, with events in the order that NCCL gives them. */
#include "test/support/team.h"
#include "test/tools/nccl_host.h"
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	OLDEST = 4,
	NEWEST = 8,
	HUNG_S = 20,
};

static const union nccl_details nothing;
static int version;
static void *communicator;
static char profile[4096]; /* the last job's file, or "" */

TestSuite(plugin, .timeout = 120);

/* Runs a job in a process of its own, which must end well, and takes its file. */
static void job_run(int job_version, void (*job)(void))
{
	char folder[] = "/tmp/ferry-test-XXXXXX", pattern[64];
	glob_t files;
	int status;
	pid_t child;

	cr_assert(mkdtemp(folder) && !setenv("FERRY_PROFILE", folder, 1));
	version = job_version;
	child = fork();
	if (!child) {
		alarm(HUNG_S);
		host_load(version);
		job();
		exit(0);
	}
	cr_assert_eq(waitpid(child, &status, 0), child);
	cr_assert_eq(status, 0, "version %d ended with status %#x", version, status);
	memset(profile, 0, sizeof(profile));
	snprintf(pattern, sizeof(pattern), "%s/nccl-5-*.json", folder);
	if (!glob(pattern, 0, NULL, &files)) {
		FILE *file = fopen(*files.gl_pathv, "re");

		cr_assert(file && fread(profile, 1, sizeof(profile) - 1, file));
		cr_assert(!fclose(file) && !unlink(*files.gl_pathv));
		globfree(&files);
	}
	cr_assert(!rmdir(folder));
}

/* For a job, since Criterion's assertions are for the test's own process. */
static void job_need(bool holds)
{
	if (!holds)
		abort();
}

/* Each entry is its name, from_bytes, calls, bytes and ns. */
static void field_expect(const char *field, const char *entries)
{
	const char *at = strstr(profile, field);
	char found[512] = "", name[32], numbers[4][24];

	cr_assert(at, "no %s in %s", field, profile);
	for (at += strcspn(at, "{]"); *at == '{'; at += 1 + strcspn(at + 1, "{]")) {
		size_t n = strlen(found);

		cr_assert_eq(
			sscanf(at,
			       "{ \"name\": \"%31[^\"]\", \"from_bytes\": %23[0-9], \"calls\": "
			       "%23[0-9], \"bytes\": %23[0-9], \"ns\": %23[0-9]",
			       name, numbers[0], numbers[1], numbers[2], numbers[3]),
			5);
		snprintf(found + n, sizeof(found) - n, "%s%s %s %s %s %s", n ? ", " : "", name,
			 numbers[0], numbers[1], numbers[2], numbers[3]);
	}
	cr_assert_str_eq(found, entries, "version %d: %s are %s", version, field, found);
}

static void calls_expect(const char *timed, const char *untimed)
{
	field_expect("operations", timed);
	field_expect("untimed", untimed);
}

static void job_begin(void)
{
	communicator = host_init(1, 8, 5);
}

/* Like NCCL, this reports only what was asked for. */
static void *event(uint64_t type, void *parent, union nccl_details details)
{
	if (!(host_events & type))
		return NULL;
	return host_event(communicator, type, parent, details);
}

/* The program's call, of 1200 bytes. */
static void *made_in(void *group, const char *name, int root, bool captured)
{
	return event(
		EVENT_COLLECTIVE_API, group,
		(union nccl_details){.api = {name, 600, "ncclBfloat16", root, NULL, captured}});
}

static void *made(const char *name, bool captured)
{
	void *group = event(EVENT_GROUP_API, NULL, nothing);

	host_state(group, 23, NULL); /* the end of ncclGroupStart */
	return made_in(group, name, 0, captured);
}

static union nccl_details collective(const char *name)
{
	return (union nccl_details){
		.collective = {.name = name, .count = 1200, .datatype = "ncclInt8"}};
}

static void *launched(void *call, const char *name)
{
	void *launch = event(EVENT_GROUP, NULL, nothing);

	return event(EVENT_COLLECTIVE, version == 4 ? launch : call, collective(name));
}

static void *point(void *launch, const char *name, const char *datatype)
{
	union nccl_details details = {.point = {.name = name, .datatype = datatype, .count = 100}};

	if (version == 4)
		return event(EVENT_POINT, launch, details);
	details.point.group = launch;
	return event(EVENT_POINT, NULL, details);
}

static void channel_runs(void *parent, uint64_t from_ns, uint64_t to_ns)
{
	void *channel = event(EVENT_CHANNEL, parent, (union nccl_details){.channel.ns = from_ns});

	if (channel)
		host_state(channel, STATE_CHANNEL_END, &to_ns);
}

static void gather_runs(uint64_t ns)
{
	channel_runs(launched(made("AllGather", false), "AllGather"), 1000, 1000 + ns);
}

/* ---- What it records ---- */

static void kernels_run(void)
{
	void *launch, *gathers[2], *points[3];

	job_begin();
	for (int i = 0; i < 2; i++)
		gathers[i] = launched(made("AllGather", false), "AllGather");
	launch = event(EVENT_GROUP, NULL, nothing);
	for (int i = 0; i < 3; i++)
		points[i] = point(launch, i ? "Send" : "Recv", "ncclFloat8e4m3");
	channel_runs(gathers[0], 1100, 1500);
	channel_runs(gathers[1], 2000, 2300);
	channel_runs(gathers[0], 1000, 1400);
	for (int i = 0; i < 3; i++)
		channel_runs(points[i], 3000 + i, 3040 + i);
	host_finalize(communicator);
}

Test(plugin, a_call_lasts_from_its_first_channel_to_its_last_on_the_gpus_clock)
{
	for (int v = OLDEST; v <= NEWEST; v++) {
		char field[32];

		job_run(v, kernels_run);
		calls_expect("SendRecv 128 1 200 42, AllGather 1024 2 2400 800", "");
		snprintf(field, sizeof(field), "\"nccl_interface\": %d,", v);
		cr_assert(strstr(profile, field), "%s", profile);
	}
}

static void others_run(void)
{
	job_begin();
	gather_runs(70);
	made("AllGather", false); /* a symmetric-memory kernel */
	event(EVENT_COPY_ENGINE, made("AlltoAll", false), collective("AlltoAll"));
	event(EVENT_COPY_ENGINE, NULL, collective("Gather"));
	made("Broadcast", false);
}

Test(plugin, calls_that_nccl_does_not_time_are_counted_apart)
{
	for (int v = 6; v <= NEWEST; v++) {
		job_run(v, others_run);
		calls_expect("AllGather 1024 1 1200 70",
			     "AllGather 1024 1 1200 0, Broadcast 1024 1 1200 0, "
			     "AlltoAll 1024 1 1200 0, Gather 1024 1 1200 0");
	}
}

static void graphs_run(void)
{
	void *captured;

	job_begin();
	made("Reduce", true);
	event(EVENT_COPY_ENGINE, made("Scatter", true), collective("Scatter"));
	captured = made("AllReduce", true);
	for (uint64_t replay = 1; replay <= 3; replay++)
		channel_runs(launched(captured, "AllReduce"), 1000 * replay, 1000 * replay + 10);
}

Test(plugin, a_graph_counts_at_each_replay_and_not_at_its_capture)
{
	for (int v = OLDEST; v <= NEWEST; v++) {
		job_run(v, graphs_run);
		calls_expect("AllReduce 1024 3 3600 30", "");
	}
}

static void broadcasts_run(void)
{
	job_begin();
	channel_runs(launched(made("Broadcast", false), "Broadcast"), 100, 150);
	gather_runs(1);
	made("Broadcast", false);
	gather_runs(20);
	communicator = host_init(2, 8, 5);
	gather_runs(300);
}

Test(plugin, times_are_dropped_where_a_broadcast_has_shifted_them)
{
	job_run(6, broadcasts_run);
	calls_expect("AllGather 1024 3 3600 321, Broadcast 1024 1 1200 50",
		     "Broadcast 1024 1 1200 0");
	cr_assert(!strstr(profile, "times_dropped"));
	for (int v = 7; v <= NEWEST; v++) {
		job_run(v, broadcasts_run);
		calls_expect("AllGather 1024 2 2400 301, Broadcast 1024 1 1200 50",
			     "AllGather 1024 1 1200 0, Broadcast 1024 1 1200 0");
		cr_assert(strstr(profile, "\"times_dropped\": true"));
	}
}

static void roots_broadcast(void)
{
	void *group;

	job_begin();
	group = event(EVENT_GROUP_API, NULL, nothing);
	made_in(group, "Broadcast", 0, false);
	made_in(group, "Broadcast", 1, false);
	host_init(2, 8, 5);
	job_need(!(host_events & EVENT_CHANNEL) == !getenv("NCCL_ALLGATHERV_ENABLE"));
	gather_runs(20);
}

Test(plugin, after_fused_broadcasts_version_6_is_asked_for_no_times)
{
	unsetenv("NCCL_ALLGATHERV_ENABLE");
	job_run(6, roots_broadcast);
	calls_expect("", "AllGather 1024 1 1200 0, Broadcast 1024 2 2400 0");
	cr_assert(strstr(profile, "\"times_dropped\": true"));
	setenv("NCCL_ALLGATHERV_ENABLE", "0", 1);
	job_run(6, roots_broadcast);
	calls_expect("AllGather 1024 1 1200 20", "Broadcast 1024 2 2400 0");
}

static void ranks_share_a_process(void)
{
	job_begin();
	host_init(1, 8, 6);
	host_init(2, 4, 0);
	host_finalize(host_init(3, 2, 0));
	for (int rank = 0; rank < 2; rank++)
		host_init(3, 2, rank);
}

Test(plugin, a_file_says_how_many_ranks_it_adds_up)
{
	job_run(4, ranks_share_a_process);
	cr_assert(strstr(profile, "\"rank\": 5, \"ranks\": 8, \"local_ranks\": 2,"), "%s", profile);
}

/* ---- It harms no job ---- */

static void nothing_is_asked(void)
{
	job_need(freopen("/dev/null", "we", stderr));
	for (int i = 0; i < 2; i++) {
		job_begin();
		job_need(!host_events);
		host_finalize(communicator);
	}
}

static void folder_is_unset(void)
{
	unsetenv("FERRY_PROFILE");
	nothing_is_asked();
}

static void folder_is_unusable(void)
{
	setenv("FERRY_PROFILE", "/dev/null/profile", 1);
	nothing_is_asked();
}

Test(plugin, without_a_folder_it_succeeds_and_asks_for_no_events)
{
	for (int v = OLDEST; v <= NEWEST; v++) {
		job_run(v, folder_is_unset);
		cr_assert_str_empty(profile);
		job_run(v, folder_is_unusable);
		cr_assert_str_empty(profile);
	}
}

/* The file raises SIGXFSZ, and the warning about that SIGPIPE. */
static void writes_raise_signals(void)
{
	int ends[2];

	signal(SIGXFSZ, SIG_DFL);
	signal(SIGPIPE, SIG_DFL);
	job_need(!pipe(ends) && !close(ends[0]) && dup2(ends[1], STDERR_FILENO) >= 0);
	job_need(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0}));
	job_begin();
	job_need(!host_events);
}

Test(plugin, a_write_that_fails_sends_the_job_no_signal)
{
	job_run(4, writes_raise_signals);
	cr_assert_str_empty(profile);
}

static void events_are_odd(void)
{
	void *call;

	job_begin();
	call = event(EVENT_COLLECTIVE, NULL, (union nccl_details){.collective.count = 3});
	event(EVENT_COLLECTIVE_API, NULL, (union nccl_details){.api.captured = true});
	point(event(EVENT_GROUP, NULL, nothing), NULL, NULL);
	point(NULL, "Send", NULL);
	host_state(call, STATE_CHANNEL_END, NULL);
	job_need(!host_event(communicator, 1 << 3, call, nothing));
	job_need(!host_event(communicator, UINT64_C(1) << 40, call, nothing));
	host_finalize(communicator);
	host_finalize(communicator);
	host_finalize(NULL);
	channel_runs(&call, 1, 1000);
	channel_runs(call, 10, 15);
	gather_runs(7);
}

Test(plugin, null_names_unknown_events_and_stale_handles_are_harmless)
{
	for (int v = OLDEST; v <= NEWEST; v++) {
		job_run(v, events_are_odd);
		calls_expect("AllGather 1024 1 1200 7, Other 2 1 3 5", "SendRecv 0 1 0 0");
	}
}

static void *gathers_run(void *unused)
{
	for (;;)
		gather_runs(1);
	return unused;
}

static void children_come(void)
{
	pthread_t thread;

	job_begin();
	job_need(!pthread_create(&thread, NULL, gathers_run, NULL));
	for (int i = 0; i < 40; i++) {
		pid_t child = fork();
		int status;

		if (!child) {
			alarm(HUNG_S);
			host_finalize(communicator);
			job_begin();
			_exit(host_events != 0);
		}
		job_need(waitpid(child, &status, 0) == child && !status);
	}
}

Test(plugin, a_child_forked_amid_events_neither_hangs_nor_records)
{
	job_run(4, children_come);
	cr_assert(strstr(profile, "\"ended\": true"), "%s", profile);
}

static void handler_exits(int number)
{
	(void)number;
	exit(0); /* NOLINT(bugprone-signal-handler): as programs do */
}

/* The plugin faults on this name while it holds its lock. */
static void signal_comes_amid_an_event(void)
{
	job_begin();
	signal(SIGSEGV, handler_exits);
	launched(NULL, (const char *)8); /* NOLINT(performance-no-int-to-ptr) */
	abort();
}

Test(plugin, an_exit_from_a_signal_handler_does_not_hang)
{
	job_run(4, signal_comes_amid_an_event);
	cr_assert(strstr(profile, "\"ended\": true"), "%s", profile);
}
