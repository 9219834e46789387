/* SPDX-License-Identifier: MIT */
/* The first and last steps of each crew of a launch. */
#ifndef FERRY_KERNEL_LAUNCH_H
#define FERRY_KERNEL_LAUNCH_H

#include "kernel/masks.h"

/*
 * For one crew, before it begins. A replay makes no host call, and reads host memory only in a long
 * wait, so without this it could run on after the host had failed the group, or excluded the rank.
 */
STEP void host_heed(const struct call *k)
{
	if (!lane() && flag_get(&own_mail(&k->view)->abort))
		fail(&k->view, FAULT_ABORTED, 0, 0, 0, 0);
	if (IN_FULL(k->view.masks) && lane() == LANES - 1)
		exclusion_heed(&k->view);
	crew_sync();
}

/*
 * Sets a crew up, with its first ticket. False if the group has failed, or if a kept route is not
 * what was described.
 */
STEP bool crew_begin(struct crew *c, const struct call *k, struct desk *desk)
{
	const struct route *r = &k->route;
	uint32_t most_tokens = k->moves && !k->fresh ? r->head->most_tokens : 0;
	enum fault_code fault;
	uint64_t round, turn;

	if (IN_FULL(k->view.masks))
		rejoin(k);
	round = channel_of(k)->round;
	turn = channel_of(k)->turn;
	c->call = k;
	c->desk = desk;
	c->room = 0;
	c->counted = !k->fresh || !r->tiles;
	c->planned = c->odd = false;
	ticket_draw(c);
	if (!lane()) {
		desk->round = round;
		desk->turn = turn;
	}
	c->chunks = chunks_of(k, most_tokens);
	fault = route_fault(k);
	if (fault)
		return fail(&k->view, fault, 0, 0, 0, 0);
	return crew_all(lane() || !flag_get(&control_of(&k->view, k->view.local)->failed));
}

/*
 * For every crew, whether its ticket is beyond the list or it has failed. The last readies the
 * channel for the next launch, or spoils the outputs.
 */
STEP void crew_end(const struct crew *c, uint32_t streamed, uint64_t turns)
{
	const struct call *k = c->call;
	struct channel *channel = channel_of(k);
	uint64_t ended = ledger_clock(k), rounds, left;
	bool only = streamed <= k->slots.n && !IN_FULL(k->view.masks || k->out_vote);

	/* Only earlier reports, rows to void, or votes to count need a fence. */
	crew_sync();
	if (!lane())
		c->desk->left =
			only ? counter_next(&channel->left) : counter_add(&channel->left, 1);
	crew_sync();
	left = c->desk->left;
	if (left % LEFT_FAILED != k->crews - 1)
		return;
	if (!lane()) {
		channel->ticket = 0;
		channel->left = left & LEFT_FAILED;
	}
	if (left & LEFT_FAILED) {
		failure_deliver(k);
		return;
	}
	ledger_end(k, ended);
	if (!(k->halves & HALF_COMPLETE))
		return;
	if (k->halves & HALF_PAUSE) {
		if (!lane())
			channel->counted = channel->planned = 0;
		return;
	}
	if (IN_FULL(k->out_vote))
		votes_count(k);
	rounds = c->desk->round + CALL_STEP;
	if (!lane()) {
		channel->counted = 0;
		channel->round = rounds;
		channel->turn = c->desk->turn + turns;
	}
	report_progress(k, rounds, only);
	if (IN_FULL(k->view.masks))
		masks_end(k, c->desk);
}

#endif
