/* SPDX-License-Identifier: MIT */
/*
 * A libfabric provider that poses as cxi or efa, for what the fake NICs beneath the real ones
 * cannot give: a link with a set rate and latency, and writes into GPU memory.
 *
 * Load it with FI_PROVIDER_PATH. STANDIN gives cxi-1.22, cxi-2.5 or efa, and then any of the plan's
 * fields, as in "cxi-2.5 nics=8 latency_ns=5000".
 */
#ifndef FERRY_STANDIN_PLAN_H
#define FERRY_STANDIN_PLAN_H

#include <stdint.h>

enum standin_refusal {
	REFUSE_NOTHING,
	REFUSE_DMABUF,
	REFUSE_GPU,
};

/* A name, and its default. */
#define STANDIN_FIELDS(X)                                                                          \
	X(nics, 1)	   /* how many to offer */                                                 \
	X(hmem, 1)	   /* offer FI_HMEM */                                                     \
	X(p2p, 1)	   /* without it, efa cannot do without CUDA calls */                      \
	X(no_register, 0)  /* enum standin_refusal */                                              \
	X(bad_post, 0)	   /* the n-th write from now is refused with FI_EIO */                    \
	X(mb_per_s, 25000) /* of each endpoint, in each direction */                               \
	X(latency_ns, 0)   /* from a byte's leaving to its arrival */                              \
	X(post_ns, 0)	   /* that the caller's core spends on each post */                        \
	X(entry_ns, 0)	   /* and on each entry that it reads from a completion queue */           \
	X(idle_us, 5000)   /* after which a NIC's kernel leaves the GPU */                         \
	X(report, 0)	   /* an endpoint prints how late it was, as it closes */

struct standin_plan {
#define STANDIN_FIELD(name, fallback) _Atomic uint32_t name;
	STANDIN_FIELDS(STANDIN_FIELD)

	/* What has happened. */
	_Atomic uint32_t by_dmabuf, by_address; /* registrations of GPU memory */
	_Atomic uint64_t gpu_bytes;
	_Atomic uint64_t readable_bytes;   /* that were registered for others to read */
	_Atomic uint32_t writable_sources; /* regions that writes both come from and go to */
	struct standin_plan *next;
};

/* The calling thread's, which starts as STANDIN says. It governs the domains that thread opens. */
struct standin_plan *standin_plan(void);

#endif
