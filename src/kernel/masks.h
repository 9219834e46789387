/* SPDX-License-Identifier: MIT */
/*
 * The local calls on masks, and the kernels' side of a clear. health/rejoin.c has the other side.
 */
#ifndef FERRY_KERNEL_MASKS_H
#define FERRY_KERNEL_MASKS_H

#include "kernel/flow.h"
#include "kernel/transport/credit.h"

/* The resets so far. */
DEV_INLINE uint64_t *masks_clears(const struct dev_comm *comm)
{
	return &comm->masks[comm->ranks];
}

/*
 * Rejoin: takes the masks that a clear has left, and moves the channel on to the call that it
 * agreed.
 *
 * Waits for  the watchdog to end the clear, which it does only once this asks
 * Writes     the masks, the channel's number and this rank's progress; then `rejoined`
 */
DEV_INLINE void clear_apply(const struct transport *t, uint64_t clear)
{
	const struct dev_comm *comm = &t->comm;
	struct channel *channel = own_channel(t);
	struct host_ctrl *ctrl = own_host_ctrl(comm);
	uint64_t seq;

	if (is_first_thread())
		store_release_sys(&ctrl->clear_awaited, clear);
	/* Pairs with the release in rejoin_end(). */
	if (!coop_wait_own(t, &ctrl->cleared, clear))
		return;
	seq = ctrl->resume_seq;
	coop_for (rank, comm->ranks)
		store_release_gpu(&comm->masks[rank],
				  load_acquire_sys(&peer_state_of(ctrl, rank)->masked) !=
					  MASK_NONE);
	coop_sync();
	if (is_first_thread()) {
		exclusion_take_up(comm);
		channel->seq = MAX(channel->seq, seq);
	}
	credit_report(t, seq, false);
	coop_sync();
	if (is_first_thread())
		store_release_gpu(&channel->rejoined, clear);
}

/*
 * Before all else, in a channel's first launch after a reset: one coop applies the clear, and the
 * others wait for it. So a graph's replay can be that launch.
 */
DEV_NOINLINE void rejoin(const struct transport *t)
{
	struct channel *channel = own_channel(t);
	uint64_t clear = *masks_clears(&t->comm);

	if (coop_all(!is_first_thread() || load_acquire_sys(&channel->rejoined) == clear))
		return;
	if (coop_any(is_first_thread() && max_relaxed_gpu(&channel->rejoining, clear) < clear))
		clear_apply(t, clear);
	else if (is_first_thread())
		wait_long(t, &channel->rejoined, clear, FAULT_WAIT_SELF, t->comm.rank);
	coop_sync();
}

DEV_INLINE void mask_set(const struct dev_comm *comm, uint32_t rank)
{
	if (!is_first_thread())
		return;
	store_release_sys(&peer_state_of(own_host_ctrl(comm), rank)->masked, MASK_ASKED);
	store_release_gpu(&comm->masks[rank], 1);
}

DEV_INLINE void masks_reset(const struct dev_comm *comm)
{
	if (is_first_thread()) {
		++*masks_clears(comm);
		store_release_gpu(&own_control(comm)->excluded, 0);
	}
	coop_for (rank, comm->ranks)
		store_release_gpu(&comm->masks[rank], 0);
}

DEV_INLINE void masks_query(const struct dev_comm *comm, const struct mask_args *query)
{
	/* An excluded rank has lost all the others, even if no call of its own has run since. */
	bool excluded =
		coop_any(is_first_thread() && (load_acquire_sys(&own_control(comm)->excluded) ||
					       load_acquire_sys(&own_host_ctrl(comm)->excluded)));

	coop_for (rank, comm->ranks) {
		bool masked = excluded ? rank != comm->rank : is_masked(comm, rank);

		if (query->out_masked)
			query->out_masked[rank] = masked;
		if (query->out_live)
			query->out_live[rank] = !masked;
	}
}

#endif
