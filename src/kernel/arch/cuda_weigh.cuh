/* SPDX-License-Identifier: MIT */
/* row_weigh() of kernel/rows.h on a GPU. */
#ifndef FERRY_KERNEL_ARCH_CUDA_WEIGH_CUH
#define FERRY_KERNEL_ARCH_CUDA_WEIGH_CUH

#include "kernel/arch/cuda_convert.cuh"

/* Returns the thread's part of the dot product. */
DEV_INLINE float columns_weigh(struct variant is, uint32_t format, const struct weigh_args *w,
			       size_t at, float weight)
{
	struct place_in_row p = {lane() * VEC_COLUMNS, w->hidden, format, 0};
	float dot = 0;

	ROLLED
	for (; p.column < p.columns; p.column += is.vecs * WARP_COLUMNS) {
		struct stored answers[WIDE_VECS], grads[WIDE_VECS];
		struct values weighed[WIDE_VECS];

		vectors_load(is, p, w->x + at, p.columns - p.column, answers);
		vectors_load(is, p, w->grads + at, p.columns - p.column, grads);
		UNROLL
		for (uint32_t u = 0; u < is.vecs; u++) {
			UNROLL
			for (uint32_t i = 0; i < VEC_COLUMNS; i += 2) {
				const float2 x = stored_pair(&answers[u], format, i / 2);
				const float2 grad = stored_pair(&grads[u], format, i / 2);

				dot = __fmaf_rn(x.y, grad.y, __fmaf_rn(x.x, grad.x, dot));
				weighed[u].of[i] = __fmul_rn(weight, grad.x);
				weighed[u].of[i + 1] = __fmul_rn(weight, grad.y);
			}
		}
		vectors_store(is, format, p, w->grads + at, weighed);
	}
	return dot;
}

DEV_INLINE float row_weigh(const struct weigh_args *w, size_t at, float weight)
{
	const struct variant wide = {PASSING, 2, WIDE_VECS, 3}, ragged = {RAGGED, 2, 1, 3};
	float dot = w->aligned ? WITH_FORMAT(wide, w->format, columns_weigh, w, at, weight)
			       : WITH_FORMAT(ragged, w->format, columns_weigh, w, at, weight);

	UNROLL
	for (uint32_t step = 1; step < LANES; step *= 2)
		dot += __shfl_xor_sync(~0U, dot, step);
	return dot;
}

#endif
