/* SPDX-License-Identifier: MIT */
/*
 * A thread for each of a rank's rails. It turns descriptors into writes, and the immediate data of
 * arriving writes into signals. It knows nothing of tokens, and makes no CUDA call.
 */
#ifndef FERRY_PROXY_PROXY_H
#define FERRY_PROXY_PROXY_H

#include "proto/host_window.h"
#include "proto/puts.h"
#include "util/cpus.h"

struct proxy;
struct endpoint_address;

/* What the pointers lead to must outlive the proxy. */
struct proxy_opts {
	struct {
		struct endpoint *endpoint;
		hwloc_const_bitmap_t cpus;
	} rails[MAX_RAILS];
	hwloc_const_bitmap_t near_cpus; /* for a thread whose own are crowded; may be NULL */
	struct host_layout layout;
	char *windows; /* the node's host windows */
	uint32_t local_rank, local_ranks, links;
	uint32_t stream_links; /* the first so many; the rest have only puts */
	bool masks;
	bool regular;		       /* then each link brings a header in every call */
	const uint16_t *local_members; /* [local_ranks] ranks */
	const uint16_t *peers;	       /* [links] ranks */
	const uint16_t *back_links;    /* [links] this rank's link at each peer */
	uint32_t timeout_ms;
	struct put_layout puts;
	char *arrays; /* this rank's */
};

int proxy_open(const struct proxy_opts *opts, struct proxy **out);

/* Lets the last writes arrive, and ends the threads. Closing does so too. Both accept NULL. */
void proxy_stop(struct proxy *p);
void proxy_close(struct proxy *p);

/* As the endpoint's calls, on every rail, for a remote rank that has no standing. */
int proxy_relink(struct proxy *p, uint32_t rank, const struct endpoint_address *addresses);
bool proxy_greet(struct proxy *p, uint32_t rank); /* returns whether it is up */

/* ---- Any thread may call the rest, and none blocks. ---- */

/* With masks, what another rank is to this one. Each includes those before it. */
enum standing {
	STANDING_NONE,
	STANDING_LINKED,
	STANDING_MEMBER,  /* of the view */
	STANDING_PARTNER, /* one of the two forwards for the other */
};

void proxy_standing_set(struct proxy *p, uint32_t rank, enum standing standing);

/* The errno that stopped a rail, or 0. */
int proxy_rail_error(const struct proxy *p, uint32_t rail);

/* The bytes and writes that all rails have given to their providers. Accepts NULL. */
struct ferry_nic proxy_count(const struct proxy *p);

/* A rail's oldest descriptor. */
struct oldest {
	uint64_t position;
	int32_t put_to; /* the rank, or -1 if there is none or it is no put */
};

struct oldest proxy_oldest(const struct proxy *p, uint32_t rail);

/* Takes the errno with which a write on a link has failed, or 0. */
int proxy_take_write_error(struct proxy *p, uint32_t rail, uint32_t link);

/* The provider's words for a rail's first error of either kind, or "". */
const char *proxy_error_text(const struct proxy *p, uint32_t rail);

/* libfabric's words for such an errno. */
const char *proxy_strerror(int error);

/* Whether the process's exit has stopped all. */
bool proxy_exited(const struct proxy *p);

/* The latest from a link. The link after the last has this rank's own, if the NIC returns them. */
struct heartbeat proxy_heartbeat(const struct proxy *p, uint32_t rail, uint32_t link);

/* The first that any peer has told of, unchecked; or NULL. */
const struct fault *proxy_peers_error(const struct proxy *p);

#endif
