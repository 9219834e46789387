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

/* A combine's new weights for a source's tokens, or NULL if the route has them. */
STEP const float *late_weights(const struct call *k, uint32_t source)
{
	if (!k->shape[SHAPE_WEIGHTS] || source == k->view.rank)
		return k->weights;
	return (const float *)((const struct header *)source_box(k, source) + 1);
}

/* Every call sends one header to each node, even with no tokens. */
STEP bool send_header(struct crew *c, uint32_t node)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	const struct route *r = &k->route;
	struct header *h = (struct header *)node_box(k, node, OUTBOX);
	struct node to = v->node_at[node];
	uint32_t counts = k->fresh ? to.size * r->header_columns.n : 0;
	uint32_t weights = k->shape[SHAPE_WEIGHTS] ? r->tokens * r->topk : 0;
	const float *__restrict__ from = k->weights;
	float *__restrict__ copy = (float *)(h + 1);

	if (!await_room(c, 0))
		return false;
	each_last_lane (field, SHAPE_FIELDS)
		h->shape[field] = shape_field(c, field);
	if (!lane())
		h->tokens = r->tokens;
	for (uint32_t p = lane(); p < weights; p += LANES)
		copy[p] = from[p];
	if (!await_counts(c))
		return false;
	each_lane (p, counts) {
		struct split at = split(p, r->header_columns);
		uint32_t rank = v->nodes > 1 ? v->members[to.first + at.whole] : at.whole;
		uint32_t expert = route_first_expert(r, rank) + at.rest - 1;

		if (!at.rest || expert < route_first_expert(r, rank + 1))
			((uint32_t *)(h + 1))[p] =
				tally_of(k, at.rest ? v->ranks + expert : rank, r->tiles);
	}
	crew_sync();
	if (node == v->node)
		announce(k, v->rank, FLAG_HEADER, c->round + 1);
	else if (!lane())
		post(k, to.link, FLAG_HEADER, c->round + 1, 0,
		     (uint32_t)sizeof(*h) + 4 * (counts + weights));
	return true;
}

STEP bool relay_header(const struct crew *c, uint32_t nth)
{
	const struct view *v = &c->call->view;

	return relay(c, v->served[v->local * v->turns + nth], FLAG_HEADER, c->round + 1);
}

/*
 * Waits for the node's headers, or for `all`, before any is judged: by then this rank has relayed
 * its share, and every other rank can find the same difference. The node's come first, since a late
 * neighbour also holds up the headers that it relays.
 */
STEP bool headers_await(const struct crew *c, bool all)
{
	const struct call *k = c->call;
	bool ok = true;

	each_in (wide, 0, 1U + (all && k->view.nodes > 1)) {
		each_lane (i, wide ? k->view.ranks : k->view.locals) {
			uint32_t source = wide ? i : neighbour_rank(&k->view, i);

			ok = ok && wait_for(c, ready_flag(k, k->view.local, source, FLAG_HEADER),
					    c->round + 1, FAULT_WAIT_HEADER, source);
		}
		if (!crew_all(ok))
			return false;
	}
	return true;
}

/* Compares their shapes with this rank's. Each lane has its own result. */
STEP bool headers_check(const struct crew *c, bool all)
{
	const struct call *k = c->call;
	bool ok = true;

	each_last_lane (i, all ? k->view.ranks : k->view.locals) {
		uint32_t source = all ? i : neighbour_rank(&k->view, i), field;
		const struct header *h = (const struct header *)source_box(k, source);
		uint32_t most = k->route.direct ? k->route.direct : FERRY_MAX_TOKENS;
		uint32_t differ = (uint32_t)(h->tokens > most) << SHAPE_FIELDS;

		UNROLL
		for (field = 0; field < SHAPE_FIELDS; field++)
			differ |= (uint32_t)(h->shape[field] != shape_field(c, field)) << field;
		if (!differ)
			continue;
		field = lowest_bit(differ) % SHAPE_FIELDS;
		ok = fail(&k->view, differ == 1U << SHAPE_FIELDS ? FAULT_GARBLED : FAULT_SHAPE,
			  source, field, h->shape[field], shape_field(c, field));
	}
	return ok;
}

STEP bool agree(const struct crew *c, bool all)
{
	if (!headers_await(c, all) || !crew_all(headers_check(c, all)))
		return false;
	if (all)
		credits_mirror(c->call);
	return true;
}

STEP void section_check(const struct crew *c, uint32_t rows)
{
	if (c->call->route.stride && rows > c->call->route.stride)
		lanes_max(&c->desk->overflow, rows);
}

/* Copies what the headers say of this rank into the route. */
STEP void plan_collect(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	uint32_t ranks = k->view.ranks;

	each_lane (p, ranks * r->columns.n) {
		uint32_t source = split(p, r->columns).whole, column = p - source * r->columns.n;
		const struct header *h = (const struct header *)source_box(k, source);
		uint32_t n = ((const uint32_t *)(h + 1))[k->view.local * r->header_columns.n + column];
		uint32_t tokens = h->tokens;

		r->counts[p] = n;
		if (column) {
			if (r->out_source_rows)
				r->out_source_rows[(column - 1) * ranks + source] = (int32_t)n;
			continue;
		}
		r->source_tokens[source] = tokens;
		lanes_max(&c->desk->most_tokens, tokens);
		section_check(c, r->per_expert ? 0 : n);
		if (r->out_rank_tokens)
			r->out_rank_tokens[source] = (int32_t)n;
		if (k->host_counts)
			k->host_counts[1 + source] = (int32_t)n;
	}
}

