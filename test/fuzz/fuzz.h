/* SPDX-License-Identifier: MIT */
/* What libFuzzer's targets share. The sanitizers find stray accesses, and HOLDS() wrong results. */
#ifndef FERRY_TEST_FUZZ_H
#define FERRY_TEST_FUZZ_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define HOLDS(claim)                                                                               \
	((claim) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #claim), abort()))

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

/* Spoils good records: each three bytes of the input are a place, and the bits to flip there. */
static inline void spoil(void *records, size_t room, const uint8_t *data, size_t bytes)
{
	for (size_t i = 0; room && i + 3 <= bytes; i += 3)
		((uint8_t *)records)[(size_t)(data[i] | data[i + 1] << 8) % room] ^= data[i + 2];
}

#endif
