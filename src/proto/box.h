/* SPDX-License-Identifier: MIT */
/*
 * A box is what one rank of a node has at another for stamped calls. It holds nothing but cells,
 * each of which has 32 bits of data below the stamp of the call that wrote it. A cell is written
 * and read whole, so it needs neither a fence nor a signal, and its data may have any bits.
 *
 *   box    BOX_SLOTS slots | BOX_TOKENS rows | tags | words | loans
 *   slot   dst_index, in two | a field of the shape | weight
 *   row    piece 0 | piece 1 | ...
 *   piece  PIECE_STRIPS strips | scales, in a dispatch. A combine's strips follow each other.
 *
 * With more tokens the rows lie elsewhere. A box then has a tag for each token, which follows a
 * fence; a word for each count or new weight; and a pair of cells for each slot whose row is lent.
 */
#ifndef FERRY_PROTO_BOX_H
#define FERRY_PROTO_BOX_H

#include "proto/signal.h"

enum {
	BOX_RANKS = 8, /* the most of a group that has boxes */
	BOX_TOKENS = 8,
	BOX_BATCHES = 2,
	BOX_SLOTS = 32 * BOX_BATCHES,
	SLOT_CELLS = 4,

	STRIP_BYTES = 512, /* of a row. Each device has its own order for a strip's cells. */
	STRIP_CELLS = STRIP_BYTES / 4,
	PIECE_STRIPS = 2,
	PIECE_BYTES = PIECE_STRIPS * STRIP_BYTES,
	PIECE_SCALE_CELLS = 64,
	PIECE_CELLS = PIECE_STRIPS * STRIP_CELLS + PIECE_SCALE_CELLS,

	BOX_PIECES = BOX_TOKENS * 16,

	TAGGED_TOKENS = 256,
	TAGGED_SLOTS = 11 * TAGGED_TOKENS,

	BOX_ROWS_AT = BOX_SLOTS * SLOT_CELLS,
	BOX_TAGS_AT = BOX_ROWS_AT + BOX_PIECES * PIECE_CELLS,
	BOX_WORDS_AT = BOX_TAGS_AT + TAGGED_TOKENS,
	BOX_LOANS_AT = BOX_WORDS_AT + TAGGED_SLOTS,
	BOX_CELLS = BOX_LOANS_AT + 2 * TAGGED_SLOTS,
};

/*
 * A rank's intent tells its node how it makes a call. It is the call's sequence number, plus one of
 * these.
 */
enum {
	INTENT_STAMPED = 1, /* plus a dispatch's tokens, or 1 for a combine that lends */
	INTENT_UNSTAMPED = INTENT_STAMPED + TAGGED_TOKENS + 1,
};

/* Stamps rise from 1 throughout an epoch of a channel's sequence numbers. */
#define EPOCH_SEQS ((uint64_t)SEQ_PER_CALL << 31)

DEV_INLINE uint32_t stamp_of(uint64_t seq)
{
	return (uint32_t)(seq % EPOCH_SEQS / SEQ_PER_CALL) + 1;
}

DEV_INLINE uint64_t cell_of(uint32_t stamp, uint32_t data)
{
	return (uint64_t)stamp << 32 | data;
}

/* Two cells, which a GPU moves together. */
struct cell_pair {
	uint64_t first, second;
};

DEV_INLINE uint64_t pair_data(struct cell_pair pair)
{
	return pair.second << 32 | (uint32_t)pair.first;
}

/* 0 if both have the stamp. */
DEV_INLINE uint32_t pair_staleness(struct cell_pair pair, uint32_t stamp)
{
	return ((uint32_t)(pair.first >> 32) ^ stamp) | ((uint32_t)(pair.second >> 32) ^ stamp);
}

#endif
