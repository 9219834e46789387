/* SPDX-License-Identifier: MIT */
/* A stub of CUDA beneath a libfabric that was built for it. Its GPU's memory is the host's. */
#ifndef FERRY_FAKE_CUDA_H
#define FERRY_FAKE_CUDA_H

#include <stddef.h>

/* From now on, CUDA says that these bytes are a GPU's. */
void fake_cuda_pretend(void *at, size_t bytes);

/* The last call that a proxy thread has made, or NULL. */
const char *fake_cuda_proxy_call(void);

#endif
