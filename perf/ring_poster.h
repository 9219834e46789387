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

/* The links lead to the ranks below this one. */
DEV_INLINE bool puts_post(const struct transport *t, struct ring_load load, uint32_t poster)
{
	struct ring_window *w = (struct ring_window *)t->comm.host_windows;
	struct ring_memory *m = (struct ring_memory *)t->comm.device_windows;
	struct ferry_device dev;

	memset(&dev, 0, sizeof(dev));
	dev.rank = dev.ranks = dev.node_first = RING_LINKS;
	dev.signals = 1;
	dev.rings = own_rings(&t->comm);
	dev.cells = w->cells;
	dev.arrays = m->array[0];
	dev.arrays_step = ARRAY_PAGE_BYTES;
	dev.ends = &m->end;
	dev.watch = own_watch(&t->comm);
	dev.failures = &m->control.user_failures;
	dev.fault = &w->ctrl.user_fault;
	for (uint32_t n = 0; n < load.posts; n++) {
		const uint32_t rank = (poster + n) % RING_LINKS;

		if (!ferry_dev_put(FERRY_THREAD, &dev, rank, m->array[rank], 0, m->array[rank], 0,
				   PUT_BYTES, 0))
			return false;
	}
	return ferry_dev_flush(FERRY_THREAD, &dev);
}

/* Makes room for half its slots at a time. Their number is a power of two. */
DEV_INLINE bool chunks_post(const struct transport *t, struct ring_load load, uint32_t poster)
{
	const uint32_t first_slot = poster * load.slots, half = DIV_UP(load.slots, 2);

	for (uint32_t n = 0; n < load.posts; n++) {
		uint32_t slot = first_slot + (n & (load.slots - 1));
		uint32_t seq = (n >> lowest_bit(load.slots)) + 1, mark = ring_mark(slot, seq);

		if (seq > 1 && !(n & (half - 1)) &&
		    !echo_await(t, first_slot, load.slots, n + half - 1 - load.slots))
			return false;
		put_signal(t, slot % RING_LINKS, slot / RING_LINKS, seq, mark & 0xffff, mark >> 16);
	}
	return echo_await(t, first_slot, load.slots, load.posts - 1);
}

DEV_INLINE void poster_run(const struct transport *t, struct ring_load load, uint32_t poster)
{
	struct ring_window *w = (struct ring_window *)t->comm.host_windows;
	const uint64_t began_ns = clock_ns();

	if (!(load.puts ? puts_post(t, load, poster) : chunks_post(t, load, poster)))
		return;
	w->ended_ns[poster] = clock_ns();
	w->began_ns[poster] = began_ns;
}

#endif
