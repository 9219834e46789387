/* SPDX-License-Identifier: MIT */
#include "plan/formats.h"
#include <limits.h>

/* clang-format off */
static const struct ferry_format_info formats[] = {
	/*                    name        given  bits  block        scale  combines */
	[FERRY_BF16]      = {"bf16",      16,    16,   0,           0,     true},
	[FERRY_FP16]      = {"fp16",      16,    16,   0,           0,     true},
	[FERRY_FP32]      = {"fp32",      32,    32,   0,           0,     true},
	[FERRY_BYTES]     = {"bytes",     8,     8,    0,           0,     false},
	[FERRY_FP8]       = {"fp8",       16,    8,    FP8_BLOCK,   32,    false},
	[FERRY_FP8_POW2]  = {"fp8_pow2",  16,    8,    FP8_BLOCK,   32,    false},
	[FERRY_FP8_UE8M0] = {"fp8_ue8m0", 16,    8,    FP8_BLOCK,   8,     false},
	[FERRY_MXFP8]     = {"mxfp8",     16,    8,    MXFP8_BLOCK, 8,     false},
	[FERRY_NVFP4]     = {"nvfp4",     16,    4,    NVFP4_BLOCK, 8,     false},
};
/* clang-format on */

const struct ferry_format_info *ferry_format_info(uint32_t format)
{
	return format < ARRAY_LENGTH(formats) ? &formats[format] : NULL;
}

uint64_t format_row_bytes(uint32_t format, uint32_t hidden)
{
	return (uint64_t)hidden * formats[format].bits / CHAR_BIT;
}

uint32_t format_scale_words(uint32_t format, uint32_t hidden)
{
	const struct ferry_format_info *f = &formats[format];

	return f->block ? (uint32_t)DIV_UP(DIV_UP((uint64_t)hidden, f->block) * f->scale_bits, 32)
			: 0;
}
