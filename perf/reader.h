/* SPDX-License-Identifier: MIT */
/* What the readers of a trace's two formats share. A function that returns false has said why. */
#ifndef FERRY_PERF_READER_H
#define FERRY_PERF_READER_H

#include "perf/trace.h"
#include <stddef.h>

struct reader {
	struct trace *trace;
	const char *path;
	char *rest; /* the text after this line */
	size_t line_number, room;
	uint32_t largest_id;
};

/* A number as the file has it. */
struct value {
	const char *text;
	bool is_number;
	double number;
	const char *unit; /* its place: "column", say, and which one from 1 */
	uint32_t place;
};

/* The next line, or NULL. After that, a refusal names no line. */
const char *reader_line(struct reader *r);

__attribute__((format(printf, 2, 3))) bool reader_refuse(struct reader *r, const char *format, ...);

/* Adds a token of `topk` slots, which reader_slot() then fills. `weight` may be NULL, for 1. */
bool reader_token(struct reader *r, size_t topk);
bool reader_slot(struct reader *r, uint32_t slot, const struct value *id,
		 const struct value *weight);

bool trace_table_read(struct reader *r);

bool trace_is_json(const char *text);
bool trace_json_read(struct reader *r);

#endif
