/* SPDX-License-Identifier: MIT */
/* Opens, connects and closes a fabric, in the modes that its provider asks for. */
#include "fabric/state.h"
#include "proto/host_window.h"
#include "util/clock.h"
#include "util/error.h"
#include <inttypes.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

/* What libfabric added after the oldest headers that ferry builds with. */
#define MR_DMABUF (UINT64_C(1) << 40)
enum {
	OPT_CUDA_API_PERMITTED = 10,
	OPT_SHARED_MEMORY_PERMITTED = 11,
};

struct dmabuf {
	int fd;
	uint64_t offset;
	size_t bytes;
	void *base;
};

/* The start of cxi's struct fi_cxi_dom_ops, whose header is installed only with that provider. */
struct cassini_ops {
	void (*others[2])(void);
	int (*enable_hybrid_mr_desc)(struct fid *domain, bool enable);
};

#define OPS_BYTES (sizeof(struct op) * (MAX_SENDS + MAX_RECEIVES))

int endpoint_check(const struct endpoint *f, ssize_t result, const char *what, const char *cure)
{
	if (!result)
		return 0;
	return error_set(EIO, "provider %s cannot %s on %s: %s%s%s", f->o.provider->name, what,
			 f->o.nic->name, library.fi_strerror((int)labs(result)), cure ? "; " : "",
			 cure ? cure : "");
}

static int domain_open(struct endpoint *f)
{
	const struct rules *rules = f->o.provider->rules;
	struct fi_info *info = f->o.nic->info;
	struct cassini_ops *cassini;
	int err = endpoint_check(f, library.fi_fabric(info->fabric_attr, &f->fabric, NULL),
				 "open its fabric", NULL);

	if (!err)
		err = endpoint_check(f, fi_domain(f->fabric, info, &f->domain, NULL),
				     "open a domain", rules->domain_cure);
	/* Otherwise each write searches the MR cache, and registers its source on a miss. */
	if (!err && rules->cassini &&
	    !fi_open_ops(&f->domain->fid, "dom_ops_v3", 0, (void **)&cassini, NULL))
		cassini->enable_hybrid_mr_desc(&f->domain->fid, true);
	return err;
}

static int option_forbid(struct endpoint *f, int option)
{
	const bool permitted = false;
	int result = fi_setopt(&f->ep->fid, FI_OPT_ENDPOINT, option, &permitted, sizeof(permitted));

	/* A libfabric too old for an option does not do what it forbids. */
	return result == -FI_ENOPROTOOPT ? 0 : result;
}

/*
 * A provider's CUDA copy would wait for a kernel that waits for the provider. The others copy only
 * messages and tiny writes, which ferry keeps off the GPU. cxi is not asked to promise more: it
 * would then refuse any region that gdrcopy cannot map.
 */
static int options_set(struct endpoint *f)
{
	if (!f->o.provider->rules->copies)
		return 0;
	if (f->o.gpu >= 0 && endpoint_check(f, option_forbid(f, OPT_CUDA_API_PERMITTED),
					    "reach GPU memory without CUDA calls",
					    "the NIC has no peer access to the GPU"))
		return -ENODIRECT;
	return endpoint_check(f, option_forbid(f, OPT_SHARED_MEMORY_PERMITTED),
			      "turn its shared memory off", NULL);
}

static int queues_open(struct endpoint *f)
{
	struct fi_av_attr av = {.type = FI_AV_UNSPEC};
	struct fi_cq_attr cq = {.size = MAX_SENDS + MAX_RECEIVES + MAX_UNREAD,
				.format = FI_CQ_FORMAT_DATA};
	int result = fi_av_open(f->domain, &av, &f->av, NULL), err;

	if (!result)
		result = fi_cq_open(f->domain, &cq, &f->cq, NULL);
	if (!result)
		result = fi_endpoint(f->domain, f->o.nic->info, &f->ep, NULL);
	if (!result)
		result = fi_ep_bind(f->ep, &f->av->fid, 0);
	if (!result)
		result = fi_ep_bind(f->ep, &f->cq->fid, FI_TRANSMIT | FI_RECV);
	err = endpoint_check(f, result, "open an endpoint", NULL);
	if (!err)
		err = options_set(f);
	return err ? err
		   : endpoint_check(f, fi_enable(f->ep), "enable the endpoint",
				    f->o.provider->rules->enable_cure);
}

/* getrandom() gives so few bytes whole, and may only have to wait for the first. */
static int secret_make(uint64_t *secret)
{
	if (TEMP_FAILURE_RETRY(getrandom(secret, sizeof(*secret), 0)) < 0)
		return error_system("make a secret key");
	return 0;
}

struct memory {
	char *at;
	uint64_t bytes, access;
	bool in_region; /* and so where the options say */
};

