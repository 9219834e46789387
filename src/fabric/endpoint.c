/* SPDX-License-Identifier: MIT */
/* Opens, connects and closes an endpoint, in the modes that its provider asks for. */
#include "fabric/state.h"
#include "util/clock.h"
#include "util/error.h"
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* What libfabric added after the oldest headers that ferry builds with. */
enum {
	OPT_CUDA_API_PERMITTED = 10,
	OPT_SHARED_MEMORY_PERMITTED = 11,
};

/* The start of cxi's struct fi_cxi_dom_ops, whose header is installed only with that provider. */
struct cassini_ops {
	void (*others[2])(void);
	int (*enable_hybrid_mr_desc)(struct fid *domain, bool enable);
};

int endpoint_check(const struct endpoint *ep, ssize_t result, const char *what, const char *cure)
{
	if (!result)
		return 0;
	error_text("provider %s cannot %s on %s: %s", ep->o.provider->name, what, ep->o.nic->name,
		   library.fi_strerror((int)labs(result)));
	if (cure)
		error_text("%s; %s", ferry_last_error(), cure);
	return -EIO;
}

static int domain_open(struct endpoint *ep)
{
	const struct rules *rules = ep->o.provider->rules;
	struct fi_info *info = ep->o.nic->info;
	struct cassini_ops *cassini;
	int err = endpoint_check(ep, library.fi_fabric(info->fabric_attr, &ep->fabric, NULL),
				 "open its fabric", NULL);

	if (!err)
		err = endpoint_check(ep, fi_domain(ep->fabric, info, &ep->domain, NULL),
				     "open a domain", rules->domain_cure);
	/* Otherwise each write searches the MR cache, and registers its source on a miss. */
	if (!err && rules->cassini &&
	    !fi_open_ops(&ep->domain->fid, "dom_ops_v3", 0, (void **)&cassini, NULL))
		cassini->enable_hybrid_mr_desc(&ep->domain->fid, true);
	return err;
}

static int option_forbid(struct endpoint *ep, int option)
{
	const bool permitted = false;
	int result =
		fi_setopt(&ep->fid->fid, FI_OPT_ENDPOINT, option, &permitted, sizeof(permitted));

	/* A libfabric too old for an option does not do what it forbids. */
	return result == -FI_ENOPROTOOPT ? 0 : result;
}

/*
 * A provider's CUDA copy would wait for a kernel that waits for the provider. The others copy only
 * messages and tiny writes, which ferry keeps off the GPU. cxi is not asked to promise more: it
 * would then refuse any region that gdrcopy cannot map.
 */
static int options_set(struct endpoint *ep)
{
	if (!ep->o.provider->rules->copies)
		return 0;
	if (ep->o.gpu >= 0 && endpoint_check(ep, option_forbid(ep, OPT_CUDA_API_PERMITTED),
					     "reach GPU memory without CUDA calls",
					     "the NIC has no peer access to the GPU"))
		return -ENODIRECT;
	return endpoint_check(ep, option_forbid(ep, OPT_SHARED_MEMORY_PERMITTED),
			      "turn its shared memory off", NULL);
}

static int queues_open(struct endpoint *ep)
{
	struct fi_av_attr av = {.type = FI_AV_UNSPEC};
	struct fi_cq_attr cq = {.size = MAX_SENDS + MAX_RECEIVES + MAX_UNREAD,
				.format = FI_CQ_FORMAT_DATA};
	int result = fi_av_open(ep->domain, &av, &ep->av, NULL), err;

	if (!result)
		result = fi_cq_open(ep->domain, &cq, &ep->cq, NULL);
	if (!result)
		result = fi_endpoint(ep->domain, ep->o.nic->info, &ep->fid, NULL);
	if (!result)
		result = fi_ep_bind(ep->fid, &ep->av->fid, 0);
	if (!result)
		result = fi_ep_bind(ep->fid, &ep->cq->fid, FI_TRANSMIT | FI_RECV);
	err = endpoint_check(ep, result, "open an endpoint", NULL);
	if (!err)
		err = options_set(ep);
	if (!err)
		err = endpoint_check(ep, fi_enable(ep->fid), "enable the endpoint",
				     ep->o.provider->rules->enable_cure);
	return err;
}

