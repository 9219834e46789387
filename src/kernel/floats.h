/* SPDX-License-Identifier: MIT */
/*
 * Narrow floats in plain C, with the bits that a GPU's instructions give: to the nearest, ties to
 * even, and one code for every NaN. They have no branch, since they run for every value.
 */
#ifndef FERRY_KERNEL_FLOATS_H
#define FERRY_KERNEL_FLOATS_H

#include "kernel/arch.h"

enum {
	FLOAT_MANTISSA_BITS = 23,
	FLOAT_INFINITY = 0x7f800000,
	FLOAT_NAN = 0x7fffffff,
	E4M3_NAN = 0x7f,
};

/* As integers, magnitudes keep their order, and NaNs follow the infinity. */
DEV_INLINE uint32_t magnitude_of(float value)
{
	return bits_of(value) & 0x7fffffff;
}

/* The code of a magnitude, in a format whose normal numbers start at `least` and end at `most`. */
DEV_INLINE uint32_t magnitude_round(float value, uint32_t mantissa_bits, float least, float most)
{
	const uint32_t lost_bits = FLOAT_MANTISSA_BITS - mantissa_bits;
	const uint32_t held = MIN(magnitude_of(value), bits_of(most));
	const uint32_t binade = MAX(held & FLOAT_INFINITY, bits_of(least));
	/* Floats as large as this are spaced as the binade's codes, so the adder rounds. */
	const float shifted =
		float_of(held) + float_of(binade + (lost_bits << FLOAT_MANTISSA_BITS));

	return ((binade - bits_of(least)) >> lost_bits) + (bits_of(shifted) & 0xfff);
}

/* It saturates, as does the next. */
DEV_INLINE uint32_t e4m3_round(float value)
{
	const uint32_t code =
		(bits_of(value) >> 24 & 0x80) | magnitude_round(value, 3, 0x1p-6F, 448);

	return magnitude_of(value) > FLOAT_INFINITY ? (uint32_t)E4M3_NAN : code;
}

/* It has no NaN. */
DEV_INLINE uint32_t e2m1_round(float value)
{
	return (bits_of(value) >> 28 & 8) | magnitude_round(value, 1, 1, 6);
}

/* The code after the largest number is the infinity. */
DEV_INLINE uint16_t fp16_round(float value)
{
	const uint32_t code =
		(bits_of(value) >> 16 & 0x8000) | magnitude_round(value, 10, 0x1p-14F, 0x1p16F);

	return (uint16_t)(magnitude_of(value) > FLOAT_INFINITY ? 0x7fff : code);
}

DEV_INLINE uint16_t bf16_round(float value)
{
	const uint32_t bits = bits_of(value), code = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;

	return (uint16_t)(magnitude_of(value) > FLOAT_INFINITY ? 0x7fff : code);
}

/* The reverse of magnitude_round(), for a finite one. */
DEV_INLINE float magnitude_load(uint32_t code, uint32_t mantissa_bits, float least)
{
	const uint32_t bits = code << (FLOAT_MANTISSA_BITS - mantissa_bits);
	const float subnormal = float_of(bits_of(least) + bits) - least;

	return code >> mantissa_bits ? float_of(bits_of(least / 2) + bits) : subnormal;
}

DEV_INLINE float e4m3_load(uint32_t code)
{
	const uint32_t size = bits_of(magnitude_load(code & 0x7f, 3, 0x1p-6F));

	return float_of((code & 0x7f) == E4M3_NAN ? (uint32_t)FLOAT_NAN
						  : (code & 0x80) << 24 | size);
}

DEV_INLINE float fp16_load(uint32_t code)
{
	const uint32_t size = bits_of(magnitude_load(code & 0x7fff, 10, 0x1p-14F));

	return float_of((code & 0x8000) << 16 | size |
			((code & 0x7c00) == 0x7c00 ? (uint32_t)FLOAT_INFINITY : 0));
}

DEV_INLINE float bf16_load(uint32_t code)
{
	return float_of(code << 16);
}

#endif
