/* SPDX-License-Identifier: MIT */
/* The stand-in's objects. plan.h says what it is. */
#ifndef FERRY_STANDIN_STANDIN_H
#define FERRY_STANDIN_STANDIN_H

#include "test/standin/plan.h"
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
	NAME_BYTES = 96,
	FRAGMENT_BYTES = 64 << 10,
	MAX_PEERS = 256,
	MAX_REGIONS = 8,
	MAX_RECEIVES = 64,
};

/* As the real provider would be, and what it read from the environment when libfabric started. */
extern struct personality {
	bool cxi, recent; /* cxi 2.5, or efa with efa-direct */
	bool writedata, host_register, fork_safe;
	uint32_t universe;
} personality;

/* The newest versions, as ferry itself takes. */
extern struct real {
	__typeof__(fi_getinfo) *getinfo;
	__typeof__(fi_dupinfo) *dupinfo;
	__typeof__(fi_freeinfo) *freeinfo;
} real;

__attribute__((format(printf, 1, 2))) _Noreturn void breach(const char *format, ...);
#define RULE(holds, ...) ((holds) ? (void)0 : breach(__VA_ARGS__))

void *zeroed(size_t bytes);

struct fabric {
	struct fid_fabric fid;
	uint32_t children;
	bool direct;
};

struct domain {
	struct fid_domain fid;
	struct fabric *fabric;
	struct standin_plan *plan;
	uint32_t nic, children;
	uint64_t caps, keys;
	bool writedata, hybrid;
	bool entered;
	struct region *regions[MAX_REGIONS];
	struct gpu *gpu; /* which its regions there share */
	uint32_t gpu_regions;
	struct region *on_gpu; /* when paced, the one of them that is written to */
};

struct region {
	struct fid_mr fid;
	struct domain *domain;
	struct endpoint *bound;
	char *at;
	uint64_t bytes, access, key;
	bool enabled;
	struct gpu *gpu; /* or NULL */
};

struct peer {
	char name[NAME_BYTES];
	fi_addr_t carried_to;
	bool inserted; /* by the program */

	/* When paced. */
	struct lane *in, *out;
	uint64_t promised; /* bytes for `out` */
	uint64_t region;   /* where this GPU sees the peer's */
};

struct av {
	struct fid_av fid;
	struct domain *domain;
	struct endpoint *endpoint;
	uint32_t peers;
	struct peer peer[MAX_PEERS];
};

struct cq {
	struct fid_cq fid;
	struct domain *domain;
	struct endpoint *endpoint;
	size_t size, head, tail;
	uint32_t unread; /* immediates */
	struct fi_cq_err_entry entries[];
};

enum packet_kind {
	PACKET_WRITE,
	PACKET_MESSAGE,
	PACKET_DELIVERED,
	PACKET_READ, /* never leaves: the stand-in reads only from itself */
};

/* What travels. A write is cut into several. */
struct head {
	char from[NAME_BYTES];
	uint64_t kind, id, key, address, data, flags, offset, bytes, total;
};

struct packet {
	struct packet *next;
	struct op *op; /* at the sender */
	uint32_t peer;
	uint64_t due_ns;
	struct head head;
	char payload[];
};

struct op {
	struct op *next;
	struct head head;
	struct region *region;
	char *source, copy[192];
	void *context;
	uint32_t peer, unsent; /* packets */
	uint64_t due_ns;
	bool fetched, delivered, spoilt;
	int err;
	uint64_t flight, lane_at, copy_number; /* when paced */
};

struct receive {
	void *at, *context;
	size_t bytes;
};

struct pace {
	uint64_t egress_ns, ingress_ns; /* when each direction of the link is free */

	/* The arrival that has the link, if any. */
	struct lane *lane;
	struct receive receive;
	char *to;
	uint64_t missing; /* bytes */

	uint64_t overdue_ns; /* of the last poll that found the bytes behind the model */
	uint64_t arrivals, late[5], late_ns, unasked_ns, launches;
};

struct endpoint {
	struct fid_ep fid;
	struct domain *domain;
	struct av *av;
	struct cq *cq;
	struct carrier *carrier;
	char name[NAME_BYTES];
	bool enabled, cuda_forbidden, shm_forbidden;
	uint32_t regions, outstanding, posts, receives;
	uint64_t random, ids;
	struct op *ops;
	struct packet *leaving, *held, *partial, *posted;
	struct receive receive[MAX_RECEIVES];

	/* Without a carrier, it is paced. */
	struct pace pace;
	int listener;
	uint32_t lanes_awaited;
};

/* domain.c */
int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context);
void domain_enter(struct domain *d); /* FI_THREAD_DOMAIN: one thread at a time */
void domain_leave(struct domain *d);
void region_copy(struct region *r, void *to, const void *from, size_t bytes, bool inwards);
extern _Atomic uint32_t open_domains;

/* endpoint.c */
int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context);
int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);
int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out,
		  void *context);
uint32_t av_find(struct av *av, const char *name);
void cq_push(struct cq *cq, struct fi_cq_err_entry entry);

/* post.c */
extern struct fi_ops_msg message_ops;
extern struct fi_ops_rma rma_ops;
void context_check(const struct endpoint *e, const void *context);

/* network.c */
uint64_t network_due(struct endpoint *e, uint64_t bytes);
void network_progress(struct endpoint *e);
void network_drop(struct endpoint *e);
char *network_target(struct endpoint *e, const struct head *h, uint64_t access,
		     struct region **found);
void network_read(struct endpoint *e, struct op *op);
void network_complete(struct endpoint *e, struct op **at);
void network_show(struct endpoint *e, const struct head *h, void *receive_context);

/* pace.c */
bool pace_has_room(const struct endpoint *e, const struct peer *peer);
void pace_post(struct endpoint *e, struct op *op);
void pace_progress(struct endpoint *e);
void pace_close(struct endpoint *e);

/* carrier.c: real messages, over tcp or shm. A poll gives a packet that has left or has come. */
struct carrier *carrier_open(bool shm, char name[NAME_BYTES]);
void carrier_close(struct carrier *c);
fi_addr_t carrier_address(struct carrier *c, const char *name);
bool carrier_send(struct carrier *c, fi_addr_t to, struct packet *p);
struct packet *carrier_poll(struct carrier *c, bool *left, int *err);

/* gpu.c */
struct gpu *gpu_open(const void *at, const struct standin_plan *plan);
void gpu_close(struct gpu *g);
void gpu_copy(struct gpu *g, void *to, const void *from, size_t bytes, bool inwards);

/* What holds a region on a GPU. It passes as a file, and an import returns the region's address. */
struct allocation {
	size_t bytes, offset;
	char uuid[16];
};

int gpu_export(struct gpu *g, void *at, struct allocation *a);
uint64_t gpu_import(struct gpu *g, int fd, const struct allocation *a);

/* Copies count from 1, and end in order. Asking how many are done also keeps the engine running. */
uint64_t gpu_post(struct gpu *g, uint64_t to, const void *from, uint64_t bytes);
uint64_t gpu_done(struct gpu *g, uint64_t *launches);

#endif
