/* SPDX-License-Identifier: MIT */
/*
 * Puts a test's process on a real provider over fake NICs, or on the stand-in. Start either before
 * libfabric starts.
 */
#ifndef FERRY_TEST_SUPPORT_FAKES_H
#define FERRY_TEST_SUPPORT_FAKES_H

#include "test/fake/plan.h"
#include "test/standin/plan.h"
#include <pthread.h>
#include <stdbool.h>

/*
 * `fields` are as in FAKE_NIC. Without a model, that variable's is taken, or else efa-unsolicited.
 * Skips the test if that fake is not there: cxi's is only under test/providers/cxi.sh.
 */
void fakes_start(const char *model, const char *fields);
bool fakes_have_started(void);
bool fakes_are(const char *model);

/* The calling rank's own. */
struct fake_plan *fakes_plan(void);

/* Stops a mask of this rank's NICs, until the thread that it returns ends. */
pthread_t fakes_stall(uint32_t nics, uint32_t ms);

/* On a GPU, a team on the stand-in leaves an SM for each NIC. */
#define STANDIN_SMS (team_on_gpu() ? 8 : 0)

/* The same two for the stand-in, with fields as in STANDIN. */
void standin_start(const char *personality, const char *fields);
struct standin_plan *standin_own_plan(void);

/* As 100 * major + minor. */
int libfabric_release(void);

/* Skips the test on an older one. */
void libfabric_needed(int release);

#endif
