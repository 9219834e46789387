/* SPDX-License-Identifier: MIT */
/* One line of the self-test, as one rank runs it. */
#ifndef FERRY_TOOLS_CHECK_H
#define FERRY_TOOLS_CHECK_H

#include "api/group.h"
#include "tools/ranks.h"

/* The worst of any rank stands. */
enum outcome {
	PASS,
	SKIP,
	FAIL,
};

enum {
	RATE_SIZES = 4
};

struct verdict {
	enum outcome outcome;
	bool waited; /* it failed at a deadline */
	char text[700];
	struct {
		double bytes, writes_per_s; /* of the slowest rank */
	} rates[RATE_SIZES];
};

struct trial {
	struct member *m;
	struct settings settings; /* the user's, which the trial may change */
	struct ferry_group *group;
	struct verdict verdict;
};

/* Sets the verdict, unless a worse or an earlier failure stands. Returns false. */
__attribute__((format(printf, 3, 4))) bool trial_say(struct trial *t, enum outcome outcome,
						     const char *format, ...);

/* The same, for the last error of a call that returned `err`. `cure` may be NULL. */
bool trial_fail(struct trial *t, int err, const char *cure);

/* Collective. Each side is a node, unless `machines` are. On an error, the caller has a say. */
int trial_open(struct trial *t, bool machines, bool proxied);
bool trial_stands(struct trial *t); /* no rank has failed */

/* raw.c: writes on a group's rails, without its proxies. */
void trial_host_rma(struct trial *t);
void trial_cuda_rma(struct trial *t);
void trial_immediate(struct trial *t);
void trial_immediate_rate(struct trial *t);
void trial_message_rate(struct trial *t);

/* steps.c: whole calls. */
void trial_ordering(struct trial *t);
void trial_neighbour(struct trial *t);
void trial_layer(struct trial *t);

#endif
