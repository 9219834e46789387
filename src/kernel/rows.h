/* SPDX-License-Identifier: MIT */
/*
 * The operations that touch the rows' bytes. Each device defines them in arch/, and cuts rows into
 * pieces as it likes.
 *
 *   rows_move(flow, from, offsets, moves, width)
 *       Copies the rows of the array `from`, or those at so many bytes from it, or quantises them
 *       to FP8. Unless the flow is listed, it has a barrier between its first loads and its first
 *       look at `moves`. So some warps can fill that table while the others load. `width` is the
 *       most copies of a row.
 *   rows_sum(flow, operands, sums, share)
 *       Begins with a barrier, by which both tables must be filled. There are up to 32 sums.
 *   rows_fill(at, bytes, byte)
 *   row_weigh(args, at, weight)
 *       For a warp: weighs the row that starts at that byte. The first lane gets its dot product.
 *
 * A warp calls these, for the n-th piece or strip of an aligned row in a box. A post writes all of
 * its cells. A fetch does nothing unless all that it needs have the flow's stamp.
 *
 *   piece_post(flow, from, nth, recipients)
 *       Copies or quantises it.
 *   piece_fetch(flow, cells, nth, to, copies)
 *       True once it has written the copies.
 *   sum_post(flow, operands, sum, nth)
 *       Adds up a piece of one group. `sum.to` is a row of strips.
 *   sum_fetch(flow, operands, sum, nth)
 *       Adds up a strip of such rows. Returns a bit for each operand that has yet to come.
 */
#ifndef FERRY_KERNEL_ROWS_H
#define FERRY_KERNEL_ROWS_H

#ifdef __CUDACC__
#include "kernel/arch/cuda_cells.cuh"
#include "kernel/arch/cuda_move.cuh"
#include "kernel/arch/cuda_sum.cuh"
#include "kernel/arch/cuda_weigh.cuh"
#else
#include "kernel/arch/cpu_cells.h"
#include "kernel/arch/cpu_move.h"
#include "kernel/arch/cpu_sum.h"
#include "kernel/arch/cpu_weigh.h"
#endif

#endif