/* Returns libfabric's result. A provider that chooses its own keys ignores `key`. */
static int memory_register(struct endpoint *f, struct memory m, uint64_t key, struct fid_mr **mr)
{
	const struct fi_domain_attr *domain = f->o.nic->info->domain_attr;
	const struct dmabuf file = {f->o.dmabuf, m.in_region ? (uint64_t)(m.at - f->o.region) : 0,
				    m.bytes, f->o.region};
	const struct iovec range = {m.at, m.bytes};
	/* From API 1.20 libfabric reads further than older headers say. */
	struct {
		struct fi_mr_attr attr;
		uint64_t padding[8];
	} padded = {{.iov_count = 1, .access = m.access, .requested_key = key}, {0}};
	int result = -FI_ENOSYS;

	if (domain->mr_key_size && domain->mr_key_size < sizeof(key))
		padded.attr.requested_key >>= 8 * (sizeof(key) - domain->mr_key_size);
	if (m.in_region && f->o.gpu >= 0) {
		padded.attr.iface = FI_HMEM_CUDA;
		padded.attr.device.cuda = f->o.gpu;
	}
	padded.attr.mr_iov = (const struct iovec *)&file;
	if (m.in_region && file.fd >= 0 && f->o.provider->rules->dmabuf &&
	    library.api >= FI_VERSION(1, 20))
		result = fi_mr_regattr(f->domain, &padded.attr, MR_DMABUF, mr);
	padded.attr.mr_iov = &range;
	if (result)
		result = fi_mr_regattr(f->domain, &padded.attr, 0, mr);
	if (result) {
		*mr = NULL;
	} else if (domain->mr_mode & FI_MR_ENDPOINT) {
		result = fi_mr_bind(*mr, &f->ep->fid, 0);
		result = result ? result : fi_mr_enable(*mr);
	}
	return result;
}

static int region_open(struct endpoint *f, enum region region, struct memory m)
{
	uint64_t key;
	int err = secret_make(&key), result;

	if (err)
		return err;
	result = memory_register(f, m, key, &f->mr[region]);
	if (m.in_region && f->o.gpu >= 0 &&
	    endpoint_check(f, result, "register GPU memory",
			   "it needs a libfabric built with CUDA, and dmabuf or nvidia-peermem"))
		return -ENODIRECT;
	return endpoint_check(f, result,
			      m.in_region ? "register the window" : "register host memory",
			      "is ulimit -l unlimited?");
}

void endpoint_stock(struct endpoint *f, struct op *ops)
{
	const struct fi_info *info = f->o.nic->info;

	f->ops = ops;
	for (size_t i = 0; i < MIN(info->tx_attr->size, MAX_SENDS); i++) {
		f->ops[i].next = f->free_ops;
		f->free_ops = &f->ops[i];
	}
	for (size_t i = MAX_SENDS; i < MAX_SENDS + MIN(info->rx_attr->size, MAX_RECEIVES); i++) {
		f->ops[i] = (struct op){.kind = OP_RECEIVE, .next = f->idle_receives};
		f->idle_receives = &f->ops[i];
	}
}

/* The operations hold the notes, so they are registered too: on pages that no child inherits. */
static int ops_open(struct endpoint *f)
{
	const uint64_t access = FI_SEND | FI_RECV | (f->o.flush ? FI_READ : 0);
	void *pages =
		mmap(NULL, OPS_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return error_memory();
	madvise(pages, OPS_BYTES, MADV_DONTFORK);
	endpoint_stock(f, pages);
	return region_open(f, REGION_OPS, (struct memory){pages, OPS_BYTES, access, false});
}

/* How a remote access names the first byte of a registration. */
static uint64_t remote_start(const struct endpoint *f, const char *at)
{
	return f->o.nic->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)at : 0;
}

static int buffers_open(struct endpoint *f)
{
	const uint64_t flush_at = f->o.bytes - sizeof(uint32_t);
	const struct memory send_buffers = {f->o.region, f->o.recv_buffers_at, FI_WRITE, true};
	const struct memory recv_buffers = {f->o.region + f->o.recv_buffers_at,
					    flush_at - f->o.recv_buffers_at, FI_REMOTE_WRITE, true};
	const struct memory flush = {f->o.region + flush_at, sizeof(uint32_t), FI_REMOTE_READ,
				     true};
	size_t most = f->o.nic->info->ep_attr->max_msg_size;
	int err;

	if (most < f->o.largest_write)
		return error_set(EMSGSIZE,
				 "provider %s takes %zu bytes a write, and this window's can have "
				 "%" PRIu64 ": lower FERRY_WINDOW_BYTES",
				 f->o.provider->name, most, f->o.largest_write);
	err = region_open(f, REGION_SEND, send_buffers);
	if (!err)
		err = region_open(f, REGION_RECV, recv_buffers);
	if (!err && f->o.flush)
		err = region_open(f, REGION_FLUSH, flush);
	if (err)
		return err;
	f->self.key = fi_mr_key(f->mr[REGION_RECV]);
	/* Writers count from the start of the whole region. */
	f->self.base = remote_start(f, recv_buffers.at) - f->o.recv_buffers_at;
	if (f->o.flush)
		f->flush_key = fi_mr_key(f->mr[REGION_FLUSH]);
	f->flush_address = remote_start(f, flush.at);
	return 0;
}

