/* SPDX-License-Identifier: MIT */
/*
 * The profile's share of a launch. A decode has no time to spare, so nearly all of it falls to the
 * first crew that leaves: it takes its own start from the entry's time, and the last adds its end.
 */
#ifndef FERRY_STEPS_LEDGER_H
#define FERRY_STEPS_LEDGER_H

#include "steps/crew.h"

/* The first and last lanes are busy as a crew begins. A barrier must follow. */
STEP void ledger_begin(const struct call *k, struct desk *d)
{
	if (PROFILED(&k->view) && lane() == LANES / 2)
		d->began = LEDGER_EPOCH + clock_ns();
}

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

/* New weights that went first are part of their combine. */
RARE void ledger_first(const struct call *k, const struct desk *d)
{
	struct ferry_calls *entry = k->entry;
	bool ends = k->halves & HALF_COMPLETE && k->shape[SHAPE_KIND] != CALL_WEIGHTS;

	if (!lane()) {
		flag_free(&k->view.ledger->began, d->began);
		counter_post(&entry->ns, -d->began);
		counter_post(&entry->calls, ends);
		counter_post(&entry->bytes, ends ? (uint64_t)k->route.tokens * k->token_bytes : 0);
	}
	if (ends && k->payload_bytes && k->shape[SHAPE_KIND] != CALL_COMBINE)
		ledger_rows(k);
}

/* For a crew that leaves, but not last. Only its first lane knows whether it is the first. */
STEP void ledger_leave(const struct call *k, const struct desk *d, bool first)
{
	if (PROFILED(&k->view) && crew_count(first))
		ledger_first(k, d);
}

STEP void ledger_last(const struct call *k, const struct desk *d)
{
	if (PROFILED(&k->view) && k->crews == 1)
		ledger_first(k, d);
	if (PROFILED(&k->view) && lane() == LANES / 2) {
		counter_post(&k->entry->ns, LEDGER_EPOCH + clock_ns());
		flag_free(&k->view.ledger->longest_wait_ns, 0);
	}
}

#endif
