/* SPDX-License-Identifier: MIT */
/* A thread for each of a rank's fabrics: descriptors become writes, and tags become flags. */
#ifndef FERRY_PROXY_PROXY_H
#define FERRY_PROXY_PROXY_H

#include "layout.h"
#include <sched.h>

struct proxy;

/* What the pointers lead to must outlive the proxy. */
struct proxy_opts {
	struct {
		struct fabric *fabric;
		const char *nic;
		cpu_set_t cpus;
	} rails[MAX_RAILS];
	struct far_layout layout;
	char *windows; /* the node's far windows */
	uint32_t rank, local, locals, links;
	const uint16_t *peers;	    /* [links] ranks */
	const uint16_t *back_links; /* [links] this rank's link at each peer */
	uint32_t timeout_ms;
};

int proxy_open(const struct proxy_opts *opts, struct proxy **out);

/* Lets the last writes arrive, and ends the threads. Accepts NULL. */
void proxy_close(struct proxy *p);

/* Any thread, without blocking: the failure that stopped the proxy. */
int proxy_error(const struct proxy *p);

#endif
