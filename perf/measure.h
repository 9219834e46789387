/* SPDX-License-Identifier: MIT */
/* Runs, checks and times one exchange on all ranks of MPI_COMM_WORLD, and reports it. */
#ifndef FERRY_PERF_MEASURE_H
#define FERRY_PERF_MEASURE_H

#include "check/exchange.h"
#include "perf/options.h"

enum phase {
	DISPATCH,
	COMBINE,
	ROUND_TRIP,
	PHASES,
};

/* Times are the slowest rank's, wrong bytes are all ranks', and the rest is a rank's mean. */
struct result {
	double us[PHASES];
	double wrong[ROUND_TRIP];
	double row_bytes[ROUND_TRIP]; /* of the rows that a rank receives, and returns */
	double wire_bytes[ROUND_TRIP], writes[ROUND_TRIP];
	double least_wire_bytes[ROUND_TRIP]; /* one row for each token and remote node */
};

/* Ends the whole job if a call fails. */
void measure(const struct options *o, struct exchange *x, struct result *result);

void report(const struct options *o, const struct exchange *x, const struct result *result);

#endif
