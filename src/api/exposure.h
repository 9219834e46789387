/* SPDX-License-Identifier: MIT */
/*
 * What allocating and freeing an array add in a group with signals: the kernels' table of arrays,
 * the NICs, and a round with the remote ranks. Call these with the lock held, once in each such
 * call. `err` is the node's failure so far, and the result is the whole group's.
 */
#ifndef FERRY_API_EXPOSURE_H
#define FERRY_API_EXPOSURE_H

#include "api/group.h"

int array_expose(struct ferry_group *g, const struct heap_array *array, int err);
int array_withdraw(struct ferry_group *g, const struct heap_array *array, int err);

#endif
