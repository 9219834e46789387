/* SPDX-License-Identifier: MIT */
/*
 * A libfabric provider that poses as cxi or efa, and aborts on any breach of that provider's rules.
 * It does its own registration, placement and completion, and uses tcp or shm only to carry bytes.
 *
 * Load it with FI_PROVIDER_PATH. STANDIN gives a personality and then any of the plan's fields, as
 * in "cxi-2.5 shm=1 nics=8 seed=3". STANDIN_BUS may list the NICs' PCI addresses, parted by commas.
 *
 * With mb_per_s it keeps the rules, but is a steady link and not a hostile one. It then needs no
 * carrier, and ignores again, delay_us, message_ms, posted_ms, stall and spoil.
 */
#ifndef FERRY_STANDIN_PLAN_H
#define FERRY_STANDIN_PLAN_H

#include <stdint.h>

enum {
	STANDIN_NICS = 32
};

enum standin_refusal {
	REFUSE_NOTHING,
	REFUSE_DMABUF,
	REFUSE_GPU,
	REFUSE_ALL,
};

/* A name, and its default. */
#define STANDIN_FIELDS(X)                                                                          \
	X(shm, 0)	  /* carry by shm, not tcp */                                              \
	X(seed, 1)	  /* of all delays */                                                      \
	X(nics, 1)	  /* how many to offer */                                                  \
	X(down, 0)	  /* a bit for each NIC whose link is down */                              \
	X(hmem, 1)	  /* offer FI_HMEM */                                                      \
	X(p2p, 1)	  /* without it, efa cannot do without CUDA calls */                       \
	X(depth, 512)	  /* of the send queue */                                                  \
	X(again, 7)	  /* every n-th post gets FI_EAGAIN, starting with the first */            \
	X(delay_us, 150)  /* the most that each end holds a packet; small ones are quicker */      \
	X(message_ms, 0)  /* messages leave this much later */                                     \
	X(posted_ms, 0)	  /* data lands this long after its entry, unless a read pushes it */      \
	X(stall, 0)	  /* a bit for each NIC that sends nothing for now */                      \
	X(deaf, 0)	  /* for now, reading the queue finds nothing, as if it were not read */   \
	X(no_domain, 0)	  /* fi_domain() fails with this errno */                                  \
	X(no_register, 0) /* enum standin_refusal */                                               \
	X(bad_post, 0)	  /* the n-th write from now is refused with FI_EIO */                     \
	X(bad_entry, 0)	  /* the n-th write from now completes with an error */                    \
	X(spoil, 0)	  /* the n-th large write from now gets a wrong byte */                    \
	X(lose, 0)	  /* large writes vanish */                                                \
	X(bits, 32)	  /* of an immediate that arrive */                                        \
	X(mb_per_s, 0)	  /* paces each endpoint, in each direction */                             \
	X(latency_ns, 0)  /* when paced */                                                         \
	X(idle_us, 5000)  /* after which a paced NIC's kernel leaves the GPU */                    \
	X(report, 0)	  /* a paced endpoint prints how late it was, as it closes */

/* Fields may change while traffic flows, but pacing cannot start or stop. */
struct standin_plan {
#define STANDIN_FIELD(name, fallback) _Atomic uint32_t name;
	STANDIN_FIELDS(STANDIN_FIELD)

	/* What has happened. */
	_Atomic uint64_t nic_bytes[STANDIN_NICS];
	_Atomic uint32_t overtaken; /* packets that were put ahead of an earlier one */
	_Atomic uint32_t most_unread, immediates, reads, refusals;
	_Atomic uint32_t by_dmabuf, by_address; /* registrations of GPU memory */
	_Atomic uint64_t gpu_bytes;
	_Atomic uint64_t readable_bytes;   /* that were registered for others to read */
	_Atomic uint32_t writable_sources; /* regions that writes both come from and go to */
	struct standin_plan *next;
};

/* The calling thread's, which starts as STANDIN says. It governs the domains that thread opens. */
struct standin_plan *standin_plan(void);

#endif
