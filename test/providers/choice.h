/* SPDX-License-Identifier: MIT */
/* What create should make of a provider on fake NICs. */
#ifndef FERRY_TEST_PROVIDERS_CHOICE_H
#define FERRY_TEST_PROVIDERS_CHOICE_H

#include "test/support/fakes.h"
#include "test/support/round_trip.h"

struct choice {
	const char *provider, *signal;
	const char *nics[4]; /* each rank's, if the first is given */
};

/* A body for a team whose `arg` is a choice. It also makes a round trip. */
void choice_check(struct rank *r);

/* On four ranks that ask for this provider. */
void choice_expect(const char *asked, struct choice want);

/* How many variables of libfabric and the libraries beneath it are set. */
int fabric_variables(void);

#endif
