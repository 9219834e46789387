/* SPDX-License-Identifier: MIT */
/* Runs the self-test's trials in order, and prints a verdict for each. */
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
	void (*run)(struct trial *t);
	uint32_t side_ranks;
} lines[] = {
	{"host RMA", trial_host_rma, 1},
	{"CUDA RMA", trial_cuda_rma, 1},
	{"write with immediate", trial_immediate, 1},
	{"ordering", trial_ordering, 1},
	{"ordering, neighbour", trial_neighbour, 2},
	{"rate, immediate", trial_immediate_rate, 1},
	{"rate, message", trial_message_rate, 1},
	{"dispatch and combine", trial_layer, 1},
};

static const char *const outcome_names[] = {"PASS", "SKIP", "FAIL"};

struct run {
	const struct line *line;
	const struct settings *settings;
	struct verdict verdict;
};

bool trial_say(struct trial *t, enum outcome outcome, const char *format, ...)
{
	va_list args;

	if (outcome < t->verdict.outcome || t->verdict.outcome == FAIL)
		return false;
	t->verdict.outcome = outcome;
	va_start(args, format);
	vsnprintf(t->verdict.text, sizeof(t->verdict.text), format, args);
	va_end(args);
	return false;
}

bool trial_fail(struct trial *t, int err, const char *cure)
{
	t->verdict.waited |= t->verdict.outcome != FAIL && err == -ETIMEDOUT;
	return trial_say(t, FAIL, "%s%s%s", ferry_last_error(), cure ? "; " : "", cure ? cure : "");
}

int trial_open(struct trial *t, bool machines, bool proxied)
{
	const struct member *m = t->m;
	const struct ferry_opts opts = {sizeof(opts),
					m->rank,
					m->ranks,
					m->device,
					member_gather,
					t->m,
					.node = machines ? 0 : m->side};

	return group_open(&opts, &t->settings, 0, proxied, &t->group);
}

bool trial_stands(struct trial *t)
{
	return member_most(t->m, t->verdict.outcome) < FAIL;
}

static void trial_run(struct member *m, void *arg)
{
	struct run *run = arg;
	struct trial t = {m, .settings = *run->settings};
	struct verdict *all = host_alloc(sizeof(*all) * m->ranks), *worst = all;

	run->line->run(&t);
	member_gather(&t.verdict, all, sizeof(*all), m);
	ferry_group_destroy(t.group);
	/* A rank that only waited in vain knows less than the one that it waited for. */
	for (struct verdict *v = all; v < all + m->ranks; v++)
		if (v->outcome > worst->outcome ||
		    (v->outcome == FAIL && worst->waited && !v->waited))
			worst = v;
	if (m->first)
		run->verdict = *worst;
	free(all);
}

static void verdict_print(const char *name, const struct verdict *v, bool json)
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

static void watchdog_bark(int signal)
{
	(void)signal;
	(void)!write(STDERR_FILENO, last_words, last_bytes);
	_exit(EXIT_FAILURE);
}

/* ferry's own waits have deadlines, but a call into MPI, libfabric or CUDA has none. */
static void watchdog_set(const struct settings *s, const char *name)
{
	unsigned seconds = (unsigned)(s->number[SET_TIMEOUT_MS] / 125) + 30;

	alarm(0);
	last_bytes = (size_t)snprintf(last_words, sizeof(last_words),
				      "FAIL  %-21s process %d is stuck in MPI, libfabric or CUDA "
				      "after %u s; FI_LOG_LEVEL=warn may say where\n",
				      name, crowd.process, seconds);
	signal(SIGALRM, watchdog_bark);
	alarm(seconds);
}

int selftest(const struct settings *s, bool on_cpu, bool json)
{
	struct verdict launch = {FAIL, .text = ""};
	const char *problem;
	bool failed = false, connected = true;

	/* MPI may start libfabric, which reads its variables only then. */
	rules_prepare(s);
	/* Threads that share a GPU must not share a hardware queue. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	watchdog_set(s, "launch");
	problem = crowd_start(on_cpu);
	if (!crowd.process && json) {
		print_begin(true);
		print_text("ferry", "%s", ferry_version());
		print_number("processes", crowd.processes);
		print_list("tests");
	}
	snprintf(launch.text, sizeof(launch.text), "%s", problem ? problem : "");
	if (problem && !crowd.process)
		verdict_print("launch", &launch, json);
	for (size_t i = 0; !problem && i < sizeof(lines) / sizeof(*lines); i++) {
		struct run run = {&lines[i], s, {SKIP, .text = "it needs host RMA"}};

		watchdog_set(s, lines[i].name);
		if (connected)
			crowd_run(lines[i].side_ranks, trial_run, &run);
		failed |= run.verdict.outcome == FAIL;
		connected &= i || !failed;
		if (!crowd.process)
			verdict_print(lines[i].name, &run.verdict, json);
	}
	if (!crowd.process && json)
		print_end();
	watchdog_set(s, "exit");
	crowd_stop();
	return failed || problem ? EXIT_FAILURE : EXIT_SUCCESS;
}
