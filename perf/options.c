/* SPDX-License-Identifier: MIT */
#include "perf/options.h"
#include <ctype.h>
#include <ferry.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	DECODE_TOKENS = 128,
	MAX_HIDDEN = 1 << 22,
	MAX_ITERS = 1000000,
};

static const char help[] =
	"Usage: mpirun -n RANKS ferry_perf [OPTION]...\n"
	"Times a dispatch and a combine, and checks every element against a reference.\n"
	"\n"
	"  --device cpu|gpu  default: the GPU, if there is one\n"
	"  --tokens N        of each rank (128)\n"
	"  --hidden N        columns of a token (7168)\n"
	"  --experts N       of all ranks together (256, or as in the routes)\n"
	"  --topk N          experts of a token (8, or as in the routes)\n"
	"  --fp8             dispatch FP8 with scales, not BF16; a combine is always BF16\n"
	"  --mode decode|prefill\n"
	"                    decode, the default up to 128 tokens: the dispatch makes the route\n"
	"                    and quantises, rows are per expert, and the combine applies weights.\n"
	"                    prefill: the host waits for the route's counts, unless in a graph,\n"
	"                    FP8 is quantised already, and rows are per rank.\n"
	"  --sms N           SMs of a GPU rank (all, or its share), or threads of a CPU rank (1)\n"
	"  --graph           replay CUDA graphs, of ten calls or round trips each\n"
	"  --iters N         timed round trips (20)\n"
	"  --routes FILE     replay a trace: a token a line, its expert ids and then their weights.\n"
	"                    Tokens are dealt to the ranks in order, and repeated as needed.\n"
	"  --json            print one line of JSON, not a table\n"
	"  --help, --version\n"
	"\n"
	"FERRY_RANKS_PER_NODE=n splits a machine into nodes, and FERRY_PROVIDER joins them.\n"
	"Times are the slowest rank's medians. Bytes and writes are a rank's mean in one round trip.\n"
	"The exit status is 0 if all is correct, 1 if not or if a call fails, and 2 for bad input.\n";

static const struct option flags[] = {
	{"device", required_argument, NULL, 'd'},
	{"tokens", required_argument, NULL, 't'},
	{"hidden", required_argument, NULL, 'H'},
	{"experts", required_argument, NULL, 'e'},
	{"topk", required_argument, NULL, 'k'},
	{"fp8", no_argument, NULL, '8'},
	{"mode", required_argument, NULL, 'm'},
	{"sms", required_argument, NULL, 's'},
	{"graph", no_argument, NULL, 'g'},
	{"iters", required_argument, NULL, 'i'},
	{"routes", required_argument, NULL, 'r'},
	{"json", no_argument, NULL, 'j'},
	{"help", no_argument, NULL, 'h'},
	{"version", no_argument, NULL, 'V'},
	{NULL, 0, NULL, 0},
};

static int number_read(const char *flag, uint32_t least, uint32_t most, uint32_t *to, bool speak)
{
	char *end;
	unsigned long long value = strtoull(optarg, &end, 10);

	*to = (uint32_t)value;
	if (isdigit((unsigned char)*optarg) && !*end && value >= least && value <= most)
		return OPTIONS_RUN;
	if (speak)
		fprintf(stderr, "ferry_perf: --%s is '%s': expected a whole number from %u to %u\n",
			flag, optarg, least, most);
	return EXIT_USAGE;
}

static int word_read(const char *flag, const char *one, const char *other, const char **to,
		     bool speak)
{
	*to = optarg;
	if (!strcmp(optarg, one) || !strcmp(optarg, other))
		return OPTIONS_RUN;
	if (speak)
		fprintf(stderr, "ferry_perf: --%s is '%s': expected %s or %s\n", flag, optarg, one,
			other);
	return EXIT_USAGE;
}

static int option_read(struct options *o, int flag, const char **mode, bool speak)
{
	switch (flag) {
	case 'd':
		return word_read("device", "cpu", "gpu", &o->device, speak);
	case 'm':
		return word_read("mode", "decode", "prefill", mode, speak);
	case 't':
		return number_read("tokens", 0, FERRY_MAX_TOKENS, &o->tokens, speak);
	case 'H':
		return number_read("hidden", 1, MAX_HIDDEN, &o->hidden, speak);
	case 'e':
		return number_read("experts", 1, FERRY_MAX_EXPERTS, &o->experts, speak);
	case 'k':
		return number_read("topk", 1, FERRY_MAX_TOPK, &o->topk, speak);
	case 's':
		return number_read("sms", 1, UINT16_MAX, &o->sms, speak);
	case 'i':
		return number_read("iters", 1, MAX_ITERS, &o->iters, speak);
	case 'h':
	case 'V':
		if (speak && flag == 'h')
			fputs(help, stdout);
		else if (speak)
			printf("ferry_perf %s\n", ferry_version());
		return EXIT_SUCCESS;
	case '?':
		if (speak)
			fputs("Try 'ferry_perf --help'.\n", stderr);
		return EXIT_USAGE;
	default:
		o->routes = flag == 'r' ? optarg : o->routes;
		o->fp8 |= flag == '8';
		o->graph |= flag == 'g';
		o->json |= flag == 'j';
		return OPTIONS_RUN;
	}
}

int options_read(struct options *o, int argc, char **argv, bool speak)
{
	const char *mode = NULL;
	int status = OPTIONS_RUN, flag;

	*o = (struct options){.tokens = DECODE_TOKENS, .hidden = 7168, .iters = 20};
	opterr = speak;
	while (status == OPTIONS_RUN && (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1)
		status = option_read(o, flag, &mode, speak);
	o->decode = mode ? !strcmp(mode, "decode") : o->tokens <= DECODE_TOKENS;
	if (status != OPTIONS_RUN || optind == argc)
		return status;
	if (speak)
		fprintf(stderr, "ferry_perf: '%s' is not an option; try --help\n", argv[optind]);
	return EXIT_USAGE;
}
