/* SPDX-License-Identifier: MIT */
/* The shape of a GPU's block, which the kernels and their launcher share. */
#ifndef FERRY_PROTO_BLOCK_H
#define FERRY_PROTO_BLOCK_H

/* A full block takes all of an SM's registers, so a budget of SMs is a number of blocks. */
enum {
	BLOCK_THREADS = 512, /* one coop, or split evenly among several */
	COOPS_PER_SM = 4,
	SHMEM_BYTES = 63 << 10,	     /* which is more than a kernel can declare */
	TABLE_COPY_BYTES = 12 << 10, /* that follow it in the masked build */
};

#endif
