/* SPDX-License-Identifier: MIT */
/*
 * Flow control between ranks. A rank reports the last round that it has consumed, and a sender
 * waits for those reports before it writes a slot again.
 */
#ifndef FERRY_KERNEL_TRANSPORT_CREDIT_H
#define FERRY_KERNEL_TRANSPORT_CREDIT_H

#include "kernel/transport/signal.h"

/* Each thread looks once at its share of what credit_wait() awaits before a call's first round. */
DEV_INLINE bool credits_have_come(const struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	bool have_come = true;

	coop_for_from_middle (i, comm->local_ranks + comm->links) {
		const uint64_t seq = own_channel(t)->seq;
		const uint64_t *word = &local_peer_of(t, comm->local_rank, i)->progress;
		uint64_t want = seq;

		if (i >= comm->local_ranks) {
			word = own_signal_copy(t, link_peer(comm, i - comm->local_ranks),
					       SIGNAL_CREDIT);
			want = copy_of(seq);
		}
		if (i != comm->local_rank && load_acquire_sys(word) < want)
			have_come = false;
	}
	return have_come;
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
		if (ok && (i != comm->local_rank || own))
			ok = wait_for(t, &local_peer_of(t, comm->local_rank, i)->progress, seq,
				      FAULT_WAIT_CREDIT, rank_of_local(comm, i));
	coop_for_from_last (link, comm->links)
		if (ok)
			ok = link_wait(t, link, SIGNAL_CREDIT, seq, FAULT_WAIT_CREDIT);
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
	if (IN_FULL(comm->masks))
		coop_for_from_last (i, comm->links - comm->net_links)
			signal_p2p(t, comm->net_links + i, SIGNAL_CREDIT, seq);
}

#endif
