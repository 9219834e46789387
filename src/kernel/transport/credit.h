/* SPDX-License-Identifier: MIT */
/* Rounds: when a slot may be written again. */
#ifndef FERRY_KERNEL_TRANSPORT_CREDIT_H
#define FERRY_KERNEL_TRANSPORT_CREDIT_H

#include "kernel/counters.h"
#include "kernel/transport/buffers.h"

/* Waits until all who share a buffer with this rank have consumed what last used a chunk's slot. */
DEV_INLINE bool await_room(struct coop *c, uint32_t chunk)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	uint32_t rounds = MAX(round_of(k, chunk) + 1, (uint32_t)ROUNDS) - ROUNDS;
	uint64_t want = c->shmem->round + rounds;
	bool ok = true;

	if (c->room > rounds || !want || (v->ranks == 1 && !rounds))
		return true;
	/* This rank's earlier calls ended before this one began. */
	coop_for (i, v->locals)
		ok = ok && ((i == v->local && !rounds) ||
			    wait_for(c, &neighbour_of(k, v->local, i)->progress, want,
				     FAULT_WAIT_ROOM, neighbour_rank(v, i)));
	coop_for_from_last (link, v->links)
		ok = ok && wait_far(k, link, SIGNAL_CREDIT, want, FAULT_WAIT_ROOM, v->peers[link]);
	c->room = rounds + 1;
	return coop_all(ok);
}

/*
 * After a barrier: tells the local peers, and by the proxies the peers, the rounds consumed here.
 * `only` if the call makes no other report.
 */
DEV_INLINE void report_progress(const struct kernel_args *k, uint64_t rounds, bool only)
{
	const struct dev_comm *v = &k->view;

	coop_for (i, v->locals) {
		uint64_t *flag =
			i != v->local
				? &neighbour_of(k, i, v->local)->progress
				: &((struct host_ctrl *)far_window(v, i))->progress[k->channel];

		/* With no proxy, only the status needs it, and a write to the host delays a GPU. */
		if (i == v->local && !v->links && rounds / CALL_STEP % CALLS_PER_REPORT)
			continue;
		if (only)
			store_relaxed_sys(flag, rounds);
		else
			store_release_sys(flag, rounds);
	}
	if (IN_FULL(v->masks))
		coop_for_from_last (i, v->links - v->wires)
			near_link_raise(k, v->wires + i, SIGNAL_CREDIT, rounds);
}

/* Whether a later chunk of this call needs the slot of this one. */
DEV_INLINE bool slot_is_reused(const struct coop *c, uint32_t chunk)
{
	return chunk - split(chunk, c->call->round_chunks).rest + c->call->slots.n < c->chunks;
}

/* Counts an item that has read all it needs of a chunk. */
DEV_INLINE bool consume(struct coop *c, uint32_t chunk)
{
	if (!slot_is_reused(c, chunk))
		return true;
	/* An item with nothing to read could otherwise count towards the round ROUNDS back. */
	if (!await_room(c, chunk))
		return false;
	coop_sync();
	if (!tid())
		add_acq_rel_gpu(&channel_of(c->call)->consumed[round_of(c->call, chunk) % ROUNDS],
				1);
	return true;
}

/*
 * The item of each step that reports finished rounds, in order, where every step has `readers`
 * consuming items. It runs half a round late, so that it seldom has to wait for them.
 */
DEV_INLINE bool acknowledge(const struct coop *c, uint32_t step, uint32_t readers)
{
	const struct kernel_args *k = c->call;
	uint64_t *progress = &neighbour_of(k, k->view.local, k->view.local)->progress;
	uint32_t each = k->round_chunks.n, chunk = step - each / 2, round = round_of(k, chunk);
	uint64_t *consumed = &channel_of(k)->consumed[round % ROUNDS];

	if (step < each / 2 || chunk + 1 != (round + 1) * each || !slot_is_reused(c, chunk))
		return true;
	if (round && !coop_wait(c, progress, c->shmem->round + round, FAULT_WAIT_SELF, 0))
		return false;
	if (!coop_wait(c, consumed, (uint64_t)each * readers, FAULT_WAIT_SELF, 0))
		return false;
	if (!tid())
		*consumed = 0;
	coop_sync();
	report_progress(k, c->shmem->round + round + 1, false);
	/* This rank's own copy comes last: the next report waits for it, and so cannot overtake. */
	coop_sync();
	if (!tid())
		store_release_gpu(progress, c->shmem->round + round + 1);
	return true;
}

#endif
