/* SPDX-License-Identifier: MIT */
/* A GPU's instructions for the narrow floats of kernel/floats.h, two or more values at a time. */
#ifndef FERRY_KERNEL_ARCH_CUDA_FLOATS_CUH
#define FERRY_KERNEL_ARCH_CUDA_FLOATS_CUH

#include "kernel/fp8.h"
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

DEV_INLINE uint32_t pair_round(float low, float high)
{
	__nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);

	return pair.x | (uint32_t)pair.y << 16;
}

DEV_INLINE uint4 vec_round(const float *f)
{
	return make_uint4(pair_round(f[0], f[1]), pair_round(f[2], f[3]), pair_round(f[4], f[5]),
			  pair_round(f[6], f[7]));
}

DEV_INLINE uint32_t fp16_pair_round(float low, float high)
{
	__half2_raw pair = __floats2half2_rn(low, high);

	return pair.x | (uint32_t)pair.y << 16;
}

/* Below sm_89, CUDA's own goes through doubles. __fmul_rn() is never fused with a sum. */
DEV_INLINE uint32_t quad_quantise(float4 v, float factor)
{
	v = make_float4(__fmul_rn(v.x, factor), __fmul_rn(v.y, factor), __fmul_rn(v.z, factor),
			__fmul_rn(v.w, factor));
#if __CUDA_ARCH__ >= 890
	return __nv_fp8x4_e4m3(v).__x;
#else
	return e4m3_round(v.x) | e4m3_round(v.y) << 8 | e4m3_round(v.z) << 16 |
	       e4m3_round(v.w) << 24;
#endif
}

DEV_INLINE float2 e4m3_pair_load(uint32_t codes)
{
#if __CUDA_ARCH__ >= 890
	return __half22float2(__nv_cvt_fp8x2_to_halfraw2((uint16_t)codes, __NV_E4M3));
#else
	return make_float2(e4m3_load(codes & 0xff), e4m3_load(codes >> 8 & 0xff));
#endif
}

#endif
