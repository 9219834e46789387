/* SPDX-License-Identifier: MIT */
/* Failures in words. They name the rank at fault, and no rank that only suffered from it. */
#ifndef FERRY_HEALTH_DESCRIBE_H
#define FERRY_HEALTH_DESCRIBE_H

#include "health/health.h"
#include "proto/header.h"

enum {
	RANK_TEXT_BYTES = 224
};

extern const char *const call_kind_names[COLLECTIVE_KINDS];

/* What each kind of wait wants of a rank, as in "send its tokens". */
extern const char *const wait_names[FAULT_CODES];

/* As in "rank 1 (host nid17, job rank 9, process 4711, GPU 1 at 0000:41:00.0, NIC cxi2)". */
const char *rank_text(const struct health_opts *o, uint32_t rank, uint32_t rail,
		      char text[RANK_TEXT_BYTES]);

/* Whether a fault that another rank has sent can be described. */
bool fault_is_valid(const struct health_opts *o, const struct fault *fault);

/* The rest set the last error, and return its code. */
int fault_describe(const struct health_opts *o, const struct fault *fault);
int exclusion_describe(const struct health_opts *o, bool is_asked, uint32_t excluders);
int bad_id_describe(uint32_t token, int64_t id, uint32_t experts);
int bad_route_describe(enum fault_code code);
int bad_put_describe(enum fault_code code, uint64_t value, uint64_t bytes, uint32_t ranks);

#endif
