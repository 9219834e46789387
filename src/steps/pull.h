/* SPDX-License-Identifier: MIT */
/* Pull: copies this rank's rows out of the node's boxes, straight into the caller's arrays. */
#ifndef FERRY_STEPS_PULL_H
#define FERRY_STEPS_PULL_H

#include "steps/pack.h"
#include "steps/plan.h"

STEP char *out_scales_of(const struct call *k, uint32_t row)
{
	const struct array *out = &k->out;

	if (!out->scale_section_step)
		return out->scales + row * out->scale_row_step;
	return out->scales + row / k->route.stride * out->scale_section_step +
	       row % k->route.stride * out->scale_row_step;
}

STEP void out_id_store(const struct call *k, size_t at, int32_t id)
{
	if (k->route.id_bytes == 4)
		((int32_t *)k->out_ids)[at] = id;
	else
		((int64_t *)k->out_ids)[at] = id;
}

/* Ids, weights or gradients in each received row. */
STEP uint32_t row_slots(const struct route *r)
{
	return r->per_expert ? 1 : r->topk;
}

/* Turns the seats of this rank's slots into rows, and notes which tokens have any. */
STEP bool pull_seats(const struct crew *c, uint32_t source, uint32_t n)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct desk *d = c->desk;
	const uint32_t *counts = r->counts + (size_t)source * (1 + r->local_experts);
	const uint32_t *before = r->before + (size_t)source * (1 + r->local_experts);
	bool ok = true;

	each_lane (p, n * r->topk) {
		uint32_t i = p / r->topk, expert, in_rank, in_expert, entry, row;
		uint32_t rank_tokens, expert_rows;
		char *from = d->rows.batch.one[i];
		uint64_t seat = from ? row_seats(k, from)[p % r->topk] : (uint64_t)SEAT_NONE;

		d->rows.cell[p].row = -1;
		d->rows.cell[p].weight = from ? row_weights(k, from)[p % r->topk] : 0;
		expert = (uint32_t)(seat & SEAT_NONE) - r->first_expert;
		if (expert >= r->local_experts)
			continue;
		in_rank = (uint32_t)(seat >> SEAT_RANK_SHIFT) % FERRY_MAX_TOKENS;
		in_expert = (uint32_t)(seat >> SEAT_EXPERT_SHIFT);
		entry = before[0] + in_rank;
		row = r->per_expert ? r->starts[expert] + before[1 + expert] + in_expert
				    : r->starts[source] + in_rank;
		rank_tokens = counts[0];
		expert_rows = counts[1 + expert];
		if (in_rank >= rank_tokens || in_expert >= expert_rows || entry >= r->entries) {
			ok = fail(&k->view, FAULT_GARBLED, source, 0, 0, 0);
			continue;
		}
		d->rows.cell[p].row = (int32_t)row;
		d->rows.expert[p] = (uint16_t)expert;
		if (!lanes_or(&d->rows.own_slots[i], 1U << p % r->topk)) {
			d->rows.entry[i] = entry;
			d->rows.row[i] = row;
		}
	}
	return crew_all(ok);
}

/* Records the tokens in the route, fills the small outputs, and lists where the rows go. */
STEP void pull_places(const struct crew *c, uint32_t source, struct slice s)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct desk *d = c->desk;
	struct batch *b = &d->rows.batch;

	each_lane (p, s.n * r->topk) {
		uint32_t i = p / r->topk, slot = p % r->topk, row, j;
		struct cell cell = d->rows.cell[p];
		bool mine = cell.row >= 0;
		size_t at;

		if (!d->rows.own_slots[i])
			continue;
		if (!slot)
			r->entry_tokens[d->rows.entry[i]] = s.token + i;
		r->cells[(size_t)d->rows.entry[i] * r->topk + slot] = cell;
		if (k->out_places)
			k->out_places[(size_t)d->rows.entry[i] * r->topk + slot] = cell.row;
		if (r->per_expert && !mine)
			continue;
		row = r->per_expert ? (uint32_t)cell.row : d->rows.row[i];
		at = r->per_expert ? row : (size_t)row * r->topk + slot;
		if (k->out_ids)
			out_id_store(k, at, mine ? d->rows.expert[p] : -1);
		if (k->out_weights)
			k->out_weights[at] = mine ? cell.weight : 0;
		if (!r->per_expert && slot)
			continue;
		if (k->out_sources) {
			k->out_sources[2 * (size_t)row] = (int32_t)source;
			k->out_sources[2 * (size_t)row + 1] = (int32_t)(s.token + i);
		}
		j = i * b->width + lanes_add(&b->count[i], 1);
		b->many[j] = k->out.rows + row * k->out.row_step;
		b->many_scales[j] = out_scales_of(k, row);
	}
}

STEP bool pull(struct crew *c, uint32_t source, uint32_t chunk, uint32_t part)
{
	const struct call *k = c->call;
	struct batch *b = &c->desk->rows.batch;
	struct slice s = slice_of(k, chunk, part, k->recv_parts, k->route.source_tokens[source]);
	char *box = source_box(k, source);
	uint32_t slot = chunk % k->slots;

	if (!s.n)
		return true;
	if (!crew_wait(c, ready_flag(k, k->view.local, source, slot), stamp_of(c, chunk),
		       FAULT_WAIT_ROWS, source))
		return false;
	if (!lane())
		b->width = k->route.topk;
	each_lane (i, s.n) {
		uint32_t mask = *(const uint32_t *)(box + slot_at(k, slot)), at = s.offset + i;
		char *row = box + row_at(k, slot, bit_count(mask & bits_below(at)));

		b->count[i] = 0;
		b->one[i] = mask >> at & 1 ? row : NULL;
		b->one_scales[i] = row + k->scales_at;
		c->desk->rows.own_slots[i] = 0;
	}
	crew_sync();
	if (!pull_seats(c, source, s.n))
		return false;
	pull_places(c, source, s);
	crew_sync();
	scales_move(k, b, s.n, k->scale_bytes, k->out.scale_column_step);
	rows_move(b, s.n, k->payload_bytes, k->aligned);
	return true;
}

STEP void pad_row(const struct call *k, uint32_t row)
{
	rows_clear(k->out.rows + row * k->out.row_step, k->payload_bytes);
	each_lane (i, k->scale_count)
		scale_store(out_scales_of(k, row) + i * k->out.scale_column_step, k->scale_bytes,
			    0);
	each_lane (i, k->out_weights ? row_slots(&k->route) : 0)
		k->out_weights[(size_t)row * row_slots(&k->route) + i] = 0;
}

/* Marks the rows that receive nothing: those after each section, and those after the last. */
STEP void fill(const struct call *k, uint32_t nth)
{
	const struct route *r = &k->route;

	ROLLED
	for (uint32_t section = nth; section <= r->sections; section += k->fills) {
		bool spare = section == r->sections;
		uint32_t first = r->starts[section] + (spare ? 0 : section_rows(k, section));
		uint32_t end = spare ? r->rows : r->starts[section + 1];

		ROLLED
		for (size_t at = (size_t)first * row_slots(r) + lane();
		     k->out_ids && at < (size_t)end * row_slots(r); at += LANES)
			out_id_store(k, at, -1);
		if (k->flags & FERRY_ZERO_PAD && !spare)
			each_in (row, first, end)
				pad_row(k, row);
	}
}

#endif
