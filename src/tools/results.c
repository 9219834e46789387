/* SPDX-License-Identifier: MIT */
#include "tools/results.h"
#include "tools/launcher.h"
#include "tools/print.h"
#include <ferry.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const outcome_names[] = {"PASS", "SKIP", "FAIL"};

static struct {
	bool json;
	FILE *copy;
	int copy_fd;
	const char *name;
	char last_words[256];
	size_t last_bytes;
} out = {.copy_fd = -1};

void results_begin(bool json, FILE *copy)
{
	out.json = json && !launcher.process;
	out.copy = copy;
	if (copy)
		out.copy_fd = fileno(copy);
	if (!out.json)
		return;
	print_begin(true);
	print_text("ferry", "%s", ferry_version());
	print_number("processes", launcher.processes);
	print_list("tests");
}

void results_end(void)
{
	if (out.json)
		print_end();
	out.json = false;
}

static void alarm_ring(int signal)
{
	(void)signal;
	(void)!write(STDERR_FILENO, out.last_words, out.last_bytes);
	(void)!write(out.copy_fd, out.last_words, out.last_bytes);
	_exit(EXIT_FAILURE);
}

/* ferry's own waits have deadlines, but a call into MPI, libfabric or CUDA has none. */
void results_next(const char *name, unsigned seconds)
{
	alarm(0);
	out.name = name;
	out.last_bytes =
		(size_t)snprintf(out.last_words, sizeof(out.last_words),
				 "FAIL  %-21s process %d is stuck in MPI, libfabric or CUDA "
				 "after %u s; FI_LOG_LEVEL=warn may say where\n",
				 name, launcher.process, seconds);
	signal(SIGALRM, alarm_ring);
	alarm(seconds);
}

static void text_write(FILE *to, const struct result *v)
{
	fprintf(to, "%s  %-21s ", outcome_names[v->outcome], out.name);
	print_line(to, v->text);
	for (int i = 0; i < RATE_SIZES && v->rates[i].bytes; i++) {
		const double bytes = v->rates[i].bytes, rate = v->rates[i].writes_per_s;

		fprintf(to, "%28s%8.0f B %10.0f writes/s %9.3f GB/s\n", "", bytes, rate,
			bytes * rate / 1e9);
	}
	fflush(to);
}

static void json_record(const struct result *v)
{
	print_record("test");
	print_text("name", "%s", out.name);
	print_text("result", "%s", outcome_names[v->outcome]);
	print_text("text", "%s", v->text);
	print_list("rates");
	for (int i = 0; i < RATE_SIZES && v->rates[i].bytes; i++) {
		const double bytes = v->rates[i].bytes, rate = v->rates[i].writes_per_s;

		print_record("rate");
		print_number("bytes", bytes);
		print_number("writes_per_s", rate);
		print_number("gb_per_s", bytes * rate / 1e9);
		print_close();
	}
	print_close();
	print_close();
}

void results_print(const struct result *v)
{
	if (out.copy)
		text_write(out.copy, v);
	if (out.json)
		json_record(v);
	else if (!launcher.process)
		text_write(stdout, v);
}

void results_abandon(const char *why)
{
	struct result v = {FAIL, .text = ""};

	snprintf(v.text, sizeof(v.text), "%s", why);
	/* Process 0 may never hear of it. */
	if (launcher.process)
		text_write(stderr, &v);
	results_print(&v);
	results_end();
	_exit(EXIT_FAILURE);
}
