/* SPDX-License-Identifier: MIT */
/* The reference's arithmetic on a row of n values, in the formats of ferry.h. */
#ifndef FERRY_CHECK_ROWS_H
#define FERRY_CHECK_ROWS_H

#include <ferry.h>

/* For the formats that have no scales. Opaque bytes are only read, and stand for small numbers. */
void row_round(void *to, uint32_t format, const float *from, float gain, size_t n);
void row_widen(float *to, const void *from, uint32_t format, size_t n);
void row_add(float *to, const float *from, float weight, size_t n);

/* Quantises the values as a dispatch does, and replaces them with what their codes stand for. */
void row_quantise(float *values, uint32_t format, float global_scale, uint8_t *codes,
		  uint8_t *scales, size_t n);

/* The same as FERRY_FP8_SUMS does. */
void row_quantise_sum(float *values, size_t n);

#endif
