/* SPDX-License-Identifier: MIT */
/* Small arithmetic. Valid as C and as CUDA. */
#ifndef FERRY_UTIL_ARITH_H
#define FERRY_UTIL_ARITH_H

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof(*(array)))

/* For an option in which zero or NULL asks for the default. */
#define OR_DEFAULT(value, fallback) ((value) ? (value) : (fallback))

#endif
