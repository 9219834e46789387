/* SPDX-License-Identifier: MIT */
/* Masks: what a call does about a rank that it has lost, and the local calls on them. */
#ifndef FERRY_KERNEL_MASKS_H
#define FERRY_KERNEL_MASKS_H

#include "kernel/combine/operands.h"
#include "kernel/spoil.h"

STEP void source_void(const struct call *k, uint32_t source)
{
	const struct route *r = &k->route;
	const uint32_t *counts = r->counts + (size_t)source * r->columns.n;
	const uint32_t *before = r->before + (size_t)source * r->columns.n;

	each_in (i, 0, r->per_expert ? r->local_experts : 1) {
		uint32_t section = r->per_expert ? i : source;
		uint32_t first = r->starts[section] + (r->per_expert ? before[1 + i] : 0);

		each_in (row, first, MIN(first + counts[r->per_expert ? 1 + i : 0], r->rows)) {
			row_fill(k, row, section, 0);
			row_disown(k, row);
		}
	}
	ROLLED
	for (size_t at = (size_t)before[0] * r->topk + lane();
	     k->out_places && at < MIN((size_t)before[0] + counts[0], r->entries) * r->topk;
	     at += LANES)
		k->out_places[at] = -1;
}

/*
 * A source that was masked after its counts came has places for rows, of which some may be missing.
 * All of them are cleared, so that none passes for a token.
 */
STEP void sources_void(const struct call *k, struct desk *d)
{
	const struct route *r = &k->route;
	bool any = false;

	each_lane (source, k->view.ranks)
		any |= d->absent[source] =
			is_masked(&k->view, source) && r->counts[(size_t)source * r->columns.n];
	if (!crew_count(any))
		return;
	each_in (source, 0, k->view.ranks)
		if (d->absent[source])
			source_void(k, source);
}

/* For the crew that ends a call. */
RARE void masks_end(const struct call *k, struct desk *d)
{
	const struct view *v = &k->view;

	if (crew_count(!lane() && flag_get(&control_of(v, v->local)->excluded)))
		outputs_spoil(k);
	else if (k->shape[SHAPE_KIND] != CALL_COMBINE && k->payload_bytes)
		sources_void(k, d);
}

/* At home: takes masked ranks' parts out of a slice's sums. A token loses all of a rank or none. */
RARE void terms_drop(const struct call *k, struct desk *d, struct slice s)
{
	uint32_t topk = k->route.topk;
	const struct pick *picks = k->route.picks + (size_t)s.token * topk;

	each_lane (p, s.n * topk) {
		struct split at = split(p, k->route.by_topk);
		uint32_t i = s.offset + at.whole;

		if (picks[p].rank == NOBODY || !is_masked(&k->view, picks[p].rank))
			continue;
		each_in (slot, 0, topk) {
			if (picks[p - at.rest + slot].rank != picks[p].rank)
				continue;
			lanes_and(&d->rows.last_slots[i], ~(1U << slot));
			slot_parts(d)[i * topk + slot] = NULL;
		}
	}
	crew_sync();
}

/* Takes the masks that a clear has left, and moves the channel on to the call that it agreed on. */
STEP void clear_apply(const struct call *k, uint64_t clear)
{
	const struct view *v = &k->view;
	struct channel *channel = channel_of(k);
	struct mail *mail = own_mail(v);
	uint64_t round;

	if (!lane())
		flag_set(&mail->clear_awaited, clear);
	/* Pairs with the release in join_end(). */
	if (!crew_all(lane() || wait_long(k, &mail->cleared, clear, FAULT_WAIT_SELF, 0)))
		return;
	round = mail->resume_round;
	each_lane (rank, v->ranks)
		counter_set(&v->masks[rank],
			    flag_get(&mail_regard(mail, rank)->masked) != MASK_NONE);
	crew_sync();
	if (!lane()) {
		exclusion_heed(v);
		channel->round = MAX(channel->round, round);
	}
	report_progress(k, round, false);
	crew_sync();
	if (!lane())
		counter_set(&channel->rejoined, clear);
}

/*
 * Before all else, in a channel's first launch after a reset: one crew waits for the watch to end
 * the clear, and the others for that crew. So a graph's replay can be that launch.
 */
RARE void rejoin(const struct call *k)
{
	struct channel *channel = channel_of(k);
	uint64_t clear = k->view.masks[k->view.ranks];

	if (crew_all(lane() || flag_get(&channel->rejoined) == clear))
		return;
	if (crew_count(!lane() && counter_raise(&channel->rejoining, clear) < clear))
		clear_apply(k, clear);
	else if (!lane())
		wait_long(k, &channel->rejoined, clear, FAULT_WAIT_SELF, 0);
	crew_sync();
}

/* For one crew. */
STEP void masks_run(const struct call *k)
{
	const struct view *v = &k->view;
	uint32_t kind = k->shape[SHAPE_KIND];
	bool alone;

	if (kind == CALL_REJOIN)
		rejoin(k);
	if (kind == CALL_MASK_SET && !lane()) {
		flag_set(&mail_regard(own_mail(v), k->rank_to_mask)->masked, MASK_ASKED);
		counter_set(&v->masks[k->rank_to_mask], 1);
	}
	if (kind == CALL_MASK_RESET && !lane()) {
		v->masks[v->ranks]++;
		counter_set(&control_of(v, v->local)->excluded, 0);
	}
	/* An excluded rank has lost all the others, even if no call of its own has run since. */
	alone = kind == CALL_MASK_QUERY &&
		crew_count(!lane() && (flag_get(&control_of(v, v->local)->excluded) ||
				       flag_get(&own_mail(v)->excluded)));
	each_lane (rank, v->ranks) {
		bool masked = alone ? rank != v->rank : is_masked(v, rank);

		if (kind == CALL_MASK_RESET)
			counter_set(&v->masks[rank], 0);
		if (k->out_masked)
			k->out_masked[rank] = masked;
		if (k->out_live)
			k->out_live[rank] = !masked;
	}
}

#endif
