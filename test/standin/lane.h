/* SPDX-License-Identifier: MIT */
/* The shared memory by which one paced endpoint reaches another. */
#ifndef FERRY_STANDIN_LANE_H
#define FERRY_STANDIN_LANE_H

#include "test/standin/engine.h"
#include "test/standin/standin.h"

enum {
	LANE_FLIGHTS = ENGINE_COPIES,
	LANE_BYTES = 1 << 20,
};

/* A write or a message. The target hears of it at its post, so it can keep the model's order. */
struct flight {
	struct head head;
	uint64_t first_ns; /* when its first byte reaches the target */
	uint64_t due_ns;   /* by the target: when its last byte is in */
	bool by_gpu;	   /* otherwise its bytes come through the lane */
	bool copied;	   /* by that GPU */
};

/* A region on the target's GPU that may be written to. */
struct target {
	uint64_t key, address, bytes;
	struct allocation allocation;
};

/* The counts run freely. Each is released by its writer, and covers what it counts. */
struct lane {
	alignas(LINE_BYTES) uint64_t posted; /* flights, by the sender */
	uint64_t fed;			     /* bytes */
	alignas(LINE_BYTES) uint64_t shown;  /* flights, by the target */
	uint64_t drained;		     /* bytes */

	alignas(LINE_BYTES) uint32_t offered;
	struct target targets[MAX_TARGETS];

	char name[NAME_BYTES]; /* the target's */
	struct flight flights[LANE_FLIGHTS];
	char bytes[LANE_BYTES];
};

int lanes_listen(char name[NAME_BYTES]);

/* An endpoint offers each peer that it inserts a lane, and can post once it has that peer's. */
void lane_offer(struct endpoint *e, struct peer *peer);
void lanes_accept(struct endpoint *e);

/* Its targets follow the lane, each as soon as it is enabled. Call the second before using any. */
void target_offer(struct endpoint *e, const struct region *r);
void targets_accept(struct endpoint *e, struct peer *peer);

void lanes_close(struct endpoint *e);

/* These move what they can of `bytes`, and return how many. */
uint64_t lane_feed(struct lane *l, const char *from, uint64_t bytes);
uint64_t lane_drain(struct lane *l, char *to, uint64_t bytes);

#endif
