/* SPDX-License-Identifier: MIT */
/* Puts a test's process on the stand-in provider. Call these before libfabric starts. */
#ifndef FERRY_TEST_SUPPORT_PERSONALITY_H
#define FERRY_TEST_SUPPORT_PERSONALITY_H

#include "test/standin/plan.h"
#include "test/support/round_trip.h"
#include <pthread.h>

/* `fields` are as in STANDIN. Without a personality, that variable's is taken, or else cxi 2.5. */
void personality_start(const char *personality, const char *fields);

/* The calling rank's own. */
struct standin_plan *personality_plan(void);

/* Stops a mask of this rank's NICs, until the thread that it returns ends. */
pthread_t personality_stall(struct rank *r, uint32_t nics, uint32_t ms);

/* As 100 * major + minor. */
int personality_libfabric(void);

#endif
