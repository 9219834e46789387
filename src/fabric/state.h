/* SPDX-License-Identifier: MIT */
/* A fabric's state, as endpoint.c sets it up and traffic.c runs it. */
#ifndef FERRY_FABRIC_STATE_H
#define FERRY_FABRIC_STATE_H

#include "fabric/endpoint.h"
#include "fabric/library.h"
#include <rdma/fi_rma.h>

enum {
	MAX_SENDS = 256, /* operations that have not completed */
	MAX_RECEIVES = 256,
	MAX_UNREAD = 4096, /* tags on their way to one endpoint, from all its peers */
	MAX_QUOTA = 512,   /* from one peer */
	NOTE_TAGS = 4,	   /* so that a note of tags is small enough for efa-direct to inject */
};

/* The only message: a word, or tags. An empty one is a greeting, or says what has been taken. */
struct ctrl_msg {
	uint64_t secret; /* the receiver's */
	uint16_t link;
	uint8_t n, kind; /* of the tags, or of the word */
	uint32_t taken;	 /* of the tags that came the other way */
	union {
		uint32_t imm_batch[NOTE_TAGS];
		char word[CTRL_PAYLOAD_BYTES];
	};
};

/* What is registered, each with only the rights that it needs. */
enum region {
	REGION_SEND,
	REGION_RECV,
	REGION_FLUSH, /* one word, which is all that can be read remotely */
	REGION_OPS,
	REGIONS,
};

enum op_kind {
	OP_WRITE,
	OP_NOTE,
	OP_RECEIVE,
	OP_FLUSH,
};

struct op {
	struct fi_context2 context; /* the provider's, until the operation completes */
	struct op *next;
	enum op_kind kind;
	uint32_t imm_data; /* of a write; only the link for a note */
	bool vital;	   /* otherwise its failure is ignored */
	struct ctrl_msg note;
};

/* The counts of tags run freely. A sender stays within `quota` of what the peer has taken. */
struct link {
	fi_addr_t address;
	uint64_t key, base, secret;
	uint32_t given, credited; /* tags accepted for the peer; those that it has taken */
	uint32_t taken, told;	  /* tags from the peer; those that it knows to be taken */
	uint32_t lost;		  /* of those given, the ones that it will never take */
	uint32_t pending[2];	  /* operations, by `vital` */
	uint32_t queued, *queue;  /* [quota] tags that await a note */
	bool vital;		  /* a note that matters is due */
	bool due, greeted, heard, refused;
};

struct endpoint {
	struct endpoint_opts o;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_mr *mr[REGIONS];
	struct link self;
	uint64_t flush_key, flush_address;

	struct endpoint_peers peers;
	struct endpoint_listener listener;
	uint32_t quota;
	uint32_t shares[2];  /* of the operations, for a link's words and for its writes */
	struct link *links;  /* [links], and one more that leads here */
	uint32_t dues, *due; /* [links] those that need a note */

	struct op *ops, *free_ops, *idle_receives;

	/* Tags that have come. In order: given to the caller, safe, being flushed, the rest. */
	uint32_t given, safe, flushing, arrived, arrivals[MAX_UNREAD];
	bool flush_pending, flush_proven;

	struct ferry_nic counts;
	uint64_t busy_since_ns;
	uint32_t writing; /* writes that have not completed */
};

/* Returns 0, or reports libfabric's `result` after "cannot `what`". `cure` may be NULL. */
int endpoint_check(const struct endpoint *f, ssize_t result, const char *what, const char *cure);

/* Takes MAX_SENDS + MAX_RECEIVES operations, and uses as many as the provider's queues hold. */
void endpoint_stock(struct endpoint *f, struct op *ops);

/* Before any peer knows the endpoint: fills in what its address says of immediates. */
int immediates_count(struct endpoint *f, struct endpoint_address *address);

/* From API 1.20 libfabric's entry is longer than older headers say. */
struct failure {
	struct fi_cq_err_entry entry;
	uint64_t padding[4];
};

#endif
