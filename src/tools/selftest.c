/* SPDX-License-Identifier: MIT */
/* Runs the self-test's checks in order, and prints a result for each. */
#include "check/job.h"
#include "tools/check.h"
#include "tools/info.h"
#include "tools/print.h"
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const struct line {
	const char *name;
	void (*run)(struct check *t);
	uint32_t side_ranks;
} lines[] = {
	{"host RMA", check_host_rma, 1},
	{"CUDA RMA", check_cuda_rma, 1},
	{"write with immediate", check_immediate, 1},
	{"ordering", check_ordering, 1},
	{"ordering, neighbour", check_neighbour, 2},
	{"rate, immediate", check_immediate_rate, 1},
	{"rate, message", check_message_rate, 1},
	{"dispatch and combine", check_layer, 1},
};

static const char *const outcome_names[] = {"PASS", "SKIP", "FAIL"};

struct run {
	const struct line *line;
	const struct settings *settings;
	struct result result;
};

bool check_say(struct check *t, enum outcome outcome, const char *format, ...)
{
	va_list args;

	if (outcome < t->result.outcome || t->result.outcome == FAIL)
		return false;
	t->result.outcome = outcome;
	va_start(args, format);
	vsnprintf(t->result.text, sizeof(t->result.text), format, args);
	va_end(args);
	return false;
}

bool check_fail(struct check *t, int err, const char *cure)
{
	t->result.waited |= t->result.outcome != FAIL && err == -ETIMEDOUT;
	if (cure)
		return check_say(t, FAIL, "%s; %s", ferry_last_error(), cure);
	return check_say(t, FAIL, "%s", ferry_last_error());
}

struct ferry_opts check_opts(const struct check *t, bool machines)
{
	return (struct ferry_opts){
		.size = sizeof(struct ferry_opts),
		.rank = t->m->rank,
		.ranks = t->m->ranks,
		.device = t->m->device,
		.allgather = rank_gather,
		.context = t->m,
		.node = machines ? 0 : t->m->side,
	};
}

bool check_stands(struct check *t)
{
	return rank_most(t->m, t->result.outcome) < FAIL;
}

static void check_run(struct rank *m, void *arg)
{
	struct run *run = arg;
	struct check t = {m, .settings = *run->settings};
	struct result *all = host_alloc(sizeof(*all) * m->ranks), *worst = all;

	run->line->run(&t);
	rank_gather(&t.result, all, sizeof(*all), m);
	ferry_group_destroy(t.group);
	comm_close(t.comm);
	/* A rank that only waited in vain knows less than the one that it waited for. */
	for (struct result *v = all; v < all + m->ranks; v++)
		if (v->outcome > worst->outcome ||
		    (v->outcome == FAIL && worst->waited && !v->waited))
			worst = v;
	if (m->first)
		run->result = *worst;
	free(all);
}

static void result_print(const char *name, const struct result *v, bool json)
{
	if (!json) {
		printf("%s  %-21s %s\n", outcome_names[v->outcome], name, v->text);
	} else {
		print_record("test");
		print_text("name", "%s", name);
		print_text("result", "%s", outcome_names[v->outcome]);
		print_text("text", "%s", v->text);
		print_list("rates");
	}
	for (int i = 0; i < RATE_SIZES && v->rates[i].bytes; i++) {
		double bytes = v->rates[i].bytes, rate = v->rates[i].writes_per_s;

		if (!json) {
			printf("%28s%8.0f B %10.0f writes/s %9.3f GB/s\n", "", bytes, rate,
			       bytes * rate / 1e9);
			continue;
		}
		print_record("rate");
		print_number("bytes", bytes);
		print_number("writes_per_s", rate);
		print_number("gb_per_s", bytes * rate / 1e9);
		print_close();
	}
	for (int i = 0; json && i < 2; i++)
		print_close();
	fflush(stdout);
}

static char last_words[256];
static size_t last_bytes;

static void alarm_ring(int signal)
{
	(void)signal;
	(void)!write(STDERR_FILENO, last_words, last_bytes);
	_exit(EXIT_FAILURE);
}

/* ferry's own waits have deadlines, but a call into MPI, libfabric or CUDA has none. */
static void alarm_set(const struct settings *s, const char *name)
{
	unsigned seconds = (unsigned)(s->number[SET_TIMEOUT_MS] / 125) + 30;

	alarm(0);
	last_bytes = (size_t)snprintf(last_words, sizeof(last_words),
				      "FAIL  %-21s process %d is stuck in MPI, libfabric or CUDA "
				      "after %u s; FI_LOG_LEVEL=warn may say where\n",
				      name, launcher.process, seconds);
	signal(SIGALRM, alarm_ring);
	alarm(seconds);
}

int selftest(const struct settings *s, bool on_cpu, bool json)
{
	struct result launch = {FAIL, .text = ""};
	const char *problem;
	bool failed = false, connected = true;

	/* MPI may start libfabric, which reads its variables only then. */
	rules_prepare(s);
	/* Threads that share a GPU must not share a hardware queue. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	alarm_set(s, "launch");
	problem = ranks_start(on_cpu);
	if (!launcher.process && json) {
		print_begin(true);
		print_text("ferry", "%s", ferry_version());
		print_number("processes", launcher.processes);
		print_list("tests");
	}
	snprintf(launch.text, sizeof(launch.text), "%s", OR_DEFAULT(problem, ""));
	if (problem && !launcher.process)
		result_print("launch", &launch, json);
	for (size_t i = 0; !problem && i < sizeof(lines) / sizeof(*lines); i++) {
		struct run run = {&lines[i], s, {SKIP, .text = "it needs host RMA"}};

		alarm_set(s, lines[i].name);
		if (connected)
			ranks_run(lines[i].side_ranks, check_run, &run);
		failed |= run.result.outcome == FAIL;
		connected &= i || !failed;
		if (!launcher.process)
			result_print(lines[i].name, &run.result, json);
	}
	if (!launcher.process && json)
		print_end();
	alarm_set(s, "exit");
	ranks_stop();
	return failed || problem ? EXIT_FAILURE : EXIT_SUCCESS;
}
