/* SPDX-License-Identifier: MIT */
/* The sizes that follow from the table of formats. */
#ifndef FERRY_PLAN_FORMATS_H
#define FERRY_PLAN_FORMATS_H

#include "proto/format.h"

/* Of a row, as a dispatch delivers it or a combine takes it. */
uint64_t format_row_bytes(uint32_t format, uint32_t hidden);

/* The 32-bit words of scales that quantising gives a row, or 0. */
uint32_t format_scale_words(uint32_t format, uint32_t hidden);

#endif
