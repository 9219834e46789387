/* SPDX-License-Identifier: MIT */
/*
 * The header that opens a buffer. It describes the call, so that ranks can check that they agree.
 */
#ifndef FERRY_PROTO_HEADER_H
#define FERRY_PROTO_HEADER_H

#include "proto/base.h"

enum call_kind {
	CALL_BARRIER,
	CALL_ROUTE,
	CALL_DISPATCH,
	CALL_ROUTE_AND_DISPATCH,
	CALL_WEIGHTS, /* a combine's new weights, sent first as a dispatch of empty rows */
	CALL_COMBINE,
	COLLECTIVE_KINDS,

	/* These involve no other rank. */
	CALL_TALLY = COLLECTIVE_KINDS,
	CALL_WEIGH,
	CALL_MASK_SET,
	CALL_MASK_QUERY,
	CALL_MASK_RESET,
	CALL_MEND, /* does no more than any launch does first after a reset */
};

enum shape_field {
	SHAPE_KIND,
	SHAPE_MAX_TOKENS,
	SHAPE_EXPERTS,
	SHAPE_TOPK,
	SHAPE_FORMAT,
	SHAPE_DTYPE,
	SHAPE_HIDDEN,
	SHAPE_SCALE_DTYPE,
	SHAPE_SCALE_COUNT,
	SHAPE_SCALE_BYTES,
	SHAPE_FLAGS, /* a combine's, with those below */
	SHAPE_ROUTE, /* its id, which the device works out. The host gives the group's part. */
	SHAPE_FIELDS,
	SHAPE_ROW_BYTES = SHAPE_FIELDS, /* only in a fault: `hidden`, where that counts bytes */
};

enum {
	/* A chunk's `slots_apart` follows from the layout, in which ranks may otherwise differ. */
	FLAG_SLOTS_APART = 1 << 30,
	/*
	 * Beside FERRY_SUM_AT_HOME, for the bits of NCCL EP's low latency: a product is not rounded
	 * before it is added, and ranks' rows go by their first slots.
	 */
	FLAG_AS_NCCL = 1 << 29,
};

/*
 * A new route's counts follow it: [the receiving node's ranks][header_columns]. So do a combine's
 * new weights, if they are few: [tokens][topk].
 */
struct header {
	alignas(64) uint32_t shape[SHAPE_FIELDS];
	uint32_t tokens, vote;
	uint32_t in_place; /* a dispatch's header has an offer, and its rank takes up the others' */
	uint32_t credit;   /* the calls that its node has ended on the other channel, modulo 2^32 */
};

/* Rows and their scales in the caller's memory. Steps are in bytes. */
struct array {
	char *rows, *scales;
	uint64_t row_step, scale_row_step, scale_column_step;
	uint64_t scale_section_gap; /* what a section's scales lie beyond the last's rows, modulo
				       2^64 */
};

/*
 * Lets the node write a dispatch's rows straight into a rank's registered arrays. Unless each
 * source has a fixed section, SIGNAL_GRANT later vouches for what follows it: the first row of each
 * source in each column of the counts, as [ranks][header_columns].
 */
struct offer {
	alignas(64) struct array out; /* as if the rank's arrays lay from address 0 */
	uint32_t rows, stride, per_expert;
};

enum {
	OFFER_WORDS = sizeof(struct offer) / sizeof(uint64_t)
};

#endif
