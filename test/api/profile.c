/* SPDX-License-Identifier: MIT */
/* A profile's counters and files, the status, and NVTX. test/tools/report.py has the report. */
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	STEPS = 5,
	LATE = 2,
};

static char folder[] = "/tmp/ferry-test-XXXXXX", output[1 << 14];

static void folder_make(void)
{
	char program[PATH_MAX] = "";

	cr_assert(mkdtemp(folder));
	setenv("FERRY_PROFILE", folder, 1);
	(void)!readlink("/proc/self/exe", program, sizeof(program) - 1);
	setenv("tools", dirname(dirname(program)), 1);
}

/* Runs a command, in which $tools is the build folder, and keeps what it prints. */
static const char *run(const char *command)
{
	char line[2 * PATH_MAX];
	FILE *pipe;

	snprintf(line, sizeof(line), "%s 2>&1", command);
	pipe = popen(line, "r");
	output[pipe ? fread(output, 1, sizeof(output) - 1, pipe) : 0] = 0;
	if (pipe)
		pclose(pipe);
	return output;
}

static void folder_remove(void)
{
	setenv("folder", folder, 1);
	run("rm -r \"$folder\"");
}

TestSuite(profile, .init = folder_make, .fini = folder_remove, .timeout = 120);

struct counters {
	struct ferry_profile p;
	struct ferry_calls operations[FERRY_OPERATIONS][FERRY_SIZE_RANGES];
	uint64_t rows[4], bytes[4], experts[FERRY_MAX_EXPERTS];
};

static struct counters *counters_read(struct rank *r)
{
	struct counters *c = host_alloc(sizeof(*c));

	c->p = (struct ferry_profile){sizeof(c->p), .operations = c->operations, c->rows, c->bytes,
				      c->experts};
	stream_wait(r->stream);
	OK(r, ferry_group_profile(r->group, &c->p));
	return c;
}

/* All of an operation's calls lie in one range, and have these bytes each. */
static void calls_are(struct rank *r, const struct ferry_calls *ranges, uint64_t calls,
		      uint64_t bytes)
{
	for (uint32_t i = 0; i < FERRY_SIZE_RANGES; i++) {
		uint64_t n = bytes >> i || (i && !(bytes >> (i - 1))) ? 0 : calls;

		CHECK(r, ranges[i].calls == n && ranges[i].bytes == n * bytes, "calls or bytes");
		CHECK(r, !ranges[i].ns == !n && ranges[i].wait_ns <= ranges[i].ns, "the time");
	}
}

static void rows_are(struct rank *r, const struct counters *c, const struct exchange *x,
		     uint64_t steps, uint64_t token_bytes)
{
	const int32_t *tokens = (int32_t *)x->buffers[OUT_RANK_TOKENS].want;
	const int32_t *slots = (int32_t *)x->buffers[OUT_EXPERT_ROWS].want;

	for (uint32_t rank = 0; rank < r->ranks; rank++)
		CHECK(r,
		      c->rows[rank] == steps * tokens[rank] &&
			      c->bytes[rank] == c->rows[rank] * token_bytes,
		      "a peer's rows");
	for (uint32_t expert = 0; expert < FERRY_MAX_EXPERTS; expert++) {
		uint32_t local = expert - x->first_expert;

		CHECK(r,
		      c->experts[expert] == (local < x->local_experts ? steps * slots[local] : 0),
		      "an expert's rows");
	}
}

/* A route first; then halves on the kept route, which a GPU replays. */
static void traffic_is_known(struct rank *r)
{
	const uint32_t each[] = {100, 0, 7, 64}, token_bytes = 256 + 2 * sizeof(float);
	struct counters *c;
	void *graph = NULL;
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, DECODE, (struct shape){.each = each});
	job_route_evenly(&t.job, 1);
	t.job.format = FERRY_FP8;
	t.job.late_weights = true;
	round_trip_open(r, &t);
	OK(r, exchange_route(&t.x));
	if (r->stream)
		stream_capture(r->stream);
	for (int step = 0; step < (r->stream ? 1 : STEPS); step++) {
		OK(r, exchange_dispatch(&t.x, ROUTE_KEPT, &call) ||
			      ferry_complete(r->group, call, r->stream));
		COMBINE(r, &t, NULL);
	}
	CHECK(r, !r->stream || (graph = stream_capture_end(r->stream)), "the capture was spoilt");
	rank_meet(r);
	for (int step = 0; graph && step < STEPS; step++)
		stream_replay(r->stream, graph);
	round_trip_check(r, &t);
	c = counters_read(r);
	calls_are(r, c->operations[FERRY_OP_BARRIER], 0, 0);
	calls_are(r, c->operations[FERRY_OP_ROUTE], 1, 0);
	calls_are(r, c->operations[FERRY_OP_DISPATCH], STEPS, (uint64_t)each[r->id] * token_bytes);
	calls_are(r, c->operations[FERRY_OP_COMBINE], STEPS, (uint64_t)each[r->id] * 512);
	rows_are(r, c, &t.x, STEPS, token_bytes);
	CHECK(r,
	      c->p.nics && c->p.nic->retries && c->p.nic->retries <= c->p.nic->writes &&
		      c->p.nic->busy_ns && c->p.nic->busy_ns < c->p.elapsed_ns,
	      "the NIC's counters");
	free(c);
	rank_meet(r);
	if (graph)
		stream_graph_free(graph);
	round_trip_close(r, &t);
}

