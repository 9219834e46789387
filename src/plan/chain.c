/* SPDX-License-Identifier: MIT */
#include "plan/chain.h"
#include "plan/chunking.h"
#include "plan/items.h"

static bool fits_buffers(const struct kernel_args *args)
{
	return chunking_fits_buffers(&args->chunk, args->call.shape[SHAPE_MAX_TOKENS]);
}

static bool fits_own_route(const struct route *route)
{
	return route->tokens * route->own_topk <= SHORT_SLOTS &&
	       DIV_UP(route->tokens, route->group_tokens.n) * route->bins <= SHORT_BINS &&
	       route->plan_words <= SHORT_PLAN_WORDS;
}

static bool is_short(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;

	if (!args->row.payload_bytes || (!comm->regular && !comm->view) ||
	    comm->ranks > SHORT_RANKS || !fits_buffers(args) || route->tokens > SHORT_TOKENS)
		return false;
	if (kind_of(args) == CALL_COMBINE)
		return route->dense_tokens;
	return !args->call.new_route || fits_own_route(route);
}

static bool is_lone(const struct kernel_args *args)
{
	const bool has_kept_route = kind_of(args) != CALL_COMBINE && !args->call.new_route;

	return comm_of(args)->ranks == 1 && args->call.halves == HALF_BOTH && !has_kept_route &&
	       !needs_full_build(args);
}

enum chain chain_choose(const struct kernel_args *args)
{
	if (!is_short(args))
		return CHAIN_LONG;
	return is_lone(args) ? CHAIN_LONE : CHAIN_SHORT;
}

/* A paused call has sent its header before it had any outputs. */
static bool can_offer(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);

	return comm->nodes == 1 && args->call.halves == HALF_BOTH &&
	       (args->call.registered || comm->ranks == 1) &&
	       !(args->call.flags & FERRY_TILED_SCALES);
}

/* The launch that lends the rows must see them returned, so it must have all the steps. */
static bool can_lend(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	const bool has_all_steps =
		args->call.halves == HALF_BOTH || comm->nodes == 1 || fits_buffers(args);

	return args->call.registered && comm->local_ranks > 1 && has_all_steps &&
	       !args->chunk.forwards && !(args->call.flags & FERRY_GRADS) &&
	       args->route.topk * sizeof(struct loan) <= args->row.bytes;
}

bool chain_is_in_place(const struct kernel_args *args, struct in_place_bytes least)
{
	const bool combines = kind_of(args) == CALL_COMBINE;
	const uint64_t bytes = (uint64_t)args->route.tokens * args->row.payload_bytes;

	if (bytes < (combines ? least.loan : least.offer) || !args->call.aligned ||
	    comm_of(args)->local_ranks > IN_PLACE_RANKS || comm_of(args)->view)
		return false;
	return combines ? can_lend(args) : can_offer(args);
}

bool chain_is_stamped(const struct kernel_args *args, bool in_place)
{
	if (!args->chunk.tagged_tokens || args->route.tokens > args->chunk.tagged_tokens ||
	    args->call.halves != HALF_BOTH || needs_full_build(args))
		return false;
	if (kind_of(args) == CALL_COMBINE)
		return !args->combine.biases;
	/* A box has only the slots that a rank's ids have, and so not the weights of the rest. */
	if (args->call.flags & FERRY_ALL_WEIGHTS && args->route.own_topk < args->route.topk)
		return false;
	return args->call.new_route && (!in_place || can_offer_sections(args));
}
