/* SPDX-License-Identifier: MIT */
/*
 * The three places where a signal can be, and the waits on them.
 *
 *   host window   A proxy raises a link's signal here when a write arrives.
 *   signal cache  Its copy in the device window. A GPU's reads of one host word take turns and hold
 *                 up its other traffic, so one thread at a time polls the host for all who wait.
 *                 A p2p link has only this one, which the peer raises.
 *   ready         In each local rank's device window: a source's chunk may be read from anywhere on
 *                 the node.
 */
#ifndef FERRY_KERNEL_TRANSPORT_SIGNAL_H
#define FERRY_KERNEL_TRANSPORT_SIGNAL_H

#include "kernel/transport/wait.h"

DEV_INLINE uint64_t *signal_in_host(const struct transport *t, uint32_t link, uint32_t channel,
				    uint32_t signal)
{
	const struct dev_comm *comm = &t->comm;

	return host_signal(&comm->host, host_window(comm, comm->local_rank), link, channel, signal);
}

DEV_INLINE uint64_t *signal_in_cache(const struct dev_comm *comm, uint32_t link, uint32_t channel,
				     uint32_t signal)
{
	char *cache = device_window(comm, comm->local_rank) + comm->device.signal_cache_at;

	return &((struct signals *)cache)[link * CHANNELS + channel].seq[signal];
}

DEV_INLINE uint64_t *signal_ready(const struct transport *t, uint32_t local_rank, uint32_t source,
				  uint32_t signal)
{
	char *ready = device_window(&t->comm, local_rank) + t->comm.device.ready_at;

	return &((struct signals *)ready)[source * CHANNELS + t->channel].seq[signal];
}

/* ---- The cache. An entry has the last number seen, above a bit that says who may poll. ---- */

DEV_INLINE uint64_t cache_entry(uint64_t seq)
{
	return seq << 1;
}

DEV_INLINE uint64_t cache_seq(uint64_t entry)
{
	return entry >> 1;
}

DEV_INLINE uint64_t cache_locked(uint64_t entry)
{
	return entry | 1;
}

DEV_INLINE bool cache_is_locked(uint64_t entry)
{
	return entry & 1;
}

/* `in_host` is NULL for a p2p link. */
DEV_NOINLINE bool cache_wait(const struct transport *t, uint64_t *cached, const uint64_t *in_host,
			     uint64_t want, enum fault_code code, uint32_t awaited)
{
	for (;;) {
		uint64_t entry = load_acquire_sys(cached);
		struct wait_result seen;

		if (cache_seq(entry) >= want)
			return true;
		if (cache_is_locked(entry) || !in_host) {
			seen = wait_long(t, cached, entry + 1, code, awaited);
			seen.value = cache_seq(seen.value);
		} else if (cas_relaxed_gpu(cached, entry, cache_locked(entry))) {
			seen = wait_long(t, in_host, cache_seq(entry) + 1, code, awaited);
			if (seen.outcome == WAIT_DONE)
				entry = cache_entry(seen.value);
			store_release_gpu(cached, entry);
		} else {
			continue;
		}
		if (seen.outcome != WAIT_DONE || seen.value >= want)
			return seen.outcome != WAIT_FAILED;
	}
}

/* Any one thread: as wait_for(), on a link's signal that many may await. */
DEV_INLINE bool signal_wait(const struct transport *t, uint32_t link, uint32_t signal,
			    uint64_t want, enum fault_code code, uint32_t awaited)
{
	uint64_t *cached = signal_in_cache(&t->comm, link, t->channel, signal);
	const uint64_t *in_host = NULL;

	if (cache_seq(load_acquire_sys(cached)) >= want)
		return true;
	if (!link_is_p2p(&t->comm, link))
		in_host = signal_in_host(t, link, t->channel, signal);
	return cache_wait(t, cached, in_host, want, code, awaited);
}

/*
 * Once all ranks have begun this call, most credits for the one before have come. Caching them now
 * spares the next call a read of host memory. That call is on the other channel, so nobody polls.
 */
DEV_INLINE void signal_cache_credits(const struct transport *t)
{
	uint32_t other = !t->channel;

	coop_for (link, t->comm.net_links) {
		uint64_t seq = load_acquire_sys(signal_in_host(t, link, other, SIGNAL_CREDIT));

		store_release_gpu(signal_in_cache(&t->comm, link, other, SIGNAL_CREDIT),
				  cache_entry(seq));
	}
}

/* ---- Raising. Each follows a barrier, and then vouches for the whole coop's writes. ---- */

/* Any one thread. */
DEV_NOINLINE void signal_p2p(const struct transport *t, uint32_t link, uint32_t signal,
			     uint64_t seq)
{
	struct link_info info = t->comm.link_infos[link];
	uint64_t *own = signal_in_cache(&t->comm, info.back_link, t->channel, signal);

	store_release_sys((uint64_t *)p2p_address(&t->comm, info, own), cache_entry(seq));
}

/* Any one thread, for a word that only this node reads. A lone rank is spared the wider fence. */
DEV_INLINE void store_release_node(const struct dev_comm *comm, uint64_t *word, uint64_t value)
{
	if (comm->local_ranks > 1)
		store_release_sys(word, value);
	else
		store_release_gpu(word, value);
}

/* Tells every rank of the node that a source's header or chunk is ready. */
DEV_INLINE void signal_local(const struct transport *t, uint32_t source, uint32_t signal,
			     uint64_t seq)
{
	coop_for (local_rank, t->comm.local_ranks)
		store_release_node(&t->comm, signal_ready(t, local_rank, source, signal), seq);
}

/*
 * Relay: a forwarder passes a remote rank's signal on to its node, because only the GPU that owns
 * a buffer sees a NIC's writes to it in order.
 *
 * Waits for  the link's signal, uncached, since nobody else does
 * Writes     each local rank's ready signal
 */
DEV_INLINE bool signal_relay(const struct transport *t, uint32_t source, uint32_t signal,
			     uint64_t seq, enum fault_code code)
{
	uint32_t link = t->comm.places[source].link;
	const uint64_t *word = signal_in_host(t, link, t->channel, signal);
	uint64_t want = seq;

	if (link_is_p2p(&t->comm, link)) {
		word = signal_in_cache(&t->comm, link, t->channel, signal);
		want = cache_entry(seq);
	}
	if (!coop_wait(t, word, want, code, source))
		return false;
	signal_local(t, source, signal, seq);
	return true;
}

#endif
