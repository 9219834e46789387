/* SPDX-License-Identifier: MIT */
/* A batch of rows, as the protocol hands it to the operations of rows.h. */
#ifndef FERRY_KERNEL_BATCH_H
#define FERRY_KERNEL_BATCH_H

#include "kernel/arch.h"
#include "proto/kernel_args.h"

/*
 * Row i is `one[i]`, and has count[i] partners in `many`, from index i * flow.width. They are its
 * copies, or the operands of its sum.
 *
 * A sum may have one run of inner operands, which are weighted, added up and rounded to BF16 on
 * their own: so a rank can add its rows where they lie. Other operands have the weight 1.
 */
struct batch {
	uint32_t count[GROUP_TOKENS];
	uint8_t inner_first[GROUP_TOKENS], inner_count[GROUP_TOKENS];
	char *one[GROUP_TOKENS], *one_scales[GROUP_TOKENS];
	char *many[BATCH_OPERANDS];
	union {
		char *many_scales[BATCH_OPERANDS]; /* a dispatch's */
		char *partials[BATCH_OPERANDS];	   /* a combine's: see combine/operands.h */
	};
	float weight[BATCH_OPERANDS];
};

/* A batch's n rows have `bytes` as they are written, and `most` of their partners count. */
struct flow {
	uint32_t n, width, most, bytes;
	uint8_t aligned, uncached;
};

/* A row's scales. Steps are in bytes. */
struct scales {
	uint32_t count, bytes;
	uint64_t from_step, to_step;
};

/* `ends` are FROM_CALLER and TO_CALLER. */
DEV_INLINE struct flow flow_of(const struct kernel_args *args, uint32_t n, uint32_t width,
			       uint32_t ends)
{
	struct flow f;

	f.n = n;
	f.width = f.most = width;
	f.bytes = args->row.payload_bytes;
	f.aligned = (uint8_t)args->call.aligned;
	f.uncached = (uint8_t)(ends & args->schedule.uncached);
	return f;
}

DEV_INLINE struct scales scales_of(const struct row_layout *row, uint64_t from_step,
				   uint64_t to_step)
{
	struct scales s = {row->scale_count, row->scale_bytes, from_step, to_step};

	return s;
}

DEV_INLINE uint32_t scale_load(const char *at, uint32_t bytes)
{
	if (bytes == 4)
		return *(const uint32_t *)at;
	if (bytes == 2)
		return *(const uint16_t *)at;
	return *(const uint8_t *)at;
}

DEV_INLINE void scale_store(char *at, uint32_t bytes, uint32_t scale)
{
	if (bytes == 4)
		*(uint32_t *)at = scale;
	else if (bytes == 2)
		*(uint16_t *)at = (uint16_t)scale;
	else
		*(uint8_t *)at = (uint8_t)scale;
}

/* Sets an element of the caller's int32_t or int64_t array. */
DEV_INLINE void number_store(void *numbers, uint32_t bytes, size_t at, int32_t value)
{
	if (bytes == 4)
		((int32_t *)numbers)[at] = value;
	else
		((int64_t *)numbers)[at] = value;
}

#endif
