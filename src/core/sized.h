/* SPDX-License-Identifier: MIT */
/* The public structs, which start with their size so that they can grow. */
#ifndef FERRY_CORE_SIZED_H
#define FERRY_CORE_SIZED_H

#include <stddef.h>

/* Copies a caller's struct. A newer caller's extra fields must be zero. */
int sized_copy(void *to, size_t bytes, const void *from, const char *name);

#endif
