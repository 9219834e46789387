/* SPDX-License-Identifier: MIT */
/* Pull: copies this rank's rows out of the node's buffers, straight into the caller's arrays. */
#ifndef FERRY_KERNEL_DISPATCH_PULL_H
#define FERRY_KERNEL_DISPATCH_PULL_H

#include "kernel/dispatch/pack.h"
#include "kernel/dispatch/plan.h"

DEV_INLINE char *out_scales_of(const struct kernel_args *k, uint32_t row, uint32_t section)
{
	const struct array *out = &k->out;

	if (out->scale_section_step)
		row -= section * k->route.stride;
	return out->scales + section * out->scale_section_step + row * out->scale_row_step;
}

DEV_INLINE void out_id_store(const struct kernel_args *k, size_t at, int32_t id)
{
	number_store(k->out_ids, k->out_id_bytes, at, id);
}

/* Ids, weights or gradients in each received row. */
DEV_INLINE uint32_t row_slots(const struct route *r)
{
	return r->per_expert ? 1 : r->topk;
}

/* Turns the seats of this rank's slots into rows, and lists where the tokens go. */
DEV_INLINE bool pull_seats(const struct coop *c, uint32_t source, struct slice s, char *slot)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	struct shmem *d = c->shmem;
	struct batch *b = &d->rows.batch;
	const uint32_t *counts = r->counts + (size_t)source * r->columns.n;
	const uint32_t *before = r->before + (size_t)source * r->columns.n;
	uint32_t mask = *(const uint32_t *)slot, rank_tokens = counts[0], entries = before[0];
	bool ok = true;

	coop_for (p, s.n * r->topk) {
		struct split at = split(p, r->by_topk);
		uint32_t i = at.whole, nth = s.offset + i, expert, in_rank, in_expert, section, row,
			 j;
		char *from = slot +
			     (CHUNK_HEAD_BYTES + bit_count(mask & bits_below(nth)) * k->row_bytes);
		uint64_t seat = mask >> nth & 1 ? row_seats(k, from)[at.rest] : (uint64_t)SEAT_NONE;
		struct cell cell = {-1, mask >> nth & 1 ? row_weights(k, from)[at.rest] : 0};

		d->rows.cell[p] = cell;
		expert = (uint32_t)(seat & SEAT_NONE) - r->first_expert;
		if (expert >= r->local_experts)
			continue;
		in_rank = (uint32_t)(seat >> SEAT_RANK_SHIFT) % FERRY_MAX_TOKENS;
		in_expert = (uint32_t)(seat >> SEAT_EXPERT_SHIFT);
		section = r->per_expert ? expert : source;
		row = r->starts[section] +
		      (r->per_expert ? before[1 + expert] + in_expert : in_rank);
		if ((in_expert >= counts[1 + expert]) | (in_rank >= rank_tokens) |
		    (entries + in_rank >= r->entries)) {
			ok = fail(&k->view, FAULT_GARBLED, source, 0, 0, 0);
			continue;
		}
		d->rows.cell[p].row = (int32_t)row;
		d->rows.expert[p] = (uint16_t)expert;
		if (IN_FULL(row >= r->rows))
			continue;
		j = coop_atomic_add(&b->count[i], 1);
		if (!j) {
			d->rows.entry[i] = entries + in_rank;
			d->rows.row[i] = row;
			b->one[i] = from;
			b->one_scales[i] = from + k->scales_at;
		}
		b->many[p - at.rest + j] = k->out.rows + row * k->out.row_step;
		b->many_scales[p - at.rest + j] = out_scales_of(k, row, section);
	}
	return coop_all(ok);
}

/* One thread: the place of slot p among its token's, which start at `first`, once they are sorted.
 */
DEV_NOINLINE uint32_t slot_sorted(const struct shmem *d, uint32_t first, uint32_t topk, uint32_t p)
{
	uint32_t own = d->rows.cell[p].row < 0 ? (uint32_t)NOBODY : d->rows.expert[p], earlier = 0;

	thread_for (q, first, first + topk) {
		uint32_t other = d->rows.cell[q].row < 0 ? (uint32_t)NOBODY : d->rows.expert[q];

		earlier += other < own || (other == own && q < p);
	}
	return earlier;
}

