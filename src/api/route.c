/* SPDX-License-Identifier: MIT */
/* A route's description: what is valid, and where things lie in its two parts. */
#include "api/group.h"
#include "api/sized.h"
#include "util/error.h"

int route_check_shape(uint32_t tokens, uint32_t experts, uint32_t topk)
{
	if (tokens > FERRY_MAX_TOKENS)
		return error_set(EINVAL, "%u tokens: the limit is %d", tokens, FERRY_MAX_TOKENS);
	if (!experts || experts > FERRY_MAX_EXPERTS)
		return error_set(EINVAL, "experts is %u: the limits are 1 and %d", experts,
				 FERRY_MAX_EXPERTS);
	if (!topk || topk > FERRY_MAX_TOPK)
		return error_set(EINVAL, "topk is %u: the limits are 1 and %d", topk,
				 FERRY_MAX_TOPK);
	return 0;
}

int route_check_width(const char *name, uint32_t bytes)
{
	return bytes && bytes != 4 && bytes != 8
		       ? error_set(EINVAL, "%s is %u: expected 4 or 8", name, bytes)
		       : 0;
}

static int route_check_flags(const struct ferry_route *d)
{
	if (d->flags & ~(FERRY_DROP | FERRY_SORT_SLOTS))
		return error_set(EINVAL,
				 "a route's flags are %#x, which is no enum ferry_route_flag",
				 d->flags);
	if (d->flags & FERRY_DROP && (!d->max_tokens || d->stride))
		return error_set(EINVAL, "FERRY_DROP needs max_tokens, and no stride");
	if (d->flags & FERRY_SORT_SLOTS && d->layout != FERRY_PER_RANK)
		return error_set(EINVAL, "FERRY_SORT_SLOTS needs FERRY_PER_RANK");
	return route_check_width("extent_bytes", d->extent_bytes);
}

static int route_check(const struct ferry_route *d, uint32_t ranks)
{
	if (d->max_tokens && d->tokens > d->max_tokens)
		return error_set(EINVAL, "tokens is %u, but max_tokens is %u", d->tokens,
				 d->max_tokens);
	if (d->own_topk > d->topk)
		return error_set(EINVAL, "own_topk is %u, but topk is %u", d->own_topk, d->topk);
	if (route_check_width("id_bytes", d->id_bytes) || route_check_flags(d))
		return -EINVAL;
	if (d->flags & FERRY_DROP && (uint64_t)ranks * d->max_tokens > INT32_MAX)
		return error_set(EINVAL, "with FERRY_DROP, the limit of ranks * max_tokens is %d",
				 INT32_MAX);
	if (d->layout > FERRY_PER_EXPERT)
		return error_set(EINVAL,
				 "layout is %u: expected FERRY_PER_RANK or FERRY_PER_EXPERT",
				 d->layout);
	if (d->stride && d->align > 1)
		return error_set(EINVAL,
				 "align and stride are both set: sections are packed or not");
	if (MAX(d->rows, MAX(d->align, d->stride)) > INT32_MAX)
		return error_set(EINVAL, "the limit of rows, align and stride is %d", INT32_MAX);
	return route_check_shape(MAX(d->tokens, d->max_tokens), d->experts, d->topk);
}

static void route_derive(const struct ferry_group *g, const struct ferry_route *d, struct route *r)
{
	uint32_t ranks = g->view.ranks, key = g->key;

	*r = (struct route){
		.tokens = d->tokens,
		.experts = d->experts,
		.topk = d->topk,
		.own_topk = d->own_topk ? d->own_topk : d->topk,
		.id_bytes = d->id_bytes ? d->id_bytes : 8,
		.per_expert = d->layout == FERRY_PER_EXPERT,
		.align = MAX(d->align, 1),
		.stride = d->stride,
		.rows = d->rows,
		.share = d->experts / ranks,
		.extra = d->experts % ranks,
		.span = divisor_of(route_span(d->topk)),
		.by_topk = divisor_of(d->topk),
		.by_share = {divisor_of(d->experts / ranks), divisor_of(d->experts / ranks + 1)},
		.header_columns = divisor_of(1 + DIV_UP(d->experts, ranks)),
		.expert_mask =
			ranks + d->experts <= MARKS ? SEAT_NONE : MARKS - FERRY_MAX_RANKS - 1,
		.out_rank_tokens = d->rank_tokens,
		.out_expert_rows = d->expert_rows,
		.out_source_rows = d->source_rows,
		.out_starts = d->starts,
		.out_firsts = d->section_firsts,
		.out_sizes = d->section_sizes,
		.out_needed = d->rows_needed,
		.flags = d->flags,
		.extent_bytes = d->extent_bytes ? d->extent_bytes : 4,
	};
	r->first_expert = route_first_expert(r, g->view.rank);
	r->local_experts = route_first_expert(r, g->view.rank + 1) - r->first_expert;
	r->sections = r->per_expert ? r->local_experts : ranks;
	r->entries = (uint32_t)MIN(route_limit(r),
				   d->max_tokens ? (uint64_t)ranks * d->max_tokens : r->rows);
	r->direct = r->entries == (uint64_t)ranks * d->max_tokens ? d->max_tokens : 0;
	r->columns = divisor_of(1 + r->local_experts);
	r->tile_tokens = r->span;
	while (r->tile_tokens.n * MAX_TILES < r->tokens)
		r->tile_tokens = divisor_of(2 * r->tile_tokens.n);
	r->tiles = DIV_UP(r->tokens, r->tile_tokens.n);
	key = hash_add(hash_add(hash_add(key, r->tokens), r->experts), r->topk);
	r->key = hash_add(hash_add(hash_add(key, r->per_expert | r->flags << 1), r->align),
			  r->stride);
}

