/* SPDX-License-Identifier: MIT */
/* What follows the payload of a dispatch's row in a buffer. */
#ifndef FERRY_KERNEL_DISPATCH_ROW_H
#define FERRY_KERNEL_DISPATCH_ROW_H

#include "proto/kernel_args.h"

DEV_INLINE uint64_t *row_dst_indices(const struct kernel_args *args, char *row)
{
	return (uint64_t *)(row + args->row.tail_at);
}

DEV_INLINE float *row_weights(const struct kernel_args *args, char *row)
{
	return (float *)(row_dst_indices(args, row) + args->route.topk);
}

#endif
