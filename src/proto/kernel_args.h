/* SPDX-License-Identifier: MIT */
/*
 * A kernel's one parameter. A decode's time follows the cache lines of it that the kernel touches,
 * so fields that are used together should stay together.
 */
#ifndef FERRY_PROTO_KERNEL_ARGS_H
#define FERRY_PROTO_KERNEL_ARGS_H

#include "proto/block.h"
#include "proto/chunks.h"
#include "proto/dev_comm.h"
#include "proto/format.h"
#include "proto/header.h"
#include "proto/plan.h"

/* What a launch runs of its call. */
enum call_half {
	HALF_SEND = 1,
	HALF_COMPLETE = 2,
	HALF_BOTH = HALF_SEND | HALF_COMPLETE,
	HALF_SPOIL = 4, /* neither: the host has refused the call, since the group has failed */
	/* Beside the halves. A dispatch whose host waits for the counts takes two launches. */
	HALF_PAUSE = 8,	  /* the first makes the route, and leaves the call unfinished */
	HALF_RESUME = 16, /* the second moves the rows, and sends no header */
};

/* What calls of any kind have. */
struct call {
	uint32_t shape[SHAPE_FIELDS];
	uint32_t flags, halves;
	uint32_t new_route;  /* it makes the route */
	uint32_t moves;	     /* it has rows to send, or weights */
	uint32_t aligned;    /* the caller's rows start and end on 16-byte boundaries */
	uint32_t registered; /* a dispatch's outputs, or a combine's rows, lie in registered arrays
			      */
	uint32_t credit_rides; /* the next call's headers are expected to tell of this one's end */
	uint32_t send_all, vote;
	int32_t *out_vote;
	const float *weights; /* [tokens][own_topk] new ones for the route, or NULL */
	const void *late_ids; /* a combine's: the experts that those are for, or NULL */
};

/* Of all kinds that run in the dispatch kernel. */
struct dispatch_args {
	const void *ids;
	void *out_ids;
	uint32_t out_id_bytes, first_out_id;
	float *out_weights;
	int32_t *out_sources, *out_places;
	int32_t *host_counts; /* tokens by rank, then rows by expert */
	const float *global_scale;
	uint32_t *out_ready;
};

struct sum_formats {
	uint32_t values;	   /* enum ferry_format */
	uint32_t fuses;		   /* a product is not rounded before it is added */
	struct row_layout fp8_row; /* of a node sum that crosses the network; 0 if none is FP8 */
};

/* The words that say which rows of a combine's may be read. */
struct gate {
	const uint32_t *words; /* or NULL */
	uint32_t value, word_rows, section_rows, section_words;
};

struct combine_args {
	const char *bias[BIASES];
	uint32_t biases, missing_rows;
	const float *row_values; /* of each received slot: FERRY_GRADS or FERRY_ROW_WEIGHTS */
	float *out_grads;
	struct sum_formats formats;
	struct gate gate;
	uint32_t *out_lost;
};

struct tally_args {
	const void *ids;
	uint32_t *counts; /* [ranks + nodes + experts], which the device clears first */
	uint8_t *in_rank;
};

struct weigh_args {
	const char *x;
	const float *weights;
	char *grads;
	float *weight_grads;
	uint32_t rows, hidden, format;
	uint32_t aligned; /* every row starts and ends on a 16-byte boundary */
};

struct mask_args {
	uint32_t rank; /* to mask */
	int32_t *out_masked, *out_live;
};

struct kernel_args {
	struct transport transport;
	struct route route;
	struct call call;
	struct row_layout row;
	struct chunk_layout chunk;
	struct schedule schedule;
	struct array in, out;
	union {
		struct dispatch_args dispatch;
		struct combine_args combine;
		struct tally_args tally;
		struct weigh_args weigh;
		struct mask_args mask;
	};
};

DEV_INLINE const struct dev_comm *comm_of(const struct kernel_args *args)
{
	return &args->transport.comm;
}

DEV_INLINE enum call_kind kind_of(const struct kernel_args *args)
{
	return (enum call_kind)args->call.shape[SHAPE_KIND];
}

enum kernel {
	KERNEL_DISPATCH,
	KERNEL_COMBINE,
	KERNEL_STAMPED_DISPATCH,
	KERNEL_STAMPED_COMBINE,
	KERNEL_LONE_DISPATCH,
	KERNEL_LONE_COMBINE,
	KERNEL_LOCAL,
	KERNELS,
};

