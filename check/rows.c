/* SPDX-License-Identifier: MIT */
#include "check/rows.h"
#include "check/numbers.h"
#include <stdbool.h>
#include <string.h>

/*
 * A large job's time goes to the functions with this mark. The thread sanitizer cannot start them.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define ROW_LOOP __attribute__((target_clones("avx2", "default"))) static
#else
#define ROW_LOOP static
#endif

ROW_LOOP void bf16_from(uint16_t *to, const float *from, float gain, size_t n)
{
	for (size_t i = 0; i < n; i++)
		to[i] = bf16_nearest(from[i] * gain);
}

ROW_LOOP void bf16_into(float *restrict to, const uint16_t *from, size_t n)
{
	for (size_t i = 0; i < n; i++)
		to[i] = bf16_value(from[i]);
}

ROW_LOOP void products_add(float *restrict to, const float *from, float weight, size_t n)
{
	for (size_t i = 0; i < n; i++)
		to[i] += weight * from[i];
}

/* The largest magnitude, of those whose bits are at most `limit`. */
ROW_LOOP float largest_within(const float *values, int32_t limit, size_t n)
{
	int32_t largest = 0;

	for (size_t i = 0; i < n; i++) {
		int32_t size = single_size(values[i]) > limit ? 0 : single_size(values[i]);

		largest = size > largest ? size : largest;
	}
	return (union single){(uint32_t)largest}.value;
}

ROW_LOOP void e4m3_quantise(uint8_t *restrict codes, float *restrict values, float factor,
			    float scale, size_t n)
{
	for (size_t i = 0; i < n; i++)
		codes[i] = e4m3_nearest(values[i] * factor);
	for (size_t i = 0; i < n; i++)
		values[i] = e4m3_value(codes[i]) * scale;
}

void row_round(void *to, uint32_t format, const float *from, float gain, size_t n)
{
	if (format == FERRY_BF16)
		bf16_from(to, from, gain, n);
	for (size_t i = 0; format == FERRY_FP16 && i < n; i++)
		((uint16_t *)to)[i] = fp16_nearest(from[i] * gain);
	for (size_t i = 0; format == FERRY_FP32 && i < n; i++) {
		union single product = {.value = from[i] * gain};

		if (isnan(product.value))
			product.bits = SINGLE_SIZE;
		memcpy((char *)to + i * sizeof(product), &product, sizeof(product));
	}
}

void row_widen(float *to, const void *from, uint32_t format, size_t n)
{
	if (format == FERRY_BF16)
		bf16_into(to, from, n);
	if (format == FERRY_FP32)
		memcpy(to, from, n * sizeof(*to));
	for (size_t i = 0; format == FERRY_FP16 && i < n; i++)
		to[i] = fp16_value(((const uint16_t *)from)[i]);
	for (size_t i = 0; format == FERRY_BYTES && i < n; i++)
		to[i] = (float)(((const uint8_t *)from)[i] - 128) / 16;
}

void row_add(float *to, const float *from, float weight, size_t n)
{
	products_add(to, from, weight, n);
}

static void fp8_quantise(float *values, uint32_t format, uint8_t *codes, uint8_t *its_scale,
			 size_t n)
{
	const float largest =
		fminf(fmaxf(largest_within(values, SINGLE_INFINITY, n), 1e-4F), bf16_value(0x7f7f));
	float scale = largest * (1.0F / 448), factor = 448 / largest;
	const int power = (int)ceil(log2((double)scale));

	if (format != FERRY_FP8) {
		scale = ldexpf(1, power);
		factor = ldexpf(1, -power);
	}
	if (format == FERRY_FP8_UE8M0)
		*its_scale = (uint8_t)(power + 127);
	else
		memcpy(its_scale, &scale, sizeof(scale));
	e4m3_quantise(codes, values, factor, scale, n);
}

static void mxfp8_quantise(float *values, uint8_t *codes, uint8_t *scale, size_t n)
{
	const float largest = largest_within(values, SINGLE_SIZE, n);
	int power;

	if (!isfinite(largest)) {
		*scale = 0xff;
		for (size_t i = 0; i < n; i++)
			values[i] = NAN, codes[i] = 0;
		return;
	}
	power = (int)fmax(ceil(log2(largest / 448.0)), -127);
	*scale = (uint8_t)(power + 127);
	e4m3_quantise(codes, values, ldexpf(1, -power), ldexpf(1, power), n);
}

static void nvfp4_quantise(float *values, float global_scale, uint8_t *codes, uint8_t *its_scale,
			   size_t n)
{
	const float largest = largest_within(values, SINGLE_SIZE, n);
	const bool has_scale =
		isfinite(largest) && global_scale >= 0x1p-100F && global_scale <= 0x1p100F;
	float scale;

	*its_scale = e4m3_nearest(has_scale ? largest * (1.0F / 6) * global_scale : NAN);
	scale = e4m3_value(*its_scale);
	memset(codes, 0, n / 2);
	for (size_t i = 0; i < n; i++) {
		const uint8_t code =
			scale > 0 ? e2m1_nearest(values[i] * (global_scale / scale)) : 0;

		codes[i / 2] |= (uint8_t)(code << i % 2 * 4);
		values[i] = e2m1_value(code) * scale / global_scale;
	}
}

void row_quantise(float *values, uint32_t format, float global_scale, uint8_t *codes,
		  uint8_t *scales, size_t n)
{
	const struct ferry_format_info *f = ferry_format_info(format);

	for (size_t at = 0; at < n; at += f->block, scales += f->scale_bits / 8) {
		const size_t columns = n - at < f->block ? n - at : f->block;

		if (format == FERRY_NVFP4)
			nvfp4_quantise(values + at, global_scale, codes + at / 2, scales, columns);
		else if (format == FERRY_MXFP8)
			mxfp8_quantise(values + at, codes + at, scales, columns);
		else
			fp8_quantise(values + at, format, codes + at, scales, columns);
	}
}

void row_quantise_sum(float *values, size_t n)
{
	uint8_t codes[128];

	for (size_t at = 0; at < n; at += sizeof(codes)) {
		const size_t columns = n - at < sizeof(codes) ? n - at : sizeof(codes);
		float largest;

		for (size_t i = at; i < at + columns; i++)
			values[i] = isinf(values[i]) ? NAN : values[i];
		largest = fmaxf(largest_within(values + at, SINGLE_INFINITY, columns), 0x1p-100F);
		e4m3_quantise(codes, values + at, 448 / largest, largest * (1.0F / 448), columns);
	}
}
