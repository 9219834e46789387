/* SPDX-License-Identifier: MIT */
/* What the names in a header say about a route table's columns. */
#ifndef FERRY_PERF_HEADER_H
#define FERRY_PERF_HEADER_H

#include "perf/table.h"

enum column_kind {
	COLUMN_ID,
	COLUMN_WEIGHT,
	COLUMN_LABEL, /* surely neither: token, layer, num_experts */
	COLUMN_UNKNOWN,
};

/* One kind's columns, in the order of the slots. */
struct columns {
	uint32_t n, at[TABLE_COLUMNS];
};

struct header {
	struct cells names;
	char separator;
	enum column_kind kinds[TABLE_COLUMNS];
	struct columns ids, weights;
	bool sure;	     /* no title would read like this */
	char ambiguity[256]; /* or "" */
};

/* `line` may be a comment, or a title. */
void header_read(struct header *h, const char *line, char separator);

#endif
