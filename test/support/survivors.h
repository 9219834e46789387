/* SPDX-License-Identifier: MIT */
/*
 * Checks a round trip in a group with masks, where any call may lose a rank. Scales must be row-
 * major.
 */
#ifndef FERRY_TEST_SUPPORT_SURVIVORS_H
#define FERRY_TEST_SUPPORT_SURVIVORS_H

#include "test/support/round_trip.h"

struct survivors {
	int32_t *masked;     /* in the rank's memory: as the call began, and as it ended */
	uint32_t *lost;	     /* a combine's */
	uint32_t lost_calls; /* as the call began */
};

/* They allocate and free, so other ranks must not be launching. */
void survivors_open(struct rank *r, struct survivors *m);
void survivors_close(struct rank *r, struct survivors *m);

/* A bit for each rank that is masked now. */
uint32_t survivors_masked(struct rank *r, struct survivors *m);

/* Before each call. */
void survivors_begin(struct rank *r, struct survivors *m, struct round_trip *t);

/* The first also moves the experts' answers to where their tokens have really arrived. */
void survivors_dispatched(struct rank *r, struct survivors *m, struct round_trip *t);
void survivors_combined(struct rank *r, struct survivors *m, struct round_trip *t);

#endif
