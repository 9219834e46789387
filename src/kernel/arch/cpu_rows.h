/* SPDX-License-Identifier: MIT */
/* The row operations of kernel/rows.h on a CPU. They give the same bits as a GPU's. */
#ifndef FERRY_KERNEL_ARCH_CPU_ROWS_H
#define FERRY_KERNEL_ARCH_CPU_ROWS_H

#include "kernel/batch.h"
#include "kernel/fp8.h"

enum {
	SUM_COLUMNS = 512
};

DEV_INLINE float bf16_load(uint16_t bits)
{
	return float_of((uint32_t)bits << 16);
}

/* To nearest, ties to even. Every NaN becomes the one that a GPU gives. */
DEV_INLINE uint16_t bf16_round(float value)
{
	uint32_t bits = bits_of(value);

	if ((bits & 0x7fffffff) > 0x7f800000)
		return 0x7fff;
	return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

DEV_INLINE void rows_fill(char *at, uint32_t bytes, uint8_t byte)
{
	if (bytes && is_last_thread())
		memset(at, byte, bytes);
}

DEV_INLINE void rows_move(const struct batch *b, struct flow f, struct scales s)
{
	coop_for (i, f.n) {
		for (uint32_t j = i * f.width; j < i * f.width + MIN(b->count[i], f.most); j++) {
			if (f.bytes)
				memcpy(b->many[j], b->one[i], f.bytes);
			for (uint32_t n = 0; n < s.count; n++)
				scale_store(
					b->many_scales[j] + n * s.to_step, s.bytes,
					scale_load(b->one_scales[i] + n * s.from_step, s.bytes));
		}
	}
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

DEV_INLINE void rows_quantise(const struct batch *b, struct flow f, uint32_t format)
{
	uint32_t hidden = f.bytes;

	coop_for (i, f.n) {
		for (uint32_t block = 0; b->count[i] && block < fp8_blocks(hidden, format);
		     block++) {
			uint32_t at = MIN(block * FP8_BLOCK, hidden);
			uint32_t columns = MIN(hidden - at, (uint32_t)FP8_BLOCK);
			uint8_t codes[FP8_BLOCK];
			float scale =
				block_quantise(codes, (uint16_t *)b->one[i] + at, columns, format);

			for (uint32_t j = i * f.width; j < i * f.width + b->count[i]; j++) {
				memcpy(b->many[j] + at, codes, columns);
				fp8_scale_store(b->many_scales[j], block, columns ? scale : 0,
						format);
			}
		}
	}
}

DEV_INLINE void columns_sum(const struct batch *b, uint32_t row, uint32_t first, uint32_t at,
			    uint32_t n)
{
	float total[SUM_COLUMNS], inner[SUM_COLUMNS];

	for (uint32_t i = 0; i < n; i++)
		total[i] = inner[i] = 0;
	for (uint32_t j = 0; j < b->count[row]; j++) {
		const uint16_t *operand = (uint16_t *)b->many[first + j] + at;
		uint32_t nth = j - b->inner_first[row];
		float *sum = nth < b->inner_count[row] ? inner : total;
		float weight = b->weight[first + j];

		for (uint32_t i = 0; i < n; i++)
			sum[i] += weight * bf16_load(operand[i]);
		if (sum == inner && nth + 1 == b->inner_count[row])
			for (uint32_t i = 0; i < n; i++)
				total[i] += bf16_load(bf16_round(inner[i]));
	}
	for (uint32_t i = 0; i < n; i++)
		((uint16_t *)b->one[row] + at)[i] = bf16_round(total[i]);
}

DEV_INLINE void rows_sum(const struct batch *b, struct flow f)
{
	coop_for (i, f.n)
		for (uint32_t at = 0; b->one[i] && at < f.bytes / 2; at += SUM_COLUMNS)
			columns_sum(b, i, i * f.width, at,
				    MIN(f.bytes / 2 - at, (uint32_t)SUM_COLUMNS));
}

#endif