/* Sums each column over the sources. A sum saturates, and so cannot pass for one that fits. */
STEP void plan_sum(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	const uint32_t *__restrict__ counts = r->counts;
	uint32_t *__restrict__ before = r->before;
	uint32_t ranks = k->view.ranks, columns = r->columns.n;

	each_lane (column, columns) {
		uint64_t sum = 0;

		before[column] = 0;
		ROLLED
		for (uint32_t first = 0; first < ranks; first += TALLIES_IN_FLIGHT) {
			uint32_t n[TALLIES_IN_FLIGHT], at = first * columns + column;

			UNROLL
			for (uint32_t u = 0; u < TALLIES_IN_FLIGHT; u++)
				n[u] = first + u < ranks ? counts[at + u * columns] : 0;
			UNROLL
			for (uint32_t u = 0; u < TALLIES_IN_FLIGHT && first + u < ranks; u++) {
				sum = MIN(sum + n[u], UINT32_MAX);
				before[at + (u + 1) * columns] = (uint32_t)sum;
			}
		}
		section_check(c, column && r->per_expert ? (uint32_t)sum : 0);
		if (column && r->out_expert_rows)
			r->out_expert_rows[column - 1] = (int32_t)sum;
		if (column && k->host_counts)
			k->host_counts[ranks + column] = (int32_t)sum;
	}
}

STEP uint32_t section_rows(const struct call *k, uint32_t section)
{
	const struct route *r = &k->route;

	return r->per_expert ? r->before[k->view.ranks * r->columns.n + 1 + section]
			     : r->counts[(size_t)section * r->columns.n];
}

STEP uint64_t section_room(const struct call *k, uint32_t section)
{
	uint32_t rows = section_rows(k, section), align = k->route.align;
	uint32_t over = align > 1 ? rows % align : 0;

	return (uint64_t)rows + (over ? align - over : 0);
}

STEP void section_start(const struct route *r, uint32_t section, uint64_t row)
{
	r->starts[section] = (uint32_t)row;
	if (r->out_starts)
		r->out_starts[section] = (int32_t)row;
}

/* Lays packed sections end to end, a run of them to a lane. Returns the rows, after a barrier. */
STEP uint64_t plan_pack(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	uint32_t run = DIV_UP(r->sections, LANES);
	uint32_t first = MIN(lane() * run, r->sections), end = MIN(first + run, r->sections);
	uint64_t row = 0;

	crew_sync();
	each_in (i, first, end)
		row += section_room(k, i);
	c->desk->partial[lane()] = row;
	crew_sync();
	row = 0;
	for (uint32_t i = 0; i < MIN(lane(), r->sections); i++)
		row += c->desk->partial[i];
	each_in (i, first, end) {
		section_start(r, i, row);
		row += section_room(k, i);
	}
	if (lane() == LANES - 1)
		section_start(r, r->sections, c->desk->value = row);
	crew_sync();
	return c->desk->value;
}

/* Makes the route from what was collected, and returns its head. */
STEP struct route_head plan_make(const struct crew *c)
{
	const struct route *r = &c->call->route;
	struct route_head head = {r->key, shape_field(c, SHAPE_ROUTE), 0, 0, 0, 0};

	plan_sum(c);
	if (r->stride) {
		each_last_lane (i, r->sections + 1)
			section_start(r, i, (uint64_t)i * r->stride);
		crew_sync();
	}
	head.rows = r->stride ? (uint64_t)r->sections * r->stride : plan_pack(c);
	head.most_tokens = c->desk->most_tokens;
	head.overflow = c->desk->overflow;
	return head;
}

/* Reads all headers, and lets the pulls begin if what they will bring fits. */
STEP bool plan(const struct crew *c)
{
	const struct call *k = c->call;
	const struct route *r = &k->route;
	struct route_head head = {0, 0, 0, 0, 0, 0};
	uint64_t fit = k->moves ? r->rows : INT32_MAX;
	bool ok;

	if (!lane())
		c->desk->most_tokens = c->desk->overflow = 0;
	if (!headers_await(c, true))
		return false;
	ok = headers_check(c, true);
	if (k->fresh)
		plan_collect(c);
	else if (k->moves)
		head = *r->head;
	if (!crew_all(ok))
		return false;
	if (k->fresh)
		head = plan_make(c);
	if (k->fresh && !lane())
		*r->head = head;
	if (k->host_counts && !lane())
		k->host_counts[0] = (int32_t)head.rows;
	if (head.rows > fit)
		return fail(&k->view, FAULT_ROWS, 0, 0, (int64_t)head.rows, (int64_t)fit);
	if (head.overflow)
		return fail(&k->view, FAULT_STRIDE, 0, 0, (int64_t)head.overflow, r->stride);
	if (!lane()) {
		if (k->moves && head.filled != r->rows + 1)
			r->head->filled = r->rows + 1;
		/* Never cleared: a crew may still be looking when another ends the call. */
		counter_set(&channel_of(k)->planned,
			    (c->round + 1) * PLANNED_STEP + (k->moves ? head.most_tokens : 0));
	}
	credits_mirror(k);
	return true;
}

STEP bool await_plan(struct crew *c)
{
	if (c->planned)
		return true;
	if (!lane())
		c->desk->planned = wait_for(c, &channel_of(c->call)->planned,
					    (c->round + 1) * PLANNED_STEP, FAULT_WAIT_SELF, 0);
	crew_sync();
	c->planned = c->desk->planned != 0;
	c->chunks = chunks_of(c->call, (uint32_t)(c->desk->planned % PLANNED_STEP));
	return c->planned;
}

#endif
