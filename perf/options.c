/* SPDX-License-Identifier: MIT */
#include "perf/options.h"
#include <ctype.h>
#include <ferry.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_HIDDEN = 1 << 22,
	MAX_ITERS = 1000000,
};

const char *const spread_names[] = {"uniform", "node-limited", "skewed", "replayed"};
const char *const mode_names[] = {"decode", "prefill", "sections"};
const char *const mover_names[] = {"nccl-allgather", "nccl-alltoall", "mpi", "raw", "ferry"};

static const char help[] =
	"Usage: mpirun -n RANKS ferry_perf [OPTION]...\n"
	"Times a dispatch and a combine, and checks every element against a reference.\n"
	"\n"
	"  --device cpu|gpu  default: the GPU, if there is one\n"
	"  --tokens LIST     of each rank (128). 1,8,128 runs each on one group; 1:4096 doubles.\n"
	"  --hidden N        columns of a token (7168)\n"
	"  --experts N       of all ranks together (256, or as in the routes)\n"
	"  --topk N          experts of a token (8, or as in the routes)\n"
	"  --fp8             dispatch FP8 with scales, not BF16\n"
	"  --combine bf16|fp8\n"
	"                    how node sums cross the network (bf16)\n"
	"  --mode decode|prefill|sections\n"
	"                    decode, the default up to 128 tokens: the dispatch makes the route\n"
	"                    and quantises, rows are per expert, and the combine applies weights.\n"
	"                    prefill: the host waits for the route's counts, unless in a graph,\n"
	"                    FP8 is quantised already, and rows are per rank.\n"
	"                    sections: the dispatch makes the route, rows are always FP8 that is\n"
	"                    quantised already, and each source rank has a fixed section, of 128\n"
	"                    rows or --tokens if that is more. Ids and weights are delivered.\n"
	"  --in-place        received rows, their scales and the answers lie in registered arrays\n"
	"  --masks           the group can lose ranks and take in others, though none does here\n"
	"  --late-weights    a decode learns its weights only at the combine\n"
	"  --sms N           SMs of a GPU rank (half of its share), or threads of a CPU rank (1)\n"
	"  --graph           replay CUDA graphs, of ten calls or round trips each\n"
	"  --iters N         timed round trips (20)\n"
	"  --routing LIST    uniform, the default: all experts are equally likely.\n"
	"                    node-limited: a token keeps to 4 nodes, or to 4 eighths of the\n"
	"                    experts if there are no more nodes than that.\n"
	"                    skewed: the n-th expert's chance is as 1 / sqrt(n).\n"
	"                    replayed, the default with --routes.\n"
	"  --routes FILE     replay a trace: a token a line, its expert ids and then their weights,\n"
	"                    or the columns that a header names expert0, weight0 and so on,\n"
	"                    or JSON lines with topk_ids and perhaps topk_weights.\n"
	"                    Tokens are dealt to the ranks in order, and repeated as needed.\n"
	"  --against LIST    also times and checks these, or all that can run:\n"
	"                    nccl-allgather: all-gather and reduce-scatter of BF16 rows.\n"
	"                    nccl-alltoall, mpi: a packed row for each token and rank.\n"
	"                    raw: ferry's rows between nodes, as bare writes.\n"
	"  --mirror NODES    the ranks are one node, and stand for so many: see docs/performance.md\n"
	"  --link-gb-per-s X what a rank's NICs carry each way, in 10^9 bytes a second\n"
	"  --link-latency-us X\n"
	"                    is reported beside the wire limit, and is no part of it\n"
	"  --json            print a line of JSON for each case, not a table\n"
	"  --help, --version\n"
	"\n"
	"FERRY_RANKS_PER_NODE=n splits a machine into nodes, and FERRY_PROVIDER joins them.\n"
	"Times are the slowest rank's medians. Bytes and writes are a rank's mean in one round trip.\n"
	"The wire limit is the time that the busiest link needs for one row a token and remote node;\n"
	"without a rate, it is raw's time.\n"
	"The exit status is 0 if all is correct, 1 if not or if a call fails, and 2 for bad input.\n";

