/* SPDX-License-Identifier: MIT */
/* ferry_perf's command line. */
#ifndef FERRY_PERF_OPTIONS_H
#define FERRY_PERF_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

struct options {
	const char *device, *routes; /* NULL if not given */
	uint32_t tokens, hidden, iters;
	uint32_t experts, topk, sms; /* 0 if not given */
	bool decode, fp8, graph, json;
};

enum {
	OPTIONS_RUN = -1,
	EXIT_USAGE = 2,
};

/* Returns OPTIONS_RUN, or the status to exit with. Prints only if `speak` is set. */
int options_read(struct options *o, int argc, char **argv, bool speak);

#endif
