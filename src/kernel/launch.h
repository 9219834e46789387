/* SPDX-License-Identifier: MIT */
/* The first and last steps of each coop of a launch. */
#ifndef FERRY_KERNEL_LAUNCH_H
#define FERRY_KERNEL_LAUNCH_H

#include "kernel/masks.h"

/*
 * For one coop, before it begins. A replay makes no host call, and reads host memory only in a long
 * wait, so without this it could run on after the host had failed the group, or excluded the rank.
 */
DEV_INLINE void host_heed(const struct kernel_args *k)
{
	if (!tid() && load_acquire_sys(&own_ctrl(&k->view)->abort))
		fail(&k->view, FAULT_ABORTED, 0, 0, 0, 0);
	if (IN_FULL(k->view.masks) && tid() == COOP_THREADS - 1)
		exclusion_heed(&k->view);
	coop_sync();
}

/*
 * Sets a coop up, with its first ticket. False if the group has failed, or if a kept route is not
 * what was described.
 */
DEV_INLINE bool coop_begin(struct coop *c, const struct kernel_args *k, struct shmem *shmem)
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
	c->shmem = shmem;
	c->room = 0;
	c->counted = !k->fresh || !r->tiles;
	c->planned = c->odd = false;
	ticket_draw(c);
	if (!tid()) {
		shmem->round = round;
		shmem->turn = turn;
	}
	c->chunks = chunks_of(k, most_tokens);
	fault = route_fault(k);
	if (fault)
		return fail(&k->view, fault, 0, 0, 0, 0);
	return coop_all(tid() || !load_acquire_sys(&control_of(&k->view, k->view.local)->failed));
}

/*
 * For every coop, whether its ticket is beyond the list or it has failed. The last readies the
 * channel for the next launch, or spoils the outputs.
 */
DEV_INLINE void coop_end(const struct coop *c, uint32_t streamed, uint64_t turns)
{
	const struct kernel_args *k = c->call;
	struct channel *channel = channel_of(k);
	uint64_t ended = counters_clock(k), rounds, left;
	bool only = streamed <= k->slots.n && !IN_FULL(k->view.masks || k->out_vote);

	/* Only earlier reports, rows to void, or votes to count need a fence. */
	coop_sync();
	if (!tid())
		c->shmem->left = only ? increment_relaxed_gpu(&channel->left)
				      : add_acq_rel_gpu(&channel->left, 1);
	coop_sync();
	left = c->shmem->left;
	if (left % LEFT_FAILED != k->coops - 1)
		return;
	if (!tid()) {
		channel->ticket = 0;
		channel->left = left & LEFT_FAILED;
	}
	if (left & LEFT_FAILED) {
		failure_deliver(k);
		return;
	}
	counters_end(k, ended);
	if (!(k->halves & HALF_COMPLETE))
		return;
	if (k->halves & HALF_PAUSE) {
		if (!tid())
			channel->counted = channel->planned = 0;
		return;
	}
	if (IN_FULL(k->out_vote))
		votes_count(k);
	rounds = c->shmem->round + CALL_STEP;
	if (!tid()) {
		channel->counted = 0;
		channel->round = rounds;
		channel->turn = c->shmem->turn + turns;
	}
	report_progress(k, rounds, only);
	if (IN_FULL(k->view.masks))
		masks_end(k, c->shmem);
}

#endif
