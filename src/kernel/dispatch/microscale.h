/* SPDX-License-Identifier: MIT */
/* Quantises to MXFP8 and NVFP4. A thread has whole blocks, so one source serves both devices. */
#ifndef FERRY_KERNEL_DISPATCH_MICROSCALE_H
#define FERRY_KERNEL_DISPATCH_MICROSCALE_H

#include "kernel/floats.h"
#include "kernel/flow.h"

enum {
	RUN_COLUMNS = MXFP8_BLOCK, /* that a thread takes at once */
	UE8M0_NAN = 0xff,
};

/* What a GPU loads or stores at once. */
struct vector {
	alignas(16) uint32_t word[4];
};

struct run_values {
	struct vector pairs[RUN_COLUMNS * sizeof(uint16_t) / sizeof(struct vector)];
};

/* NVFP4 fills half of it. */
struct run_codes {
	struct vector codes[RUN_COLUMNS / sizeof(struct vector)];
	uint32_t scales;
};

DEV_INLINE float run_value(const struct run_values *values, uint32_t column)
{
	return bf16_load(values->pairs[column / 8].word[column / 2 % 4] >> column % 2 * 16);
}

DEV_INLINE uint32_t largest_magnitude(const struct run_values *values, uint32_t first, uint32_t n)
{
	uint32_t largest = 0;

	UNROLL
	for (uint32_t i = first; i < first + n; i++)
		largest = MAX(largest, magnitude_of(run_value(values, i)));
	return largest;
}

DEV_INLINE void mxfp8_quantise(const struct run_values *values, struct run_codes *to)
{
	const uint32_t largest = largest_magnitude(values, 0, MXFP8_BLOCK);
	/* 448 is 1.75 * 2^8, so a mantissa above 1.75 takes the next power. */
	const uint32_t power = MAX((largest + 0x1fffff) >> FLOAT_MANTISSA_BITS, 8U) - 8;
	const float factor = float_of((254 - power) << FLOAT_MANTISSA_BITS);

	to->scales = largest < FLOAT_INFINITY ? power : (uint32_t)UE8M0_NAN;
	if (to->scales == UE8M0_NAN)
		return;
	UNROLL
	for (uint32_t i = 0; i < MXFP8_BLOCK; i++)
		to->codes[i / 16].word[i / 4 % 4] |= e4m3_round(run_value(values, i) * factor)
						     << i % 4 * 8;
}

DEV_INLINE void nvfp4_quantise(const struct run_values *values, uint32_t block, float global_scale,
			       struct run_codes *to)
{
	const uint32_t first = block * NVFP4_BLOCK;
	const uint32_t largest = largest_magnitude(values, first, NVFP4_BLOCK);
	const bool is_finite =
		largest < FLOAT_INFINITY && global_scale >= 0x1p-100F && global_scale <= 0x1p100F;
	const uint32_t scale = is_finite ? e4m3_round(float_of(largest) * (1.0F / 6) * global_scale)
					 : (uint32_t)E4M3_NAN;
	float factor;

	to->scales |= scale << block * 8;
	if (!scale || scale == E4M3_NAN)
		return;
	factor = quotient_of(global_scale, e4m3_load(scale));
	UNROLL
	for (uint32_t i = first; i < first + NVFP4_BLOCK; i++)
		to->codes[0].word[i / 8] |= e2m1_round(run_value(values, i) * factor) << i % 8 * 4;
}

/* One thread. A run that lies past the row's end has only scales, which fill the last word. */
DEV_INLINE void run_codes_store(const struct run_codes *from, bool is_nvfp4, uint32_t run,
				bool is_inside, struct row_ref to)
{
	struct vector *codes = (struct vector *)to.row;

	if (is_nvfp4)
		((uint16_t *)(to.scales + run / 2 * to.scale_step))[run % 2] =
			(uint16_t)from->scales;
	else
		((uint8_t *)(to.scales + run / 4 * to.scale_step))[run % 4] = (uint8_t)from->scales;
	if (is_inside && is_nvfp4) {
		codes[run] = from->codes[0];
	} else if (is_inside) {
		codes[2 * (size_t)run] = from->codes[0];
		codes[2 * (size_t)run + 1] = from->codes[1];
	}
}

/* As rows_move(), for n of the caller's tokens. It begins with a barrier. */
DEV_NOINLINE void tokens_microscale(const struct kernel_args *args, uint32_t token, uint32_t n,
				    const struct moves *moves)
{
	const bool is_nvfp4 = args->call.shape[SHAPE_FORMAT] == FERRY_NVFP4;
	const float global_scale = args->dispatch.global_scale ? *args->dispatch.global_scale : 1;
	const uint32_t runs = args->row.scale_count * (is_nvfp4 ? 2 : 4);

	coop_sync();
	coop_for (unit, n * runs) {
		const uint32_t i = unit / runs, run = unit % runs;
		const bool is_inside = run * RUN_COLUMNS < args->call.shape[SHAPE_HIDDEN];
		struct run_codes codes = {{{{0}}}, 0};

		if (is_inside && moves->copies[i]) {
			const struct run_values values =
				((const struct run_values *)array_row(&args->in, token + i)
					 .row)[run];

			if (is_nvfp4) {
				nvfp4_quantise(&values, 0, global_scale, &codes);
				nvfp4_quantise(&values, 1, global_scale, &codes);
			} else {
				mxfp8_quantise(&values, &codes);
			}
		}
		thread_for (copy, 0, moves->copies[i])
			run_codes_store(&codes, is_nvfp4, run, is_inside,
					moves->copy[i * args->route.topk + copy]);
	}
}

#endif
