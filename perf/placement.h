/* SPDX-License-Identifier: MIT */
/*
 * Which columns of a route table hold the ids, and which the weights: by a header's names, or else
 * by their places. A function that returns false has said why.
 */
#ifndef FERRY_PERF_PLACEMENT_H
#define FERRY_PERF_PLACEMENT_H

#include "perf/header.h"
#include "perf/reader.h"

struct evidence {
	struct reader *reader;
	const struct header *header; /* or whatever line stood in its place */
	const struct cells *token;
};

struct placement {
	struct columns ids, weights;
	uint32_t width; /* of the first token */
	bool named;
	bool halved; /* only its fractions told where the weights begin */
};

/* With the first token, with each token, and after the last. */
bool placement_find(const struct evidence *e, struct placement *p);
bool placement_fits(const struct evidence *e, const struct placement *p);
bool placement_confirm(struct reader *r, const struct placement *p);

#endif
