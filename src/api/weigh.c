/* SPDX-License-Identifier: MIT */
/* The arguments of ferry_weigh(). */
#include "api/args.h"
#include "api/sized.h"
#include "proto/block.h"
#include "util/error.h"

enum {
	MAX_WEIGHED_COLUMNS = 1 << 28 /* a kernel counts a row's bytes in 31 bits */
};

static int weigh_check_pointers(const struct comm *comm, const struct ferry_weigh *w)
{
	const uint32_t value_bytes = format_value_bytes(w->format);
	const struct pointer pointers[] = {
		{"x", w->x, value_bytes, w->rows},
		{"weights", w->weights, sizeof(float), w->rows},
		{"grads", w->grads, value_bytes, w->rows},
		{"weight_grads", w->weight_grads, sizeof(float), w->rows},
	};

	return pointers_check(comm, pointers, ARRAY_LENGTH(pointers));
}

int weigh_args(const struct comm *comm, const struct ferry_weigh *from, struct kernel_args *args)
{
	struct ferry_weigh w;
	uintptr_t starts;
	int err = sized_copy(&w, from, SIZED_WEIGH);

	if (!err)
		err = summed_rows_check(w.format, w.hidden);
	if (!err && w.hidden > MAX_WEIGHED_COLUMNS)
		err = error_set(EINVAL, "hidden is %u: the most is %u", w.hidden,
				MAX_WEIGHED_COLUMNS);
	if (!err)
		err = weigh_check_pointers(comm, &w);
	if (err)
		return err;
	starts = (uintptr_t)w.x | (uintptr_t)w.grads |
		 (uintptr_t)w.hidden * format_value_bytes(w.format);
	args_begin(comm, CALL_WEIGH, args);
	args->weigh = (struct weigh_args){.x = w.x,
					  .weights = w.weights,
					  .grads = w.grads,
					  .weight_grads = w.weight_grads,
					  .rows = w.rows,
					  .hidden = w.hidden,
					  .format = w.format,
					  .aligned = starts % 16 == 0};
	local_schedule(comm, w.rows / (BLOCK_THREADS / 32) + 1, args);
	return 0;
}
