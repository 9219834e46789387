/* SPDX-License-Identifier: MIT */
/* Those of kernel/arch.h's primitives that ferry_device.cuh has for both devices. */
#ifndef FERRY_KERNEL_ARCH_PUBLIC_H
#define FERRY_KERNEL_ARCH_PUBLIC_H

#include <ferry_device.cuh>

#define load_acquire_sys ferry_load_acquire_sys
#define load_relaxed_gpu ferry_load_relaxed_gpu
#define store_release_sys ferry_store_release_sys
#define store_release_gpu ferry_store_release_gpu
#define cas_relaxed_gpu ferry_cas_relaxed_gpu
#define spin_idle ferry_idle

#endif
