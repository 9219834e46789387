/* SPDX-License-Identifier: MIT */
/* An endpoint's state. endpoint.c sets it up, and send.c, post.c and poll.c run it. */
#ifndef FERRY_FABRIC_STATE_H
#define FERRY_FABRIC_STATE_H

#include "fabric/endpoint.h"
#include "fabric/library.h"
#include "util/arith.h"
#include <rdma/fi_rma.h>

enum {
	/* Sends under way, and as many receives, unless the NIC's queues hold fewer. */
	OPS_PER_LINK = 32,
	LEAST_OPS = 256,
	MOST_OPS = 4096,

	MAX_UNREAD = 4096, /* imm_data on their way to one endpoint, from all its peers */
	MAX_QUOTA = 512,   /* from one peer */
	IMM_ACK = 1 << ENDPOINT_LINK_BITS, /* its sender has taken ack_step() more */
	CTRL_IMM_DATA = 4,		   /* in one message, which efa-direct can then inject */
	CTRL_LEASE = UINT8_MAX - 2,	   /* the kind of a message of leases.c */
	CTRL_KEY = UINT8_MAX - 1,	   /* the kind of a handshake with a link's own key */
	CTRL_GOODBYE = UINT8_MAX,	   /* the kind of a link's last message */
};

/* The only message. With no payload and no imm_data, it is a handshake, or only says `taken`. */
struct ctrl_msg {
	uint64_t secret; /* the receiver's, sealed with the sender's life */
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

struct exposed {
	struct fid_mr *mr;
	struct exposed *next;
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
	uint32_t imm_data;	   /* of a write; the others have only its link */
	uint32_t life;		   /* of that link's peer */
	bool is_taken, is_dropped; /* by ferry; by the provider */
	uint64_t bytes;
	union {
		struct ctrl_msg msg;
		struct write write; /* with no source if it is from the send buffers */
	};
};

/* Both ends' of a link, on this one's clock. */
struct lease {
	uint64_t renews_ns, ends_ns;
	uint64_t granted_until_ns;
	bool is_forgone;
};

/* The counts of imm_data run freely. A sender stays within `quota` of what the peer has taken. */
struct link {
	fi_addr_t address;
	uint64_t key, base, secret;
	uint32_t life;
	struct fid_mr *mr;		/* what the peer may write, if it has its own key */
	uint32_t sent, acked;		/* accepted for the peer; those that it has taken */
	uint32_t lost;			/* of those sent, the ones that it will never take */
	uint32_t taken, taken_told;	/* from the peer; those that it knows to be taken */
	uint32_t acks_sent, acks_got;	/* what the IMM_ACK of all writes each way add up to */
	uint32_t pending[IMPORTANCES];	/* operations */
	uint32_t queued, *queue;	/* [quota] imm_data that await a message */
	bool due;			/* it needs a message, */
	enum importance due_importance; /* and how much; OPTIONAL if it needs none */
	uint64_t pause_ends_ns;		/* after a post that failed */
	struct lease lease;
	uint64_t free_from_ns; /* when no earlier life can take what its send buffers hold */
	bool is_vacant, shares_queue_pair, is_displaced, handshake_sent, heard, refused;
	bool is_parting, goodbye_sent, goodbye_heard;
	char queue_pair[EFA_QUEUE_BYTES];
};

struct endpoint {
	struct endpoint_opts o;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_eq *eq;
	struct fid_ep *fid;
	struct fid_ep *with_more; /* cxi takes immediates only in a call that has no flags */
	struct fid_mr *mr[REGIONS];
	struct exposed *exposed;
	struct link self;
	uint64_t flush_key, flush_address;

	bool is_connected;
	struct endpoint_peers peers;
	struct endpoint_listener listener;
	uint32_t quota;
	uint32_t shares[IMPORTANCES]; /* of the operations, for each link */
	struct link *links;	      /* [links], and one more that leads here */
	uint32_t dues, *due;	      /* [links + 1] those that need a message */
	uint32_t *queues;	      /* of all links */

	uint32_t sends, receives;
	struct op *ops, *free_ops, *idle_receives; /* the sends come first */
	struct op *held; /* the last of a batch, which the provider has not had yet */
	uint32_t polls;

