/* SPDX-License-Identifier: MIT */
/* What every header of proto/ starts from. They are all valid as C and as CUDA. */
#ifndef FERRY_PROTO_BASE_H
#define FERRY_PROTO_BASE_H

#include "util/arith.h"
#include <assert.h>
#include <ferry_device.cuh>
#include <stdalign.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Functions that the kernels call. Compiled as C, they serve CPU ranks and the host. */
#ifdef __CUDACC__
#define DEV_INLINE static __device__ __forceinline__
#define HOST_DEV_INLINE static __host__ __device__ __forceinline__
#define DEV_NOINLINE static __device__ __noinline__ __attribute__((unused))
#else
#define DEV_INLINE static inline
#define HOST_DEV_INLINE static inline
#define DEV_NOINLINE static __attribute__((noinline, unused))
#endif

enum {
	LINE_BYTES = 128, /* a GPU's cache line */
	SECTOR_BYTES = 32,
	PAGE_BYTES = 64 << 10, /* of a window: the largest that aarch64 uses */
	CHANNELS = 2,	       /* calls that can be open at once */
	MAX_RAILS = 4,	       /* NICs of a rank */
	MAX_BUF_SLOTS = 128,   /* chunks that a buffer can hold */
	ROUNDS = 4,	       /* a buffer's slots are credited in this many equal parts */
	MIN_WRITE_BYTES = 256, /* cxi copies smaller writes through the CPU */
	NOBODY = UINT16_MAX,   /* in place of a rank or a node */
};

/* Hands out consecutive, aligned pieces of a region: returns the offset of the next `bytes`. */
static inline uint64_t region_take(uint64_t *end, uint64_t bytes)
{
	uint64_t at = *end;

	*end += ROUND_UP(bytes, LINE_BYTES);
	return at;
}

#endif
