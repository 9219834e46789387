/* SPDX-License-Identifier: MIT */
/* One run of ferry_ring: posters, the real ring, proxy and traffic, and an endpoint that echoes. */
#ifndef FERRY_PERF_RING_H
#define FERRY_PERF_RING_H

#include "proto/dev_comm.h"
#include "proto/puts.h"

enum {
	RING_LINKS = 32,
	RING_SLOTS = RING_LINKS * MAX_BUF_SLOTS, /* a signal each, and a descriptor of the ring */
	MAX_SEQ = IMM_ROUNDS / 2, /* that imm_data can mean while no round is consumed */
	PUT_BYTES = 8,
};

/* All of a run's host memory. */
struct ring_window {
	struct host_ctrl ctrl;
	struct ferry_peer_state peer_states[RING_LINKS + 1];
	struct signals signals[RING_LINKS * CHANNELS];
	struct ferry_desc descs[RING_SLOTS];
	uint64_t began_ns[RING_SLOTS], ended_ns[RING_SLOTS]; /* by each poster */
	char cells[RAIL_CELLS_BYTES];
};

/* All of its posters' own. */
struct ring_memory {
	struct control control;
	uint64_t end; /* of the one array */
	alignas(16) char array[RING_LINKS][PUT_BYTES];
};

/* A poster is a lane, or a CPU thread. It takes its own `slots` in turn, `posts` times in all. */
struct ring_load {
	uint32_t warps, lanes, slots, posts;
	bool puts; /* they are a caller's puts, and not chunks */
};

/* A write's offset is the low half of this and its size the high one, so that a tear shows. */
DEV_INLINE uint32_t ring_mark(uint32_t slot, uint32_t seq)
{
	return (seq * RING_SLOTS + slot) * 0x9e3779b1 | MIN_WRITE_BYTES << 16;
}

/* ring_post.c. Opening fails with -ENODEV if there is no GPU. A run returns when all have ended. */
int posters_open_gpu(struct ring_window *window);
int posters_run(struct transport *transport, struct ring_load load, bool gpu);

/* ring_echo.c */
struct echo_counts {
	uint64_t writes, wrong;
	uint64_t send_ns, receive_ns; /* with a gate */
};

/*
 * An endpoint whose chunks come straight back as arrivals, and whose puts are only credited. With a
 * gate, it takes no write until that word is set, and echoes none until it has RING_SLOTS, so that
 * each side can be timed alone.
 */
struct endpoint *echo_open(const uint16_t links[RING_LINKS], const uint64_t *gate);
struct echo_counts echo_close(void);

#endif