static inline enum kernel kernel_of(const struct kernel_args *args)
{
	const bool combines = kind_of(args) == CALL_COMBINE;

	if (kind_of(args) >= COLLECTIVE_KINDS || args->call.halves & HALF_SPOIL)
		return KERNEL_LOCAL;
	if (args->schedule.chain == CHAIN_LONE)
		return combines ? KERNEL_LONE_COMBINE : KERNEL_LONE_DISPATCH;
	if (args->schedule.stamped_sends)
		return combines ? KERNEL_STAMPED_COMBINE : KERNEL_STAMPED_DISPATCH;
	return combines ? KERNEL_COMBINE : KERNEL_DISPATCH;
}

DEV_INLINE bool has_long_chain(const struct kernel_args *args)
{
	return BUILD == BUILD_LONG || IN_FULL(args->schedule.chain == CHAIN_LONG);
}

DEV_INLINE bool has_fixed_sections(const struct kernel_args *args)
{
	return args->schedule.fixed_sections;
}

static inline size_t tally_bins(const struct kernel_args *args)
{
	return (size_t)comm_of(args)->ranks + comm_of(args)->nodes + args->route.experts;
}

/* What the caller gives or gets for one token, as the profile counts it. */
DEV_INLINE uint32_t token_bytes(const struct row_layout *row)
{
	return row->payload_bytes + row->scale_count * row->scale_bytes;
}

static inline bool needs_converting_build(const struct kernel_args *args)
{
	const struct sum_formats *formats = &args->combine.formats;

	return kind_of(args) == CALL_COMBINE && (formats->values != FERRY_BF16 || formats->fuses ||
						 formats->fp8_row.bytes || !args->call.aligned);
}

/* Whether a call has code that only the full build holds, whatever its schedule and its group. */
static inline bool has_rare_features(const struct kernel_args *args)
{
	const struct call *call = &args->call;

	if (args->route.flags || args->chunk.forwards || args->transport.wait_ns ||
	    call->out_vote || call->flags & (FERRY_ROW_WEIGHTS | FERRY_GRADS | FERRY_TILED_SCALES))
		return true;
	if (args->row.payload_bytes && !call->aligned)
		return true;
	if (kind_of(args) == CALL_COMBINE)
		return args->combine.missing_rows || args->combine.gate.words ||
		       needs_converting_build(args);
	if (call->moves && format_is_microscaled(call->shape[SHAPE_FORMAT]))
		return true;
	return call->late_ids || args->dispatch.out_ready ||
	       (call->new_route && route_has_extents(&args->route));
}

static inline bool needs_full_build(const struct kernel_args *args)
{
	return !comm_of(args)->regular || has_rare_features(args);
}

static inline bool suits_masked_build(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);

	return comm->view && comm->view_words * sizeof(uint64_t) <= TABLE_COPY_BYTES &&
	       !comm->counters && args->schedule.chain == CHAIN_SHORT && !has_rare_features(args);
}

static inline enum build build_of(const struct kernel_args *args)
{
	const bool offers = args->schedule.in_place && kind_of(args) != CALL_COMBINE;

	if (kernel_of(args) == KERNEL_COMBINE && needs_converting_build(args))
		return BUILD_CONVERTING;
	if (kernel_of(args) != KERNEL_LOCAL && suits_masked_build(args))
		return BUILD_MASKED;
	if (kernel_of(args) == KERNEL_LOCAL || needs_full_build(args))
		return BUILD_FULL;
	if (args->schedule.chain == CHAIN_LONG)
		return BUILD_LONG;
	if (offers)
		return BUILD_FULL;
	return comm_of(args)->counters ? BUILD_PROFILED : BUILD_PLAIN;
}

/* A route may lack the ranks that were masked, so none outlives a reset. */
DEV_INLINE uint32_t route_key(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);

	if (IN_MASKED(comm->view))
		return args->route.key + (uint32_t)comm->view->resets;
	return args->route.key;
}

/* What is wrong with the kept route that a call names, if anything. */
DEV_INLINE enum fault_code route_fault(const struct kernel_args *args)
{
	const struct route *route = &args->route;
	bool combines = kind_of(args) == CALL_COMBINE;
	uint32_t key, filled = route->rows + 1;

	if (!args->call.moves || args->call.new_route)
		return FAULT_NONE;
	key = route->head->key;
	/* A dispatch fills the receive part itself, and another coop may be noting that. */
	if (combines || kind_of(args) == CALL_WEIGHTS)
		filled = route->head->filled;
	if (key != route_key(args))
		return FAULT_ROUTE;
	if (filled != route->rows + 1)
		return FAULT_UNFILLED;
	if (IN_FULL(combines && args->combine.missing_rows) &&
	    plan_rows_used(route, route->plan) > route->rows - args->combine.missing_rows)
		return FAULT_SHORT;
	return FAULT_NONE;
}

#endif
