/* SPDX-License-Identifier: MIT */
/* Registers an endpoint's memory: each region with a secret key, and only the rights it needs. */
#include "fabric/state.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

/* libfabric added these two after the oldest headers that ferry builds with. */
#define MR_DMABUF (UINT64_C(1) << 40)

struct dmabuf {
	int fd;
	uint64_t offset;
	size_t bytes;
	void *base;
};

/* getrandom() gives so few bytes whole, and may only have to wait for the first. */
int secret_make(uint64_t *secret)
{
	if (TEMP_FAILURE_RETRY(getrandom(secret, sizeof(*secret), 0)) < 0)
		return error_system("make a secret key");
	return 0;
}

struct memory {
	char *at;
	uint64_t bytes, access;
	const struct exposure *within; /* or NULL for the endpoint's own host memory */
};

/* Returns libfabric's result. A provider that chooses its own keys ignores `key`. */
static int memory_register(struct endpoint *ep, struct memory m, uint64_t key, struct fid_mr **mr)
{
	const struct fi_domain_attr *domain = ep->o.nic->info->domain_attr;
	const struct exposure whole =
		m.within ? *m.within : (struct exposure){m.at, .gpu = -1, .dmabuf = -1};
	const struct dmabuf file = {whole.dmabuf, (uint64_t)(m.at - whole.at), m.bytes, whole.at};
	const struct iovec range = {m.at, m.bytes};
	/* From API 1.20 libfabric reads further than older headers say. */
	struct {
		struct fi_mr_attr attr;
		uint64_t padding[8];
	} padded = {{.iov_count = 1, .access = m.access, .requested_key = key}, {0}};
	int result = -FI_ENOSYS;

	if (domain->mr_key_size && domain->mr_key_size < sizeof(key))
		padded.attr.requested_key >>= 8 * (sizeof(key) - domain->mr_key_size);
	if (whole.gpu >= 0) {
		padded.attr.iface = FI_HMEM_CUDA;
		padded.attr.device.cuda = whole.gpu;
	}
	padded.attr.mr_iov = (const struct iovec *)&file;
	if (file.fd >= 0 && rules_take_dmabuf(ep->o.provider->rules))
		result = fi_mr_regattr(ep->domain, &padded.attr, MR_DMABUF, mr);
	padded.attr.mr_iov = &range;
	if (result)
		result = fi_mr_regattr(ep->domain, &padded.attr, 0, mr);
	if (result) {
		*mr = NULL;
	} else if (domain->mr_mode & FI_MR_ENDPOINT) {
		result = fi_mr_bind(*mr, &ep->fid->fid, 0);
		if (!result)
			result = fi_mr_enable(*mr);
	}
	return result;
}

static int region_open(struct endpoint *ep, struct fid_mr **mr, struct memory m)
{
	uint64_t key;
	int err = secret_make(&key), result;

	if (err)
		return err;
	result = memory_register(ep, m, key, mr);
	if (!result)
		return 0;
	if (m.within && m.within->gpu >= 0) {
		endpoint_check(
			ep, result, "register GPU memory",
			"it needs dmabuf or nvidia-peermem, and a libfabric that was built with "
			"CUDA and finds libcudart.so and libcuda.so, without version numbers");
		return -ENODIRECT;
	}
	endpoint_check(ep, result,
		       m.at == ep->o.region ? "register the window" : "register host memory",
		       "is ulimit -l unlimited?");
	return -EIO;
}

void endpoint_stock(struct endpoint *ep, struct op *ops)
{
	ep->ops = ops;
	for (size_t i = 0; i < ep->sends; i++) {
		ep->ops[i].next = ep->free_ops;
		ep->free_ops = &ep->ops[i];
	}
	for (size_t i = ep->sends; i < ep->sends + ep->receives; i++) {
		ep->ops[i] = (struct op){.kind = OP_RECEIVE, .next = ep->idle_receives};
		ep->idle_receives = &ep->ops[i];
	}
}

/* The operations hold the messages, so they are registered too: on pages that no child inherits. */
static int ops_open(struct endpoint *ep)
{
	const uint64_t access = FI_SEND | FI_RECV | (ep->o.flush ? FI_READ : 0);
	const size_t bytes = ops_bytes(ep);
	void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return error_memory();
	madvise(pages, bytes, MADV_DONTFORK);
	endpoint_stock(ep, pages);
	return region_open(ep, &ep->mr[REGION_OPS], (struct memory){pages, bytes, access, NULL});
}

/* How a remote access names the first byte of a registration. */
static uint64_t remote_start(const struct endpoint *ep, const char *at)
{
	return ep->o.nic->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)at : 0;
}