/* The address of the next `bytes` of a part. Integers, since ferry_route_bytes() has no part. */
static void *part_take(void *part, uint64_t *end, uint64_t bytes)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return (void *)((uintptr_t)part + carve(end, bytes));
}

/* No size falls as tokens or rows rise, so parts that were sized for more will do. */
static void route_place(const struct dev_comm *v, const struct ferry_route *d, struct route *r,
			uint64_t *send, uint64_t *recv)
{
	uint64_t spans = DIV_UP(r->tokens, r->span.n), ranks = v->ranks, columns = r->columns.n;

	*send = *recv = 0;
	r->head = part_take(d->send_part, send, sizeof(*r->head));
	r->source_tokens = part_take(d->send_part, send, 4 * ranks);
	r->counts = part_take(d->send_part, send, 4 * ranks * columns);
	r->before = part_take(d->send_part, send, 4 * (ranks + 1) * columns);
	r->starts = part_take(d->send_part, send, 4 * ((uint64_t)r->sections + 1));
	r->tally = part_take(d->send_part, send, 4 * MIN(spans, MAX_TILES) * (ranks + r->experts));
	r->masks = part_take(d->send_part, send, 4 * spans * v->nodes);
	r->picks = part_take(d->send_part, send, sizeof(struct pick) * r->tokens * r->topk);
	r->entry_tokens = part_take(d->recv_part, recv, sizeof(uint32_t) * r->entries);
	r->cells = part_take(d->recv_part, recv, sizeof(struct cell) * r->entries * r->topk);
	if (r->flags & FERRY_SORT_SLOTS)
		r->columns_of = part_take(d->recv_part, recv, (uint64_t)r->rows * r->topk);
}

static int route_read(const struct ferry_group *g, const struct ferry_route *from,
		      struct ferry_route *d, struct route *r, uint64_t bytes[2])
{
	int err = group_check(g);

	if (!err)
		err = sized_copy_from(d, sizeof(*d), from, offsetof(struct ferry_route, own_topk),
				      "ferry_route");
	if (!err)
		err = route_check(d, g->view.ranks);
	if (!err) {
		route_derive(g, d, r);
		route_place(&g->view, d, r, &bytes[0], &bytes[1]);
	}
	return err;
}

int ferry_route_bytes(struct ferry_group *group, const struct ferry_route *route,
		      size_t *send_bytes, size_t *recv_bytes)
{
	struct ferry_route d;
	struct route r;
	uint64_t bytes[2];
	int err = route_read(group, route, &d, &r, bytes);

	if (!err && send_bytes)
		*send_bytes = bytes[0];
	if (!err && recv_bytes)
		*recv_bytes = bytes[1];
	return err;
}

int route_describe(const struct ferry_group *g, const struct ferry_route *from,
		   struct kernel_args *call)
{
	const struct route *r = &call->route;
	struct ferry_route d;
	uint64_t bytes[2];
	int err = route_read(g, from, &d, &call->route, bytes);

	if (err)
		return err;
	call->view = g->view;
	call->shape[SHAPE_MAX_TOKENS] = d.max_tokens;
	call->shape[SHAPE_EXPERTS] = d.experts;
	call->shape[SHAPE_TOPK] = d.topk;
	/* Groups number their calls alike, and each takes the others' routes. */
	call->shape[SHAPE_ROUTE] = (uint32_t)g->homes->birth;
	if ((uint64_t)r->sections * r->stride > (call->moves ? r->rows : INT32_MAX))
		return error_set(EINVAL, "rows is %u, too few for %u sections at a stride of %u",
				 r->rows, r->sections, r->stride);
	return 0;
}

/* A CPU rank's host can read the ids and the route, and so can refuse what a GPU must fail on. */
int route_check_contents(const struct ferry_group *g, const struct kernel_args *call)
{
	const struct route *r = &call->route;

	if (g->device->id != FERRY_DEVICE_CPU)
		return 0;
	for (uint32_t token = 0; call->fresh && token < r->tokens; token++) {
		for (uint32_t slot = 0; slot < r->own_topk; slot++) {
			int64_t id = route_id(r, call->ids, token, slot);

			if (id < -1 || id >= r->experts)
				return fault_bad_id(token, id, r->experts);
		}
	}
	return route_fault(call) ? fault_bad_route(route_fault(call)) : 0;
}
