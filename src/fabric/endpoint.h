/* SPDX-License-Identifier: MIT */
/*
 * One libfabric endpoint on one NIC, and the regions that peers write to. A write carries 32 bits
 * of immediate data, which the peer gets once the write is in place. A control message has a small
 * payload. Nothing is ordered. Whoever has not been given the endpoint's address, with its key and
 * its secret, is ignored.
 */
#ifndef FERRY_FABRIC_ENDPOINT_H
#define FERRY_FABRIC_ENDPOINT_H

#include "fabric/provider.h"
#include <ferry.h>

enum {
	ENDPOINT_BATCH = 32, /* immediates that one poll can return */
	/* The low bits of imm_data are the link that it leaves or arrives by. */
	ENDPOINT_LINK_BITS = 11,
	ENDPOINT_OWN_BITS = 12,	 /* those, and one that the caller leaves 0 */
	CTRL_PAYLOAD_BYTES = 56, /* at most */
};

struct endpoint;

struct endpoint_opts {
	const struct provider *provider; /* must outlive the endpoint, as must the NIC */
	const struct nic *nic;
	char *region; /* whole pages, whose last two words are the endpoint's own */
	uint64_t bytes;
	uint64_t recv_buffers_at; /* writes come from before this, and go to the rest */
	uint64_t smallest_write, largest_write;
	uint32_t links;	 /* about how many it will have */
	int gpu;	 /* the ordinal of the GPU that holds the region, or -1 */
	int dmabuf;	 /* the region as a file, or -1 */
	bool flush;	 /* a write counts as placed only after a read from the region */
	bool immediates; /* use the provider's, if it has them */
	uint32_t timeout_ms;

	/*
	 * Where peers may be replaced: a number that tells this one from its other lives, and the
	 * bytes of the receive buffers that each link has a key to. `dmabuf` must then stay open.
	 */
	uint32_t life;
	uint64_t link_bytes;
	uint32_t deadline_ms; /* of a call, which bounds a lease */
};

struct endpoint_address {
	char name[256];
	uint64_t key, base, secret;
	/* How many imm_data it can hold unread: in messages, and as immediates, if it has those. */
	uint32_t message_room, immediate_room;
	uint32_t claimed_bits; /* of an immediate, by the provider's word */
	uint32_t life;
};

/* What all ranks have agreed on. The arrays must outlive the endpoint. */
struct endpoint_peers {
	const struct endpoint_address *all; /* [present]; read during the call only */
	uint32_t present;		    /* the links to higher ranks stay vacant */
	uint32_t rank, links;
	const uint16_t *peers;	    /* [links] ranks */
	const uint16_t *back_links; /* [links] this rank's link at each peer */
	uint32_t most_links;	    /* of any rank */
	bool immediates;	    /* else each imm_data follows its write in a message */
	uint32_t room;		    /* for that way: the least of any rank */
};

/* With a GPU, its context must be current. A failure that is the GPU's is -ENODIRECT. */
int endpoint_open(const struct endpoint_opts *opts, struct endpoint_address *address,
		  struct endpoint **out);
int endpoint_connect(struct endpoint *ep, const struct endpoint_peers *peers);
void endpoint_close(struct endpoint *ep);

/* ---- One thread at a time may call the rest. ---- */

/* More memory for writes to come from, and perhaps to go to. */
struct exposure {
	char *at;
	uint64_t bytes;
	int gpu, dmabuf; /* as in the options */
	bool is_target;
};

/* How a peer names a byte of it. */
struct remote_place {
	uint64_t key, address;
};

struct exposed;

/* These two may call CUDA, so a GPU's context must be current. Closing withdraws what is left. */
int endpoint_expose(struct endpoint *ep, struct exposure what, struct exposed **out,
		    struct remote_place *start);
void endpoint_withdraw(struct endpoint *ep, struct exposed *exposed);

/* A word at a link's peer, which anything may be written to. */
struct remote_place endpoint_spare_word(const struct endpoint *ep, uint32_t link);

/* A rank whose handshake is missing, or -1. After connect, poll until there is none. */
int endpoint_awaited(const struct endpoint *ep);

/*
 * Gives a link to another life of its peer, and takes the last one's key back. It may call CUDA.
 * Once the peer has done the same, greet it, and poll until the link is up. It stays vacant if the
 * address shows that life to have ended.
 */
int endpoint_relink(struct endpoint *ep, uint32_t link, const struct endpoint_address *peer);
void endpoint_greet(struct endpoint *ep, uint32_t link);
bool endpoint_is_up(const struct endpoint *ep, uint32_t link);

/*
 * Where peers may be replaced, a write waits for a lease from its sender, and so do all that arrive
 * after it. This says whether a link's are dropped instead.
 */
void endpoint_forgo(struct endpoint *ep, uint32_t link, bool forgoes);

/* Polls and writes call these. The link after the last leads to this endpoint itself. */
struct endpoint_listener {
	void (*received)(void *context, uint32_t link, uint32_t kind, const void *payload);
	/* Optional: gets a link's failure, with the last error set, and the other links go on. */
	void (*failed)(void *context, uint32_t link, int code);
	void *context;
	/* The source of an endpoint_put() has been read. */
	void (*sent)(void *context, uint32_t cookie);
};

void endpoint_listen(struct endpoint *ep, struct endpoint_listener listener);

struct ctrl_payload {
	uint8_t kind; /* the caller's, from 1 to 252 */
	const void *data;
	size_t bytes;
	bool is_traffic; /* it counts in the statistics */
};

/* A write between exposed regions. */
struct write {
	char *from;
	const struct exposed *source;
	struct remote_place to;
	uint32_t cookie;
};

/*
 * These add to a batch, which the next poll ends. They return -EAGAIN until a poll has made room. A
 * link has only its share of that, so a dead one blocks no other. A control message's failure is
 * ignored: the peer may have finished and gone.
 */
int endpoint_write(struct endpoint *ep, uint32_t imm_data, uint64_t from, uint64_t to,
		   uint64_t bytes);
int endpoint_put(struct endpoint *ep, uint32_t imm_data, const struct write *write, uint64_t bytes);
int endpoint_ctrl_send(struct endpoint *ep, uint32_t link, struct ctrl_payload payload);

/* Gives up the imm_data that have yet to leave for a link. */
void endpoint_drop(struct endpoint *ep, uint32_t link);

/* Drives the provider, and collects what has arrived. Returns how much it did, or an error. */
int endpoint_poll(struct endpoint *ep, uint32_t imm_data[ENDPOINT_BATCH], uint32_t *n);

/* Whether a write or its imm_data has yet to leave by a link, and whether anything at all has. */
bool endpoint_is_writing(const struct endpoint *ep, uint32_t link);
bool endpoint_is_busy(const struct endpoint *ep, uint32_t link);

/* Whether the peer is known to have all that was written to it, and not lost. */
bool endpoint_is_settled(const struct endpoint *ep, uint32_t link);

/* Any thread: what has been given to the provider since the handshakes. */
struct ferry_nic endpoint_count(const struct endpoint *ep);

#endif
