/* SPDX-License-Identifier: MIT */
/* Rows on their way, as the protocol hands them to the operations of rows.h. */
#ifndef FERRY_KERNEL_FLOW_H
#define FERRY_KERNEL_FLOW_H

#include "kernel/arch.h"
#include "proto/kernel_args.h"

/* What all rows of a work item have in common. */
struct flow {
	uint32_t rows;	/* that a coop has in hand. The fewer they are, the shorter their pieces. */
	uint32_t bytes; /* of each, as it is written */
	uint32_t format; /* FERRY_BYTES, unless it is to be quantised */
	uint32_t scale_count, scale_bytes;
	uint32_t stamp; /* of its cells, if it has any */
	bool aligned;
	bool is_urgent; /* it is one row, and a whole call waits for it */
	bool is_nested; /* its sums are */
	bool is_final;	/* its sums are the caller's, and so may have rows from other nodes */
	bool is_listed; /* a barrier has followed the listing of its moves */
	uint8_t uncached;
	const struct sum_formats *formats; /* a combine's */
};

/* A row and its scales. */
struct row_ref {
	char *row, *scales;
	uint64_t scale_step; /* in bytes */
};

/* Where the rows of a slice go. */
struct moves {
	struct row_ref copy[GROUP_SLOTS]; /* [rows][topk] */
	uint8_t copies[GROUP_TOKENS];
};

/*
 * A sum adds up groups of operands, each rounded to its format first. A nested sum's have groups
 * too. The last operand of a group says what becomes of it.
 */
enum {
	ENDS_GROUP = 1,
	ENDS_INNER = 2,
	ENDS_IN_FP8 = 4, /* the group is quantised and scaled back, instead of being rounded */
	IS_FP8 = 8,	 /* so is this operand's row already, which is a group by itself */
};

struct operand {
	alignas(16) const char *row;
	float weight;
	uint32_t ends;
};

/* What a sum needs. The first two come to the same bits with less work. */
enum sum_kind {
	SUM_PLAIN,    /* no weights, and one group or only groups of one */
	SUM_WEIGHTED, /* one group */
	SUM_GROUPED,
	SUM_TO_FP8 = 4, /* a flag for any of them: the result is quantised */
};

/* Adds up `count` operands from `first`, unless `to` is NULL. */
struct sum {
	alignas(16) char *to;
	uint32_t first;
	uint16_t count, kind;
};

/* The same cells at some of a node's ranks. */
struct recipients {
	uint64_t *at_first; /* rank */
	uint64_t step_bytes;
	uint32_t ranks; /* a bit for each */
};

DEV_INLINE uint64_t *lowest_recipient(struct recipients to)
{
	return (uint64_t *)((char *)to.at_first + lowest_bit(to.ranks) * to.step_bytes);
}

/* A coop may take only the n-th of so many shares of each row. */
struct share {
	uint16_t nth, of;
};

DEV_INLINE struct share share_of(uint32_t part, struct divisor shares)
{
	const struct share share = {(uint16_t)divide(part, shares).remainder, (uint16_t)shares.n};

	return share;
}

DEV_INLINE struct share whole_rows(void)
{
	const struct share share = {0, 1};

	return share;
}

/* `ends` are FROM_CALLER and TO_CALLER. */
DEV_INLINE struct flow flow_of(const struct kernel_args *args, uint32_t rows, uint32_t ends)
{
	struct flow f;

	f.rows = rows;
	f.bytes = args->row.payload_bytes;
	f.format = FERRY_BYTES;
	f.scale_count = args->row.scale_count;
	f.scale_bytes = args->row.scale_bytes;
	f.stamp = 0;
	f.is_listed = f.is_urgent = f.is_nested = false;
	f.is_final = ends & TO_CALLER;
	f.aligned = !IN_FULL(!args->call.aligned);
	f.uncached = (uint8_t)(ends & args->schedule.uncached);
	f.formats = &args->combine.formats;
	return f;
}

/* The same for the rows that a dispatch takes from its caller. */
DEV_INLINE struct flow flow_of_tokens(const struct kernel_args *args, uint32_t rows, uint32_t ends)
{
	struct flow f = flow_of(args, rows, ends | FROM_CALLER);

	if (format_is_fp8(args->call.shape[SHAPE_FORMAT]))
		f.format = args->call.shape[SHAPE_FORMAT];
	return f;
}

/* A row of the caller's array. */
DEV_INLINE struct row_ref array_row(const struct array *array, uint32_t row)
{
	struct row_ref ref = {array->rows + row * array->row_step,
			      array->scales + row * array->scale_row_step,
			      array->scale_column_step};

	return ref;
}

/* Moves an array's addresses by so many bytes, modulo 2^64. */
DEV_INLINE struct array array_moved(struct array array, uintptr_t by)
{
	/* NOLINTBEGIN(performance-no-int-to-ptr) */
	array.rows = (char *)((uintptr_t)array.rows + by);
	array.scales = (char *)((uintptr_t)array.scales + by);
	/* NOLINTEND(performance-no-int-to-ptr) */
	return array;
}

/* The row that lies so many bytes after its first, modulo 2^64, as do its scales. */
DEV_INLINE struct row_ref array_row_at(const struct array *array, uint64_t offset)
{
	const struct array moved = array_moved(*array, offset);

	return array_row(&moved, 0);
}

/* The array's rows from one of them on. */
DEV_INLINE struct array array_from(struct array array, uint32_t row)
{
	const struct row_ref first = array_row(&array, row);

	array.rows = first.row;
	array.scales = first.scales;
	return array;
}

/* A row where scales may lie by section. */
DEV_INLINE struct row_ref array_row_in(const struct array *array, uint32_t row, uint32_t section)
{
	const struct row_ref ref = {
		array->rows + row * array->row_step,
		array->scales + (row * array->scale_row_step + section * array->scale_section_gap),
		array->scale_column_step};

	return ref;
}

/* A row of a dispatch's output. */
DEV_INLINE struct row_ref received_row(const struct kernel_args *args, uint32_t row,
				       uint32_t section)
{
	struct row_ref ref = array_row_in(&args->out, row, section);

	if (IN_FULL(args->call.flags & FERRY_TILED_SCALES)) {
		const uint32_t nth = row - section * args->route.stride,
			       in_tile = nth % SCALE_TILE_ROWS;

		ref.scales += sizeof(uint32_t) * ((size_t)(nth - in_tile) * args->row.scale_count +
						  (in_tile % 32 * 4 + in_tile / 32));
	}
	return ref;
}

DEV_INLINE uint32_t scale_load(const char *at, uint32_t bytes)
{
	if (!RARELY(bytes != 4))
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
