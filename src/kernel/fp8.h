/* SPDX-License-Identifier: MIT */
/* The codes and scales of the FP8 formats, which both devices must work out to the same bits. */
#ifndef FERRY_KERNEL_FP8_H
#define FERRY_KERNEL_FP8_H

#include "kernel/arch.h"
#include "proto/format.h"

/*
 * To the nearest E4M3, ties to even, as cvt.rn.satfinite gives it: 448 is the most, and every NaN
 * becomes 0x7f. It has no branch, since GPUs that lack that instruction run it for every value.
 */
DEV_INLINE uint32_t e4m3_round(float value)
{
	uint32_t sign = bits_of(value) >> 24 & 0x80, size = bits_of(value) & 0x7fffffff;
	uint32_t held = MIN(size, bits_of(448));
	uint32_t binade = MAX(held & 0x7f800000, bits_of(0x1p-6F));
	/* Floats 2^20 times as large are spaced as this binade's codes, so the adder rounds. */
	uint32_t steps = bits_of(float_of(held) + float_of(binade + (20 << 23))) & 0xff;
	uint32_t code = ((binade - bits_of(0x1p-6F)) >> 20) + steps;

	return size > 0x7f800000 ? 0x7f : sign | code;
}

struct fp8_scale {
	float factor; /* applied to the values */
	float scale;  /* stored; undoes the factor */
};

/* The scale of a block. An infinity counts as the largest BF16, and so saturates. */
DEV_INLINE struct fp8_scale fp8_scale_for(float largest, uint32_t format)
{
	float bounded = MIN(MAX(largest, 1e-4F), 0x1.fep127F);
	const float scale = bounded * (1.0F / 448);
	const uint32_t power = (bits_of(scale) + 0x7fffff) & 0x7f800000;
	const struct fp8_scale exact = {quotient_of(448, bounded), scale};
	const struct fp8_scale rounded = {float_of(0x7f000000 - power), float_of(power)};

	return format == FERRY_FP8 ? exact : rounded;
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
