/* SPDX-License-Identifier: MIT */
/* What a poster does, on either device. */
#ifndef FERRY_PERF_RING_POSTER_H
#define FERRY_PERF_RING_POSTER_H

#include "kernel/transport/put.h"
#include "perf/ring.h"

/* Echoes keep the ring's order, so one vouches for all of its poster's earlier posts. */
DEV_INLINE bool echo_await(const struct transport *t, uint32_t first_slot, uint32_t slots,
			   uint32_t n)
{
	uint32_t slot = first_slot + (n & (slots - 1));
	const uint64_t *signal =
		signal_in_host(&t->comm, 0, slot % RING_LINKS, 0, slot / RING_LINKS);

	return wait_long(t, signal, (n >> lowest_bit(slots)) + 1, FAULT_WAIT_ROWS, 0).outcome ==
	       WAIT_DONE;
}

/* Makes room for half its slots at a time. Their number is a power of two. */
DEV_INLINE void poster_run(const struct transport *t, struct ring_load load, uint32_t poster)
{
	struct ring_window *w = (struct ring_window *)t->comm.host_windows;
	const uint32_t first_slot = poster * load.slots, half = DIV_UP(load.slots, 2);
	uint64_t began_ns = clock_ns();

	for (uint32_t n = 0; n < load.posts; n++) {
		uint32_t slot = first_slot + (n & (load.slots - 1));
		uint32_t seq = (n >> lowest_bit(load.slots)) + 1, mark = ring_mark(slot, seq);

		if (seq > 1 && !(n & (half - 1)) &&
		    !echo_await(t, first_slot, load.slots, n + half - 1 - load.slots))
			return;
		put_by_proxy(t, slot % RING_LINKS, slot / RING_LINKS, seq, mark & 0xffff,
			     mark >> 16);
	}
	echo_await(t, first_slot, load.slots, load.posts - 1);
	w->ended_ns[poster] = clock_ns();
	w->began_ns[poster] = began_ns;
}

#endif
