/* SPDX-License-Identifier: MIT */
/* The scales of the FP8 formats, which both devices must work out to the same bits. */
#ifndef FERRY_KERNEL_FP8_H
#define FERRY_KERNEL_FP8_H

#include "kernel/floats.h"
#include "proto/format.h"

struct fp8_scale {
	float factor; /* applied to the values */
	float scale;  /* stored; undoes the factor */
};

/* It takes `largest` to the largest E4M3. */
DEV_INLINE struct fp8_scale fp8_scale_exact(float largest)
{
	const struct fp8_scale exact = {quotient_of(448, largest), largest * (1.0F / 448)};

	return exact;
}

/* The scale of a block. An infinity counts as the largest BF16, and so saturates. */
DEV_INLINE struct fp8_scale fp8_scale_for(float largest, uint32_t format)
{
	const struct fp8_scale exact = fp8_scale_exact(MIN(MAX(largest, 1e-4F), 0x1.fep127F));
	const uint32_t power = (bits_of(exact.scale) + 0x7fffff) & 0x7f800000;
	const struct fp8_scale rounded = {float_of(0x7f000000 - power), float_of(power)};

	return format == FERRY_FP8 ? exact : rounded;
}

/* A sum may be a gradient, and so is scaled however small it is. `largest` is finite. */
DEV_INLINE struct fp8_scale fp8_scale_for_sum(float largest)
{
	return fp8_scale_exact(MAX(largest, 0x1p-100F));
}

/* An infinity in a sum must not pass for a number, since loss scaling looks for those. */
DEV_INLINE float finite_or_nan(float value)
{
	return value + value * 0;
}

/* `step` is from one word of a row's scales to the next, in bytes. */
DEV_INLINE void fp8_scale_store(char *scales, uint64_t step, uint32_t block, float scale,
				uint32_t format)
{
	if (format == FERRY_FP8_UE8M0)
		((uint8_t *)scales)[block / 4 * step + block % 4] = (uint8_t)(bits_of(scale) >> 23);
	else
		*(float *)(scales + block * step) = scale;
}

/* Scales to write for a row: UE8M0 fills its last word with zeros. */
DEV_INLINE uint32_t fp8_blocks(uint32_t hidden, uint32_t format)
{
	uint32_t blocks = DIV_UP(hidden, FP8_BLOCK);

	return format == FERRY_FP8_UE8M0 ? ROUND_UP(blocks, 4) : blocks;
}

#endif
