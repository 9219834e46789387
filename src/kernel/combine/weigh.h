/* SPDX-License-Identifier: MIT */
/* The local step of a weighted combine's backward. It needs no other rank. */
#ifndef FERRY_KERNEL_COMBINE_WEIGH_H
#define FERRY_KERNEL_COMBINE_WEIGH_H

#include "kernel/rows.h"

/* The warps of all coops take the rows in turn. */
DEV_INLINE void weigh_run(const struct kernel_args *args, uint32_t coop_index)
{
	const struct weigh_args *w = &args->weigh;
	const size_t row_bytes = (size_t)w->hidden * format_value_bytes(w->format);

	ROLLED
	for (size_t row = coop_index * WARPS + warp(); row < w->rows;
	     row += (size_t)args->schedule.coops * WARPS) {
		const float dot = row_weigh(w, row * row_bytes, w->weights[row]);

		if (!lane())
			w->weight_grads[row] = dot;
	}
}

#endif
