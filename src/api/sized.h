/* SPDX-License-Identifier: MIT */
/* The public structs, which start with their size so that they can grow. */
#ifndef FERRY_API_SIZED_H
#define FERRY_API_SIZED_H

#include <stddef.h>

/*
 * Copies a caller's struct. A newer caller's extra fields must be zero, and those that an older one
 * lacks are; its struct has at least `first_bytes`.
 */
int sized_copy_from(void *to, size_t bytes, const void *from, size_t first_bytes, const char *name);

/* For a struct that has never grown. */
#define sized_copy(to, bytes, from, name) sized_copy_from(to, bytes, from, bytes, name)

#endif
