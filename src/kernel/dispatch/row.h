/* SPDX-License-Identifier: MIT */
/* A dispatch's row in a buffer: what follows its payload, and its word in the chunk's head. */
#ifndef FERRY_KERNEL_DISPATCH_ROW_H
#define FERRY_KERNEL_DISPATCH_ROW_H

#include "kernel/flow.h"

DEV_INLINE uint64_t *row_dst_indices(const struct kernel_args *args, char *row)
{
	return (uint64_t *)(row + args->row.tail_at);
}

DEV_INLINE float *row_weights(const struct kernel_args *args, char *row)
{
	return (float *)(row_dst_indices(args, row) + args->route.topk);
}

/* The expert that a row's slots count from. Other nodes' slots may come out as anything else. */
DEV_INLINE uint32_t node_first_expert(const struct kernel_args *args, uint32_t node)
{
	if (IN_MASKED(!comm_of(args)->regular))
		return 0;
	return route_first_expert(&args->route, node * comm_of(args)->local_ranks);
}

DEV_INLINE struct row_ref buffer_row(const struct kernel_args *args, char *row)
{
	const struct row_ref ref = {row, row + args->row.scales_at, args->row.scale_bytes};

	return ref;
}

/* A slot's rows, from the first. */
DEV_INLINE struct array buffer_rows(const struct kernel_args *args, char *rows)
{
	const struct row_layout *row = &args->row;
	const struct array array = {rows,	rows + row->scales_at, row->bytes,
				    row->bytes, row->scale_bytes,      0};

	return array;
}

DEV_INLINE uint32_t head_rank_bit(uint32_t local_rank)
{
	return 1U << local_rank % HEAD_RANK_BITS;
}

#endif
