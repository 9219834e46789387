/* SPDX-License-Identifier: MIT */
/* Opens an endpoint on each of a rank's rails, and connects it with its peers'. */
#ifndef FERRY_SETUP_NET_H
#define FERRY_SETUP_NET_H

#include "fabric/endpoint.h"
#include "setup/rails.h"
#include "setup/windows.h"

/* FERRY_SIGNAL asks for immediates, and some rank cannot use them. */
#define ENOIMMEDIATES EPROTONOSUPPORT
#define NO_IMMEDIATES                                                                              \
	"no immediates: cxi needs libfabric 2.5, and FI_CXI_ENABLE_WRITEDATA=1 before it starts; " \
	"verbs loses them with FI_OFI_RXM_USE_SRX"

struct net {
	const struct rails *rails;
	struct device *device;
	struct endpoint *endpoints[MAX_RAILS];
	struct endpoint_address addresses[MAX_RAILS];
	bool on_gpu; /* the buffers are */
	bool immediates;
	uint32_t room; /* for imm_data, at the poorest rank */
	int dmabuf;    /* of the buffers, or -1 */
};

/*
 * Stages of create, in this order. efa refuses a handshake from a rank that it does not know yet.
 */
int net_open(struct net *net, const struct config *config, const struct rank_map *map,
	     const struct rails *rails, const struct windows *windows, struct device *device,
	     uint32_t life);
int net_connect(struct net *net, const struct config *config, const struct rank_map *map);
int net_handshake(const struct net *net, const struct config *config);

/* In place of net_connect(), for a rank that joins: takes the group's choices, and has no peer. */
int net_connect_later(struct net *net, const struct config *config, const struct rank_map *map,
		      bool immediates, uint32_t room);

/* Accepts a zeroed struct. */
void net_close(struct net *net, struct device *device);

#endif