static int buffers_open(struct endpoint *ep)
{
	const struct exposure window = {ep->o.region, ep->o.bytes, ep->o.gpu, ep->o.dmabuf, true};
	const uint64_t flush_at = ep->o.bytes - sizeof(uint32_t);
	const struct memory send_buffers = {ep->o.region, ep->o.recv_buffers_at, FI_WRITE, &window};
	/* Where efa emulates a write, its target reads it in, and older releases want FI_RECV for
	 * that. */
	const struct memory recv_buffers = {ep->o.region + ep->o.recv_buffers_at,
					    flush_at - ep->o.recv_buffers_at,
					    FI_REMOTE_WRITE | FI_RECV, &window};
	const struct memory flush = {ep->o.region + flush_at, sizeof(uint32_t), FI_REMOTE_READ,
				     &window};
	size_t most = ep->o.nic->info->ep_attr->max_msg_size;
	int err;

	if (most < ep->o.largest_write)
		return error_set(EMSGSIZE,
				 "provider %s takes %zu bytes a write, and this window's can have "
				 "%" PRIu64 ": lower FERRY_WINDOW_BYTES",
				 ep->o.provider->name, most, ep->o.largest_write);
	err = region_open(ep, &ep->mr[REGION_SEND], send_buffers);
	if (!err)
		err = region_open(ep, &ep->mr[REGION_RECV], recv_buffers);
	if (!err && ep->o.flush)
		err = region_open(ep, &ep->mr[REGION_FLUSH], flush);
	if (err)
		return err;
	ep->self.key = fi_mr_key(ep->mr[REGION_RECV]);
	/* Writers count from the start of the whole region. */
	ep->self.base = remote_start(ep, recv_buffers.at) - ep->o.recv_buffers_at;
	if (ep->o.flush)
		ep->flush_key = fi_mr_key(ep->mr[REGION_FLUSH]);
	ep->flush_address = remote_start(ep, flush.at);
	return 0;
}

int regions_open(struct endpoint *ep)
{
	int err = ops_open(ep);

	return err ? err : buffers_open(ep);
}

static char *link_region(const struct endpoint *ep, uint32_t link)
{
	return ep->o.region + ep->o.recv_buffers_at + link * ep->o.link_bytes;
}

/* The new one comes first, so that a provider cannot hand out the old key again. */
int link_region_renew(struct endpoint *ep, uint32_t link)
{
	const struct exposure window = {ep->o.region, ep->o.bytes, ep->o.gpu, ep->o.dmabuf, true};
	const struct memory buffers = {link_region(ep, link), ep->o.link_bytes,
				       FI_REMOTE_WRITE | FI_RECV, &window};
	struct fid_mr *old = ep->links[link].mr;
	int err = region_open(ep, &ep->links[link].mr, buffers);

	if (!err && old && fi_mr_key(old) == fi_mr_key(ep->links[link].mr))
		err = error_set(ENOTSUP,
				"provider %s has cached the key of rank %u's last process, which "
				"could so go on writing: export FI_MR_CACHE_MAX_COUNT=0",
				ep->o.provider->name, link_rank(ep, link));
	if (!ep->links[link].mr)
		ep->links[link].mr = old;
	else if (old)
		fi_close(&old->fid);
	return err;
}

/* Writers count from the start of the whole region. */
struct remote_place link_region_place(const struct endpoint *ep, uint32_t link)
{
	const char *at = link_region(ep, link);

	return (struct remote_place){fi_mr_key(ep->links[link].mr),
				     remote_start(ep, at) - (uint64_t)(at - ep->o.region)};
}

struct remote_place endpoint_spare_word(const struct endpoint *ep, uint32_t link)
{
	const struct link *l = &ep->links[link];

	return (struct remote_place){l->key, l->base + ep->o.bytes - 2 * sizeof(uint32_t)};
}

void exposed_close(struct endpoint *ep, struct exposed *exposed)
{
	struct exposed **at = &ep->exposed;

	while (*at != exposed)
		at = &(*at)->next;
	*at = exposed->next;
	if (exposed->mr)
		fi_close(&exposed->mr->fid);
	free(exposed);
}

int endpoint_expose(struct endpoint *ep, struct exposure what, struct exposed **out,
		    struct remote_place *start)
{
	const uint64_t access = FI_WRITE | (what.is_target ? FI_REMOTE_WRITE | FI_RECV : 0);
	struct exposed *exposed = calloc(1, sizeof(*exposed));
	int err;

	if (!exposed)
		return error_memory();
	exposed->next = ep->exposed;
	ep->exposed = exposed;
	pthread_mutex_lock(&library_lock);
	err = region_open(ep, &exposed->mr, (struct memory){what.at, what.bytes, access, &what});
	if (err)
		exposed_close(ep, exposed);
	pthread_mutex_unlock(&library_lock);
	if (err)
		return -EIO;
	*start = (struct remote_place){fi_mr_key(exposed->mr), remote_start(ep, what.at)};
	*out = exposed;
	return 0;
}

void endpoint_withdraw(struct endpoint *ep, struct exposed *exposed)
{
	pthread_mutex_lock(&library_lock);
	exposed_close(ep, exposed);
	pthread_mutex_unlock(&library_lock);
}
