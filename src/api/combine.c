/* SPDX-License-Identifier: MIT */
/* A combine's arguments. */
#include "api/args.h"
#include "api/arrays.h"
#include "api/sized.h"
#include "plan/formats.h"
#include "util/error.h"

#define WITHOUT_NODE_SUMS (FERRY_NO_NODE_SUM | FERRY_SUM_AT_HOME)

static int combine_copy(const struct ferry_combine *from, struct ferry_combine *c)
{
	const uint32_t known = FERRY_WEIGHTED | FERRY_GRADS | FERRY_NEW_WEIGHTS | FERRY_SUM_GRADS |
			       FERRY_ROW_WEIGHTS | FERRY_FP8_SUMS | WITHOUT_NODE_SUMS;
	int err = sized_copy(c, from, SIZED_COMBINE);

	if (!err)
		err = flags_check(c->flags, known, "combine");
	if (!err)
		err = summed_rows_check(c->format, c->hidden);
	return err;
}

/* What FERRY_COMBINE adds to a call that has not chosen how its sums travel, and can take it. */
static uint32_t flags_by_setting(const struct comm *comm, const struct route *route,
				 const struct ferry_combine *c)
{
	const uint64_t way = comm->config.settings.number[SET_COMBINE];
	const bool needs_node_sums =
		c->ids || c->flags & FERRY_SUM_GRADS || route->flags & FERRY_DROP;

	if (c->flags & (FERRY_FP8_SUMS | WITHOUT_NODE_SUMS))
		return 0;
	if (way == COMBINE_IN_FP8)
		return FERRY_FP8_SUMS;
	/* Low latency is what has fixed sections. */
	if (way == COMBINE_AS_NCCL && route->stride && !needs_node_sums)
		return FERRY_SUM_AT_HOME | FLAG_AS_NCCL;
	return 0;
}

static int combine_check_flags(const struct route *route, const struct ferry_combine *c)
{
	const bool grads = c->flags & FERRY_GRADS, node_sums = !(c->flags & WITHOUT_NODE_SUMS);
	const bool new_weights = c->flags & FERRY_NEW_WEIGHTS,
		   row_weights = c->flags & FERRY_ROW_WEIGHTS;

	if (!grads && (c->grads || c->out_grads))
		return error_set(EINVAL, "grads or out_grads is given without FERRY_GRADS");
	if (!new_weights && !row_weights && c->weights)
		return error_set(
			EINVAL, "weights are given without FERRY_NEW_WEIGHTS or FERRY_ROW_WEIGHTS");
	if ((new_weights || row_weights) && !(c->flags & FERRY_WEIGHTED))
		return error_set(EINVAL, "%s is given without FERRY_WEIGHTED",
				 new_weights ? "FERRY_NEW_WEIGHTS" : "FERRY_ROW_WEIGHTS");
	if (row_weights && (new_weights || grads))
		return error_set(EINVAL,
				 "FERRY_ROW_WEIGHTS excludes FERRY_NEW_WEIGHTS and FERRY_GRADS");
	if (c->ids && (!new_weights || !node_sums))
		return error_set(EINVAL, "a combine's ids need FERRY_NEW_WEIGHTS and node sums");
	if (c->flags & FERRY_SUM_GRADS && (!grads || route->per_expert || !node_sums))
		return error_set(EINVAL,
				 "FERRY_SUM_GRADS needs FERRY_GRADS, FERRY_PER_RANK and node sums");
	if (c->flags & FERRY_SUM_GRADS && route->flags)
		return error_set(EINVAL, "FERRY_SUM_GRADS needs a route without flags");
	if (!node_sums && route->flags & FERRY_DROP)
		return error_set(EINVAL, "FERRY_DROP needs node sums");
	if (!node_sums && c->flags & FERRY_FP8_SUMS)
		return error_set(EINVAL, "FERRY_FP8_SUMS needs node sums");
	if (!c->ready && (c->ready_rows || c->ready_value))
		return error_set(EINVAL, "ready_rows or ready_value is given without `ready`");
	if (c->ready && !c->ready_value)
		return error_set(EINVAL, "ready_value is 0, which any word has reached");
	if (c->ready && !c->ready_rows && !route->stride)
		return error_set(EINVAL, "ready_rows is 0, but the route has no stride");
	if (c->missing_rows > route->rows)
		return error_set(EINVAL, "missing_rows is %u, but the route's `rows` is %u",
				 c->missing_rows, route->rows);
	return 0;
}

static int combine_check_pointers(const struct comm *comm, const struct route *route,
				  const struct ferry_combine *c)
{
	const bool has_tokens = route->tokens, has_rows = route->rows > c->missing_rows;
	const uint32_t value_bytes = format_value_bytes(c->format);
	const bool grads = c->flags & FERRY_GRADS;
	const bool weights = (has_tokens && c->flags & FERRY_NEW_WEIGHTS) ||
			     (has_rows && c->flags & FERRY_ROW_WEIGHTS);
	const struct pointer pointers[] = {
		{"x", c->x, value_bytes, has_rows},
		{"bias[0]", c->bias[0], value_bytes, false},
		{"bias[1]", c->bias[1], value_bytes, false},
		{"grads", c->grads, 4, has_rows && grads},
		{"weights", c->weights, 4, weights},
		{"ids", c->ids, route->id_bytes, false},
		{"out", c->out, value_bytes, has_tokens},
		{"out_grads", c->out_grads, 4, has_tokens && grads},
		{"ready", c->ready, 4, false},
		{"out_lost", c->out_lost, 4, false},
		{"out_vote", c->out_vote, 4, false},
		{"wait_ns", c->wait_ns, 8, false},
	};

	if (c->out_lost && !comm->map.masks)
		return error_set(ENOTSUP,
				 "out_lost is given, but the group was created without `masks`");
	return pointers_check(comm, pointers, ARRAY_LENGTH(pointers));
}

