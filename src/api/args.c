/* SPDX-License-Identifier: MIT */
#include "api/args.h"
#include "api/sized.h"
#include "util/error.h"
#include <inttypes.h>
#include <string.h>

#define SUM_FLAGS (FERRY_NO_NODE_SUM | FERRY_SUM_AT_HOME)

struct pointer {
	const char *name;
	const void *at;
	uint32_t align;
	bool needed;
};

#define POINTERS_CHECK(g, list) pointers_check(g, list, sizeof(list) / sizeof(*(list)))

static int pointers_check(const struct ferry_group *g, const struct pointer *p, size_t n)
{
	for (; n--; p++) {
		if (p->needed && !p->at)
			return error_set(EINVAL, "%s is NULL", p->name);
		if ((uintptr_t)p->at % p->align)
			return error_set(EINVAL, "%s is not aligned to %u bytes", p->name,
					 p->align);
		if (g->settings.number[SET_CHECK_POINTERS] && p->at &&
		    !g->device->ops->reaches(g->device, p->at))
			return error_set(
				EINVAL, "%s is %p, which is not in memory that this rank's %s",
				p->name, p->at,
				g->device->id == FERRY_DEVICE_CPU ? "CPUs reach" : "GPU reaches");
	}
	return 0;
}

static int basics_check(uint32_t flags, uint32_t known, uint32_t hidden, const char *call)
{
	if (flags & ~known)
		return error_set(EINVAL, "flags has %#x, which a %s does not take", flags & ~known,
				 call);
	return hidden ? 0 : error_set(EINVAL, "hidden is 0");
}

static int rows_describe(struct kernel_args *k, struct array *a, const char *name, const void *rows,
			 uint64_t step, uint64_t bytes, uint32_t element_bytes)
{
	a->rows = (char *)rows;
	a->row_step = step ? step : bytes;
	if (a->row_step < bytes || a->row_step % element_bytes)
		return error_set(EINVAL,
				 "%s_stride_bytes is %" PRIu64 ", but rows have %" PRIu64
				 " bytes, in elements of %u",
				 name, step, bytes, element_bytes);
	if (((uintptr_t)rows | a->row_step | bytes) % 16)
		k->aligned = false;
	return 0;
}

static int scales_describe(const struct kernel_args *k, struct array *a, const char *name,
			   const void *scales, struct ferry_strides s, bool sections)
{
	if (s.section && !sections)
		return error_set(
			EINVAL, "%s.section is only for the output of a route with a stride", name);
	if (!s.row && !s.column)
		s = (struct ferry_strides){k->scale_count, 1, s.section};
	a->scales = (char *)scales;
	a->scale_row_step = s.row * k->scale_bytes;
	a->scale_column_step = s.column * k->scale_bytes;
	a->scale_section_step = s.section * k->scale_bytes;
	return 0;
}

static int format_describe(struct kernel_args *k, const struct ferry_dispatch *a)
{
	uint64_t blocks = DIV_UP((uint64_t)a->hidden, FP8_BLOCK);

	if (route_check_width("out_id_bytes", a->out_id_bytes))
		return -EINVAL;
	k->out_id_bytes = a->out_id_bytes ? a->out_id_bytes : k->route.id_bytes;
	k->first_out_id = a->flags & FERRY_GLOBAL_IDS ? k->route.first_expert : 0;
	if (a->format > FERRY_FP8_UE8M0)
		return error_set(EINVAL, "format is %u, which is no enum ferry_format", a->format);
	if (a->scale_bytes == 3 || a->scale_bytes > 4)
		return error_set(EINVAL, "scale_bytes is %u: expected 1, 2 or 4", a->scale_bytes);
	if (a->format >= FERRY_FP8 && (a->scale_count || a->scales || a->scale_bytes % 4))
		return error_set(EINVAL, "scales are given, but an FP8 format makes its own: "
					 "send rows that are quantised already as FERRY_BYTES");
	if (a->scales && !a->scale_count)
		return error_set(EINVAL, "scales are given, but scale_count is 0");
	k->scale_bytes = a->scale_bytes ? a->scale_bytes : 4;
	k->scale_count = a->scale_count;
	if (a->format >= FERRY_FP8)
		k->scale_count =
			(uint32_t)(a->format == FERRY_FP8_UE8M0 ? DIV_UP(blocks, 4) : blocks);
	k->shape[SHAPE_FORMAT] = a->format;
	k->shape[SHAPE_HIDDEN] = a->hidden;
	k->shape[SHAPE_SCALE_COUNT] = k->scale_count;
	k->shape[SHAPE_SCALE_BYTES] = k->scale_bytes;
	memcpy(&k->shape[SHAPE_DTYPE], a->dtype, sizeof(a->dtype));
	memcpy(&k->shape[SHAPE_SCALE_DTYPE], a->scale_dtype, sizeof(a->scale_dtype));
	return 0;
}

