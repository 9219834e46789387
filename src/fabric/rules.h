/* SPDX-License-Identifier: MIT */
/* What ferry must know of a provider, and fi_getinfo() does not say. */
#ifndef FERRY_FABRIC_RULES_H
#define FERRY_FABRIC_RULES_H

#include "config/settings.h"

enum {
	EFA_QUEUE_BYTES = 18 /* a GID and a queue pair's number */
};

struct rules {
	const char *name;     /* as users give it, and as ferry reports it */
	const char *family;   /* the name that selects this row and its siblings */
	const char *query;    /* libfabric's name */
	const char *hardware; /* a path that exists on machines with its NICs */
	bool direct_fabric;   /* it is efa's fabric "efa-direct", not the other */
	bool sockets;	      /* its NICs are network interfaces */
	bool gpudirect;	      /* its NICs can reach GPU memory */
	bool dmabuf;	      /* it takes the caller's dmabuf; cxi makes its own from an address */
	bool copies;	      /* it copies through CUDA or shared memory unless told not to */
	bool cassini;	      /* cxi: may lack immediates, holds few, and ignores descriptors */
	bool rxm;	      /* verbs: keeps a connection and buffers for each peer */
	bool doorbells;	      /* it batches by FI_MORE, and refuses posts only for a moment */
	bool claims_hmem;     /* it offers FI_HMEM whether or not libfabric has CUDA */
	bool forgets;	      /* it ends a removed address's operations, and reports none */
	bool reuses_queues;   /* a later process may get the queue pair that begins an address */
	uint32_t quiet_ms;    /* closing right after traffic can crash it */
	/* What to try if that step fails. */
	const char *list_cure, *hmem_cure, *domain_cure, *enable_cure;
};

/* The providers that are chosen unasked, best first. A last row without a name serves any other. */
extern const struct rules rules_table[];

/* A variable of libfabric's. MPI and NCCL feel it too, so it is here only if ferry must have it. */
struct need {
	const char *family, *name, *value, *reason;
	bool (*applies)(const struct settings *s);
};

extern const struct need need_table[];

#define NEED_NO_CUDA_CALL "FI_CXI_DISABLE_HOST_REGISTER"

/* Whether FERRY_PROVIDER's text admits a provider. An empty one admits all. */
bool rules_admit(const struct rules *rules, const char *asked);

/* Whether an admitted provider has this need here. Load libfabric first, if there is one. */
bool rules_need(const struct need *need, const struct settings *s);

/*
 * Sets what the admitted providers need, where the user has not. libfabric reads it only once, so
 * after that this sets nothing: a variable that is set is one that libfabric has.
 */
void rules_prepare(const struct settings *s);

/* What follows from libfabric's variables, as they are. */
bool rules_pin_through_cuda(const struct rules *rules);
bool rules_match_in_software(const struct rules *rules);
bool rules_take_dmabuf(const struct rules *rules);
bool rules_lose_immediates(const struct rules *rules);

/* Warns of those that cost much. */
void rules_report(const struct rules *rules, const struct log *log);

#endif
