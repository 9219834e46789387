/* SPDX-License-Identifier: MIT */
/* ferry_info: reads the command line and the settings. */
#include "tools/info.h"
#include "tools/print.h"
#include "util/log.h"
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	EXIT_USAGE = 2
};

static const char help[] =
	"Usage: ferry_info [OPTION]...\n"
	"Lists this machine's providers, NICs and GPUs, what ferry would choose, and why.\n"
	"\n"
	"  -p, --provider NAME  as FERRY_PROVIDER\n"
	"  -v, --verbose        add what libfabric says of each NIC, or log what a test chooses\n"
	"  -e, --env            list ferry's variables, and those that it sets for libfabric\n"
	"      --selftest       prove the fabric. Under mpirun or srun the ranks test each other,\n"
	"                       so put them on different machines. Alone, it tests against itself.\n"
	"      --cpu            test CPU ranks, even if there is a GPU\n"
	"      --status         show your live groups on this machine, and whom they wait for\n"
	"      --json           print one line of JSON\n"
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
	{"json", no_argument, NULL, 'j'},
	{"help", no_argument, NULL, 'h'},
	{"version", no_argument, NULL, 'V'},
	{NULL, 0, NULL, 0},
};

static int refuse(const char *problem, const char *word)
{
	fprintf(stderr, "ferry_info: %s%s\n", problem, word);
	return EXIT_USAGE;
}

static int settings_take(struct settings *s, const char *provider, const bool given[128])
{
	struct log log;
	int err;

	/* Whoever waits at a terminal wants a result sooner than a job does. */
	if (!given['e'])
		setenv("FERRY_TIMEOUT_MS", "15000", 0);
	if (given['s'] && given['v'])
		setenv("FERRY_DEBUG", "info", 0);
	err = settings_read(s, &(struct ferry_opts){.provider = provider});
	if (!err)
		err = settings_open_log(s, 0, &log);
	if (err)
		return err;
	if (!given['s'])
		settings_report(s, &log);
	log_close(&log);
	return 0;
}

int main(int argc, char **argv)
{
	static struct settings s;
	const char *provider = NULL;
	bool given[128] = {0};
	int status;

	for (int flag; (flag = getopt_long(argc, argv, "p:veh", flags, NULL)) >= 0;) {
		if (flag == '?')
			return refuse("--help lists the options", "");
		provider = flag == 'p' ? optarg : provider;
		given[flag] = true;
	}
	if (given['h'] || given['V'])
		return printf(given['h'] ? help : "ferry_info %s\n", ferry_version()) < 0;
	if (optind < argc)
		return refuse("unexpected argument: ", argv[optind]);
	if (given['s'] ? given['e'] : given['c'])
		return refuse(given['s'] ? "--env cannot go with" : "--cpu needs", " --selftest");
	if (given['t'] && (given['s'] || given['e']))
		return refuse("--status cannot go with ", given['s'] ? "--selftest" : "--env");
	if (!given['t'] && settings_take(&s, provider, given))
		return refuse(ferry_last_error(), "");
	if (given['s'])
		return selftest(&s, given['c'], given['j']);
	print_begin(given['j']);
	if (given['t'])
		status = status_show();
	else
		status = given['e'] ? survey_variables(&s) : survey_machine(&s, given['v']);
	print_end();
	return status;
}
