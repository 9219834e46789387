/* SPDX-License-Identifier: MIT */
/*
 * The profile's share of a call. A decode has no time to spare, so this only posts sums, and its
 * two loads travel beside an atomic that the call needs anyway.
 */
#ifndef FERRY_STEPS_LEDGER_H
#define FERRY_STEPS_LEDGER_H

#include "steps/crew.h"

struct lap {
	uint64_t began, longest_wait_ns;
};

/* The first and last lanes are busy as a crew begins. A barrier must follow. */
STEP void ledger_begin(const struct view *v)
{
	if (PROFILED(v) && lane() == LANES / 2)
		counter_raise(&v->ledger->began, ~clock_ns());
}

/* One lane of a crew that leaves. */
STEP struct lap ledger_lap(const struct view *v)
{
	struct lap lap = {0, 0};

	if (PROFILED(v)) {
		lap.began = counter_peek(&v->ledger->began);
		lap.longest_wait_ns = counter_peek(&v->ledger->longest_wait_ns);
	}
	return lap;
}

/* Once it knows whether it is the last. New weights that went first are part of their combine. */
STEP void ledger_end(const struct call *k, struct lap lap, bool last)
{
	uint64_t ns = PROFILED(&k->view) ? clock_ns() - ~lap.began : 0;

	if (!PROFILED(&k->view) || !last)
		return;
	k->view.ledger->began = k->view.ledger->longest_wait_ns = 0;
	counter_post(&k->entry->ns, ns);
	counter_post(&k->entry->wait_ns, MIN(lap.longest_wait_ns, ns));
	if (k->halves & HALF_COMPLETE && k->shape[SHAPE_KIND] != CALL_WEIGHTS) {
		counter_post(&k->entry->calls, 1);
		counter_post(&k->entry->bytes, (uint64_t)k->route.tokens * k->token_bytes);
	}
}

/* A dispatch's planning crew, once the pulls have begun. */
STEP void ledger_rows(const struct call *k)
{
	const struct route *r = &k->route;
	struct ledger *ledger = k->view.ledger;

	each_lane (i, r->local_experts)
		counter_post(&ledger->expert_rows[r->first_expert + i],
			     r->before[k->view.ranks * r->columns.n + 1 + i]);
	each_last_lane (source, k->view.ranks) {
		uint64_t rows = r->counts[(size_t)source * r->columns.n];

		counter_post(&ledger->peer_rows[source], rows);
		counter_post(&ledger->peer_bytes[source], rows * k->token_bytes);
	}
}

#endif
