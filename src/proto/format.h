/* SPDX-License-Identifier: MIT */
/* What the kernels need to know of the formats. plan/formats.c has their table. */
#ifndef FERRY_PROTO_FORMAT_H
#define FERRY_PROTO_FORMAT_H

#include "proto/base.h"

enum {
	BF16_BYTES = 2,
	/* Columns that share a scale. */
	FP8_BLOCK = 128,
	MXFP8_BLOCK = 32,
	NVFP4_BLOCK = 16,
	SCALE_TILE_ROWS = 128, /* see FERRY_TILED_SCALES */
};

DEV_INLINE bool format_is_fp8(uint32_t format)
{
	return format == FERRY_FP8 || format == FERRY_FP8_POW2 || format == FERRY_FP8_UE8M0;
}

HOST_DEV_INLINE bool format_is_microscaled(uint32_t format)
{
	return format == FERRY_MXFP8 || format == FERRY_NVFP4;
}

/* Of a value that a combine adds up. */
DEV_INLINE uint32_t format_value_bytes(uint32_t format)
{
	return format == FERRY_FP32 ? 4 : 2;
}

#endif
