/* SPDX-License-Identifier: MIT */
/* A dispatch's arguments. */
#include "api/args.h"
#include "api/arrays.h"
#include "api/sized.h"
#include "plan/formats.h"
#include "util/error.h"
#include <limits.h>
#include <string.h>

/* The rows that it sends. */
static struct chunk_request request_of(const struct ferry_dispatch *d)
{
	return (struct chunk_request){
		.payload_bytes = format_row_bytes(d->format, d->hidden),
		.scale_count = OR_DEFAULT(d->scale_count, format_scale_words(d->format, d->hidden)),
		.scale_bytes = OR_DEFAULT(d->scale_bytes, 4),
	};
}

static int format_check(const struct ferry_dispatch *d)
{
	const struct ferry_format_info *format = ferry_format_info(d->format);
	const struct ferry_strides strides = d->out_scale_strides;

	if (!format)
		return error_set(EINVAL, "format is %u, which is no enum ferry_format", d->format);
	if (format_is_microscaled(d->format) && d->hidden % MXFP8_BLOCK)
		return error_set(EINVAL, "hidden is %u, but %s needs a multiple of %d", d->hidden,
				 format->name, MXFP8_BLOCK);
	if (d->global_scale && d->format != FERRY_NVFP4)
		return error_set(EINVAL, "global_scale is given, but only nvfp4 has one");
	if (d->scale_bytes == 3 || d->scale_bytes > 4)
		return error_set(EINVAL, "scale_bytes is %u: expected 1, 2 or 4", d->scale_bytes);
	if (format->block && (d->scale_count || d->scales || d->scale_bytes % 4))
		return error_set(EINVAL,
				 "scales are given, but %s makes its own: "
				 "send rows that are quantised already as FERRY_BYTES",
				 format->name);
	if (d->scales && !d->scale_count)
		return error_set(EINVAL, "scales are given, but scale_count is 0");
	if (d->flags & FERRY_TILED_SCALES &&
	    (d->scale_bytes % 4 || strides.row || strides.column || strides.section))
		return error_set(
			EINVAL,
			"FERRY_TILED_SCALES needs a scale_bytes of 4, and no out_scale_strides");
	return 0;
}

static int dispatch_copy(const struct ferry_dispatch *from, struct ferry_dispatch *d)
{
	const uint32_t known = FERRY_NEW_ROUTE | FERRY_ZERO_PAD | FERRY_GLOBAL_IDS |
			       FERRY_ALL_WEIGHTS | FERRY_TILED_SCALES;
	int err = sized_copy(d, from, SIZED_DISPATCH);

	if (!err)
		err = flags_check(d->flags, known, "dispatch");
	if (!err)
		err = width_check("out_id_bytes", d->out_id_bytes);
	if (!err && !d->hidden)
		err = error_set(EINVAL, "hidden is 0");
	return err ? err : format_check(d);
}

static struct rows rows_given(const struct ferry_dispatch *d)
{
	return (struct rows){"x", d->x, d->x_stride_bytes, d->hidden,
			     ferry_format_info(d->format)->given_bits / CHAR_BIT};
}

/* Two codes that share a byte count as one element. */
static struct rows rows_delivered(const struct ferry_dispatch *d)
{
	const uint32_t bytes = DIV_UP(ferry_format_info(d->format)->bits, CHAR_BIT);

	return (struct rows){"out", d->out, d->out_stride_bytes,
			     (uint32_t)(format_row_bytes(d->format, d->hidden) / bytes), bytes};
}

static void shape_fill(const struct ferry_dispatch *d, struct call *call)
{
	const struct chunk_request request = request_of(d);

	call->shape[SHAPE_FORMAT] = d->format;
	call->shape[SHAPE_HIDDEN] = d->hidden;
	call->shape[SHAPE_SCALE_COUNT] = request.scale_count;
	call->shape[SHAPE_SCALE_BYTES] = request.scale_bytes;
	memcpy(&call->shape[SHAPE_DTYPE], d->dtype, sizeof(d->dtype));
	memcpy(&call->shape[SHAPE_SCALE_DTYPE], d->scale_dtype, sizeof(d->scale_dtype));
	call->vote = d->vote != 0;
}

int dispatch_announce(const struct comm *comm, const struct ferry_dispatch *from,
		      struct kernel_args *args)
{
	struct ferry_dispatch d;
	struct row_layout row;
	struct chunk_layout chunk;
	int err = dispatch_copy(from, &d);

	/* Refuses now what the second launch would refuse. */
	if (!err)
		err = chunking_make(&comm->map, &comm->windows.plan, &args->route, request_of(&d),
				    &row, &chunk);
	if (err)
		return err;
	args->call.shape[SHAPE_KIND] = CALL_ROUTE_AND_DISPATCH;
	shape_fill(&d, &args->call);
	return 0;
}

