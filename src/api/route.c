/* SPDX-License-Identifier: MIT */
/* A route's description, and the arguments of the calls that only make or count one. */
#include "api/args.h"
#include "api/sized.h"
#include "health/describe.h"
#include "util/error.h"

static int route_check_flags(const struct ferry_route *d, uint32_t ranks)
{
	if (d->flags & ~(FERRY_DROP | FERRY_SORT_SLOTS))
		return error_set(EINVAL,
				 "a route's flags are %#x, which is no enum ferry_route_flag",
				 d->flags);
	if (d->flags & FERRY_DROP && (!d->max_tokens || d->stride))
		return error_set(EINVAL, "FERRY_DROP needs max_tokens, and no stride");
	if (d->flags & FERRY_DROP && (uint64_t)ranks * d->max_tokens > INT32_MAX)
		return error_set(EINVAL, "with FERRY_DROP, the limit of ranks * max_tokens is %d",
				 INT32_MAX);
	if (d->flags & FERRY_SORT_SLOTS && d->layout != FERRY_PER_RANK)
		return error_set(EINVAL, "FERRY_SORT_SLOTS needs FERRY_PER_RANK");
	return 0;
}

static int route_check(const struct ferry_route *d, uint32_t ranks)
{
	if (d->max_tokens && d->tokens > d->max_tokens)
		return error_set(EINVAL, "tokens is %u, but max_tokens is %u", d->tokens,
				 d->max_tokens);
	if (d->own_topk > d->topk)
		return error_set(EINVAL, "own_topk is %u, but topk is %u", d->own_topk, d->topk);
	if (width_check("id_bytes", d->id_bytes) || route_check_flags(d, ranks) ||
	    width_check("extent_bytes", d->extent_bytes))
		return -EINVAL;
	if (d->layout > FERRY_PER_EXPERT)
		return error_set(EINVAL,
				 "layout is %u: expected FERRY_PER_RANK or FERRY_PER_EXPERT",
				 d->layout);
	if (d->stride && d->align > 1)
		return error_set(EINVAL,
				 "align and stride are both set: sections are packed or not");
	if (d->rows > INT32_MAX || d->align > INT32_MAX || d->stride > INT32_MAX)
		return error_set(EINVAL, "the limit of rows, align and stride is %d", INT32_MAX);
	if (d->expert_align > INT32_MAX)
		return error_set(EINVAL, "the limit of expert_align is %d", INT32_MAX);
	if (d->rank_period && ranks % d->rank_period)
		return error_set(EINVAL, "rank_period is %u, which does not divide %u ranks",
				 d->rank_period, ranks);
	return route_check_limits(MAX(d->tokens, d->max_tokens), d->experts, d->topk);
}

static int route_copy(const struct comm *comm, const struct ferry_route *from,
		      struct ferry_route *to)
{
	int err = sized_copy(to, from, SIZED_ROUTE);

	return err ? err : route_check(to, comm->map.ranks);
}

int route_sizes(const struct comm *comm, const struct ferry_route *from, struct route_sizes *sizes)
{
	struct ferry_route d;
	struct route route;
	int err = route_copy(comm, from, &d);

	if (!err)
		*sizes = route_layout(&comm->map, comm->placement.route_key, &d, &route);
	return err;
}

int route_read(const struct comm *comm, const struct ferry_route *from, struct kernel_args *args)
{
	const struct route *r = &args->route;
	uint32_t *shape = args->call.shape;
	struct ferry_route d;
	int err = route_copy(comm, from, &d);

	if (err)
		return err;
	route_layout(&comm->map, comm->placement.route_key, &d, &args->route);
	shape[SHAPE_MAX_TOKENS] = d.max_tokens;
	shape[SHAPE_EXPERTS] = d.experts;
	shape[SHAPE_TOPK] = d.topk;
	/* Groups number their calls alike, and each takes the others' routes. */
	shape[SHAPE_ROUTE] = (uint32_t)comm->id;
	if ((uint64_t)r->sections * r->stride > (args->call.moves ? r->rows : INT32_MAX))
		return error_set(EINVAL, "rows is %u, too few for %u sections at a stride of %u",
				 r->rows, r->sections, r->stride);
	return 0;
}

static int ids_check(const struct route *route, const void *ids)
{
	for (uint32_t token = 0; token < route->tokens; token++) {
		for (uint32_t slot = 0; slot < route->own_topk; slot++) {
			int64_t id = route_id(route, ids, token, slot);

			if (id < -1 || id >= route->experts)
				return bad_id_describe(token, id, route->experts);
		}
	}
	return 0;
}

int route_check_contents(const struct kernel_args *args)
{
	if (args->call.new_route)
		return ids_check(&args->route, args->dispatch.ids);
	if (route_fault(args) != FAULT_NONE)
		return bad_route_describe(route_fault(args));
	return 0;
}

static int ids_pointer_check(const struct comm *comm, const struct route *route, const void *ids)
{
	return pointers_check(comm, &(struct pointer){"ids", ids, route->id_bytes, route->tokens},
			      1);
}

int route_args(const struct comm *comm, const struct ferry_route *route, const void *ids,
	       struct kernel_args *args)
{
	int err;

	args_begin(comm, CALL_ROUTE, args);
	args->call.new_route = true;
	args->dispatch.ids = ids;
	err = route_read(comm, route, args);
	if (!err)
		err = ids_pointer_check(comm, &args->route, ids);
	if (!err)
		err = args_end(comm, (struct chunk_request){0}, args);
	return err;
}

int tally_args(const struct comm *comm, const struct ferry_route *route, struct tally_args tally,
	       struct kernel_args *args)
{
	int err;

	args_begin(comm, CALL_TALLY, args);
	args->tally = tally;
	err = route_read(comm, route, args);
	if (!err)
		err = ids_pointer_check(comm, &args->route, tally.ids);
	if (err)
		return err;
	const struct pointer pointers[] = {
		{"counts", tally.counts, 4, true},
		{"in_rank", tally.in_rank, 1, args->route.tokens},
	};

	local_schedule(comm, args->route.tokens / args->route.group_tokens.n + 1, args);
	return pointers_check(comm, pointers, ARRAY_LENGTH(pointers));
}
