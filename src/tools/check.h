/* SPDX-License-Identifier: MIT */
/* One line of the self-test, as one rank runs it. */
#ifndef FERRY_TOOLS_CHECK_H
#define FERRY_TOOLS_CHECK_H

#include "api/group.h"
#include "tools/ranks.h"
#include "tools/results.h"

struct check {
	struct rank *m;
	struct settings settings;  /* the user's, which the check may change */
	struct comm *comm;	   /* of a check of the bare fabric, */
	struct ferry_group *group; /* or of one of whole calls */
	struct result result;
};

/* Sets the result, unless a worse or an earlier failure stands. Returns false. */
__attribute__((format(printf, 3, 4))) bool check_say(struct check *t, enum outcome outcome,
						     const char *format, ...);

/* The same, for the last error of a call that returned `err`. `cure` may be NULL. */
bool check_fail(struct check *t, int err, const char *cure);

/* Each side is a node, unless `machines` are. */
struct ferry_opts check_opts(const struct check *t, bool machines);

/* Collective. */
bool check_stands(struct check *t); /* no rank has failed */

/* check_raw.c: writes on the rails, without proxies. */
void check_host_rma(struct check *t);
void check_cuda_rma(struct check *t);
void check_immediate(struct check *t);
void check_immediate_rate(struct check *t);
void check_message_rate(struct check *t);

/* check_calls.c: whole calls. */
void check_ordering(struct check *t);
void check_neighbour(struct check *t);
void check_layer(struct check *t);

#endif
