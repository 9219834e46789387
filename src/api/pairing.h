/* SPDX-License-Identifier: MIT */
/*
 * Connects a rank that joins with those that admit it, a pair at a time. So no rank waits for all
 * others, and the links between the rest are never touched.
 *
 * A newcomer leaves a card for everyone. Whoever has read another's card makes room for that life,
 * and leaves a card for it alone. Once it has the other's too, it greets it over the network, or
 * gives it its windows.
 */
#ifndef FERRY_API_PAIRING_H
#define FERRY_API_PAIRING_H

#include "api/group.h"
#include "setup/records.h"

#define CHARTER_KEY "ferry/group"

/* A member pairs with all of the `newcomers`. A newcomer has none, and learns whom to expect. */
int pairs_make(struct ferry_group *g, const struct records *records,
	       const struct rank_set *newcomers);

/* Between two looks at the store. Returns an error if the caller wants to stop. */
int pairing_pause(void);

#endif
