/* SPDX-License-Identifier: MIT */
/* Finds a libfabric provider that can write with an immediate. */
#ifndef FERRY_FABRIC_PROVIDER_H
#define FERRY_FABRIC_PROVIDER_H

#include <rdma/fabric.h>
#include <stdbool.h>

/* As fabric_open() describes `name` and `loopback`. The caller frees *info. */
int provider_find(const char *name, bool loopback, struct fi_info **info);

/* The core provider's name: "tcp" for "tcp;ofi_rxm". */
void provider_name(const struct fi_info *info, char *name, size_t bytes);

#endif
