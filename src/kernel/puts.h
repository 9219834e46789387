/* SPDX-License-Identifier: MIT */
/* The host's put and wait, as a block or a CPU thread runs them. */
#ifndef FERRY_KERNEL_PUTS_H
#define FERRY_KERNEL_PUTS_H

#include "proto/puts.h"

/* Several blocks share out a put within the node, which then has no signal. */
DEV_INLINE bool put_run(const struct put_args *args, uint32_t block, uint32_t blocks)
{
	const struct ferry_device *dev = &args->dev;
	const uint64_t each = ROUND_UP(DIV_UP(args->bytes, blocks), LINE_BYTES);
	const uint64_t first = MIN(block * each, args->bytes);

	if (args->waits)
		return ferry_dev_wait_next(FERRY_BLOCK, dev, args->rank, args->signal, args->count);
	if (!ferry_dev_put(FERRY_BLOCK, dev, args->rank, args->to, first, args->from, first,
			   MIN(each, args->bytes - first), args->signal))
		return false;
	return args->bytes < FERRY_SMALL_BYTES || args->is_local ||
	       ferry_dev_flush(FERRY_BLOCK, dev);
}

#endif
