/* SPDX-License-Identifier: MIT */
/* Masks: what a call does about a rank that it has lost, and the local calls on them. */
#ifndef FERRY_KERNEL_MASKS_H
#define FERRY_KERNEL_MASKS_H

#include "kernel/combine/operands.h"
#include "kernel/spoil.h"

DEV_INLINE void source_void(const struct kernel_args *k, uint32_t source)
{
	const struct route *r = &k->route;
	const uint32_t *counts = r->counts + (size_t)source * r->columns.n;
	const uint32_t *before = r->before + (size_t)source * r->columns.n;

	thread_for (i, 0, r->per_expert ? r->local_experts : 1) {
		uint32_t section = r->per_expert ? i : source;
		uint32_t first = r->starts[section] + (r->per_expert ? before[1 + i] : 0);

		thread_for (row, first, MIN(first + counts[r->per_expert ? 1 + i : 0], r->rows)) {
			row_fill(k, row, section, 0);
			row_disown(k, row);
		}
	}
	ROLLED
	for (size_t at = (size_t)before[0] * r->topk + tid();
	     k->out_places && at < MIN((size_t)before[0] + counts[0], r->entries) * r->topk;
	     at += COOP_THREADS)
		k->out_places[at] = -1;
}

/*
 * A source that was masked after its counts came has places for rows, of which some may be missing.
 * All of them are cleared, so that none passes for a token.
 */
DEV_INLINE void sources_void(const struct kernel_args *k, struct shmem *d)
{
	const struct route *r = &k->route;
	bool any = false;

	coop_for (source, k->view.ranks)
		any |= d->absent[source] =
			is_masked(&k->view, source) && r->counts[(size_t)source * r->columns.n];
	if (!coop_count(any))
		return;
	thread_for (source, 0, k->view.ranks)
		if (d->absent[source])
			source_void(k, source);
}

/* For the coop that ends a call. */
DEV_NOINLINE void masks_end(const struct kernel_args *k, struct shmem *d)
{
	const struct dev_comm *v = &k->view;

	if (coop_count(!tid() && load_acquire_sys(&control_of(v, v->local)->excluded)))
		outputs_spoil(k);
	else if (k->shape[SHAPE_KIND] != CALL_COMBINE && k->payload_bytes)
		sources_void(k, d);
}

/* At home: takes masked ranks' parts out of a slice's sums. A token loses all of a rank or none. */
DEV_NOINLINE void terms_drop(const struct kernel_args *k, struct shmem *d, struct slice s)
{
	uint32_t topk = k->route.topk;
	const struct pick *picks = k->route.picks + (size_t)s.token * topk;

	coop_for (p, s.n * topk) {
		struct split at = split(p, k->route.by_topk);
		uint32_t i = s.offset + at.whole;

		if (picks[p].rank == NOBODY || !is_masked(&k->view, picks[p].rank))
			continue;
		thread_for (slot, 0, topk) {
			if (picks[p - at.rest + slot].rank != picks[p].rank)
				continue;
			coop_atomic_and(&d->rows.last_slots[i], ~(1U << slot));
			slot_parts(d)[i * topk + slot] = NULL;
		}
	}
	coop_sync();
}

/* Takes the masks that a clear has left, and moves the channel on to the call that it agreed on. */
DEV_INLINE void clear_apply(const struct kernel_args *k, uint64_t clear)
{
	const struct dev_comm *v = &k->view;
	struct channel *channel = channel_of(k);
	struct host_ctrl *ctrl = own_ctrl(v);
	uint64_t round;

	if (!tid())
		store_release_sys(&ctrl->clear_awaited, clear);
	/* Pairs with the release in join_end(). */
	if (!coop_all(tid() || wait_long(k, &ctrl->cleared, clear, FAULT_WAIT_SELF, 0)))
		return;
	round = ctrl->resume_round;
	coop_for (rank, v->ranks)
		store_release_gpu(&v->masks[rank],
				  load_acquire_sys(&peer_state_of(ctrl, rank)->masked) !=
					  MASK_NONE);
	coop_sync();
	if (!tid()) {
		exclusion_heed(v);
		channel->round = MAX(channel->round, round);
	}
	report_progress(k, round, false);
	coop_sync();
	if (!tid())
		store_release_gpu(&channel->rejoined, clear);
}

/*
 * Before all else, in a channel's first launch after a reset: one coop waits for the watchdog to
 * end the clear, and the others for that coop. So a graph's replay can be that launch.
 */
DEV_NOINLINE void rejoin(const struct kernel_args *k)
{
	struct channel *channel = channel_of(k);
	uint64_t clear = k->view.masks[k->view.ranks];

	if (coop_all(tid() || load_acquire_sys(&channel->rejoined) == clear))
		return;
	if (coop_count(!tid() && max_relaxed_gpu(&channel->rejoining, clear) < clear))
		clear_apply(k, clear);
	else if (!tid())
		wait_long(k, &channel->rejoined, clear, FAULT_WAIT_SELF, 0);
	coop_sync();
}

/* For one coop. */
DEV_INLINE void masks_run(const struct kernel_args *k)
{
	const struct dev_comm *v = &k->view;
	uint32_t kind = k->shape[SHAPE_KIND];
	bool alone;

	if (kind == CALL_REJOIN)
		rejoin(k);
	if (kind == CALL_MASK_SET && !tid()) {
		store_release_sys(&peer_state_of(own_ctrl(v), k->rank_to_mask)->masked, MASK_ASKED);
		store_release_gpu(&v->masks[k->rank_to_mask], 1);
	}
	if (kind == CALL_MASK_RESET && !tid()) {
		v->masks[v->ranks]++;
		store_release_gpu(&control_of(v, v->local)->excluded, 0);
	}
	/* An excluded rank has lost all the others, even if no call of its own has run since. */
	alone = kind == CALL_MASK_QUERY &&
		coop_count(!tid() && (load_acquire_sys(&control_of(v, v->local)->excluded) ||
				      load_acquire_sys(&own_ctrl(v)->excluded)));
	coop_for (rank, v->ranks) {
		bool masked = alone ? rank != v->rank : is_masked(v, rank);

		if (kind == CALL_MASK_RESET)
			store_release_gpu(&v->masks[rank], 0);
		if (k->out_masked)
			k->out_masked[rank] = masked;
		if (k->out_live)
			k->out_live[rank] = !masked;
	}
}

#endif
