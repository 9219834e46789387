/* SPDX-License-Identifier: MIT */
/* Runs the self-test's checks in order, and prints a result for each. */
#include "check/job.h"
#include "tools/check.h"
#include "tools/info.h"
#include "tools/processes.h"
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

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

static void processes_launch(const struct settings *s)
{
	struct result v = {PASS, .text = ""};

	if (launcher.processes == 1)
		v = (struct result){SKIP,
				    .text = "this process is alone, so its ranks are threads, "
					    "and nothing crosses to another machine"};
	else if (processes_meet(s->number[SET_TIMEOUT_MS], v.text, sizeof(v.text)))
		results_abandon(v.text);
	results_print(&v);
}

int selftest(const struct settings *s, bool on_cpu, bool json, FILE *copy)
{
	const unsigned line_seconds = (unsigned)(s->number[SET_TIMEOUT_MS] / 125) + 30;
	bool failed = false, connected = true;

	/* MPI may start libfabric, which reads its variables only then. */
	rules_prepare(s);
	/* Threads that share a GPU must not share a hardware queue. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	results_begin(json, copy);
	results_next("launch", line_seconds);
	if (!on_cpu)
		launcher.gpus = stream_gpus();
	processes_launch(s);
	for (size_t i = 0; i < ARRAY_LENGTH(lines); i++) {
		struct run run = {&lines[i], s, {SKIP, .text = "it needs host RMA"}};

		results_next(lines[i].name, line_seconds);
		if (connected)
			ranks_run(lines[i].side_ranks, check_run, &run);
		failed |= run.result.outcome == FAIL;
		connected &= i || !failed;
		results_print(&run.result);
	}
	results_end();
	results_next("exit", line_seconds);
	if (processes_part()) {
		fprintf(stderr, "ferry_info: %s\n", ferry_last_error());
		failed = true;
	}
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
