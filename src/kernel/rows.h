/* SPDX-License-Identifier: MIT */
/*
 * The operations that touch the rows' bytes. Each device defines them in arch/. All threads of a
 * coop call them together, after a barrier that follows the filling of the batch.
 *
 *   rows_move(batch, flow, scales)      copies `one` to each of `many`, and their scales likewise
 *   rows_quantise(batch, flow, format)  the same from BF16 to FP8, with scales to `many_scales`
 *   rows_sum(batch, flow)               adds up `many` into `one`, unless that is NULL
 *   rows_fill(at, bytes, byte)
 */
#ifndef FERRY_KERNEL_ROWS_H
#define FERRY_KERNEL_ROWS_H

#ifdef __CUDACC__
#include "kernel/arch/cuda_move.cuh"
#include "kernel/arch/cuda_sum.cuh"
#else
#include "kernel/arch/cpu_rows.h"
#endif

#endif
