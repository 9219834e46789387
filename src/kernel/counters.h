/* SPDX-License-Identifier: MIT */
/*
 * The profile's share of a launch. A decode has no time to spare, so it falls to crews that nobody
 * waits for. One takes the launch's start from the entry's time, and the last adds its end.
 */
#ifndef FERRY_KERNEL_COUNTERS_H
#define FERRY_KERNEL_COUNTERS_H

#include "kernel/coop.h"

/* The first and last lanes are busy as a crew begins and ends. */
STEP bool lane_keeps_ledger(const struct call *k)
{
	return PROFILED(&k->view) && lane() == LANES / 2;
}

STEP uint64_t ledger_clock(const struct call *k)
{
	return lane_keeps_ledger(k) ? LEDGER_EPOCH + clock_ns() : 0;
}

/* For the crew that starts first. New weights that went first are part of their combine. */
STEP void ledger_begin(const struct call *k)
{
	const struct view *v = &k->view;
	uint64_t began = ledger_clock(k);
	bool ends = k->halves & HALF_COMPLETE && k->shape[SHAPE_KIND] != CALL_WEIGHTS;

	if (!lane_keeps_ledger(k) || counter_peek(&control_of(v, v->local)->failed))
		return;
	flag_free(&v->ledger->began, began);
	flag_free(&v->ledger->longest_wait_ns, 0);
	counter_post(&k->entry->ns, -began);
	counter_post(&k->entry->calls, ends);
	counter_post(&k->entry->bytes, ends ? (uint64_t)k->route.tokens * k->token_bytes : 0);
}

/* For the crew that has made a dispatch's plan, once the others can go on. */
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

/* For the last crew, with a ledger_clock() that it read while it learnt that it was the last. */
STEP void ledger_end(const struct call *k, uint64_t ended)
{
	if (lane_keeps_ledger(k))
		counter_post(&k->entry->ns, ended);
}

#endif