static const struct option flags[] = {
	{"device", required_argument, NULL, 'd'},
	{"tokens", required_argument, NULL, 't'},
	{"hidden", required_argument, NULL, 'H'},
	{"experts", required_argument, NULL, 'e'},
	{"topk", required_argument, NULL, 'k'},
	{"fp8", no_argument, NULL, '8'},
	{"combine", required_argument, NULL, 'c'},
	{"mode", required_argument, NULL, 'm'},
	{"sms", required_argument, NULL, 's'},
	{"graph", no_argument, NULL, 'g'},
	{"in-place", no_argument, NULL, 'p'},
	{"masks", no_argument, NULL, 'M'},
	{"iters", required_argument, NULL, 'i'},
	{"routes", required_argument, NULL, 'r'},
	{"routing", required_argument, NULL, 'R'},
	{"late-weights", no_argument, NULL, 'w'},
	{"against", required_argument, NULL, 'a'},
	{"mirror", required_argument, NULL, 'n'},
	{"link-gb-per-s", required_argument, NULL, 'b'},
	{"link-latency-us", required_argument, NULL, 'l'},
	{"json", no_argument, NULL, 'j'},
	{"help", no_argument, NULL, 'h'},
	{"version", no_argument, NULL, 'V'},
	{NULL, 0, NULL, 0},
};

static bool speaking;

__attribute__((format(printf, 1, 2))) static int refuse(const char *format, ...)
{
	char text[512];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (speaking)
		fprintf(stderr, "ferry_perf: %s\n", text);
	return EXIT_USAGE;
}

/* Moves *at past a number that is in range. */
static bool number_take(char **at, uint32_t least, uint32_t most, uint32_t *to)
{
	bool digit = isdigit((unsigned char)**at);
	unsigned long long value = strtoull(*at, at, 10);

	*to = (uint32_t)value;
	return digit && value >= least && value <= most;
}

static int number_read(const char *flag, uint32_t most, uint32_t *to)
{
	char *at = optarg;

	if (number_take(&at, 1, most, to) && !*at)
		return OPTIONS_RUN;
	return refuse("--%s is '%s': expected a whole number from 1 to %u", flag, optarg, most);
}

static int real_read(const char *flag, double least, double *to)
{
	char *end;

	*to = strtod(optarg, &end);
	if (end != optarg && !*end && *to >= least && *to <= 1e6)
		return OPTIONS_RUN;
	return refuse("--%s is '%s': expected a number from %g to 1000000", flag, optarg, least);
}

static int tokens_read(struct options *o)
{
	char *at = optarg;

	o->sweep = 0;
	do {
		uint32_t tokens, last;
		bool ok = number_take(&at, 0, FERRY_MAX_TOKENS, &tokens);

		last = tokens;
		if (ok && *at == ':' && tokens) {
			at++;
			ok = number_take(&at, tokens, FERRY_MAX_TOKENS, &last);
		}
		if (!ok || (*at && *at != ','))
			return refuse("--tokens is '%s': expected whole numbers from 0 to %d, or "
				      "rising ranges that start above 0, as in 8,128:4096",
				      optarg, FERRY_MAX_TOKENS);
		for (bool more = true; more; tokens *= 2) {
			if (o->sweep == MAX_SWEEP)
				return refuse("--tokens has more than %d sizes", MAX_SWEEP);
			more = tokens < last;
			o->tokens[o->sweep++] = more ? tokens : last;
		}
	} while (*at++);
	return OPTIONS_RUN;
}

static int word_read(const char *flag, const char *one, const char *other, const char **to)
{
	*to = optarg;
	if (!strcmp(optarg, one) || !strcmp(optarg, other))
		return OPTIONS_RUN;
	return refuse("--%s is '%s': expected %s or %s", flag, optarg, one, other);
}

static int mode_read(struct options *o)
{
	for (o->mode = 0; o->mode < MODES; o->mode++)
		if (!strcmp(optarg, mode_names[o->mode]))
			return OPTIONS_RUN;
	return refuse("--mode is '%s': expected decode, prefill or sections", optarg);
}

