/* SPDX-License-Identifier: MIT */
/* The host memory where a paced NIC meets the kernel that copies for it. Valid as C and as CUDA. */
#ifndef FERRY_STANDIN_ENGINE_H
#define FERRY_STANDIN_ENGINE_H

#include "proto/base.h"

enum {
	ENGINE_LANES = 1024,
	ENGINE_COPIES = 1024,
	LAP_SHIFT = 56,
};

enum copy_word {
	COPY_TO,
	COPY_FROM,
	COPY_BYTES,
	COPY_WORDS = 4,
};

struct engine_queue {
	/* Each word carries its lap, so one trip over PCIe both finds a copy and reads it. */
	uint64_t copies[ENGINE_COPIES][COPY_WORDS];
	/* By the kernel: twice the copies that are done, and one more once it takes no others. */
	alignas(LINE_BYTES) uint64_t state;
};

/* Never 0, which is what the kernel has for a word that it has not loaded. */
DEV_INLINE uint64_t lap_of(uint64_t copy)
{
	return (copy / ENGINE_COPIES % 128 + 1) << LAP_SHIFT;
}

#endif
