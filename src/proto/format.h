/* SPDX-License-Identifier: MIT */
/* What each enum ferry_format means for the size of a row. */
#ifndef FERRY_PROTO_FORMAT_H
#define FERRY_PROTO_FORMAT_H

#include "proto/base.h"

enum {
	BF16_BYTES = 2,
	FP8_BLOCK = 128, /* columns that share a scale */
	FORMATS = FERRY_FP8_UE8M0 + 1,
};

DEV_INLINE bool format_quantises(uint32_t format)
{
	return format == FERRY_FP8 || format == FERRY_FP8_POW2 || format == FERRY_FP8_UE8M0;
}

/* Of an element that a dispatch reads. */
static inline uint32_t format_in_bytes(uint32_t format)
{
	return format == FERRY_BYTES ? 1 : BF16_BYTES;
}

/* Of an element that it sends and delivers. */
static inline uint32_t format_out_bytes(uint32_t format)
{
	return format == FERRY_BF16 ? BF16_BYTES : 1;
}

/* The 32-bit words of scales that a format which quantises gives a row. */
static inline uint32_t format_scale_words(uint32_t format, uint32_t hidden)
{
	uint32_t blocks = (uint32_t)DIV_UP((uint64_t)hidden, FP8_BLOCK);

	return format == FERRY_FP8_UE8M0 ? DIV_UP(blocks, 4) : blocks;
}

#endif
