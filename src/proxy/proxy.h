/* SPDX-License-Identifier: MIT */
/* The thread that owns a fabric: descriptors become writes, and immediates become flags. */
#ifndef FERRY_PROXY_PROXY_H
#define FERRY_PROXY_PROXY_H

#include "layout.h"

struct proxy;

/* What the pointers lead to must outlive the proxy. */
struct proxy_opts {
	struct fabric *fabric;
	struct far_layout layout;
	char *windows; /* the node's far windows */
	uint32_t rank, local, locals, links;
	const uint16_t *peers;	    /* [links] ranks */
	const uint16_t *back_links; /* [links] this rank's link at each peer */
	uint32_t timeout_ms;
};

/* Starts the thread, and returns once it has heard from every peer. */
int proxy_open(const struct proxy_opts *opts, struct proxy **out);

/* Lets the last writes arrive, and ends the thread. Accepts NULL. */
void proxy_close(struct proxy *p);

/* Any thread, without blocking: the failure that stopped the proxy, and what it has written. */
int proxy_error(const struct proxy *p);
void proxy_count(const struct proxy *p, uint64_t *bytes, uint64_t *writes);

#endif
