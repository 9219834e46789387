/* SPDX-License-Identifier: MIT */
/*
 * The two places where a signal can be, and the waits on them.
 *
 *   device window  Has a rank's own copy of every other rank's signals. A rank that maps this
 *                  window raises its own there.
 *   host window    A proxy raises a link's signal here when a write arrives, and any rank of the
 *                  node may read it. One thread at a time polls it, and updates the copy.
 *
 * So no kernel passes a signal on, and a rank needs nothing of its forwarder's but the proxy.
 */
#ifndef FERRY_KERNEL_TRANSPORT_SIGNAL_H
#define FERRY_KERNEL_TRANSPORT_SIGNAL_H

#include "kernel/transport/wait.h"

/* Of a link of the local rank `holder`. */
DEV_INLINE uint64_t *signal_in_host(const struct dev_comm *comm, uint32_t holder, uint32_t link,
				    uint32_t channel, uint32_t signal)
{
	return host_signal(&comm->host, host_window(comm, holder), comm->local_rank, link, channel,
			   signal);
}

/* This rank's copy of a signal that the rank `sender` raises. */
DEV_INLINE uint64_t *own_signal_copy(const struct transport *t, uint32_t sender, uint32_t signal)
{
	return &t->signals[(size_t)sender * CHANNELS].seq[signal];
}

/* ---- Waiting ---- */

/* Any one thread: as wait_value(), on a word in the host window whose copy is `at`. */
DEV_NOINLINE struct wait_result copy_wait(const struct transport *t, uint64_t *at,
					  const uint64_t *in_host, uint64_t want,
					  enum fault_code code, uint32_t awaited)
{
	struct wait_result seen = {0, WAIT_DONE};

	while (seen.outcome == WAIT_DONE && seen.value < want) {
		const uint64_t copy = load_acquire_sys(at);
		struct ferry_poll poll;

		seen.value = ferry_copy_value(copy);
		if (seen.value >= want)
			break;
		poll = ferry_poll_begin(at, copy, in_host);
		seen = wait_long(t, poll.word, poll.want, code, awaited);
		seen.value = ferry_poll_end(at, poll, seen.value);
	}
	return seen;
}

/* Any one thread: as wait_for(), if the `sender` is not masked. It reaches this node at `place`. */
DEV_INLINE bool signal_wait(const struct transport *t, uint32_t sender, struct rank_place place,
			    uint32_t signal, uint64_t want, enum fault_code code)
{
	const struct dev_comm *comm = &t->comm;
	uint64_t *copy = own_signal_copy(t, sender, signal);

	if (is_masked(comm, sender))
		return true;
	if (place.node == comm->node)
		return wait_for(t, copy, ferry_copy_of(want), code, sender);
	return copy_wait(t, copy,
			 signal_in_host(comm, place.forwarder, place.link, t->channel, signal),
			 want, code, sender)
		       .outcome != WAIT_FAILED;
}

/* For a rank's header or one of its chunks, which come to its forwarder. */
DEV_INLINE bool source_wait(const struct transport *t, uint32_t source, uint32_t signal,
			    uint64_t want, enum fault_code code)
{
	return signal_wait(t, source, place_of(&t->comm, source), signal, want, code);
}

/* For the sums or credits that come to this rank itself. */
DEV_INLINE bool link_wait(const struct transport *t, uint32_t link, uint32_t signal, uint64_t want,
			  enum fault_code code)
{
	const struct rank_place place = {NOBODY, (uint16_t)t->comm.local_rank, (uint16_t)link, 0};

	return signal_wait(t, link_peer(&t->comm, link), place, signal, want, code);
}

/* ---- Raising. Each follows a barrier, and then vouches for the whole coop's writes. ---- */

/* Any one thread, for a word that only this node reads. A lone rank is spared the wider fence. */
DEV_INLINE void store_release_node(const struct dev_comm *comm, uint64_t *word, uint64_t value)
{
	if (comm->local_ranks > 1)
		store_release_sys(word, value);
	else
		store_release_gpu(word, value);
}

/* One of this rank's signals, at a rank of its node. */
DEV_INLINE uint64_t *signal_at_holder(const struct transport *t, uint32_t holder, uint32_t signal)
{
	return (uint64_t *)at_holder(&t->comm, holder, own_signal_copy(t, t->comm.rank, signal));
}

/* Raises it at all of them. */
DEV_INLINE void signal_local(const struct transport *t, uint32_t signal, uint64_t seq)
{
	coop_for (holder, t->comm.local_ranks)
		if (!local_is_masked(&t->comm, holder))
			store_release_node(&t->comm, signal_at_holder(t, holder, signal),
					   ferry_copy_of(seq));
}

#endif
