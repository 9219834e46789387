/* SPDX-License-Identifier: MIT */
/* The launcher's processes meet over TCP: each connects to process 0, which relays gathers. */
#ifndef FERRY_TOOLS_RENDEZVOUS_H
#define FERRY_TOOLS_RENDEZVOUS_H

#include "tools/launcher.h"
#include <stddef.h>

struct rendezvous {
	int *socks; /* [processes] -1, but to the others in process 0, and to it in the others */
	uint64_t patience_ms;
	uint32_t strangers;	   /* connections that process 0 has turned away, */
	char stranger[HOST_BYTES]; /* and the last one's address */
};

/* `timeout_ms` is the longest of ferry's own waits. Neither call may be made after a failure. */
int rendezvous_open(struct rendezvous *r, uint64_t timeout_ms);

/* `all` has `bytes` for each process, and this one's are filled in. */
int rendezvous_gather(const struct rendezvous *r, void *all, size_t bytes);

#endif