static struct chunk_request request_of(const struct comm *comm, const struct kernel_args *args,
				       const struct ferry_combine *c)
{
	const struct route *route = &args->route;
	const bool node_sums = !(c->flags & WITHOUT_NODE_SUMS);
	struct chunk_request request = {.combines = true,
					.payload_bytes = format_row_bytes(c->format, c->hidden)};

	if (c->flags & FERRY_FP8_SUMS && comm->map.nodes > 1)
		request.fp8_columns = c->hidden;
	/* Unweighted rows that are per rank have no sum before the node's. */
	request.slots_apart =
		c->flags & FERRY_SUM_AT_HOME && (route->per_expert || c->flags & FERRY_WEIGHTED);
	request.forwards = request.slots_apart || (!node_sums && comm->map.nodes > 1);
	/*
	 * Rows that are weighted in the final sum take their weights along, as they would
	 * gradients.
	 */
	request.grads =
		c->flags & FERRY_GRADS || (request.slots_apart && c->flags & FERRY_ROW_WEIGHTS);
	request.allows_direct = node_sums && !request.grads;
	if (c->flags & FERRY_NEW_WEIGHTS)
		request.header_weights = chunking_fits_weights(
			&comm->windows.plan, args->call.shape[SHAPE_MAX_TOKENS], route->topk,
			request.payload_bytes * (node_sums ? 1 : route->topk));
	return request;
}

static struct gate gate_of(const struct route *route, const struct ferry_combine *c)
{
	struct gate gate = {c->ready, c->ready_value, OR_DEFAULT(c->ready_rows, route->stride),
			    .section_rows = OR_DEFAULT(route->stride, UINT32_MAX)};

	if (c->ready)
		gate.section_words = (uint32_t)DIV_UP((uint64_t)route->stride, gate.word_rows);
	return gate;
}

static void combine_fill(const struct ferry_combine *c, struct chunk_request request,
			 struct kernel_args *args)
{
	struct call *call = &args->call;

	call->shape[SHAPE_FORMAT] = c->format;
	call->shape[SHAPE_HIDDEN] = c->hidden;
	call->shape[SHAPE_FLAGS] = call->flags = c->flags;
	if (request.slots_apart)
		call->shape[SHAPE_FLAGS] |= FLAG_SLOTS_APART;
	if (request.grads)
		call->flags |= FERRY_GRADS;
	call->send_all = c->send_all;
	call->vote = c->vote != 0;
	call->out_vote = c->out_vote;
	args->combine = (struct combine_args){
		.missing_rows = c->missing_rows,
		.row_values = c->flags & FERRY_ROW_WEIGHTS ? c->weights : c->grads,
		.out_grads = c->out_grads,
		.formats = {c->format, !!(c->flags & FLAG_AS_NCCL),
			    chunking_fp8_row(&args->route, request)},
		.gate = gate_of(&args->route, c),
		.out_lost = c->out_lost,
	};
	for (int i = 0; i < BIASES; i++)
		if (c->bias[i])
			args->combine.bias[args->combine.biases++] = c->bias[i];
}

static int arrays_describe(const struct ferry_combine *c, struct kernel_args *args)
{
	const uint32_t value_bytes = format_value_bytes(c->format);
	const struct rows in = {"x", c->x, c->x_stride_bytes, c->hidden, value_bytes};
	const struct rows out = {"out", c->out, c->out_stride_bytes, c->hidden, value_bytes};

	args->call.aligned = ((uintptr_t)c->bias[0] | (uintptr_t)c->bias[1]) % 16 == 0;
	if (rows_describe(in, &args->in, &args->call) ||
	    rows_describe(out, &args->out, &args->call))
		return -EINVAL;
	return 0;
}

/*
 * New weights that do not fit the headers go first, as a dispatch of empty rows on the same route.
 */
static int weights_send_first(const struct comm *comm, struct kernel_args *args,
			      struct kernel_args *first)
{
	*first = *args;
	first->call.shape[SHAPE_KIND] = CALL_WEIGHTS;
	args->call.weights = NULL;
	return args_end(comm, (struct chunk_request){0}, first);
}

int combine_args(const struct comm *comm, const struct ferry_route *route,
		 const struct ferry_combine *from, struct kernel_args *args,
		 struct kernel_args *weights, uint32_t *sms)
{
	struct chunk_request request;
	struct ferry_combine c;
	int err = combine_copy(from, &c);

	args_begin(comm, CALL_COMBINE, args);
	args->call.moves = true;
	if (!err)
		err = route_read(comm, route, args);
	if (!err)
		err = combine_check_flags(&args->route, &c);
	if (!err)
		err = combine_check_pointers(comm, &args->route, &c);
	if (err)
		return err;
	c.flags |= flags_by_setting(comm, &args->route, &c);
	*sms = c.sms;
	args->transport.wait_ns = c.wait_ns;
	if (c.flags & FERRY_NEW_WEIGHTS) {
		args->call.weights = c.weights;
		args->call.late_ids = c.ids;
	}
	request = request_of(comm, args, &c);
	if (c.flags & FERRY_NEW_WEIGHTS && !request.header_weights)
		err = weights_send_first(comm, args, weights);
	combine_fill(&c, request, args);
	if (!err)
		err = arrays_describe(&c, args);
	if (!err)
		err = args_end(comm, request, args);
	if (!err)
		args->call.registered = arrays_hold_rows(comm, args->in.rows, args->in.row_step,
							 args->route.rows - c.missing_rows,
							 args->row.payload_bytes);
	return err;
}
