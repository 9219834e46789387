/* SPDX-License-Identifier: MIT */
/* Checks a trip in a group with masks, where any call may lose a rank. Scales must be row-major. */
#ifndef FERRY_TEST_SUPPORT_SURVIVORS_H
#define FERRY_TEST_SUPPORT_SURVIVORS_H

#include "test/support/round_trip.h"

struct remains {
	int32_t *masked; /* in the rank's memory: as the call began, and as it ended */
};

/* They allocate and free, so other ranks must not be launching. */
void remains_open(struct rank *r, struct remains *m);
void remains_close(struct rank *r, struct remains *m);

/* A bit for each rank that is masked now. */
uint32_t remains_masked(struct rank *r, struct remains *m);

/* Before each call. */
void remains_begin(struct rank *r, struct remains *m);

/* The first also moves the experts' answers to where their tokens have really arrived. */
void remains_dispatched(struct rank *r, struct remains *m, struct trip *t);
void remains_combined(struct rank *r, struct remains *m, struct trip *t);

#endif
