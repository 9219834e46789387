/* SPDX-License-Identifier: MIT */
/* The sums of kernel/rows.h on a CPU. They give the same bits as a GPU's. */
#ifndef FERRY_KERNEL_ARCH_CPU_SUM_H
#define FERRY_KERNEL_ARCH_CPU_SUM_H

#include "kernel/flow.h"
#include "kernel/fp8.h"

enum {
	SUM_COLUMNS = 4 * FP8_BLOCK
};

/* Up to SUM_COLUMNS of a row, from a multiple of that. */
struct columns {
	uint32_t first, n;
};

DEV_INLINE void values_add(float *to, const void *values, uint32_t format, float weight, uint32_t n)
{
	for (uint32_t i = 0; format == FERRY_BF16 && i < n; i++)
		to[i] += weight * bf16_load(((const uint16_t *)values)[i]);
	for (uint32_t i = 0; format == FERRY_FP16 && i < n; i++)
		to[i] += weight * fp16_load(((const uint16_t *)values)[i]);
	for (uint32_t i = 0; format == FERRY_FP32 && i < n; i++)
		to[i] += weight * ((const float *)values)[i];
}

DEV_INLINE void values_add_fused(float *to, const void *values, uint32_t format, float weight,
				 uint32_t n)
{
	float wide[SUM_COLUMNS] = {0};

	values_add(wide, values, format, 1, n);
	for (uint32_t i = 0; i < n; i++)
		to[i] = __builtin_fmaf(weight, wide[i], to[i]);
}

DEV_INLINE void values_round(void *values, uint32_t format, const float *from, uint32_t n)
{
	for (uint32_t i = 0; format == FERRY_BF16 && i < n; i++)
		((uint16_t *)values)[i] = bf16_round(from[i]);
	for (uint32_t i = 0; format == FERRY_FP16 && i < n; i++)
		((uint16_t *)values)[i] = fp16_round(from[i]);
	for (uint32_t i = 0; format == FERRY_FP32 && i < n; i++)
		((float *)values)[i] =
			magnitude_of(from[i]) > FLOAT_INFINITY ? float_of(FLOAT_NAN) : from[i];
}

DEV_INLINE void codes_add(float *to, const uint8_t *codes, const float *scales, uint32_t n)
{
	for (uint32_t first = 0; first < n; first += FP8_BLOCK)
		for (size_t i = first; i < MIN(first + FP8_BLOCK, n); i++)
			to[i] += scales[first / FP8_BLOCK] * e4m3_load(codes[i]);
}

DEV_INLINE void codes_make(uint8_t *codes, float *scales, const float *from, uint32_t n)
{
	for (uint32_t first = 0; first < n; first += FP8_BLOCK) {
		const uint32_t end = MIN(first + FP8_BLOCK, n);
		uint32_t largest = 0;
		struct fp8_scale s;

		for (size_t i = first; i < end; i++) {
			const uint32_t size = magnitude_of(from[i]);

			largest = MAX(largest, size < FLOAT_INFINITY ? size : 0);
		}
		s = fp8_scale_for_sum(float_of(largest));
		scales[first / FP8_BLOCK] = s.scale;
		for (size_t i = first; i < end; i++)
			codes[i] = (uint8_t)e4m3_round(finite_or_nan(from[i]) * s.factor);
	}
}

DEV_INLINE void group_end(float *group, float *total, uint32_t format, uint32_t n)
{
	union {
		uint8_t codes[SUM_COLUMNS];
		uint16_t narrow[SUM_COLUMNS];
		float wide[SUM_COLUMNS];
	} row;
	float scales[SUM_COLUMNS / FP8_BLOCK];

	if (format == FERRY_FP8) {
		codes_make(row.codes, scales, group, n);
		codes_add(total, row.codes, scales, n);
	} else {
		values_round(&row, format, group, n);
		values_add(total, &row, format, 1, n);
	}
	memset(group, 0, n * sizeof(*group));
}

DEV_INLINE float *fp8_scales_of(struct flow f, const char *row, struct columns c)
{
	return (float *)(row + f.formats->fp8_row.scales_at) + c.first / FP8_BLOCK;
}

/* It goes by the sum's kind where a GPU does, so that a wrong one would show. */
DEV_INLINE void columns_add(struct flow f, const struct operand *operands, struct sum sum,
			    struct columns c, float *total)
{
	const bool has_groups = f.is_nested || f.formats->fp8_row.bytes || sum.kind >= SUM_GROUPED;
	const size_t at = (size_t)c.first * format_value_bytes(f.formats->values);
	float inner[SUM_COLUMNS], group[SUM_COLUMNS];
	float *to = f.is_nested ? inner : group;

	if (!has_groups && sum.kind == SUM_PLAIN)
		to = total;
	for (uint32_t i = 0; i < c.n; i++)
		inner[i] = group[i] = total[i] = 0;
	for (uint32_t j = 0; j < sum.count; j++) {
		const struct operand operand = operands[sum.first + j];

		if (operand.ends & IS_FP8) {
			codes_add(total, (const uint8_t *)operand.row + c.first,
				  fp8_scales_of(f, operand.row, c), c.n);
			continue;
		}
		if (f.formats->fuses)
			values_add_fused(to, operand.row + at, f.formats->values, operand.weight,
					 c.n);
		else
			values_add(to, operand.row + at, f.formats->values, operand.weight, c.n);
		if (f.is_nested && operand.ends)
			group_end(inner, group, f.formats->values, c.n);
		if (has_groups ? operand.ends & ENDS_GROUP : to == group && j + 1 == sum.count)
			group_end(group, total,
				  operand.ends & ENDS_IN_FP8 ? FERRY_FP8 : f.formats->values, c.n);
	}
}

/* `out` takes the first of the columns. */
DEV_INLINE void columns_sum(struct flow f, const struct operand *operands, struct sum sum,
			    struct columns c, void *out)
{
	float total[SUM_COLUMNS];

	columns_add(f, operands, sum, c, total);
	if (sum.kind & SUM_TO_FP8)
		codes_make(out, fp8_scales_of(f, sum.to, c), total, c.n);
	else
		values_round(out, f.formats->values, total, c.n);
}

DEV_INLINE void rows_sum(struct flow f, const struct operand *operands, const struct sum *sums,
			 struct share share)
{
	const uint32_t value_bytes = format_value_bytes(f.formats->values),
		       columns = f.bytes / value_bytes;

	coop_sync();
	coop_for (i, f.rows) {
		const size_t out_bytes = sums[i].kind & SUM_TO_FP8 ? 1 : value_bytes;

		for (uint32_t at = share.nth * SUM_COLUMNS; sums[i].to && at < columns;
		     at += share.of * SUM_COLUMNS)
			columns_sum(f, operands, sums[i],
				    (struct columns){at, count_within(columns, at, SUM_COLUMNS)},
				    sums[i].to + at * out_bytes);
	}
}

#endif