static int dispatch_arrays(const struct ferry_group *g, struct kernel_args *k,
			   const struct ferry_dispatch *a)
{
	uint32_t in = a->format == FERRY_BYTES ? 1 : 2, out = a->format == FERRY_BF16 ? 2 : 1;
	bool sends = k->route.tokens, receives = k->route.rows;
	const struct pointer pointers[] = {
		{"ids", a->ids, k->route.id_bytes, sends && k->fresh},
		{"weights", a->weights, 4, false},
		{"x", a->x, in, sends},
		{"scales", a->scales, k->scale_bytes, sends && a->scale_count},
		{"out", a->out, out, receives},
		{"out_scales", a->out_scales, k->scale_bytes, receives && k->scale_count},
		{"out_ids", a->out_ids, k->out_id_bytes, false},
		{"out_weights", a->out_weights, 4, false},
		{"out_sources", a->out_sources, 4, false},
		{"out_places", a->out_places, 4, false},
		{"out_vote", a->out_vote, 4, false},
		{"wait_ns", a->wait_ns, 8, false},
	};
	int err = POINTERS_CHECK(g, pointers);

	if (!err && a->out_places && k->route.flags & FERRY_DROP)
		err = error_set(EINVAL, "out_places is given, but the route has FERRY_DROP");
	if (!err && a->ids && !k->fresh)
		err = error_set(EINVAL,
				"ids are given without FERRY_NEW_ROUTE: a kept route has its own");
	if (!err)
		err = rows_describe(k, &k->in, "x", a->x, a->x_stride_bytes,
				    (uint64_t)a->hidden * in, in);
	if (!err)
		err = rows_describe(k, &k->out, "out", a->out, a->out_stride_bytes,
				    (uint64_t)a->hidden * out, out);
	if (!err)
		err = scales_describe(k, &k->in, "scale_strides", a->scales, a->scale_strides,
				      false);
	if (!err)
		err = scales_describe(k, &k->out, "out_scale_strides", a->out_scales,
				      a->out_scale_strides, k->route.stride);
	return err;
}

static int args_finish(const struct ferry_group *g, struct kernel_args *k, uint64_t payload_bytes,
		       uint32_t sms)
{
	const struct route *r = &k->route;
	const struct pointer pointers[] = {
		{"send_part", r->head, 16, k->shape[SHAPE_KIND] != CALL_BARRIER},
		{"recv_part", k->moves && r->entries ? r->entry_tokens : NULL, 16,
		 k->moves && r->entries},
		{"rank_tokens", r->out_rank_tokens, 4, false},
		{"expert_rows", r->out_expert_rows, 4, false},
		{"source_rows", r->out_source_rows, 4, false},
		{"starts", r->out_starts, 4, false},
		{"section_firsts", r->out_firsts, MAX(r->extent_bytes, 4), false},
		{"section_sizes", r->out_sizes, MAX(r->extent_bytes, 4), false},
		{"rows_needed", r->out_needed, MAX(r->extent_bytes, 4), false},
	};
	int err = POINTERS_CHECK(g, pointers);

	k->sms = group_sms(g);
	if (sms && sms < k->sms)
		k->sms = sms;
	return err ? err : chunking_cut(g, k, payload_bytes);
}

