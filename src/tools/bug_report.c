/* SPDX-License-Identifier: MIT */
/* ferry_info --bug-report: one file, which keeps what it has if a later part crashes or hangs. */
#include "tools/facts.h"
#include "tools/info.h"
#include "tools/print.h"
#include "util/error.h"
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void section_begin(const char *title)
{
	printf("\n== %s\n", title);
	print_begin(false);
}

/* Those that call a driver come last. */
static void sections_print(const struct settings *s)
{
	section_begin("Versions");
	facts_versions();
	section_begin("Machine");
	facts_machine();
	section_begin("Limits");
	facts_limits();
	section_begin("Variables");
	facts_variables();
	section_begin("Live groups");
	status_show();
	section_begin("Topology");
	facts_topology(s);
	section_begin("Providers, NICs and GPUs");
	survey_machine(s, true);
}

static _Noreturn void child_run(FILE *file, const struct settings *s)
{
	/* The self-test's other processes wait for five timeouts. */
	alarm((unsigned)(s->number[SET_TIMEOUT_MS] / 500) + 5);
	if (dup2(fileno(file), STDOUT_FILENO) < 0)
		_exit(EXIT_FAILURE);
	setvbuf(stdout, NULL, _IOLBF, 0);
	sections_print(s);
	if (fflush(stdout) || ferror(stdout))
		_exit(EXIT_FAILURE);
	_exit(EXIT_SUCCESS);
}

/* In a child, so that the self-test still finds libfabric and CUDA unstarted. */
int bug_report_write(FILE *file, const struct settings *s)
{
	pid_t child;
	int status;

	if (fputs("A report from ferry_info --bug-report\n", file) < 0 || fflush(file))
		return error_system("write the bug report");
	/* An ignored signal would be inherited, and leave no status to wait for. */
	signal(SIGCHLD, SIG_DFL);
	child = fork();
	if (!child)
		child_run(file, s);
	if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		return error_system("run the process that writes the bug report");
	if (WIFEXITED(status) && WEXITSTATUS(status))
		return error_set(EIO, "cannot write all of the bug report");
	if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
		fputs("\nproblem: this section is stuck, and was ended\n", file);
	else if (WIFSIGNALED(status))
		fprintf(file, "\nproblem: this section has crashed: %s\n",
			strsignal(WTERMSIG(status)));
	return 0;
}
