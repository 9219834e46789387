/* SPDX-License-Identifier: MIT */
/* The shape of a block, which the kernels and their launcher share. */
#ifndef FERRY_PROTO_BLOCK_H
#define FERRY_PROTO_BLOCK_H

/* A block takes all of an SM's registers, so a budget of SMs is a number of blocks. */
enum {
	MAX_LANES = 512, /* of a block, which is one crew or is split among several */
	CREWS_PER_SM = 4,
	DESKS_BYTES = 55 << 10, /* of shared memory, which is more than a kernel can declare */
};

#endif
