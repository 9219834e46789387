/* SPDX-License-Identifier: MIT */
/* ferry_info: reads the command line and the settings. */
#include "tools/forecast.h"
#include "tools/info.h"
#include "tools/launcher.h"
#include "tools/print.h"
#include "util/arith.h"
#include "util/error.h"
#include "util/log.h"
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	EXIT_USAGE = 2
};

static const char help[] =
	"Usage: ferry_info [OPTION]...\n"
	"Lists this machine's providers, NICs and GPUs, what ferry would choose, and why.\n"
	"\n"
	"  -p, --provider NAME    as FERRY_PROVIDER\n"
	"  -v, --verbose          add what libfabric says of each NIC, or log what a test chooses\n"
	"  -e, --env              list ferry's variables, and those that it sets for libfabric\n"
	"      --selftest         prove the fabric. Under srun, torchrun or mpirun the processes test\n"
	"                         each other, so put them on different machines, with several cores\n"
	"                         each. Alone, it tests against itself.\n"
	"      --cpu              test CPU ranks, even if there is a GPU\n"
	"      --meet-host HOST   where the self-test's processes find process 0,\n"
	"      --meet-port PORT   and on which TCP port. By default both follow from the launcher.\n"
	"      --status           show your live groups on this machine, and whom they wait for\n"
	"      --plan             show what a cluster would do with a shape, and run nothing:\n"
	"        --nodes N  --ranks-per-node N (8)  --masks  --link-gb-per-s X\n"
	"        --tokens N (128)  --hidden N (7168)  --experts N (256)  --topk N (8)  --fp8\n"
	"      --bug-report FILE  write all that a bug report needs, with any self-test's lines\n"
	"      --json             print one line of JSON\n"
	"  -h, --help, --version\n"
	"\n"
	"The exit status is 0 if all is well, 1 if something fails, and 2 for bad input.\n";

static const struct option flags[] = {
	{"provider", required_argument, NULL, 'p'},
	{"verbose", no_argument, NULL, 'v'},
	{"env", no_argument, NULL, 'e'},
	{"selftest", no_argument, NULL, 's'},
	{"status", no_argument, NULL, 't'},
	{"cpu", no_argument, NULL, 'c'},
	{"meet-host", required_argument, NULL, 'H'},
	{"meet-port", required_argument, NULL, 'P'},
	{"bug-report", required_argument, NULL, 'b'},
	{"plan", no_argument, NULL, 'l'},
	{"nodes", required_argument, NULL, 'N'},
	{"ranks-per-node", required_argument, NULL, 'R'},
	{"masks", no_argument, NULL, 'M'},
	{"link-gb-per-s", required_argument, NULL, 'G'},
	{"tokens", required_argument, NULL, 'T'},
	{"hidden", required_argument, NULL, 'D'},
	{"experts", required_argument, NULL, 'E'},
	{"topk", required_argument, NULL, 'K'},
	{"fp8", no_argument, NULL, '8'},
	{"json", no_argument, NULL, 'j'},
	{"help", no_argument, NULL, 'h'},
	{"version", no_argument, NULL, 'V'},
	{NULL, 0, NULL, 0},
};

/* By each flag's letter. */
struct options {
	bool given[128];
	const char *text[128];
};

static int complain(int status)
{
	fputs("ferry_info: ", stderr);
	print_line(stderr, ferry_last_error());
	return status;
}

static const char *flag_name(int letter)
{
	const struct option *flag = flags;

	while (flag->val != letter)
		flag++;
	return flag->name;
}

static int options_check(const bool given[128])
{
	static const char *const clashes[] = {"es", "ts", "te", "be", "bt", "ls", "le", "lt", "lb"};

	for (size_t i = 0; i < ARRAY_LENGTH(clashes); i++)
		if (given[(int)clashes[i][0]] && given[(int)clashes[i][1]])
			return error_set(EINVAL, "--%s cannot go with --%s",
					 flag_name(clashes[i][0]), flag_name(clashes[i][1]));
	for (const char *letter = "cHP"; *letter; letter++)
		if (given[(int)*letter] && !given['s'])
			return error_set(EINVAL, "--%s needs --selftest", flag_name(*letter));
	for (const char *letter = "NRMGTDEK8"; *letter; letter++)
		if (given[(int)*letter] && !given['l'])
			return error_set(EINVAL, "--%s needs --plan", flag_name(*letter));
	if (given['l'] && !given['N'])
		return error_set(EINVAL, "--plan needs --nodes");
	if (given['b'] && given['j'] && !given['s'])
		return error_set(EINVAL, "--json cannot go with --bug-report, which is text");
	return 0;
}

static int launcher_take(const struct options *o)
{
	const char *host = o->text['H'], *port = o->text['P'];
	struct venue venue = {0};

	if (host && (!*host || strlen(host) >= sizeof(venue.host)))
		return error_set(EINVAL, "--meet-host %.40s: expected a name or an address", host);
	if (port && whole_number(port, UINT16_MAX) < 1)
		return error_set(EINVAL, "--meet-port %.40s: expected from 1 to 65535", port);
	if (host)
		snprintf(venue.host, sizeof(venue.host), "%s", host);
	if (port)
		venue.port = (uint16_t)whole_number(port, UINT16_MAX);
	return launcher_read(&venue);
}