static int address_make(struct endpoint *f, struct endpoint_address *address)
{
	size_t name_bytes = sizeof(address->name);
	int err = secret_make(&f->self.secret), result;

	if (err)
		return err;
	address->key = f->self.key;
	address->base = f->self.base;
	address->secret = f->self.secret;
	address->notes = MAX_UNREAD;
	/* Then every note must find a receive posted. Words get the other half. */
	if (rules_lack(f->o.provider->rules, NEED_EARLY_MESSAGES))
		address->notes = (uint32_t)MIN(f->o.nic->info->rx_attr->size, MAX_RECEIVES) / 2;
	result = fi_getname(&f->ep->fid, address->name, &name_bytes);
	if (!result && fi_av_insert(f->av, address->name, 1, &f->self.address, 0, NULL) != 1)
		result = -FI_EADDRNOTAVAIL;
	return endpoint_check(f, result, "name the endpoint", NULL);
}

int endpoint_open(const struct endpoint_opts *opts, struct endpoint_address *address,
		  struct endpoint **out)
{
	struct endpoint *f = calloc(1, sizeof(*f));
	int err;

	if (!f)
		return error_memory();
	f->o = *opts;
	*address = (struct endpoint_address){0};
	pthread_mutex_lock(&library_lock);
	err = domain_open(f);
	if (!err)
		err = queues_open(f);
	if (!err)
		err = ops_open(f);
	if (!err)
		err = buffers_open(f);
	if (!err)
		err = address_make(f, address);
	pthread_mutex_unlock(&library_lock);
	if (!err)
		err = immediates_count(f, address);
	if (err)
		endpoint_close(f);
	else
		*out = f;
	return err;
}

int endpoint_connect(struct endpoint *f, const struct endpoint_peers *peers)
{
	uint32_t unread = peers->immediates ? peers->immediates : peers->notes;
	uint32_t sends = (uint32_t)MIN(f->o.nic->info->tx_attr->size, MAX_SENDS);
	int err = 0;

	f->quota = MIN(MAX(unread / peers->most_links, 2), MAX_QUOTA);
	f->shares[false] = MAX(sends / 4 / peers->most_links, 2);
	f->shares[true] = MAX((sends - sends / 4) / peers->most_links, 1);
	f->links = calloc(peers->links + 1, sizeof(*f->links));
	f->due = calloc(peers->links, sizeof(*f->due) * (1 + f->quota));
	if (!f->links || !f->due)
		return error_memory();
	f->peers = *peers;
	f->links[peers->links] = f->self;
	pthread_mutex_lock(&library_lock);
	for (uint32_t i = 0; !err && i < peers->links; i++) {
		const struct endpoint_address *peer = &peers->all[peers->peers[i]];
		struct link *link = &f->links[i];

		/* The first note is the greeting, which brings the connection up. */
		*link = (struct link){.key = peer->key,
				      .base = peer->base,
				      .secret = peer->secret,
				      .due = true,
				      .vital = true};
		link->queue = f->due + peers->links + (size_t)i * f->quota;
		f->due[f->dues++] = i;
		if (fi_av_insert(f->av, peer->name, 1, &link->address, 0, NULL) != 1)
			err = error_set(EHOSTUNREACH,
					"provider %s refuses the address of rank %u on %s",
					f->o.provider->name, peers->peers[i], f->o.nic->name);
	}
	pthread_mutex_unlock(&library_lock);
	return err;
}

static void objects_close(struct endpoint *f)
{
	/* A region that is bound to the endpoint goes before it. Any other may still be in use. */
	bool bound = f->o.nic->info->domain_attr->mr_mode & FI_MR_ENDPOINT;
	void *const objects[] = {bound ? NULL : f->ep,
				 f->mr[REGION_FLUSH],
				 f->mr[REGION_RECV],
				 f->mr[REGION_SEND],
				 f->mr[REGION_OPS],
				 bound ? f->ep : NULL,
				 f->cq,
				 f->av,
				 f->domain,
				 f->fabric};

	pthread_mutex_lock(&library_lock);
	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		if (objects[i])
			fi_close(objects[i]);
	pthread_mutex_unlock(&library_lock);
}

void endpoint_close(struct endpoint *f)
{
	uint64_t began_ns = clock_ns(), polls = 0;
	uint32_t imm_batch[ENDPOINT_BATCH], n;

	if (!f)
		return;
	f->listener = (struct endpoint_listener){0};
	while (f->counts.writes &&
	       clock_ns() - began_ns < f->o.provider->rules->quiet_ms * NS_PER_MS &&
	       endpoint_poll(f, imm_batch, &n) >= 0)
		clock_idle(++polls);
	objects_close(f);
	if (f->ops)
		munmap(f->ops, OPS_BYTES);
	free(f->links);
	free(f->due);
	free(f);
}