/* Sets a bit for each name in a list. Both such options have four names. */
static int words_read(const char *flag, const char *const names[4], uint32_t *bits)
{
	const char *at = optarg;

	do {
		size_t length = strcspn(at, ","), i = 0;

		while (i < 4 && (strlen(names[i]) != length || strncmp(at, names[i], length) != 0))
			i++;
		if (i == 4)
			return refuse(
				"--%s has '%.*s': expected %s, %s, %s or %s, parted by commas",
				flag, (int)length, at, names[0], names[1], names[2], names[3]);
		*bits |= 1U << i;
		at += length;
	} while (*at++);
	return OPTIONS_RUN;
}

static int option_read(struct options *o, int flag)
{
	switch (flag) {
	case 'd':
		return word_read("device", "cpu", "gpu", &o->device);
	case 'c':
		return word_read("combine", "bf16", "fp8", &o->combine);
	case 'm':
		return mode_read(o);
	case 't':
		return tokens_read(o);
	case 'H':
		return number_read("hidden", MAX_HIDDEN, &o->hidden);
	case 'e':
		return number_read("experts", FERRY_MAX_EXPERTS, &o->experts);
	case 'k':
		return number_read("topk", FERRY_MAX_TOPK, &o->topk);
	case 's':
		return number_read("sms", UINT16_MAX, &o->sms);
	case 'n':
		return number_read("mirror", FERRY_MAX_RANKS, &o->nodes);
	case 'i':
		return number_read("iters", MAX_ITERS, &o->iters);
	case 'b':
		return real_read("link-gb-per-s", 0.001, &o->link_gb_per_s);
	case 'l':
		return real_read("link-latency-us", 0, &o->link_latency_us);
	case 'R':
		return words_read("routing", spread_names, &o->spreads);
	case 'a':
		if (strcmp(optarg, "all") != 0)
			return words_read("against", mover_names, &o->against);
		o->against_all = true;
		return OPTIONS_RUN;
	case 'h':
	case 'V':
		if (speaking && flag == 'h')
			fputs(help, stdout);
		else if (speaking)
			printf("ferry_perf %s\n", ferry_version());
		return EXIT_SUCCESS;
	case '?':
		if (speaking)
			fputs("Try 'ferry_perf --help'.\n", stderr);
		return EXIT_USAGE;
	default:
		o->routes = flag == 'r' ? optarg : o->routes;
		o->late_weights |= flag == 'w';
		o->fp8 |= flag == '8';
		o->graph |= flag == 'g';
		o->in_place |= flag == 'p';
		o->masks |= flag == 'M';
		o->json |= flag == 'j';
		return OPTIONS_RUN;
	}
}

enum mode options_mode(const struct options *o, uint32_t tokens)
{
	if (o->mode != MODES)
		return o->mode;
	return tokens <= DECODE_TOKENS ? MODE_DECODE : MODE_PREFILL;
}

static int options_settle(struct options *o)
{
	bool decodes = false;

	for (uint32_t i = 0; i < o->sweep; i++) {
		decodes |= options_mode(o, o->tokens[i]) == MODE_DECODE;
		o->most_tokens = o->tokens[i] > o->most_tokens ? o->tokens[i] : o->most_tokens;
	}
	o->fp8 |= o->mode == MODE_SECTIONS;
	if (!o->spreads)
		o->spreads = 1U << (o->routes ? REPLAYED : UNIFORM);
	if (!o->routes != !(o->spreads & 1U << REPLAYED))
		return refuse("%s", o->routes ? "--routes is unused: add replayed to --routing"
					      : "--routing replayed needs --routes");
	if (o->nodes && (o->against || o->against_all))
		return refuse("--against needs real nodes, and --mirror has only one");
	if (o->late_weights && !decodes)
		return refuse("--late-weights needs --mode decode: no other combine has weights");
	return OPTIONS_RUN;
}

int options_read(struct options *o, int argc, char **argv, bool speak)
{
	int status = OPTIONS_RUN, flag;

	*o = (struct options){.tokens = {DECODE_TOKENS}, .sweep = 1, .hidden = 7168, .iters = 20};
	o->mode = MODES;
	o->combine = "bf16";
	opterr = speaking = speak;
	while (status == OPTIONS_RUN && (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1)
		status = option_read(o, flag);
	if (status != OPTIONS_RUN)
		return status;
	return optind < argc ? refuse("'%s' is not an option; try --help", argv[optind])
			     : options_settle(o);
}