static int dispatch_check_pointers(const struct comm *comm, const struct ferry_dispatch *d,
				   const struct kernel_args *args)
{
	const struct chunk_request request = request_of(d);
	const bool sends = args->route.tokens, receives = args->route.rows;
	const struct pointer pointers[] = {
		{"ids", d->ids, args->route.id_bytes, sends && args->call.new_route},
		{"weights", d->weights, 4, false},
		{"x", d->x, rows_given(d).element_bytes, sends},
		{"scales", d->scales, request.scale_bytes, sends && d->scale_count},
		{"out", d->out, rows_delivered(d).element_bytes, receives},
		{"out_scales", d->out_scales, request.scale_bytes, receives && request.scale_count},
		{"global_scale", d->global_scale, 4, false},
		{"out_ids", d->out_ids, args->dispatch.out_id_bytes, false},
		{"out_weights", d->out_weights, 4, false},
		{"out_sources", d->out_sources, 4, false},
		{"out_places", d->out_places, 4, false},
		{"out_ready", d->out_ready, 4, false},
		{"out_vote", d->out_vote, 4, false},
		{"wait_ns", d->wait_ns, 8, false},
	};
	int err = pointers_check(comm, pointers, ARRAY_LENGTH(pointers));

	if (err)
		return err;
	if (d->out_places && args->route.flags & FERRY_DROP)
		return error_set(EINVAL, "out_places is given, but the route has FERRY_DROP");
	if (d->ids && !args->call.new_route)
		return error_set(EINVAL,
				 "ids are given without FERRY_NEW_ROUTE: a kept route has its own");
	return 0;
}

static void scales_describe(struct chunk_request request, const void *scales,
			    struct ferry_strides strides, uint32_t stride, struct array *array)
{
	if (!strides.row && !strides.column) {
		strides.row = request.scale_count;
		strides.column = 1;
	}
	array->scales = (char *)scales;
	array->scale_row_step = strides.row * request.scale_bytes;
	array->scale_column_step = strides.column * request.scale_bytes;
	if (strides.section)
		array->scale_section_gap =
			strides.section * request.scale_bytes - stride * array->scale_row_step;
}

/* received_row() adds a row's own place. */
static void tiles_describe(struct chunk_request request, uint32_t stride, struct array *array)
{
	array->scale_row_step = 0;
	array->scale_column_step = SCALE_TILE_ROWS * sizeof(uint32_t);
	array->scale_section_gap = DIV_UP((uint64_t)stride, SCALE_TILE_ROWS) * request.scale_count *
				   array->scale_column_step;
}

static int section_stride_refuse(const char *name)
{
	return error_set(EINVAL, "%s.section is only for the output of a route with a stride",
			 name);
}

static int arrays_describe(const struct ferry_dispatch *d, struct kernel_args *args)
{
	args->call.aligned = true;
	if (rows_describe(rows_given(d), &args->in, &args->call) ||
	    rows_describe(rows_delivered(d), &args->out, &args->call))
		return -EINVAL;
	if (format_is_microscaled(d->format) && !args->call.aligned)
		return error_set(EINVAL, "%s needs the rows of x and out on 16-byte boundaries",
				 ferry_format_info(d->format)->name);
	if (d->scale_strides.section)
		return section_stride_refuse("scale_strides");
	if (d->out_scale_strides.section && !args->route.stride)
		return section_stride_refuse("out_scale_strides");
	scales_describe(request_of(d), d->scales, d->scale_strides, 0, &args->in);
	scales_describe(request_of(d), d->out_scales, d->out_scale_strides, args->route.stride,
			&args->out);
	if (d->flags & FERRY_TILED_SCALES)
		tiles_describe(request_of(d), args->route.stride, &args->out);
	return 0;
}

static void dispatch_fill(const struct ferry_dispatch *d, struct kernel_args *args)
{
	shape_fill(d, &args->call);
	args->transport.wait_ns = d->wait_ns;
	args->call.flags = d->flags;
	args->call.weights = d->weights;
	args->call.send_all = d->send_all;
	args->call.out_vote = d->out_vote;
	args->dispatch = (struct dispatch_args){
		.ids = d->ids,
		.out_ids = d->out_ids,
		.out_id_bytes = OR_DEFAULT(d->out_id_bytes, args->route.id_bytes),
		.out_weights = d->out_weights,
		.out_sources = d->out_sources,
		.out_places = d->out_places,
		.global_scale = d->global_scale,
		.out_ready = d->out_ready,
	};
	if (d->flags & FERRY_GLOBAL_IDS)
		args->dispatch.first_out_id = args->route.first_expert;
}

static bool outputs_are_registered(const struct comm *comm, const struct kernel_args *args)
{
	const struct route *route = &args->route;
	const struct array *out = &args->out;
	const uint32_t rows = out->scale_section_gap ? route->stride : route->rows;
	const uint64_t section_step =
		out->scale_section_gap ? out->scale_section_gap + rows * out->scale_row_step : 0;
	const uint64_t last_scale = (MAX(route->sections, 1) - 1) * section_step +
				    (args->row.scale_count - 1) * out->scale_column_step;

	if (!arrays_hold_rows(comm, out->rows, out->row_step, route->rows, args->row.payload_bytes))
		return false;
	return !args->row.scale_count || arrays_hold_rows(comm, out->scales, out->scale_row_step,
							  rows, last_scale + args->row.scale_bytes);
}

int dispatch_args(const struct comm *comm, const struct ferry_route *route,
		  const struct ferry_dispatch *from, struct kernel_args *args, uint32_t *sms)
{
	struct ferry_dispatch d;
	int err = dispatch_copy(from, &d);

	if (err)
		return err;
	args_begin(comm, d.flags & FERRY_NEW_ROUTE ? CALL_ROUTE_AND_DISPATCH : CALL_DISPATCH, args);
	args->call.new_route = kind_of(args) == CALL_ROUTE_AND_DISPATCH;
	args->call.moves = true;
	*sms = d.sms;
	err = route_read(comm, route, args);
	if (err)
		return err;
	dispatch_fill(&d, args);
	err = dispatch_check_pointers(comm, &d, args);
	if (!err)
		err = arrays_describe(&d, args);
	if (!err)
		err = args_end(comm, request_of(&d), args);
	if (!err)
		args->call.registered = outputs_are_registered(comm, args);
	return err;
}
