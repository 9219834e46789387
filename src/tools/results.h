/* SPDX-License-Identifier: MIT */
/* Prints the self-test's lines in process 0, and ends a process that cannot go on. */
#ifndef FERRY_TOOLS_RESULTS_H
#define FERRY_TOOLS_RESULTS_H

#include <stdbool.h>
#include <stdio.h>

/* The worst of any rank stands. */
enum outcome {
	PASS,
	SKIP,
	FAIL,
};

enum {
	RATE_SIZES = 4
};

struct result {
	enum outcome outcome;
	bool waited; /* it failed at a deadline */
	char text[700];
	struct {
		double bytes, writes_per_s; /* of the slowest rank */
	} rates[RATE_SIZES];
};

/* `copy` also gets each line, as text. It may be NULL. */
void results_begin(bool json, FILE *copy);
void results_end(void);

/* Starts a line. The process ends if that many seconds pass before the next. */
void results_next(const char *name, unsigned seconds);
void results_print(const struct result *v);

/* Fails the line, whose ranks may be waiting for processes that they can no longer reach. */
_Noreturn void results_abandon(const char *why);

#endif