static int settings_take(struct settings *s, const char *provider, const bool given[128])
{
	struct log log;
	int err = settings_read(s, &(struct ferry_opts){.provider = provider});

	/* Whoever waits at a terminal wants a result sooner than a job does. */
	if (!err && !given['e'] && !getenv("FERRY_TIMEOUT_MS"))
		err = settings_put(s, SET_TIMEOUT_MS, "15000");
	if (!err && given['s'] && given['v'] && !getenv("FERRY_DEBUG"))
		err = settings_put(s, SET_DEBUG, "info");
	if (!err)
		err = settings_open_log(s, 0, &log);
	if (err)
		return err;
	if (!given['s'])
		settings_report(s, &log);
	log_close(&log);
	return 0;
}

static int report_make(const struct settings *s, const struct options *o)
{
	const char *path = o->text['b'];
	FILE *file = fopen(path, "we");
	int status = EXIT_SUCCESS, err;
	bool lost;

	if (!file) {
		error_text("--bug-report %.300s: %s", path, strerror(errno));
		return complain(EXIT_USAGE);
	}
	err = bug_report_write(file, s);
	if (!err && o->given['s']) {
		fputs("\n== Self-test\n", file);
		fflush(file);
		status = selftest(s, o->given['c'], o->given['j'], file);
	}
	lost = ferror(file);
	if ((fclose(file) || lost) && !err)
		err = error_set(EIO, "cannot write all of the bug report");
	if (err)
		return complain(EXIT_FAILURE);
	return status;
}

/* The jobs that several processes may be given at once. Process 0 alone writes the report. */
static int launched_run(const struct settings *s, const struct options *o)
{
	/* Without a self-test, a launcher's bad variable is only something to report. */
	if (launcher_take(o) && o->given['s'])
		return complain(EXIT_USAGE);
	if (o->given['b'] && !launcher.process)
		return report_make(s, o);
	if (o->given['s'])
		return selftest(s, o->given['c'], o->given['j'], NULL);
	error_text("process %d leaves the report to process 0: unset %s to write one here",
		   launcher.process, launcher.count_variable);
	return complain(EXIT_SUCCESS);
}

static int question_read(const struct options *o, struct question *q)
{
	const struct {
		int letter, most;
		uint32_t *to;
	} numbers[] = {
		{'N', FERRY_MAX_RANKS, &q->nodes},     {'R', FERRY_MAX_RANKS, &q->node_ranks},
		{'T', FERRY_MAX_TOKENS, &q->tokens},   {'D', 1 << 24, &q->hidden},
		{'E', FERRY_MAX_EXPERTS, &q->experts}, {'K', FERRY_MAX_TOPK, &q->topk},
	};
	char *end = "";

	for (size_t i = 0; i < ARRAY_LENGTH(numbers); i++) {
		const char *text = o->text[numbers[i].letter];
		const int number = text ? whole_number(text, numbers[i].most) : 0;

		if (text && number < 1)
			return error_set(EINVAL, "--%s %.40s: expected from 1 to %d",
					 flag_name(numbers[i].letter), text, numbers[i].most);
		if (text)
			*numbers[i].to = (uint32_t)number;
	}
	if (o->text['G'])
		q->gb_per_s = strtod(o->text['G'], &end);
	if (*end || q->gb_per_s < 0.001 || q->gb_per_s > 1e6 ||
	    (o->text['G'] && isnan(q->gb_per_s)))
		return error_set(EINVAL, "--link-gb-per-s %.40s: expected from 0.001 to 1000000",
				 o->text['G']);
	return 0;
}

static int plan_run(const struct settings *s, const struct options *o)
{
	struct question q = {.node_ranks = 8,
			     .tokens = 128,
			     .hidden = 7168,
			     .experts = 256,
			     .topk = 8,
			     .fp8 = o->given['8'],
			     .masks = o->given['M'],
			     .gb_per_s = NAN,
			     .budget_bytes = s->number[SET_WINDOW_BYTES]};
	struct forecast f;

	if (question_read(o, &q) || forecast_make(&q, &f))
		return complain(EXIT_USAGE);
	print_begin(o->given['j']);
	forecast_print(&q, &f);
	print_end();
	return EXIT_SUCCESS;
}

static int listing_run(const struct settings *s, const bool given[128])
{
	int status;

	print_begin(given['j']);
	if (given['t'])
		status = status_show();
	else if (given['e'])
		status = survey_variables(s);
	else
		status = survey_machine(s, given['v']);
	print_end();
	return status;
}

int main(int argc, char **argv)
{
	static struct settings s;
	struct options o = {0};
	int err = 0;

	/* A launcher mixes its processes' output, which whole lines survive. */
	setvbuf(stderr, NULL, _IOLBF, 0);
	for (int flag; (flag = getopt_long(argc, argv, "p:veh", flags, NULL)) >= 0;) {
		if (flag == '?') {
			error_text("--help lists the options");
			return complain(EXIT_USAGE);
		}
		o.given[flag] = true;
		o.text[flag] = optarg;
	}
	if (o.given['h'] || o.given['V'])
		return printf(o.given['h'] ? help : "ferry_info %s\n", ferry_version()) < 0;
	if (optind < argc)
		err = error_set(EINVAL, "unexpected argument: %s", argv[optind]);
	if (!err)
		err = options_check(o.given);
	if (!err && !o.given['t'])
		err = settings_take(&s, o.text['p'], o.given);
	if (err)
		return complain(EXIT_USAGE);
	if (o.given['s'] || o.given['b'])
		return launched_run(&s, &o);
	return o.given['l'] ? plan_run(&s, &o) : listing_run(&s, o.given);
}
