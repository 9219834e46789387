/* SPDX-License-Identifier: MIT */
/*
 * One endpoint on one NIC, and one region that peers write to. A write carries a tag, which the
 * peer gets once the write is in place. A word is a small message. Nothing is ordered. Whoever has
 * not been given the endpoint's address, with its key and its secret, is ignored.
 */
#ifndef FERRY_FABRIC_ENDPOINT_H
#define FERRY_FABRIC_ENDPOINT_H

#include "fabric/provider.h"
#include <ferry.h>

enum {
	ENDPOINT_BATCH = 32,	 /* tags that one poll can return */
	CTRL_PAYLOAD_BYTES = 24, /* at most */
	ENDPOINT_LINK_BITS = 11, /* a tag's low bits: the link that it leaves or arrives by */
};

struct endpoint;

struct endpoint_opts {
	const struct provider *provider; /* must outlive the fabric, as must the NIC */
	const struct nic *nic;
	char *region; /* whole pages; a flush reads the last word, so leave that alone */
	uint64_t bytes;
	uint64_t recv_buffers_at; /* writes come from before this, and go to the rest */
	uint64_t largest_write;
	int gpu;	 /* the ordinal of the GPU that holds the region, or -1 */
	int dmabuf;	 /* the region as a file, or -1 */
	bool flush;	 /* a write counts as placed only after a read from the region */
	bool immediates; /* use them, if the provider has them */
	uint32_t timeout_ms;
};

struct endpoint_address {
	char name[256];
	uint64_t key, base, secret;
	uint32_t notes;	       /* how many tags it can hold unread in messages */
	uint32_t immediates;   /* how many it can hold unread; 0 if it has none */
	uint32_t claimed_bits; /* of an immediate, by the provider's word */
};

/* What all ranks have agreed on. The arrays must outlive the fabric. */
struct endpoint_peers {
	const struct endpoint_address *all; /* [ranks]; read during the call only */
	uint32_t rank, links;
	const uint16_t *peers;	    /* [links] ranks */
	const uint16_t *back_links; /* [links] this rank's link at each peer */
	uint32_t most_links;	    /* of any rank */
	uint32_t immediates;	    /* the fewest of any rank, or 0 to send messages instead */
	uint32_t notes;		    /* the fewest of any rank */
};

/* With a GPU, its context must be current. A failure that is the GPU's is -ENODIRECT. */
int endpoint_open(const struct endpoint_opts *opts, struct endpoint_address *address,
		  struct endpoint **out);
int endpoint_connect(struct endpoint *f, const struct endpoint_peers *peers);
void endpoint_close(struct endpoint *f);

/* One thread at a time for the rest. After connect, poll until no rank is awaited: -1. */
int endpoint_awaited(const struct endpoint *f);

/* Polls and writes call these. The link after the last leads to this endpoint itself. */
struct endpoint_listener {
	void (*heard)(void *context, uint32_t link, uint32_t kind, const void *word);
	/* Optional: gets a link's failure, with the last error set, and the other links go on. */
	void (*failed)(void *context, uint32_t link, int code);
	void *context;
};

void endpoint_listen(struct endpoint *f, struct endpoint_listener listener);

/*
 * These return -EAGAIN until a poll has made room. A link has only its share of that, so a dead one
 * blocks no other. A word's failure is ignored: the peer may have finished and gone. Its `kind` is
 * from 1 to 255, and only the first counts as traffic.
 */
int endpoint_write(struct endpoint *f, uint32_t imm_data, uint64_t from, uint64_t to,
		   uint64_t bytes);
int endpoint_ctrl_send(struct endpoint *f, uint32_t link, uint32_t kind, const void *word,
		       size_t bytes);

/* Gives up the tags that have yet to leave for a link. */
void endpoint_drop(struct endpoint *f, uint32_t link);

/* Drives the provider and collects tags. Returns how much it did, or an error. */
int endpoint_poll(struct endpoint *f, uint32_t imm_batch[ENDPOINT_BATCH], uint32_t *n);

/* Whether a write or its tag has yet to leave by a link; with `words`, whether anything has. */
bool endpoint_busy(const struct endpoint *f, uint32_t link, bool words);

/* Whether the peer is known to have all that was written to it, and not lost. */
bool endpoint_settled(const struct endpoint *f, uint32_t link);

/* Any thread: what has been given to the provider since the greetings. */
struct ferry_nic endpoint_count(const struct endpoint *f);

#endif