int args_barrier(const struct ferry_group *g, struct kernel_args *k)
{
	int err = group_check(g);

	if (err)
		return err;
	*k = (struct kernel_args){.view = g->view, .shape[SHAPE_KIND] = CALL_BARRIER};
	return args_finish(g, k, 0, 1);
}

int args_route(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       struct kernel_args *k)
{
	int err;

	*k = (struct kernel_args){.shape[SHAPE_KIND] = CALL_ROUTE, .fresh = true, .ids = ids};
	err = route_describe(g, route, k);
	if (!err)
		err = pointers_check(
			g, &(struct pointer){"ids", ids, k->route.id_bytes, k->route.tokens}, 1);
	return err ? err : args_finish(g, k, 0, 0);
}

int args_tally(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       int32_t *counts, uint8_t *in_rank, struct kernel_args *k)
{
	int err;

	*k = (struct kernel_args){.shape[SHAPE_KIND] = CALL_TALLY,
				  .ids = ids,
				  .tallies = (uint32_t *)counts,
				  .in_rank = in_rank};
	err = route_describe(g, route, k);
	if (err)
		return err;
	const struct pointer pointers[] = {
		{"ids", ids, k->route.id_bytes, k->route.tokens},
		{"counts", counts, 4, true},
		{"in_rank", in_rank, 1, k->route.tokens},
	};

	/* It waits for nobody, and its blocks are light, so it may spread beyond the budget. */
	k->coops = k->sms = g->device->id == FERRY_DEVICE_CPU
				    ? 1
				    : MIN(k->route.tokens / k->route.span.n + 1, g->device->sms);
	return POINTERS_CHECK(g, pointers);
}

int args_masks(const struct ferry_group *g, enum call_kind kind, int32_t *masked, int32_t *live,
	       struct kernel_args *k)
{
	const struct pointer pointers[] = {
		{"masked", masked, 4, kind == CALL_MASK_QUERY && !live},
		{"live", live, 4, false},
	};
	int err = group_check(g);

	if (err)
		return err;
	if (!g->opts.masks)
		return error_set(ENOTSUP, "the group was created without `masks`");
	*k = (struct kernel_args){.view = g->view,
				  .shape[SHAPE_KIND] = kind,
				  .sms = 1,
				  .coops = 1,
				  .out_masked = masked,
				  .out_live = live};
	return POINTERS_CHECK(g, pointers);
}

static int dispatch_read(struct ferry_dispatch *a, const struct ferry_dispatch *args)
{
	const uint32_t known =
		FERRY_NEW_ROUTE | FERRY_ZERO_PAD | FERRY_GLOBAL_IDS | FERRY_ALL_WEIGHTS;
	int err = sized_copy_from(a, sizeof(*a), args, offsetof(struct ferry_dispatch, out_places),
				  "ferry_dispatch");

	return err ? err : basics_check(a->flags, known, a->hidden, "dispatch");
}

static uint64_t dispatch_payload_bytes(const struct ferry_dispatch *a)
{
	return (uint64_t)a->hidden * (a->format == FERRY_BF16 ? 2 : 1);
}

int args_announce(const struct ferry_group *g, const struct ferry_dispatch *args,
		  struct kernel_args *k)
{
	struct kernel_args dispatch = *k;
	struct ferry_dispatch a;
	int err = dispatch_read(&a, args);

	if (!err)
		err = format_describe(&dispatch, &a);
	if (!err)
		err = chunking_cut(g, &dispatch, dispatch_payload_bytes(&a));
	if (err)
		return err;
	memcpy(k->shape, dispatch.shape, sizeof(k->shape));
	k->shape[SHAPE_KIND] = CALL_ROUTE_AND_DISPATCH;
	k->vote = a.vote != 0;
	return 0;
}

