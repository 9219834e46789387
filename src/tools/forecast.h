/* SPDX-License-Identifier: MIT */
/* What a cluster of equal nodes would do with a shape, if routing is even. Nothing runs. */
#ifndef FERRY_TOOLS_FORECAST_H
#define FERRY_TOOLS_FORECAST_H

#include <stdbool.h>
#include <stdint.h>

struct question {
	uint32_t nodes, node_ranks;
	uint32_t tokens, hidden, experts, topk;
	bool fp8, masks;
	uint64_t budget_bytes; /* 0 for the default */
	double gb_per_s;       /* or NAN */
};

/* Of one rank. */
struct call_forecast {
	uint32_t chunk_tokens;
	uint32_t rounds; /* that wait for a credit */
	double writes, credit_messages;
	double wire_bytes; /* of a row for each token and other node */
};

struct forecast {
	uint64_t window_bytes;
	struct call_forecast dispatch, combine;
};

/* Fails where create or the call would. */
int forecast_make(const struct question *q, struct forecast *f);
void forecast_print(const struct question *q, const struct forecast *f);

#endif
