/* SPDX-License-Identifier: MIT */
/* The shape of a block, which the kernels and their launcher share. */
#ifndef FERRY_GPU_LAUNCH_H
#define FERRY_GPU_LAUNCH_H

/* A full block takes all of an SM's registers, so a budget of SMs is a number of blocks. */
#ifndef LANES
#define LANES 128
#define CREWS_PER_SM 4
#endif

#endif
