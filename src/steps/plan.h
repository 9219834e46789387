/* SPDX-License-Identifier: MIT */
/* Headers, and the receiver's side of a route: where each source's rows go. */
#ifndef FERRY_STEPS_PLAN_H
#define FERRY_STEPS_PLAN_H

#include "steps/count.h"
#include "steps/stream.h"

STEP uint32_t shape_field(const struct crew *c, uint32_t field)
{
	const struct call *k = c->call;

	if (field != SHAPE_ROUTE)
		return k->shape[field];
	if (k->fresh)
		return (uint32_t)(c->round * CHANNELS + k->channel);
	return k->moves ? k->route.head->id : 0;
}

/* Every call sends one header to each node, even with no tokens. */
STEP bool send_header(struct crew *c, uint32_t node)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	const struct route *r = &k->route;
	struct header *h = (struct header *)node_box(k, node, OUTBOX);
	struct node to = v->node_at[node];
	uint32_t columns = header_columns(r), n = k->fresh ? to.size * columns : 0;

	if (!await_room(c, 0) || !await_counts(c))
		return false;
	each_lane (field, SHAPE_FIELDS)
		h->shape[field] = shape_field(c, field);
	if (!lane())
		h->tokens = r->tokens;
	each_lane (p, n) {
		uint32_t rank = v->members[to.first + p / columns], column = p % columns;
		uint32_t expert = route_first_expert(r, rank) + column - 1;

		if (!column || expert < route_first_expert(r, rank + 1))
			((uint32_t *)(h + 1))[p] =
				tally_of(k, column ? v->ranks + expert : rank, r->tiles);
	}
	crew_sync();
	if (node == v->node)
		announce(k, v->rank, FLAG_HEADER, c->round + 1);
	else if (!lane())
		post(k, to.link, FLAG_HEADER, c->round + 1, 0, (uint32_t)sizeof(*h) + 4 * n);
	return true;
}

STEP bool relay_header(const struct crew *c, uint32_t nth)
{
	const struct view *v = &c->call->view;

	return relay(c, v->served[v->local * v->turns + nth], FLAG_HEADER, c->round + 1);
}

/*
 * Checks the headers of n ranks. It waits for all before it fails on any: by then
 * this rank has relayed its share, and every other rank can find the same difference.
 */
STEP bool agree(const struct crew *c, const uint16_t *sources, uint32_t n)
{
	const struct call *k = c->call;
	bool ok = true;

	/* The node's come first, since a late neighbour also holds up the headers that it relays.
	 */
	each_in (all, 0, 1 + (n > k->view.locals)) {
		const uint16_t *from = all ? sources : k->view.neighbours;

		each_lane (i, all ? n : k->view.locals)
			ok = ok && wait_for(c, ready_flag(k, k->view.local, from[i], FLAG_HEADER),
					    c->round + 1, FAULT_WAIT_HEADER, from[i]);
		if (!crew_all(ok))
			return false;
	}
	each_lane (i, n) {
		const struct header *h = (const struct header *)source_box(k, sources[i]);
		uint32_t differ = (uint32_t)(h->tokens > FERRY_MAX_TOKENS) << SHAPE_FIELDS, field;

		UNROLL
		for (field = 0; field < SHAPE_FIELDS; field++)
			differ |= (uint32_t)(h->shape[field] != shape_field(c, field)) << field;
		if (!differ)
			continue;
		field = lowest_bit(differ) % SHAPE_FIELDS;
		ok = fail(&k->view, differ == 1U << SHAPE_FIELDS ? FAULT_GARBLED : FAULT_SHAPE,
			  sources[i], field, h->shape[field], shape_field(c, field));
	}
	return crew_all(ok);
}

/* Copies what the headers say of this rank into the route. */
STEP void plan_collect(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	uint32_t ranks = k->view.ranks, columns = 1 + r->local_experts;

	each_lane (p, ranks * columns) {
		uint32_t source = p / columns, column = p % columns;
		const struct header *h = (const struct header *)source_box(k, source);
		uint32_t n =
			((const uint32_t *)(h + 1))[k->view.local * header_columns(r) + column];

		r->counts[p] = n;
		if (column) {
			if (r->out_source_rows)
				r->out_source_rows[(column - 1) * ranks + source] = (int32_t)n;
			continue;
		}
		r->source_tokens[source] = h->tokens;
		lanes_max(&c->desk->most_tokens, h->tokens);
		if (r->out_rank_tokens)
			r->out_rank_tokens[source] = (int32_t)n;
		if (k->host_counts)
			k->host_counts[1 + source] = (int32_t)n;
	}
}

