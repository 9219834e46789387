/* SPDX-License-Identifier: MIT */
/* An endpoint's state. endpoint.c sets it up, and send.c and poll.c run it. */
#ifndef FERRY_FABRIC_STATE_H
#define FERRY_FABRIC_STATE_H

#include "fabric/endpoint.h"
#include "fabric/library.h"
#include "util/arith.h"
#include <rdma/fi_rma.h>

enum {
	MAX_SENDS = 256, /* operations that have not completed */
	MAX_RECEIVES = 256,
	MAX_UNREAD = 4096, /* imm_data on their way to one endpoint, from all its peers */
	MAX_QUOTA = 512,   /* from one peer */
	CTRL_IMM_DATA = 4, /* in one message, which efa-direct can then inject */
};

/*
 * The only message. With neither a payload nor imm_data, it is a handshake, or only says `taken`.
 */
struct ctrl_msg {
	uint64_t secret; /* the receiver's */
	uint16_t link;
	uint8_t n;	/* of the imm_data */
	uint8_t kind;	/* of the payload, or 0 */
	uint32_t taken; /* how many imm_data its sender has taken from the receiver */
	union {
		uint32_t imm_data[CTRL_IMM_DATA];
		char payload[CTRL_PAYLOAD_BYTES];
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
	OP_MESSAGE,
	OP_RECEIVE,
	OP_FLUSH,
};

/* Each has its own share of the send queue. */
enum importance {
	OPTIONAL,  /* its failure is ignored */
	ESSENTIAL, /* a write, its imm_data, a handshake or a flush */
	IMPORTANCES,
};

struct op {
	struct fi_context2 context; /* the provider's, until the operation completes */
	struct op *next;
	enum op_kind kind;
	enum importance importance;
	uint32_t imm_data; /* of a write; the others have only its link */
	struct ctrl_msg msg;
};

/* The counts of imm_data run freely. A sender stays within `quota` of what the peer has taken. */
struct link {
	fi_addr_t address;
	uint64_t key, base, secret;
	uint32_t sent, acked;		/* accepted for the peer; those that it has taken */
	uint32_t lost;			/* of those sent, the ones that it will never take */
	uint32_t taken, taken_told;	/* from the peer; those that it knows to be taken */
	uint32_t pending[IMPORTANCES];	/* operations */
	uint32_t queued, *queue;	/* [quota] imm_data that await a message */
	bool due;			/* it needs a message, */
	enum importance due_importance; /* and how much; OPTIONAL if it needs none */
	bool handshake_sent, heard, refused;
};

struct endpoint {
	struct endpoint_opts o;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *fid;
	struct fid_mr *mr[REGIONS];
	struct link self;
	uint64_t flush_key, flush_address;

	struct endpoint_peers peers;
	struct endpoint_listener listener;
	uint32_t quota;
	uint32_t shares[IMPORTANCES]; /* of the operations, for each link */
	struct link *links;	      /* [links], and one more that leads here */
	uint32_t dues, *due;	      /* [links] those that need a message */
	uint32_t *queues;	      /* of all links */

	struct op *ops, *free_ops, *idle_receives;

	/*
	 * A ring of what has arrived. Each count marks the end of a stage, from the last to the
	 * first.
	 */
	uint32_t returned, flushed, flushing, arrived, arrivals[MAX_UNREAD];
	bool flush_pending, flush_proven;

	struct ferry_nic counts;
	uint64_t busy_since_ns;
	uint32_t writing; /* writes that have not completed */
};

/* From API 1.20 libfabric's entry is longer than older headers say. */
struct cq_error {
	struct fi_cq_err_entry entry;
	uint64_t padding[4];
};

static inline uint32_t link_of(uint32_t imm_data)
{
	return imm_data % (1U << ENDPOINT_LINK_BITS);
}

static inline uint32_t with_link(uint32_t imm_data, uint32_t link)
{
	return imm_data - link_of(imm_data) + link;
}

/*
 * tcp delivers the immediate of a write that names no memory, and so has needed no key. But its
 * immediates have 64 bits, so they can be sealed with the receiver's secret.
 */
static inline uint64_t immediate_seal(const struct endpoint *ep, const struct link *receiver)
{
	return ep->o.provider->rules->sockets ? receiver->secret : 0;
}

/* ---- endpoint.c ---- */

/* Returns 0, or reports libfabric's `result` after "cannot `what`". `cure` may be NULL. */
int endpoint_check(const struct endpoint *ep, ssize_t result, const char *what, const char *cure);

/* ---- regions.c ---- */

#define OPS_BYTES (sizeof(struct op) * (MAX_SENDS + MAX_RECEIVES))

int secret_make(uint64_t *secret);
int regions_open(struct endpoint *ep);

/* Takes MAX_SENDS + MAX_RECEIVES operations, and uses as many as the provider's queues hold. */
void endpoint_stock(struct endpoint *ep, struct op *ops);

/* ---- immediates.c ---- */

/* Before any peer knows the endpoint: fills in what its address says of immediates. */
int immediates_count(struct endpoint *ep, struct endpoint_address *address);

/* ---- send.c ---- */

/* The next operation, which stays free unless op_posted() says otherwise. NULL if there is none. */
struct op *op_prepare(struct endpoint *ep, enum op_kind kind, uint32_t imm_data,
		      enum importance importance);
int op_posted(struct endpoint *ep, struct op *op, ssize_t result, uint64_t traffic_bytes);
void op_free(struct endpoint *ep, struct op *op);
int op_failed(const struct endpoint *ep, const struct op *op, int code, const char *detail);

void message_make_due(struct endpoint *ep, uint32_t link);
void imm_data_queue(struct endpoint *ep, uint32_t imm_data);

/* Returns how many went, or an error. A refused link blocks no other. */
int messages_send_due(struct endpoint *ep);

#endif
