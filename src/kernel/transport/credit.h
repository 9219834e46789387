/* SPDX-License-Identifier: MIT */
/*
 * Flow control between ranks. A rank reports the last round that it has consumed, and a sender
 * waits for those reports before it writes a slot again. Between nodes, the report of a call's end
 * rides in the headers of the next call on the other channel, unless it is due sooner or asked for.
 */
#ifndef FERRY_KERNEL_TRANSPORT_CREDIT_H
#define FERRY_KERNEL_TRANSPORT_CREDIT_H

#include "kernel/transport/buffers.h"
#include "kernel/transport/signal.h"
#include "proto/header.h"

/* Each thread looks once at its share of what credit_wait() awaits before a call's first round. */
DEV_INLINE bool credits_have_come(const struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	bool have_come = true;

	coop_for_from_middle (i, comm->local_ranks + comm->links) {
		const uint64_t seq = own_channel(t)->seq;
		const uint64_t *word = &local_peer_of(t, comm->local_rank, i)->progress;
		uint64_t want = seq;
		bool is_needed = i != comm->local_rank && !local_is_masked(comm, i % MOST_SEATS);

		if (i >= comm->local_ranks) {
			word = own_signal_copy(t, link_peer(comm, i - comm->local_ranks),
					       SIGNAL_CREDIT);
			want = ferry_copy_of(seq);
			is_needed = !link_is_idle(comm, i - comm->local_ranks);
		}
		if (is_needed && load_acquire_sys(word) < want)
			have_come = false;
	}
	return have_come;
}

/* One thread, before it waits for a link's credit for the last call. The peer may be holding it. */
DEV_INLINE void credit_ask(const struct transport *t, uint32_t link, uint64_t seq)
{
	const struct dev_comm *comm = &t->comm;

	if (ferry_copy_value(load_acquire_sys(
		    own_signal_copy(t, link_peer(comm, link), SIGNAL_CREDIT))) >= seq)
		return;
	if (load_acquire_sys(
		    signal_in_host(comm, comm->local_rank, link, t->channel, SIGNAL_CREDIT)) < seq)
		store_after_reads_sys(&own_host_ctrl(comm)->credit_asked[t->channel], seq);
}

/*
 * Waits until all who read this rank's buffers have consumed the round `seq`: each local rank, and
 * by its proxy each linked rank's whole node. This rank counts among them if it has `own` rounds.
 */
DEV_NOINLINE bool credit_wait(const struct transport *t, uint64_t seq, bool own)
{
	const struct dev_comm *comm = &t->comm;
	bool ok = true;

	coop_for (i, comm->local_ranks)
		if (ok && (i != comm->local_rank || own) && !local_is_masked(comm, i))
			ok = wait_for(t, &local_peer_of(t, comm->local_rank, i)->progress, seq,
				      FAULT_WAIT_CREDIT, rank_of_local(comm, i));
	coop_for_from_last (link, comm->links) {
		if (link_is_idle(comm, link))
			continue;
		if (!own)
			credit_ask(t, link, seq);
		ok = ok && link_wait(t, link, SIGNAL_CREDIT, seq, FAULT_WAIT_CREDIT);
	}
	return coop_all(ok);
}

/*
 * After a barrier: reports the round `seq` as consumed to the local peers, and to the proxies,
 * which send the credits. With `reads_only`, the report follows no write and no earlier report.
 */
DEV_INLINE void credit_report(const struct transport *t, uint64_t seq, bool reads_only)
{
	const struct dev_comm *comm = &t->comm;

	coop_for (i, comm->local_ranks) {
		uint64_t *progress = &local_peer_of(t, i, comm->local_rank)->progress;

		if (local_is_masked(comm, i))
			continue;
		if (i == comm->local_rank) {
			/*
			 * With no proxy, only the status needs it, and a write there delays a GPU.
			 */
			if (!comm->links && seq / SEQ_PER_CALL % CALLS_PER_REPORT)
				continue;
			progress = &host_ctrl_of(comm, i)->progress[t->channel];
		}
		if (reads_only)
			store_after_reads_sys(progress, seq);
		else
			store_release_sys(progress, seq);
	}
}

/* ---- The other channel's credits. None of its launches runs meanwhile. ---- */

DEV_INLINE uint64_t other_channel_seq(const struct transport *t)
{
	return own_control(&t->comm)->channel[!t->channel].seq;
}

/* For a warp: what a header can say. If a local peer is late, the proxy must tell instead. */
DEV_INLINE uint32_t credit_to_carry(const struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	const uint64_t seq = other_channel_seq(t);
	bool has_ended = true;

	ROLLED
	for (uint32_t i = lane(); i < comm->local_ranks; i += LANES) {
		const struct local_peer *peer =
			local_peer_of(t, comm->local_rank, i) - t->channel + !t->channel;

		has_ended &= load_acquire_sys(&peer->progress) >= seq || i == comm->local_rank ||
			     local_is_masked(comm, i);
	}
	if (warp_all(has_ended))
		return (uint32_t)(seq / SEQ_PER_CALL);
	if (!lane())
		store_after_reads_sys(&own_host_ctrl(comm)->credit_due[!t->channel], seq);
	return (uint32_t)(seq / SEQ_PER_CALL) - 1;
}

/* Once all headers have come: takes up their credits, or else any that a proxy has. */
DEV_INLINE void credits_take(const struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	struct signals *others = t->signals - t->channel + !t->channel;

	coop_for (link, comm->links) {
		const uint32_t peer = link_peer(comm, link);
		const uint64_t own = other_channel_seq(t);
		uint32_t calls;
		uint64_t seq;

		if (link_is_idle(comm, link))
			continue;
		calls = ((const struct header *)buffer_from_source(t, peer))->credit;
		seq = own +
		      (int64_t)(int32_t)(calls - (uint32_t)(own / SEQ_PER_CALL)) * SEQ_PER_CALL;
		if (seq < own) {
			const uint64_t told = load_acquire_sys(signal_in_host(
				comm, comm->local_rank, link, !t->channel, SIGNAL_CREDIT));

			seq = MAX(seq, told);
		}
		store_release_gpu(&others[(size_t)peer * CHANNELS].seq[SIGNAL_CREDIT],
				  ferry_copy_of(seq));
	}
}

#endif
