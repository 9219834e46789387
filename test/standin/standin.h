/* SPDX-License-Identifier: MIT */
/* The stand-in's objects. plan.h says what it is. */
#ifndef FERRY_STANDIN_STANDIN_H
#define FERRY_STANDIN_STANDIN_H

#include "test/fake/common.h"
#include "test/standin/plan.h"
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
	NAME_BYTES = 96,
	MAX_PEERS = 256,
	MAX_REGIONS = 64,
	MAX_TARGETS = 16, /* on a GPU, in an endpoint's whole life */
	MAX_SENDS = 1024,
	INJECT_BYTES = 192,
	MOST_BYTES = 8 << 20, /* of a write, as on Soft-RoCE */
	MAX_RECEIVES = 1024,
};

extern struct personality {
	bool cxi, writedata;
	bool host_register; /* as the environment said when libfabric started */
} personality;

/* The newest version, as ferry itself takes. */
extern __typeof__(fi_dupinfo) *info_copy;

struct domain {
	struct fid_domain fid;
	struct fid_fabric *fabric;
	struct standin_plan *plan;
	uint64_t caps, keys;
	struct region *regions[MAX_REGIONS];
	struct gpu *gpu; /* which its regions there share */
	uint32_t gpu_regions;
	struct endpoint *endpoint;
};

struct region {
	struct fid_mr fid;
	struct domain *domain;
	char *at;
	uint64_t bytes, access, key;
	bool bound, enabled;
	struct gpu *gpu; /* or NULL */
};

struct peer {
	char name[NAME_BYTES];
	bool inserted; /* by the program */
	struct lane *in, *out;
	int lane_file;	   /* of `in` */
	uint64_t promised; /* bytes for `out` */
	uint32_t imported;
	uint64_t targets[MAX_TARGETS]; /* where this GPU sees the peer's */
};

struct av {
	struct fid_av fid;
	struct endpoint *endpoint;
	uint32_t peers;
	struct peer peer[MAX_PEERS];
};

struct cq {
	struct fid_cq fid;
	struct endpoint *endpoint;
	size_t size, head, tail;
	struct fi_cq_err_entry entries[];
};

enum packet_kind {
	PACKET_WRITE,
	PACKET_MESSAGE,
	PACKET_READ, /* never leaves: the stand-in reads only from itself */
};

/* What travels. */
struct head {
	uint64_t kind, key, address, data, flags, total;
};

struct op {
	struct op *next;
	struct head head;
	struct region *region;
	char *source;
	void *context;
	uint32_t peer;
	uint64_t due_ns;
	bool fetched;
	int err;
	uint64_t flight, lane_at, copy_number;
};

struct receive {
	void *at, *context;
	size_t bytes;
};

struct pace {
	uint64_t egress_ns, ingress_ns; /* when each direction of the link is free */
	uint64_t reading_ns;		/* of the clock, which a post's own readings leave out */
	uint64_t overpaid_ns;		/* by the last charge */

	/* The arrival that has the link, if any. */
	struct lane *lane;
	struct receive receive;
	char *to;
	uint64_t missing; /* bytes */

	uint64_t overdue_ns; /* of the last poll that found the bytes behind the model */
	uint64_t arrivals, late[5], late_ns, unasked_ns, launches;
};

/* cxi's alias of an endpoint starts the same way. */
struct handle {
	struct fid_ep fid;
	struct endpoint *endpoint;
};

struct endpoint {
	struct handle handle, alias;
	struct domain *domain;
	struct av *av;
	struct cq *cq;
	char name[NAME_BYTES];
	bool enabled, cuda_forbidden;
	uint32_t outstanding, receives;
	struct op *ops, *last_op, *free_ops, op[MAX_SENDS];
	char injected[MAX_SENDS][INJECT_BYTES];
	struct receive receive[MAX_RECEIVES];
	struct pace pace;
	int listener;
	uint32_t lanes_awaited;
};

/* domain.c */
int object_close(struct fid *fid);
int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context);

/* Where a remote access leads, and in which region. */
char *region_find(const struct domain *d, const struct head *h, uint64_t access,
		  struct region **found);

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

/* pace.c */
bool pace_has_room(const struct endpoint *e, const struct peer *peer);
void pace_post(struct endpoint *e, struct op *op, uint64_t posted_ns);
void pace_open(struct endpoint *e);
void pace_charge(struct pace *p, uint64_t began_ns,
		 uint64_t ns);		    /* spins until so long after that */
uint64_t pace_progress(struct endpoint *e); /* returns when it began */
void pace_close(struct endpoint *e);

/* gpu.c */
struct gpu *gpu_open(const void *at, const struct standin_plan *plan);
void gpu_close(struct gpu *g);
void gpu_read_word(struct gpu *g, void *to, const void *from);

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
