/* SPDX-License-Identifier: MIT */
/* Reads a routing trace: each token's expert ids and weights, from a table or from JSON lines. */
#ifndef FERRY_PERF_TRACE_H
#define FERRY_PERF_TRACE_H

#include <stdbool.h>
#include <stdint.h>

struct trace {
	uint32_t tokens;
	uint32_t topk, experts; /* in: what the user asked for, or 0. Out: what the file has. */
	int64_t *ids;		/* [tokens][topk] */
	float *weights;
	char problem[512]; /* names the line and the cause */
};

bool trace_read(struct trace *t, const char *path);
void trace_free(struct trace *t);

#endif