/* Records the tokens in the route, and fills the small outputs. */
DEV_INLINE void pull_record(const struct coop *c, uint32_t source, struct slice s)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	const struct shmem *d = c->shmem;

	coop_for_from_last (p, s.n * r->topk) {
		uint32_t i = split(p, r->by_topk).whole, slot = p - i * r->topk, row;
		bool came = d->rows.batch.count[i];
		size_t entry = came ? d->rows.entry[i] : 0, at;
		struct cell cell = d->rows.cell[p];
		bool mine = cell.row >= 0 && !IN_FULL((uint32_t)cell.row >= r->rows);

		if (came || r->direct)
			r->cells[(r->direct ? (size_t)source * r->direct + s.token + i : entry) *
					 r->topk +
				 slot] = cell;
		if (!came)
			continue;
		if (!slot && !r->direct)
			r->entry_tokens[entry] = s.token + i;
		if (k->out_places)
			k->out_places[entry * r->topk + slot] = cell.row;
		if (r->per_expert && !mine)
			continue;
		row = r->per_expert ? (uint32_t)cell.row : d->rows.row[i];
		at = r->per_expert ? row : (size_t)row * r->topk + slot;
		if (IN_FULL(r->columns_of)) {
			uint32_t column = slot_sorted(d, p - slot, r->topk, p);

			r->columns_of[at] = (uint8_t)column;
			at = at - slot + column;
		}
		if (k->out_ids)
			out_id_store(k, at,
				     mine ? (int32_t)(k->first_out_id + d->rows.expert[p]) : -1);
		if (k->out_weights)
			k->out_weights[at] = mine || k->flags & FERRY_ALL_WEIGHTS ? cell.weight : 0;
		if (k->out_sources && (r->per_expert || !slot)) {
			k->out_sources[2 * (size_t)row] = (int32_t)source;
			k->out_sources[2 * (size_t)row + 1] = (int32_t)(s.token + i);
		}
	}
}

DEV_INLINE bool pull(struct coop *c, uint32_t source, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *k = c->call;
	struct batch *b = &c->shmem->rows.batch;
	uint32_t slot = slot_of(k, chunk), tokens = k->route.source_tokens[source];
	char *buffer = source_buffer(k, source);
	struct slice s = slice_of(k, chunk, part, k->recv_parts, tokens);
	struct flow flow = flow_of(k, s.n, k->route.topk, TO_CALLER);

	if (!s.n)
		return true;
	coop_for_from_last (i, s.n)
		b->count[i] = 0;
	if (!coop_wait(c, ready_flag(k, k->view.local, source, slot), seq_of(c, chunk),
		       FAULT_WAIT_ROWS, source))
		return false;
	if (coop_masked(&k->view, source))
		return true;
	if (!pull_seats(c, source, s, buffer + slot_at(k, slot)))
		return false;
	pull_record(c, source, s);
	/* Slots that share a row have each listed it. */
	flow.most = k->route.per_expert ? flow.most : 1;
	warp_converge();
	rows_move(b, flow, scales_of(k, k->scale_bytes, k->out.scale_column_step));
	return true;
}

/* Sets every byte of a received row, of its scales and of its weights. */
DEV_INLINE void row_fill(const struct kernel_args *k, uint32_t row, uint32_t section, uint8_t byte)
{
	const uint32_t word = byte * 0x01010101U;

	rows_fill(k->out.rows + row * k->out.row_step, k->payload_bytes, byte);
	coop_for (i, k->scale_count)
		scale_store(out_scales_of(k, row, section) + i * k->out.scale_column_step,
			    k->scale_bytes, word);
	coop_for (i, k->out_weights ? row_slots(&k->route) : 0)
		k->out_weights[(size_t)row * row_slots(&k->route) + i] = float_of(word);
}

/* Gives a received row ids and a source of -1. */
DEV_INLINE void row_disown(const struct kernel_args *k, uint32_t row)
{
	coop_for (i, k->out_ids ? row_slots(&k->route) : 0)
		out_id_store(k, (size_t)row * row_slots(&k->route) + i, -1);
	coop_for (i, k->out_sources ? 2 : 0)
		k->out_sources[2 * (size_t)row + i] = -1;
}

/* Marks the rows that receive nothing: those after each section, and those after the last. */
DEV_INLINE void fill(const struct kernel_args *k, uint32_t nth)
{
	const struct route *r = &k->route;

	ROLLED
	for (uint32_t section = nth; section <= r->sections; section += k->fills) {
		bool spare = section == r->sections;
		uint32_t first = r->starts[section] + (spare ? 0 : section_rows(k, section));
		uint32_t end = spare ? r->rows : MIN(r->starts[section + 1], r->rows);

		ROLLED
		for (size_t at = (size_t)first * row_slots(r) + tid();
		     k->out_ids && at < (size_t)end * row_slots(r); at += COOP_THREADS)
			out_id_store(k, at, -1);
		if (k->flags & FERRY_ZERO_PAD && !spare)
			thread_for (row, first, end)
				row_fill(k, row, section, 0);
	}
}

#endif
