/* SPDX-License-Identifier: MIT */
/* Sends part of a link's send buffer, and then raises one of its signals at the peer. */
#ifndef FERRY_KERNEL_TRANSPORT_PUT_H
#define FERRY_KERNEL_TRANSPORT_PUT_H

#include "kernel/transport/signal.h"

enum {
	FEW_HOLDERS = 8 /* whose signals one thread raises sooner than a second fence ends */
};

/*
 * Only a caller's puts can fill a ring: it has room for every slot of every send buffer, and a slot
 * is credited only after its descriptor was taken. Other groups are spared this trip to memory.
 */
DEV_NOINLINE bool ring_room_wait(const struct transport *t, uint32_t rail, uint64_t position)
{
	const struct ferry_rings rings = own_rings(&t->comm);

	if (!(position >> rings.bits))
		return true;
	return copy_wait(t, &rings.retired_copies[rail], own_host_ctrl(&t->comm)->retired[rail],
			 position + 1 - (1U << rings.bits), FAULT_WAIT_SELF, t->comm.rank)
		       .outcome == WAIT_DONE;
}

/* Any one thread, after a barrier: asks for a write to the same offset of the peer's buffer. */
DEV_INLINE void put_signal(const struct transport *t, uint32_t link, uint32_t signal, uint64_t seq,
			   uint32_t offset, uint32_t bytes)
{
	const struct dev_comm *comm = &t->comm;
	uint32_t rail = 0;
	uint64_t position;

	/* signal_local_after() counts on the fence. */
	if (link_is_idle(comm, link)) {
		ferry_ring_fence();
		return;
	}
	/* A stream's chunks take the rails in turn. Streams and calls start on different ones. */
	if (comm->host.rails > 1)
		rail = (signal + link + comm->node + (uint32_t)seq) % comm->host.rails;
	position = ferry_ring_draw(own_rings(comm), rail);
	ferry_ring_fence();
	if (RARELY(comm->signals) && !ring_room_wait(t, rail, position))
		return;
	ferry_ring_fill(own_rings(comm), rail, position, offset,
			MAX(bytes, (uint32_t)MIN_WRITE_BYTES),
			imm_make(link, t->channel, signal, seq));
}

/* Shares out a coop's n puts. */
#define put_for(i, n) coop_for_from_middle (i, n)

/* As signal_local(), right after those. An SM's fences take turns, so it uses the first put's. */
DEV_INLINE void signal_local_after(const struct transport *t, uint32_t puts, uint32_t signal,
				   uint64_t seq)
{
	if (!puts || t->comm.local_ranks > FEW_HOLDERS) {
		signal_local(t, signal, seq);
		return;
	}
	put_for (first, 1)
		thread_for (holder, 0, t->comm.local_ranks)
			if (!local_is_masked(&t->comm, holder))
				store_fenced_sys(signal_at_holder(t, holder, signal),
						 ferry_copy_of(seq));
}

#endif