int args_dispatch(const struct ferry_group *g, const struct ferry_route *route,
		  const struct ferry_dispatch *args, struct kernel_args *k)
{
	struct ferry_dispatch a;
	int err = dispatch_read(&a, args);

	if (err)
		return err;
	*k = (struct kernel_args){
		.shape[SHAPE_KIND] =
			a.flags & FERRY_NEW_ROUTE ? CALL_ROUTE_AND_DISPATCH : CALL_DISPATCH,
		.flags = a.flags,
		.fresh = a.flags & FERRY_NEW_ROUTE,
		.moves = true,
		.aligned = true,
		.ids = a.ids,
		.weights = a.weights,
		.out_ids = a.out_ids,
		.out_weights = a.out_weights,
		.out_sources = a.out_sources,
		.out_places = a.out_places,
		.send_all = a.send_all,
		.vote = a.vote != 0,
		.out_vote = a.out_vote,
	};
	err = route_describe(g, route, k);
	k->view.wait_ns = a.wait_ns;
	if (!err)
		err = format_describe(k, &a);
	if (!err)
		err = dispatch_arrays(g, k, &a);
	return err ? err : args_finish(g, k, dispatch_payload_bytes(&a), a.sms);
}

static int combine_flags_check(const struct route *r, const struct ferry_combine *a)
{
	bool grads = a->flags & FERRY_GRADS, forwards = a->flags & SUM_FLAGS;
	bool new_weights = a->flags & FERRY_NEW_WEIGHTS, row_weights = a->flags & FERRY_ROW_WEIGHTS;

	if (!grads && (a->grads || a->out_grads))
		return error_set(EINVAL, "grads or out_grads is given without FERRY_GRADS");
	if (!new_weights && !row_weights && a->weights)
		return error_set(
			EINVAL, "weights are given without FERRY_NEW_WEIGHTS or FERRY_ROW_WEIGHTS");
	if ((new_weights || row_weights) && !(a->flags & FERRY_WEIGHTED))
		return error_set(EINVAL, "%s is given without FERRY_WEIGHTED",
				 new_weights ? "FERRY_NEW_WEIGHTS" : "FERRY_ROW_WEIGHTS");
	if (row_weights && (new_weights || grads))
		return error_set(EINVAL,
				 "FERRY_ROW_WEIGHTS excludes FERRY_NEW_WEIGHTS and FERRY_GRADS");
	if (a->ids && (!new_weights || forwards))
		return error_set(EINVAL, "a combine's ids need FERRY_NEW_WEIGHTS and node sums");
	if (a->flags & FERRY_SUM_GRADS && (!grads || r->per_expert || forwards))
		return error_set(EINVAL,
				 "FERRY_SUM_GRADS needs FERRY_GRADS, FERRY_PER_RANK and node sums");
	if (a->flags & FERRY_SUM_GRADS && r->flags)
		return error_set(EINVAL, "FERRY_SUM_GRADS needs a route without flags");
	if (forwards && r->flags & FERRY_DROP)
		return error_set(EINVAL, "FERRY_DROP needs node sums");
	if (a->missing_rows > r->rows)
		return error_set(EINVAL, "missing_rows is %u, but the route's `rows` is %u",
				 a->missing_rows, r->rows);
	return 0;
}

