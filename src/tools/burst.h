/* SPDX-License-Identifier: MIT */
/* Checked writes between the buffers of ranks that have no proxies. */
#ifndef FERRY_TOOLS_BURST_H
#define FERRY_TOOLS_BURST_H

#include "check/stream.h"
#include "setup/comm.h"

/* Writes of one size, in one direction of a link. Both ends must give the same. */
struct flow {
	uint32_t bytes, writes;
};

struct burst {
	const struct comm *comm;
	struct stream *stream; /* the rank's */
	uint32_t channel;
	uint32_t span_bytes; /* of a buffer, that a flow cycles through */
	struct flow out[FERRY_MAX_RANKS], in[FERRY_MAX_RANKS]; /* by link */

	/* Of the last move. */
	uint64_t ns; /* until the last write had been posted, and the last had arrived */
	uint32_t imm_sum, imm_bits;
};

/*
 * All ranks must have ended one of these before any begins the next. A load may be followed by many
 * moves, which are collective. The last two return 0, or an error as ferry's calls do.
 */
void burst_load(const struct burst *b);
int burst_move(struct burst *b);
int burst_check(const struct burst *b);

#endif
