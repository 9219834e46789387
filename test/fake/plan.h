/* SPDX-License-Identifier: MIT */
/*
 * Fake NICs, for libfabric's own efa and cxi providers to run on. libfake-efa.so takes the place of
 * rdma-core, and libfake-cxi.so that of libcxi. Load one with LD_PRELOAD.
 *
 * FAKE_NIC gives a model and then any of the plan's fields, as in "efa-write nics=8 seed=3":
 *   efa-read         has sends and RDMA reads, as on p4d
 *   efa-write        adds RDMA writes, whose immediates each take a posted receive
 *   efa-unsolicited  has immediates that take none
 *   cxi              is a Cassini
 */
#ifndef FERRY_FAKE_PLAN_H
#define FERRY_FAKE_PLAN_H

#include <stdint.h>

enum {
	FAKE_NICS = 32,
	FAKE_LARGE_BYTES = 256, /* no control message is this large, and every chunk is */
};

/* A name, and its default. The first group is read once, as libfabric starts. */
#define FAKE_FIELDS(X)                                                                             \
	X(nics, 1)	 /* how many the machine has */                                            \
	X(down, 0)	 /* a bit for each NIC whose link is down */                               \
	X(depth, 256)	 /* of EFA's send queue. A real one has 4096, for which efa pins 40 MB. */ \
	X(receives, 512) /* the same, of 32768 */                                                  \
	X(old_kernel, 0) /* EFA's pinned pages are not copied on fork */                           \
	X(no_netdev, 0)	 /* cxi's network interfaces are in another namespace */                   \
                                                                                                   \
	X(seed, 1)	    /* of all delays and drops */                                          \
	X(delay_us, 150)    /* the most that a packet is held; small ones are quicker */           \
	X(drop, 200)	    /* one packet in this many is dropped, and sent again after 1 ms */    \
	X(message_ms, 0)    /* small sends leave this much later */                                \
	X(posted_ms, 0)	    /* a write lands this long after its entry, unless a read pushes it */ \
	X(stall, 0)	    /* a bit for each NIC that starts nothing for now */                   \
	X(dead, 0)	    /* a bit for each NIC that neither sends nor answers */                \
	X(patience_ms, 300) /* after which an operation without an answer fails */                 \
	X(deaf, 0)	    /* for now, the queues of completions show nothing */                  \
	X(closing_ms, 0)    /* for which a closing cxi endpoint refuses messages */                \
	X(no_service, 0)    /* cxi's job has no VNI */                                             \
	X(pin_mb, 1 << 20)  /* a region this large cannot be pinned */                             \
	X(bad_entry, 0)	    /* the n-th large transfer from now completes with an error */         \
	X(spoil, 0)	    /* the n-th transfer of over 4 KiB from now gets a wrong byte */       \
	X(lose, 0)	    /* large transfers complete, but never arrive */                       \
	X(bits, 32)	    /* of an immediate that arrive */

/* Fields may change while traffic flows. */
struct fake_plan {
#define FAKE_FIELD(name, fallback) _Atomic uint32_t name;
	FAKE_FIELDS(FAKE_FIELD)

	/* What has happened. cxi's doorbells are polled, so two may count as one. */
	_Atomic uint64_t operations, doorbells, dmabuf_bytes, nic_bytes[FAKE_NICS];
	_Atomic uint32_t writes, reads, registrations;
	_Atomic uint32_t restricted; /* of cxi's writes, those in its cheaper packets */
	_Atomic uint32_t immediates, most_unread;
	_Atomic uint32_t unexpected; /* arrivals that found no receive posted */
	_Atomic uint32_t refused;    /* arrivals at a cxi endpoint that was closing */
	_Atomic uint32_t overtaken, dropped;
	struct fake_plan *next;
};

/* The calling thread's, which starts as FAKE_NIC says. It governs what that thread opens. */
struct fake_plan *fake_plan(void);

#endif
