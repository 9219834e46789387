/* SPDX-License-Identifier: MIT */
/*
 * A batch of rows, as the kernels hand it to the row operations. Each device defines these, and all
 * threads of a coop call them together:
 *
 *   rows_move(b, flow, scales)      copy `one` to each of `many`, and their scales likewise
 *   rows_quantise(b, flow, format)  the same from BF16 to FP8, with scales to `many_scales`
 *   rows_sum(b, flow)               add up `many` into `one`, unless that is NULL
 *   rows_fill(at, bytes, byte)
 */
#ifndef FERRY_KERNEL_BATCH_H
#define FERRY_KERNEL_BATCH_H

#include "proto/kernel_args.h"

#define thread_for(i, first, end)                                                                  \
	ROLLED                                                                                     \
	for (uint32_t i = (first); (i) < (end); (i)++)

/*
 * Row i has count[i] partners, from index i * flow.width. A sum may have one run of inner terms,
 * which are weighted, added up and rounded to BF16 on their own: so a rank can add its rows where
 * they lie. Other terms have the weight 1.
 */
struct batch {
	uint32_t count[GROUP_TOKENS];
	uint8_t inner_first[GROUP_TOKENS], inner_count[GROUP_TOKENS];
	char *one[GROUP_TOKENS], *one_scales[GROUP_TOKENS];
	char *many[BATCH_OPERANDS], *many_scales[BATCH_OPERANDS];
	float weight[BATCH_OPERANDS];
};

/* A batch's n rows have `bytes` as they are written, and `most` of their partners count. */
struct flow {
	uint32_t n, width, most, bytes;
	uint8_t aligned, uncached;
};

/* A row's scales. Steps are in bytes. */
struct scales {
	uint32_t count, bytes;
	uint64_t from_step, to_step;
};

DEV_INLINE struct flow flow_of(const struct kernel_args *k, uint32_t n, uint32_t width,
			       uint32_t ends)
{
	struct flow f = {
		n, width, width, k->payload_bytes, (uint8_t)k->aligned, (uint8_t)(ends & k->large)};

	return f;
}

DEV_INLINE struct scales scales_of(const struct kernel_args *k, uint64_t from_step,
				   uint64_t to_step)
{
	struct scales s = {k->scale_count, k->scale_bytes, from_step, to_step};

	return s;
}

DEV_INLINE uint32_t scale_load(const char *at, uint32_t bytes)
{
	return bytes == 4 ? *(const uint32_t *)at
			  : (bytes == 2 ? *(const uint16_t *)at : *(const uint8_t *)at);
}

DEV_INLINE void scale_store(char *at, uint32_t bytes, uint32_t scale)
{
	if (bytes == 4)
		*(uint32_t *)at = scale;
	else if (bytes == 2)
		*(uint16_t *)at = (uint16_t)scale;
	else
		*(uint8_t *)at = (uint8_t)scale;
}

struct fp8_scale {
	float factor; /* applied to the values */
	float scale;  /* stored; undoes the factor */
};

/* The scale of a block. An infinity counts as the largest BF16, and so saturates. */
DEV_INLINE struct fp8_scale fp8_scale_for(float largest, uint32_t format)
{
	float bounded = MIN(MAX(largest, 1e-4F), 0x1.fep127F);
	struct fp8_scale s;

	s.scale = bounded * (1.0F / 448);
	if (format == FERRY_FP8) {
		s.factor = 448 / bounded;
	} else {
		uint32_t power = (bits_of(s.scale) + 0x7fffff) & 0x7f800000;

		s.scale = float_of(power);
		s.factor = float_of(0x7f000000 - power);
	}
	return s;
}

DEV_INLINE void fp8_scale_store(char *scales, uint32_t block, float scale, uint32_t format)
{
	if (format == FERRY_FP8_UE8M0)
		((uint8_t *)scales)[block] = (uint8_t)(bits_of(scale) >> 23);
	else
		((float *)scales)[block] = scale;
}

/* Scales to write for a row: UE8M0 fills its last word with zeros. */
DEV_INLINE uint32_t fp8_blocks(uint32_t hidden, uint32_t format)
{
	uint32_t blocks = DIV_UP(hidden, FP8_BLOCK);

	return format == FERRY_FP8_UE8M0 ? ROUND_UP(blocks, 4) : blocks;
}

#endif