Test(profile, known_traffic_gives_exact_calls_bytes_and_rows)
{
	/* So short a queue, and so slow a NIC, that some writes find no room. */
	fakes_start("efa-write", "depth=2 delay_us=20000");
	team_run((struct team){0}, traffic_is_known);
	cr_assert_eq(folder_entries(folder), 2 + 4);
	cr_assert(strstr(run("$tools/ferry_report $FERRY_PROFILE"), "4 profiles from 1 host"), "%s",
		  output);
}

static void one_is_late(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_choose(&t, 5, -1);
	round_trip_open(r, &t);
	for (int step = 0; step < STEPS; step++)
		round_trip_run(r, &t);
	if (r->id == LATE) {
		rank_sleep_ms(1500);
		run("$tools/ferry_info --status --json");
	}
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(profile, the_status_and_the_report_name_the_rank_that_is_late)
{
	for (uint32_t per_node = 2; per_node <= 4; per_node += 2) {
		char words[256];
		const char *own;

		team_run((struct team){.per_node = per_node}, one_is_late);
		/* Other tests may have groups too. */
		snprintf(
			words, sizeof(words),
			"\"ranks\": [ { \"rank\": 0, \"pid\": %d, \"step\": 10, \"state\": \"waiting\", \"for_rank\": 2, \"to\": \"make this call\", \"seconds\": 1.",
			getpid());
		own = strstr(output, words);
		cr_assert(own, "%s", output);
		snprintf(words, sizeof(words),
			 "{ \"rank\": 2, \"pid\": %d, \"step\": 10, \"state\": \"not waiting\"",
			 getpid());
		cr_assert(strstr(own, words), "%s", output);
		cr_assert(per_node == 4 || strstr(own, "\"wire_bytes\": "), "%s", output);
		while (own > output && *own != '{')
			own--;
		cr_assert(
			sscanf(own,
			       "{ \"group\": %*s \"size\": 4, \"cause\": \"rank 2 on host %*s %7c",
			       words) == 1 &&
				!strncmp(words, "is late", 7),
			"%s", output);
		run("$tools/ferry_report $FERRY_PROFILE && rm $FERRY_PROFILE/*");
		cr_assert(strstr(output, "Straggler: rank 2 (") &&
				  strstr(output, "Hottest experts: 5 ("),
			  "%s", output);
	}
}

static size_t files_bytes(void)
{
	return strtoul(run("cat $FERRY_PROFILE/*.json | wc -c"), NULL, 10);
}

/* Rank 0 exits without destroy, and rank 1 is killed a while after its last call. */
static void ends_abruptly(struct rank *r)
{
	for (uint32_t step = 0; step < *(const uint32_t *)r->team->arg; step++)
		OK(r, ferry_barrier(r->group, r->stream));
	stream_wait(r->stream);
	if (!r->id)
		exit(0);
	rank_sleep_ms(4000);
	raise(SIGKILL);
}

Test(profile, an_exit_and_a_kill_leave_files_whose_size_does_not_follow_the_run)
{
	size_t bytes[2];

	for (int i = 0; i < 2; i++) {
		uint32_t steps = i ? 300 : 3;
		char words[32];

		run("rm -f $FERRY_PROFILE/*");
		team_run(
			(struct team){.ranks = 2, .processes = true, .mortal = true, .arg = &steps},
			ends_abruptly);
		bytes[i] = files_bytes();
		snprintf(words, sizeof(words), " 2 %u 0 B", steps);
		run("$tools/ferry_report $FERRY_PROFILE | tr -s ' '");
		cr_assert(strstr(output, words) && strstr(output, "1 still running, or killed"),
			  "%s", output);
	}
	cr_assert(bytes[0] > 400 && bytes[1] < bytes[0] + 40);
}

static void none_is_kept(struct rank *r)
{
	struct ferry_profile profile = {.size = sizeof(profile)};
	struct ferry_opts opts = rank_opts(r);

	REFUSED(r, ferry_group_profile(r->group, &profile), ENOTSUP, "keeps no profile");
	ferry_group_destroy(r->group);
	opts.profile = 1;
	OK(r, ferry_group_create(&opts, &r->group));
	OK(r, ferry_group_profile(r->group, &profile));
}

Test(profile, a_bad_folder_fails_create_and_an_option_needs_none)
{
	setenv("FERRY_PROFILE", "/proc/self/exe/x", 1);
	team_refused((struct team){0}, ENOTDIR, "cannot write in /proc/self/exe/x (FERRY_PROFILE)");
	unsetenv("FERRY_PROFILE");
	team_run((struct team){.ranks = 1}, none_is_kept);
}

#if HAVE_CUDA
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static int range_push(const char *name)
{
	return snprintf(output + strlen(output), 64, "[%s", name);
}

static int range_pop(void)
{
	return snprintf(output + strlen(output), 64, "]");
}

/* The test program poses as a tool. */
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of)
{
	const NvtxExportTableCallbacks *callbacks = table_of(NVTX_ETID_CALLBACKS);
	NvtxFunctionTable table;
	unsigned n;

	callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &n);
	*table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)range_push;
	*table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)range_pop;
	return 1;
}

Test(profile, calls_are_nvtx_ranges)
{
	setenv("NVTX_INJECTION64_PATH", "", 1);
	team_run((struct team){.ranks = 1}, round_trip_default);
	cr_assert_str_eq(
		output,
		"[ferry_dispatch][ferry_combine][ferry_route][ferry_dispatch][ferry_combine]");
}
#endif
