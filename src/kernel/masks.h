/* SPDX-License-Identifier: MIT */
/* The local calls on masks. Those that change one halt the view, in the order of their stream. */
#ifndef FERRY_KERNEL_MASKS_H
#define FERRY_KERNEL_MASKS_H

#include "kernel/flow.h"
#include "kernel/transport/fail.h"

DEV_INLINE void mask_set(const struct dev_comm *comm, uint32_t rank)
{
	if (!is_first_thread())
		return;
	store_release_sys(&peer_state_of(own_host_ctrl(comm), rank)->masked, MASK_ASKED);
	if (!is_masked(comm, rank))
		halt(comm);
}

DEV_INLINE void masks_reset(const struct dev_comm *comm)
{
	if (!is_first_thread())
		return;
	comm->view->resets++;
	halt(comm);
}

DEV_INLINE void masks_query(const struct dev_comm *comm, const struct mask_args *query)
{
	coop_for (rank, comm->ranks) {
		const bool masked =
			load_acquire_sys(&peer_state_of(own_host_ctrl(comm), rank)->masked);

		if (query->out_masked)
			query->out_masked[rank] = masked;
		if (query->out_live)
			query->out_live[rank] = !masked;
	}
}

#endif
