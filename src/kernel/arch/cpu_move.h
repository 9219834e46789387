/* SPDX-License-Identifier: MIT */
/* The row operations of kernel/rows.h that copy or quantise, on a CPU. */
#ifndef FERRY_KERNEL_ARCH_CPU_MOVE_H
#define FERRY_KERNEL_ARCH_CPU_MOVE_H

#include "kernel/flow.h"
#include "kernel/fp8.h"

DEV_INLINE void rows_fill(char *at, uint32_t bytes, uint8_t byte)
{
	if (bytes && is_last_thread())
		memset(at, byte, bytes);
}

DEV_INLINE void row_copy(struct flow f, struct row_ref from, struct row_ref to)
{
	if (f.bytes)
		memcpy(to.row, from.row, f.bytes);
	for (uint32_t n = 0; n < f.scale_count; n++)
		scale_store(to.scales + n * to.scale_step, f.scale_bytes,
			    scale_load(from.scales + n * from.scale_step, f.scale_bytes));
}

DEV_INLINE float block_quantise(uint8_t *to, const uint16_t *from, uint32_t n, uint32_t format)
{
	uint16_t largest = 0;
	struct fp8_scale s;

	/* Magnitudes sort as integers do. A NaN is left out, so that it spoils only itself. */
	for (uint32_t i = 0; i < n; i++) {
		uint16_t size = from[i] & 0x7fff;

		size = size > 0x7f80 ? 0 : size;
		largest = MAX(largest, size);
	}
	s = fp8_scale_for(bf16_load(largest), format);
	for (uint32_t i = 0; i < n; i++)
		to[i] = (uint8_t)e4m3_round(bf16_load(from[i]) * s.factor);
	return s.scale;
}

DEV_INLINE void row_quantise(struct flow f, const uint16_t *from, const struct row_ref *to,
			     uint32_t copies)
{
	for (uint32_t block = 0; block < fp8_blocks(f.bytes, f.format); block++) {
		uint32_t at = MIN(block * FP8_BLOCK, f.bytes);
		uint32_t columns = MIN(f.bytes - at, (uint32_t)FP8_BLOCK);
		uint8_t codes[FP8_BLOCK];
		float scale = block_quantise(codes, from + at, columns, f.format);

		for (uint32_t n = 0; n < copies; n++) {
			const struct row_ref copy = to[n];

			memcpy(copy.row + at, codes, columns);
			fp8_scale_store(copy.scales, copy.scale_step, block, columns ? scale : 0,
					f.format);
		}
	}
}

DEV_INLINE void rows_move(struct flow f, const struct array *from, const uint64_t *offsets,
			  const struct moves *moves, uint32_t width)
{
	if (!f.is_listed)
		coop_sync();
	coop_for (i, f.rows) {
		const struct row_ref row =
			offsets ? array_row_at(from, offsets[i]) : array_row(from, i);
		const struct row_ref *to = &moves->copy[(size_t)i * width];

		if (format_is_fp8(f.format) && moves->copies[i])
			row_quantise(f, (const uint16_t *)row.row, to, moves->copies[i]);
		else
			thread_for (n, 0, moves->copies[i])
				row_copy(f, row, to[n]);
	}
}

#endif