	/* A ring of what has arrived. Each count marks the end of a stage, the last first. */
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

static inline uint32_t link_rank(const struct endpoint *ep, uint32_t link)
{
	return link < ep->peers.links ? ep->peers.peers[link] : ep->peers.rank;
}

/*
 * The links that have a handshake. A new connection can make rxm pin memory through CUDA, which a
 * proxy must not, so there the link to this endpoint itself has one too.
 */
static inline uint32_t greeted_links(const struct endpoint *ep)
{
	return ep->o.provider->rules->rxm ? ep->peers.links + 1 : ep->peers.links;
}

static inline size_t ops_bytes(const struct endpoint *ep)
{
	return sizeof(struct op) * (ep->sends + ep->receives);
}

/*
 * For imm_data that each need a posted receive; payloads get the other half. Early ones would make
 * EFA send again, and could use up cxi's list entries, at which it aborts.
 */
static inline uint32_t receive_room(const struct endpoint *ep)
{
	return ep->receives / 2;
}

/* With as many writes each way, these acks suffice, and no message need tell what was taken. */
static inline uint32_t ack_step(const struct endpoint *ep)
{
	return DIV_UP(ep->quota, 4);
}

/* Counts may overtake each other, so this only ever moves `known` on, as far as `limit`. */
static inline void count_learn(uint32_t *known, uint32_t told, uint32_t limit)
{
	if (told - *known <= limit - *known)
		*known = told;
}

/* A peer's earlier lives know the secret too. */
static inline uint64_t seal_of(const struct link *receiver, const struct link *sender)
{
	return receiver->secret ^ (uint64_t)sender->life << 32;
}

/*
 * tcp delivers the immediate of a write that names no memory, and so has needed no key. But its
 * immediates have 64 bits, so they can be sealed with the receiver's secret.
 */
static inline uint64_t immediate_seal(const struct endpoint *ep, const struct link *receiver,
				      const struct link *sender)
{
	return ep->o.provider->rules->sockets ? seal_of(receiver, sender) : 0;
}

/* ---- endpoint.c ---- */

/* Returns 0, or reports libfabric's `result` after "cannot `what`". `cure` may be NULL. */
int endpoint_check(const struct endpoint *ep, ssize_t result, const char *what, const char *cure);

/* ---- regions.c ---- */

int secret_make(uint64_t *secret);
int regions_open(struct endpoint *ep);

/* With the library's lock: registers a link's own part of the receive buffers, and names that. */
int link_region_renew(struct endpoint *ep, uint32_t link);
struct remote_place link_region_place(const struct endpoint *ep, uint32_t link);

void exposed_close(struct endpoint *ep, struct exposed *exposed); /* with the library's lock */

/* Takes as many operations as the endpoint has sends and receives. */
void endpoint_stock(struct endpoint *ep, struct op *ops);

/* ---- immediates.c ---- */

/* Before any peer knows the endpoint: fills in what its address says of immediates. */
int immediates_count(struct endpoint *ep, struct endpoint_address *address);

/* ---- leases.c ---- */

/* Asks for a new one if half has passed. Returns whether there is one now. */
bool lease_renew(struct endpoint *ep, uint32_t link, uint64_t now_ns);
void lease_hear(struct endpoint *ep, uint32_t link, const void *payload);

/* ---- post.c ---- */

/* Returns 0 if the failure does not matter, or a listener has it. */
__attribute__((cold, noinline)) int op_failed(const struct endpoint *ep, const struct op *op,
					      int code, const char *detail);

/* Adds an operation to the batch. After an error, such as -EAGAIN, it is free again. */
int op_submit(struct endpoint *ep, struct op *op);
int batch_end(struct endpoint *ep);

/* ---- send.c ---- */

void message_make_due(struct endpoint *ep, uint32_t link);
void imm_data_queue(struct endpoint *ep, uint32_t imm_data);

/* Returns how many went, or an error. A refused link blocks no other. */
int messages_send_due(struct endpoint *ep);

/* ---- parting.c ---- */

/* Of a link that is parting, which sends nothing else. -EAGAIN until all before has completed. */
int goodbye_send(struct endpoint *ep, uint32_t link);
void goodbye_take(struct endpoint *ep, uint32_t link);

/* Polls for as long as closing could harm a peer. The listener hears no more. */
void endpoint_linger(struct endpoint *ep);

#endif
