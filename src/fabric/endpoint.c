/* SPDX-License-Identifier: MIT */
/* Opens and closes an endpoint, in the modes that its provider asks for. */
#include "fabric/state.h"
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

enum {
	CASSINI_RECEIVES = 1024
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

	/* A domain that may take immediates loses cxi's cheaper packets, even if none is sent. */
	if (rules->cassini && !ep->o.immediates)
		info->domain_attr->cq_data_size = 0;
	if (!err)
		err = endpoint_check(ep, fi_domain(ep->fabric, info, &ep->domain, NULL),
				     "open a domain", rules->domain_cure);
	/* efa 2.5 reports success, but gives no domain, if it cannot pin a page of its own. */
	if (!err && !ep->domain)
		err = endpoint_check(ep, -FI_ENOMEM, "open a domain", "is ulimit -l unlimited?");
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

/* Without one, efa aborts where it would report an error. Returns libfabric's result. */
static int events_open(struct endpoint *ep)
{
	struct fi_eq_attr attr = {.wait_obj = FI_WAIT_NONE};
	int result = fi_eq_open(ep->fabric, &attr, &ep->eq, NULL);

	if (!result)
		result = fi_ep_bind(ep->fid, &ep->eq->fid, 0);
	/* One that takes none has nothing to report. */
	return result == -FI_ENOSYS ? 0 : result;
}

static int alias_open(struct endpoint *ep)
{
	if (!ep->o.provider->rules->cassini)
		return 0;
	return endpoint_check(
		ep, fi_ep_alias(ep->fid, &ep->with_more, FI_TRANSMIT | FI_COMPLETION | FI_MORE),
		"make an alias of the endpoint", NULL);
}

/* A completion takes a round trip, so each link needs a whole decode's writes under way. */
static void queues_size(struct endpoint *ep)
{
	struct fi_info *info = ep->o.nic->info;
	const uint32_t wanted = MIN(MAX(ep->o.links * OPS_PER_LINK, LEAST_OPS), MOST_OPS);

	/* cxi offers its defaults, and gives more. All on a NIC share its 16K posted receives. */
	if (ep->o.provider->rules->cassini) {
		info->tx_attr->size = MAX(info->tx_attr->size, wanted);
		info->rx_attr->size = MAX(info->rx_attr->size, MIN(wanted, CASSINI_RECEIVES));
	}
	ep->sends = (uint32_t)MIN(wanted, info->tx_attr->size);
	ep->receives = (uint32_t)MIN(wanted, info->rx_attr->size);
}

static int queues_open(struct endpoint *ep)
{
	struct fi_av_attr av = {.type = FI_AV_UNSPEC};
	struct fi_cq_attr cq = {.size = ep->sends + ep->receives + MAX_UNREAD,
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
	if (!result)
		result = events_open(ep);
	err = endpoint_check(ep, result, "open an endpoint", NULL);
	if (!err)
		err = options_set(ep);
	if (!err)
		err = endpoint_check(ep, fi_enable(ep->fid), "enable the endpoint",
				     ep->o.provider->rules->enable_cure);
	if (!err)
		err = alias_open(ep);
	return err;
}

static int address_make(struct endpoint *ep, struct endpoint_address *address)
{
	size_t name_bytes = sizeof(address->name);
	int err = secret_make(&ep->self.secret), result;

	if (err)
		return err;
	address->life = ep->self.life = ep->o.life;
	address->key = ep->o.life ? 0 : ep->self.key;
	address->base = ep->self.base;
	address->secret = ep->self.secret;
	address->message_room = receive_room(ep);
	if (rules_match_in_software(ep->o.provider->rules))
		address->message_room = MAX_UNREAD;
	result = fi_getname(&ep->fid->fid, address->name, &name_bytes);
	memcpy(ep->self.queue_pair, address->name, sizeof(ep->self.queue_pair));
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
	queues_size(ep);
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
	object_close(ep->with_more);
	if (!bound)
		object_close(ep->fid);
	for (enum region region = 0; region < REGIONS; region++)
		object_close(ep->mr[region]);
	for (uint32_t link = 0; ep->links && link < ep->peers.links; link++)
		object_close(ep->links[link].mr);
	while (ep->exposed)
		exposed_close(ep, ep->exposed);
	if (bound)
		object_close(ep->fid);
	object_close(ep->cq);
	object_close(ep->av);
	object_close(ep->domain);
	object_close(ep->eq);
	object_close(ep->fabric);
	pthread_mutex_unlock(&library_lock);
}

void endpoint_close(struct endpoint *ep)
{
	if (!ep)
		return;
	endpoint_linger(ep);
	objects_close(ep);
	if (ep->ops)
		munmap(ep->ops, ops_bytes(ep));
	free(ep->links);
	free(ep->due);
	free(ep->queues);
	free(ep);
}