/* Sums each column over the sources. A sum saturates, and so cannot pass for one that fits. */
STEP void plan_sum(const struct call *k)
{
	const struct route *r = &k->route;
	const uint32_t *__restrict__ counts = r->counts;
	uint32_t *__restrict__ before = r->before;
	uint32_t ranks = k->view.ranks, columns = 1 + r->local_experts;

	each_lane (column, columns) {
		uint64_t sum = 0;

		before[column] = 0;
		for (uint32_t at = column; at < ranks * columns; at += columns) {
			sum += counts[at];
			before[at + columns] = (uint32_t)MIN(sum, UINT32_MAX);
		}
		if (column && r->out_expert_rows)
			r->out_expert_rows[column - 1] = (int32_t)sum;
		if (column && k->host_counts)
			k->host_counts[ranks + column] = (int32_t)sum;
	}
}

STEP uint32_t section_rows(const struct call *k, uint32_t section)
{
	const struct route *r = &k->route;
	uint32_t columns = 1 + r->local_experts;

	return r->per_expert ? r->before[k->view.ranks * columns + 1 + section]
			     : r->counts[(size_t)section * columns];
}

STEP uint64_t section_room(const struct call *k, uint32_t section)
{
	const struct route *r = &k->route;
	uint32_t rows = section_rows(k, section), over = rows % r->align;

	return r->stride ? r->stride : (uint64_t)rows + (over ? r->align - over : 0);
}

/* Lays the sections end to end. Each lane takes a run of them. */
STEP void plan_place(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	uint32_t run = DIV_UP(r->sections, LANES);
	uint32_t first = MIN(lane() * run, r->sections), end = MIN(first + run, r->sections);
	uint64_t row = 0;

	each_in (i, first, end) {
		row += section_room(k, i);
		lanes_max(&c->desk->largest_section, section_rows(k, i));
	}
	c->desk->partial[lane()] = row;
	crew_sync();
	row = (uint64_t)first * r->stride;
	each_in (i, 0, r->stride ? 0 : MIN(lane(), r->sections))
		row += c->desk->partial[i];
	each_in (i, first, end + (lane() == LANES - 1)) {
		r->starts[i] = (uint32_t)row;
		if (r->out_starts)
			r->out_starts[i] = (int32_t)row;
		if (i < end)
			row += section_room(k, i);
	}
	if (lane() == LANES - 1)
		c->desk->value = row;
}

/* Makes the route from the headers, and returns its head. */
STEP struct route_head plan_make(const struct crew *c)
{
	const struct call *k = c->call;
	struct desk *d = c->desk;
	struct route_head head;

	if (!lane())
		d->most_tokens = d->largest_section = 0;
	crew_sync();
	plan_collect(c);
	crew_sync();
	plan_sum(k);
	crew_sync();
	plan_place(c);
	crew_sync();
	head.key = k->route.key;
	head.id = shape_field(c, SHAPE_ROUTE);
	head.most_tokens = d->most_tokens;
	head.filled = 0;
	head.rows = d->value;
	head.largest_section = d->largest_section;
	if (!lane()) {
		*k->route.head = head;
		if (k->host_counts)
			k->host_counts[0] = (int32_t)head.rows;
	}
	return head;
}

/* Reads all headers, and lets the pulls begin if what they will bring fits. */
STEP bool plan(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct route_head head = {0, 0, 0, 0, 0, 0};
	uint64_t fit = k->moves ? r->rows : INT32_MAX;

	if (!agree(c, k->view.members, k->view.ranks))
		return false;
	if (k->fresh)
		head = plan_make(c);
	else if (k->moves)
		head = *r->head;
	if (head.rows > fit)
		return fail(&k->view, FAULT_ROWS, 0, 0, (int64_t)head.rows, (int64_t)fit);
	if (r->stride && head.largest_section > r->stride)
		return fail(&k->view, FAULT_STRIDE, 0, 0, (int64_t)head.largest_section, r->stride);
	crew_sync();
	if (!lane()) {
		if (k->moves && head.filled != r->rows + 1)
			r->head->filled = r->rows + 1;
		/* Never cleared: a crew may still be looking when another ends the call. */
		counter_set(&c->channel->planned,
			    (c->round + 1) * PLANNED_STEP + (k->moves ? head.most_tokens : 0));
	}
	return true;
}

STEP bool await_plan(struct crew *c)
{
	if (c->planned)
		return true;
	if (!lane())
		c->desk->value = wait_for(c, &c->channel->planned, (c->round + 1) * PLANNED_STEP,
					  FAULT_WAIT_SELF, 0);
	crew_sync();
	c->planned = c->desk->value != 0;
	c->chunks = DIV_UP((uint32_t)(c->desk->value % PLANNED_STEP), c->call->chunk_tokens);
	crew_sync();
	return c->planned;
}

#endif
