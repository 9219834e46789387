/* SPDX-License-Identifier: MIT */
/* The row operations of kernel/rows.h on a CPU. They give the same bits as a GPU's. */
#ifndef FERRY_KERNEL_ARCH_CPU_ROWS_H
#define FERRY_KERNEL_ARCH_CPU_ROWS_H

#include "kernel/flow.h"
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

		if (format_quantises(f.format) && moves->copies[i])
			row_quantise(f, (const uint16_t *)row.row, to, moves->copies[i]);
		else
			thread_for (n, 0, moves->copies[i])
				row_copy(f, row, to[n]);
	}
}

DEV_INLINE void group_end(float *group, float *total, uint32_t n)
{
	for (uint32_t i = 0; i < n; i++) {
		total[i] += bf16_load(bf16_round(group[i]));
		group[i] = 0;
	}
}

/* It goes by the sum's kind, as a GPU does, so that a wrong one would show. */
DEV_INLINE void columns_sum(const struct operand *operands, struct sum sum, bool is_nested,
			    uint32_t at, uint32_t n, uint16_t *out)
{
	float inner[SUM_COLUMNS], group[SUM_COLUMNS], total[SUM_COLUMNS];
	float *to = is_nested ? inner : group;

	if (!is_nested && sum.kind == SUM_PLAIN)
		to = total;
	for (uint32_t i = 0; i < n; i++)
		inner[i] = group[i] = total[i] = 0;
	for (uint32_t j = 0; j < sum.count; j++) {
		const struct operand operand = operands[sum.first + j];
		const uint16_t *values = (const uint16_t *)operand.row + at;
		const bool has_groups = is_nested || sum.kind == SUM_GROUPED;

		for (uint32_t i = 0; i < n; i++)
			to[i] += operand.weight * bf16_load(values[i]);
		if (is_nested && operand.ends)
			group_end(inner, group, n);
		if (has_groups ? operand.ends & ENDS_GROUP : to == group && j + 1 == sum.count)
			group_end(group, total, n);
	}
	for (uint32_t i = 0; i < n; i++)
		out[i] = bf16_round(total[i]);
}

DEV_INLINE void rows_sum(struct flow f, const struct operand *operands, const struct sum *sums,
			 struct share share)
{
	const uint32_t columns = f.bytes / BF16_BYTES;

	coop_sync();
	coop_for (i, f.rows)
		for (uint32_t at = share.nth * SUM_COLUMNS; sums[i].to && at < columns;
		     at += share.of * SUM_COLUMNS)
			columns_sum(operands, sums[i], f.is_nested, at,
				    MIN(columns - at, (uint32_t)SUM_COLUMNS),
				    (uint16_t *)sums[i].to + at);
}

#endif
