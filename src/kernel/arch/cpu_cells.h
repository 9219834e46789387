/* SPDX-License-Identifier: MIT */
/* The operations of kernel/rows.h on boxes, on a CPU. A warp's first lane does the work. */
#ifndef FERRY_KERNEL_ARCH_CPU_CELLS_H
#define FERRY_KERNEL_ARCH_CPU_CELLS_H

#include "kernel/arch/cpu_move.h"
#include "kernel/arch/cpu_sum.h"

/* The data of a piece's cells. */
struct piece {
	union {
		uint32_t words[PIECE_CELLS];
		uint16_t values[2 * PIECE_CELLS];
	};
};

static_assert(PIECE_BYTES / BF16_BYTES <= SUM_COLUMNS, "one sum covers a piece");

DEV_INLINE void cells_store(uint64_t *cells, uint32_t n, uint32_t stamp, const struct piece *p)
{
	for (uint32_t i = 0; i < n; i += 2)
		pair_store(cells + i, stamp, p->words[i], p->words[i + 1]);
}

DEV_INLINE bool cells_load(const uint64_t *cells, uint32_t n, uint32_t stamp, struct piece *p)
{
	for (uint32_t i = 0; i < n; i += 2) {
		const struct cell_pair pair = pair_load(cells + i);

		if (pair_staleness(pair, stamp))
			return false;
		p->words[i] = (uint32_t)pair.first;
		p->words[i + 1] = (uint32_t)pair.second;
	}
	return true;
}

DEV_INLINE struct row_ref piece_as_row(struct piece *p)
{
	return (struct row_ref){(char *)p->words, (char *)p->words + PIECE_BYTES, sizeof(uint32_t)};
}

/* The flow of the n-th piece alone. Its scales count in words of the caller's. */
DEV_INLINE struct flow piece_flow(struct flow f, uint32_t nth, uint32_t scales)
{
	f.bytes = count_within(f.bytes, nth * PIECE_BYTES, PIECE_BYTES);
	f.scale_count = count_within(f.scale_count, nth * scales, scales);
	return f;
}

DEV_INLINE uint32_t scales_of_piece(struct flow f)
{
	const uint32_t blocks = PIECE_BYTES / FP8_BLOCK;

	if (!format_is_fp8(f.format))
		return PIECE_SCALE_CELLS;
	return f.format == FERRY_FP8_UE8M0 ? DIV_UP(blocks, 4) : blocks;
}

DEV_INLINE struct row_ref row_from_piece(struct flow f, struct row_ref row, uint32_t nth)
{
	row.row += (size_t)nth * PIECE_BYTES;
	if (f.scale_count)
		row.scales += (size_t)nth * scales_of_piece(f) * row.scale_step;
	return row;
}

DEV_INLINE void piece_post(struct flow f, struct row_ref from, uint32_t nth, struct recipients to)
{
	const struct flow own = piece_flow(f, nth, scales_of_piece(f));
	struct piece p = {0};
	const struct row_ref copy = piece_as_row(&p);

	if (lane())
		return;
	if (format_is_fp8(f.format))
		row_quantise(own, (const uint16_t *)from.row + (size_t)nth * PIECE_BYTES, &copy, 1);
	else
		row_copy(own, row_from_piece(f, from, nth), copy);
	for (; to.ranks; to.ranks &= to.ranks - 1)
		cells_store(lowest_recipient(to), PIECE_CELLS, f.stamp, &p);
}

DEV_INLINE bool piece_fetch(struct flow f, const uint64_t *cells, uint32_t nth,
			    const struct row_ref *to, uint32_t copies)
{
	struct piece p;

	if (!warp_all(lane() || cells_load(cells, PIECE_CELLS, f.stamp, &p)))
		return false;
	for (uint32_t n = 0; !lane() && n < copies; n++)
		row_copy(piece_flow(f, nth, scales_of_piece(f)), piece_as_row(&p),
			 row_from_piece(f, to[n], nth));
	return true;
}

DEV_INLINE void sum_post(struct flow f, const struct operand *operands, struct sum sum,
			 uint32_t nth)
{
	const uint32_t bytes = count_within(f.bytes, nth * PIECE_BYTES, PIECE_BYTES);
	struct piece p = {0};

	if (lane())
		return;
	columns_sum(f, operands, sum,
		    (struct columns){nth * PIECE_BYTES / BF16_BYTES, bytes / BF16_BYTES}, p.values);
	cells_store((uint64_t *)sum.to + (size_t)nth * PIECE_STRIPS * STRIP_CELLS,
		    PIECE_STRIPS * STRIP_CELLS, f.stamp, &p);
}

DEV_INLINE uint32_t sum_fetch(struct flow f, const struct operand *operands, struct sum sum,
			      uint32_t nth)
{
	const uint32_t bytes = count_within(f.bytes, nth * STRIP_BYTES, STRIP_BYTES);
	struct piece strips[BOX_RANKS];
	struct operand fetched[BOX_RANKS];
	uint32_t stale = 0;

	for (uint32_t t = 0; !lane() && t < sum.count; t++) {
		const uint64_t *cells = (const uint64_t *)operands[sum.first + t].row;

		fetched[t] = (struct operand){(char *)strips[t].values, 1, ENDS_GROUP};
		stale |= bit_if(!cells_load(cells + (size_t)nth * STRIP_CELLS, STRIP_CELLS, f.stamp,
					    &strips[t]),
				t);
	}
	sum.first = 0;
	if (!lane() && !stale)
		columns_sum(f, fetched, sum, (struct columns){0, bytes / BF16_BYTES},
			    sum.to + (size_t)nth * STRIP_BYTES);
	return warp_bits(stale);
}

#endif