static int address_make(struct endpoint *ep, struct endpoint_address *address)
{
	size_t name_bytes = sizeof(address->name);
	int err = secret_make(&ep->self.secret), result;

	if (err)
		return err;
	address->key = ep->self.key;
	address->base = ep->self.base;
	address->secret = ep->self.secret;
	address->message_room = MAX_UNREAD;
	/* Then every message must find a receive posted. Payloads get the other half. */
	if (rules_lack(ep->o.provider->rules, NEED_EARLY_MESSAGES))
		address->message_room =
			(uint32_t)MIN(ep->o.nic->info->rx_attr->size, MAX_RECEIVES) / 2;
	result = fi_getname(&ep->fid->fid, address->name, &name_bytes);
	if (!result && fi_av_insert(ep->av, address->name, 1, &ep->self.address, 0, NULL) != 1)
		result = -FI_EADDRNOTAVAIL;
	return endpoint_check(ep, result, "name the endpoint", NULL);
}

int endpoint_open(const struct endpoint_opts *opts, struct endpoint_address *address,
		  struct endpoint **out)
{
	struct endpoint *ep = calloc(1, sizeof(*ep));
	int err;

	if (!ep)
		return error_memory();
	ep->o = *opts;
	*address = (struct endpoint_address){0};
	pthread_mutex_lock(&library_lock);
	err = domain_open(ep);
	if (!err)
		err = queues_open(ep);
	if (!err)
		err = regions_open(ep);
	if (!err)
		err = address_make(ep, address);
	pthread_mutex_unlock(&library_lock);
	if (!err)
		err = immediates_count(ep, address);
	if (err)
		endpoint_close(ep);
	else
		*out = ep;
	return err;
}

/* With the library's lock held. The link's first message is the handshake, which brings it up. */
static int link_connect(struct endpoint *ep, uint32_t link, const struct endpoint_address *peer)
{
	struct link *l = &ep->links[link];

	*l = (struct link){
		.key = peer->key,
		.base = peer->base,
		.secret = peer->secret,
		.queue = ep->queues + (size_t)link * ep->quota,
		.due_importance = ESSENTIAL,
	};
	message_make_due(ep, link);
	if (fi_av_insert(ep->av, peer->name, 1, &l->address, 0, NULL) != 1)
		return error_set(EHOSTUNREACH, "provider %s refuses the address of rank %u on %s",
				 ep->o.provider->name, ep->peers.peers[link], ep->o.nic->name);
	return 0;
}

int endpoint_connect(struct endpoint *ep, const struct endpoint_peers *peers)
{
	uint32_t sends = (uint32_t)MIN(ep->o.nic->info->tx_attr->size, MAX_SENDS);
	int err = 0;

	ep->quota = MIN(MAX(peers->room / peers->most_links, 2), MAX_QUOTA);
	ep->shares[OPTIONAL] = MAX(sends / 4 / peers->most_links, 2);
	ep->shares[ESSENTIAL] = MAX((sends - sends / 4) / peers->most_links, 1);
	ep->links = calloc(peers->links + 1, sizeof(*ep->links));
	ep->due = calloc(peers->links, sizeof(*ep->due));
	ep->queues = calloc(peers->links, sizeof(*ep->queues) * ep->quota);
	if (!ep->links || !ep->due || !ep->queues)
		return error_memory();
	ep->peers = *peers;
	ep->links[peers->links] = ep->self;
	pthread_mutex_lock(&library_lock);
	for (uint32_t link = 0; !err && link < peers->links; link++)
		err = link_connect(ep, link, &peers->all[peers->peers[link]]);
	pthread_mutex_unlock(&library_lock);
	return err;
}

static void object_close(void *object)
{
	if (object)
		fi_close(object);
}

static void objects_close(struct endpoint *ep)
{
	/* A region that is bound to the endpoint goes before it. Any other may still be in use. */
	bool bound = ep->o.nic->info->domain_attr->mr_mode & FI_MR_ENDPOINT;

	pthread_mutex_lock(&library_lock);
	if (!bound)
		object_close(ep->fid);
	for (enum region region = 0; region < REGIONS; region++)
		object_close(ep->mr[region]);
	if (bound)
		object_close(ep->fid);
	object_close(ep->cq);
	object_close(ep->av);
	object_close(ep->domain);
	object_close(ep->fabric);
	pthread_mutex_unlock(&library_lock);
}

void endpoint_close(struct endpoint *ep)
{
	uint64_t began_ns = clock_ns(), polls = 0;
	uint32_t imm_data[ENDPOINT_BATCH], n;

	if (!ep)
		return;
	ep->listener = (struct endpoint_listener){0};
	while (ep->counts.writes &&
	       clock_ns() - began_ns < ep->o.provider->rules->quiet_ms * NS_PER_MS &&
	       endpoint_poll(ep, imm_data, &n) >= 0)
		clock_idle(++polls);
	objects_close(ep);
	if (ep->ops)
		munmap(ep->ops, OPS_BYTES);
	free(ep->links);
	free(ep->due);
	free(ep->queues);
	free(ep);
}
