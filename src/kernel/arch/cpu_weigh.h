/* SPDX-License-Identifier: MIT */
/* row_weigh() of kernel/rows.h on a CPU. A warp's first lane does it all. */
#ifndef FERRY_KERNEL_ARCH_CPU_WEIGH_H
#define FERRY_KERNEL_ARCH_CPU_WEIGH_H

#include "kernel/arch/cpu_sum.h"

DEV_INLINE float row_weigh(const struct weigh_args *w, size_t at, float weight)
{
	const size_t value_bytes = format_value_bytes(w->format);
	double dot = 0;

	for (size_t first = 0; !lane() && first < w->hidden; first += SUM_COLUMNS) {
		const uint32_t n = count_within(w->hidden, (uint32_t)first, SUM_COLUMNS);
		char *to = w->grads + at + first * value_bytes;
		float answers[SUM_COLUMNS], grads[SUM_COLUMNS];

		/* Adding to -0 keeps the sign of either zero. */
		for (uint32_t i = 0; i < n; i++)
			answers[i] = grads[i] = -0.0F;
		values_add(answers, w->x + at + first * value_bytes, w->format, 1, n);
		values_add(grads, to, w->format, 1, n);
		for (uint32_t i = 0; i < n; i++) {
			dot += (double)answers[i] * grads[i];
			grads[i] *= weight;
		}
		values_round(to, w->format, grads, n);
	}
	return (float)dot;
}

#endif