static int combine_arrays(const struct ferry_group *g, struct kernel_args *k,
			  const struct ferry_combine *a)
{
	bool homes = k->route.tokens, holds = k->route.rows > a->missing_rows;
	bool grads = a->flags & FERRY_GRADS;
	bool weights =
		(homes && a->flags & FERRY_NEW_WEIGHTS) || (holds && a->flags & FERRY_ROW_WEIGHTS);
	const struct pointer pointers[] = {
		{"x", a->x, 2, holds},
		{"bias[0]", a->bias[0], 2, false},
		{"bias[1]", a->bias[1], 2, false},
		{"grads", a->grads, 4, holds && grads},
		{"weights", a->weights, 4, weights},
		{"ids", a->ids, k->route.id_bytes, false},
		{"out", a->out, 2, homes},
		{"out_grads", a->out_grads, 4, homes && grads},
		{"out_vote", a->out_vote, 4, false},
		{"wait_ns", a->wait_ns, 8, false},
	};
	uint64_t bytes = 2 * (uint64_t)a->hidden;
	int err = POINTERS_CHECK(g, pointers);

	k->aligned = ((uintptr_t)a->bias[0] | (uintptr_t)a->bias[1]) % 16 == 0;
	if (!err)
		err = rows_describe(k, &k->in, "x", a->x, a->x_stride_bytes, bytes, 2);
	if (!err)
		err = rows_describe(k, &k->out, "out", a->out, a->out_stride_bytes, bytes, 2);
	for (int i = 0; i < BIASES; i++)
		if (a->bias[i])
			k->bias[k->biases++] = a->bias[i];
	k->grads = a->flags & FERRY_ROW_WEIGHTS ? a->weights : a->grads;
	k->out_weights = a->out_grads;
	k->out_vote = a->out_vote;
	k->missing_rows = a->missing_rows;
	return err;
}

/* New weights go in the header if they fit, and else first, as a dispatch of no rows. */
static int combine_weights(const struct ferry_group *g, struct kernel_args *k,
			   const struct ferry_combine *a, struct kernel_args *first)
{
	uint64_t token_bytes = 2 * (uint64_t)a->hidden * (a->flags & SUM_FLAGS ? k->route.topk : 1);

	k->weights = a->weights;
	k->late_ids = a->ids;
	if (g->view.ranks == 1 || chunking_fit_weights(g, k, token_bytes))
		return 0;
	*first = *k;
	first->shape[SHAPE_KIND] = CALL_WEIGHTS;
	k->weights = NULL;
	return args_finish(g, first, 0, a->sms);
}

static void combine_sums(struct kernel_args *k, const struct ferry_combine *a)
{
	/* Unweighted rows that are per rank have no sum before the node's. */
	k->apart =
		a->flags & FERRY_SUM_AT_HOME && (k->route.per_expert || a->flags & FERRY_WEIGHTED);
	k->forwards = k->apart || (a->flags & SUM_FLAGS && k->view.nodes > 1);
	k->flags = a->flags;
	/* Rows that are weighted at home take their weights along, as they would gradients. */
	if (k->apart && a->flags & FERRY_ROW_WEIGHTS)
		k->flags |= FERRY_GRADS;
	k->shape[SHAPE_HIDDEN] = a->hidden;
	k->shape[SHAPE_FLAGS] = a->flags | (k->apart ? FLAG_APART : 0);
	k->send_all = a->send_all;
	k->vote = a->vote != 0;
}

int args_combine(const struct ferry_group *g, const struct ferry_route *route,
		 const struct ferry_combine *args, struct kernel_args *k,
		 struct kernel_args *weights)
{
	const uint32_t known = FERRY_WEIGHTED | FERRY_GRADS | FERRY_NEW_WEIGHTS | FERRY_SUM_GRADS |
			       FERRY_ROW_WEIGHTS | SUM_FLAGS;
	struct ferry_combine a;
	int err = sized_copy_from(&a, sizeof(a), args, offsetof(struct ferry_combine, wait_ns),
				  "ferry_combine");

	if (err)
		return err;
	*k = (struct kernel_args){.shape[SHAPE_KIND] = CALL_COMBINE, .moves = true};
	err = basics_check(a.flags, known, a.hidden, "combine");
	if (!err)
		err = route_describe(g, route, k);
	k->view.wait_ns = a.wait_ns;
	if (!err)
		err = combine_flags_check(&k->route, &a);
	if (!err && a.flags & FERRY_NEW_WEIGHTS)
		err = combine_weights(g, k, &a, weights);
	if (err)
		return err;
	combine_sums(k, &a);
	err = combine_arrays(g, k, &a);
	return err ? err : args_finish(g, k, 2 * (uint64_t)a.hidden, a.sms);
}
