/* SPDX-License-Identifier: MIT */
/* The memory of a CPU rank's registered arrays, as operations of its device. */
#ifndef FERRY_CPU_ARRAYS_H
#define FERRY_CPU_ARRAYS_H

#include "proto/device.h"

int cpu_reserve(struct device *d, uint64_t bytes, char **base);
void cpu_unreserve(struct device *d, char *base, uint64_t bytes);
int cpu_array_make(struct device *d, char *at, uint64_t bytes, int *fd);
int cpu_array_map(struct device *d, char *at, uint64_t bytes, int fd);
void cpu_array_unmap(struct device *d, char *at, uint64_t bytes);

#endif
