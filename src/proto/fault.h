/* SPDX-License-Identifier: MIT */
/* What went wrong in a group. A fault travels to every rank, so it holds no text. */
#ifndef FERRY_PROTO_FAULT_H
#define FERRY_PROTO_FAULT_H

#include "proto/base.h"

enum fault_code {
	FAULT_NONE,
	FAULT_ABORTED = FERRY_FAULT_ABORTED,

	/* A bad argument of a put or a wait. These have the detail `put`. */
	FAULT_RANK = FERRY_FAULT_RANK,
	FAULT_SIGNAL = FERRY_FAULT_SIGNAL,
	FAULT_SOURCE = FERRY_FAULT_SOURCE,
	FAULT_TARGET = FERRY_FAULT_TARGET,

	/* A wait has passed its deadline. These have the detail `wait`. */
	FAULT_WAIT_SIGNAL = FERRY_FAULT_WAIT_SIGNAL,
	FAULT_WAIT_SELF = FERRY_FAULT_WAIT_SELF,
	FAULT_WAIT_HEADER,
	FAULT_WAIT_ROWS,
	FAULT_WAIT_SUMS,
	FAULT_WAIT_CREDIT,
	FAULT_WAIT_ARRAY,

	FAULT_ID,	/* `id`: it is no expert's */
	FAULT_LATE_ID,	/* `id`: a combine names it, and its route does not */
	FAULT_SHAPE,	/* `shape` */
	FAULT_ROWS,	/* `rows`: of the whole route */
	FAULT_STRIDE,	/* `rows`: of its largest section */
	FAULT_ROUTE,	/* the send part was not made as described */
	FAULT_UNFILLED, /* the receive part was not filled as described */
	FAULT_SHORT,	/* the rows that a combine lacks include a token's */
	FAULT_GARBLED,	/* the culprit sent something out of range */

	/* The host finds the rest. */
	FAULT_CANCELED,
	FAULT_WRITE, /* `net` */
	FAULT_NIC,   /* `net`: the provider has failed on `rail` */
	FAULT_CODES,
};

/* What is known of the rank that a wait blames. */
enum fault_cause {
	CAUSE_UNKNOWN,
	CAUSE_LATE,   /* it answers, and waits for nobody */
	CAUSE_SILENT, /* it does not answer on `rail` */
	CAUSE_DEAF,   /* it is the witness, and hears nobody on `rail` */
	CAUSE_CYCLE,  /* all that it waits for are waiting too */
	CAUSE_ENDED,  /* its process has died, or has destroyed the group */
	CAUSE_PARTED, /* with masks: it answers, but cannot go on with all the others */
	CAUSES,
};

union fault_detail {
	struct {
		int64_t value;
		uint32_t token, experts;
	} id;
	struct {
		uint32_t field; /* enum shape_field */
		uint32_t culprits, witnesses;
	} shape;
	struct {
		uint64_t needed;
		uint32_t room;
	} rows;
	struct {
		uint32_t timeout_ms; /* 0 if a kernel gave up without its watchdog */
	} wait;
	struct {
		int32_t error;	 /* an errno */
		uint32_t target; /* of the write */
	} net;
	struct {
		uint64_t value; /* the rank, the signal or the offset */
		uint64_t bytes; /* or with a signal, how many the group has */
	} put;
};

struct fault {
	union fault_detail detail;
	uint16_t culprit;
	uint16_t witness; /* the rank that found it */
	uint8_t code, cause, rail;
};

static_assert(sizeof(struct fault) == 24, "a fault fits a control message");

static inline bool fault_is_wait(enum fault_code code)
{
	return code == FAULT_WAIT_HEADER || code == FAULT_WAIT_ROWS || code == FAULT_WAIT_SUMS ||
	       code == FAULT_WAIT_CREDIT || code == FAULT_WAIT_SELF || code == FAULT_WAIT_SIGNAL ||
	       code == FAULT_WAIT_ARRAY;
}

#endif
