/* SPDX-License-Identifier: MIT */
/*
 * The narrow floats by their definitions. BF16 and E4M3 fill the benchmarks' rows, so theirs make
 * no calls, and loops over them vectorise.
 */
#ifndef FERRY_CHECK_NUMBERS_H
#define FERRY_CHECK_NUMBERS_H

#include <math.h>
#include <stdint.h>

union single {
	uint32_t bits;
	float value;
};

enum {
	SINGLE_SIZE = 0x7fffffff, /* all but the sign. As integers, these bits order magnitudes. */
	SINGLE_INFINITY = 0x7f800000,
};

static inline int32_t single_size(float value)
{
	return (int32_t)((union single){.value = value}.bits & SINGLE_SIZE);
}

static inline float two_to_the(int32_t power)
{
	return (union single){(uint32_t)(127 + power) << 23}.value;
}

static inline float bf16_value(uint16_t bits)
{
	return (union single){(uint32_t)bits << 16}.value;
}

static inline uint16_t bf16_nearest(float value)
{
	uint32_t bits = (union single){.value = value}.bits, kept = bits >> 16;

	/* Up from more than a half, or from a half if that makes it even. */
	kept += (int32_t)((bits & 0xffff) + (kept & 1)) > 0x8000;
	return (uint16_t)(single_size(value) > SINGLE_INFINITY ? 0x7fff : kept);
}

static inline float e4m3_value(uint8_t code)
{
	int32_t exponent = code >> 3 & 15, steps = (code & 7) + (exponent ? 8 : 0);
	union single as = {.value = (float)steps * two_to_the(exponent + !exponent - 10)};

	as.bits |= (uint32_t)(code & 0x80) << 24 | ((code & 0x7f) == 0x7f ? SINGLE_SIZE : 0);
	return as.value;
}

static inline uint8_t e4m3_nearest(float value)
{
	int32_t size = single_size(value), most = single_size(448), nan = size > SINGLE_INFINITY;
	union single held = {(uint32_t)(size < most ? size : most)};
	/* In units of the smallest code, 2^-9, binade b counts in steps of 2^b from 8 * 2^b. */
	int32_t power = (int32_t)(held.bits >> 23) - 127 + 9, binade = power > 3 ? power - 3 : 0;
	/* A float from 2^23 up has no fraction, so the sum rounds to the nearest, even step. */
	int32_t steps = (int32_t)(held.value * two_to_the(9 - binade) + 0x1p23F - 0x1p23F);
	int32_t sign = (int32_t)((union single){.value = value}.bits >> 31) & !nan;

	return (uint8_t)(128 * sign + 8 * binade + steps + nan); /* NaN follows the largest code */
}

static inline float fp16_value(uint16_t bits)
{
	const int exponent = bits >> 10 & 31, fraction = bits & 1023;
	float size = exponent ? (float)(1024 + fraction) * two_to_the(exponent - 25)
			      : (float)fraction * 0x1p-24F;

	if (exponent == 31)
		size = fraction ? NAN : INFINITY;
	return bits >> 15 ? -size : size;
}

static inline uint16_t fp16_nearest(float value)
{
	const int power = (single_size(value) >> 23) - 127, binade = power > -14 ? power + 14 : 0;
	const int sign = signbit(value) ? 0x8000 : 0;

	if (isnan(value))
		return 0x7fff;
	if (binade >= 30)
		return (uint16_t)(sign + 0x7c00);
	return (uint16_t)(sign + 1024 * binade +
			  (int)rintf(fabsf(value) * two_to_the(24 - binade)));
}

static inline float e2m1_value(uint8_t code)
{
	static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};

	return code & 8 ? -sizes[code & 7] : sizes[code & 7];
}

static inline uint8_t e2m1_nearest(float value)
{
	uint8_t code = 0;

	for (; code < 7; code++) {
		const float between = (e2m1_value(code) + e2m1_value(code + 1)) / 2;

		if (fabsf(value) < between || (fabsf(value) == between && code % 2 == 0))
			break;
	}
	return signbit(value) ? code + 8 : code;
}

#endif
