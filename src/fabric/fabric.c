/* SPDX-License-Identifier: MIT */
#include "fabric/fabric.h"
#include "core/error.h"
#include "fabric/provider.h"
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_PENDING = 256,
	QUEUE_ENTRIES = 8192,
};

struct op {
	struct fi_context2 context; /* the provider's, until the write completes */
	struct op *next;
	uint32_t link;
	bool vital;
};

struct target {
	fi_addr_t address;
	uint64_t key, base;
};

struct fabric {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_mr *mr;
	char provider[32], *region;
	const uint16_t *peers;
	struct target *targets;
	uint32_t pending[2]; /* by `vital` */
	struct op *free_ops, ops[MAX_PENDING];
};

/* Ranks may be threads, and providers keep state for the whole process: set up one at a time. */
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;

static int check(const struct fabric *f, int result, const char *what)
{
	if (!result)
		return 0;
	return error_set(EIO, "provider %s cannot %s: %s", f->provider, what,
			 fi_strerror(abs(result)));
}

static int endpoint_open(struct fabric *f)
{
	struct fi_av_attr av = {.type = FI_AV_UNSPEC};
	struct fi_cq_attr cq = {.size = QUEUE_ENTRIES, .format = FI_CQ_FORMAT_DATA};
	int err = check(f, fi_fabric(f->info->fabric_attr, &f->fabric, NULL), "open its fabric");

	if (!err)
		err = check(f, fi_domain(f->fabric, f->info, &f->domain, NULL), "open a domain");
	if (!err)
		err = check(f, fi_av_open(f->domain, &av, &f->av, NULL), "open an address vector");
	if (!err)
		err = check(f, fi_cq_open(f->domain, &cq, &f->cq, NULL), "open a completion queue");
	if (!err)
		err = check(f, fi_endpoint(f->domain, f->info, &f->ep, NULL), "open an endpoint");
	if (!err)
		err = check(f, fi_ep_bind(f->ep, &f->av->fid, 0), "bind the address vector");
	if (!err)
		err = check(f, fi_ep_bind(f->ep, &f->cq->fid, FI_TRANSMIT | FI_RECV),
			    "bind the queue");
	return err ? err : check(f, fi_enable(f->ep), "enable the endpoint");
}

static int region_open(struct fabric *f, uint64_t bytes, struct fabric_address *address)
{
	int mode = f->info->domain_attr->mr_mode;
	size_t name_bytes = sizeof(address->name);
	int err = check(f,
			fi_mr_reg(f->domain, f->region, bytes, FI_WRITE | FI_REMOTE_WRITE, 0, 1, 0,
				  &f->mr, NULL),
			"register the window");

	if (!err && mode & FI_MR_ENDPOINT)
		err = check(f, fi_mr_bind(f->mr, &f->ep->fid, 0), "bind the window");
	if (!err && mode & FI_MR_ENDPOINT)
		err = check(f, fi_mr_enable(f->mr), "enable the window");
	if (err)
		return err;
	memcpy(address->provider, f->provider, sizeof(f->provider));
	address->key = fi_mr_key(f->mr);
	address->base = mode & FI_MR_VIRT_ADDR ? (uintptr_t)f->region : 0;
	return check(f, fi_getname(&f->ep->fid, address->name, &name_bytes), "name the endpoint");
}

int fabric_open(const char *provider, bool loopback, char *region, uint64_t bytes,
		struct fabric_address *address, struct fabric **out)
{
	struct fabric *f = calloc(1, sizeof(*f));
	int err;

	if (!f)
		return error_memory();
	f->region = region;
	for (struct op *op = f->ops; op < f->ops + MAX_PENDING; op++) {
		op->next = f->free_ops;
		f->free_ops = op;
	}
	pthread_mutex_lock(&setup_lock);
	err = provider_find(provider, loopback, &f->info);
	if (!err) {
		provider_name(f->info, f->provider, sizeof(f->provider));
		err = endpoint_open(f);
	}
	if (!err)
		err = region_open(f, bytes, address);
	pthread_mutex_unlock(&setup_lock);
	if (err)
		fabric_close(f);
	else
		*out = f;
	return err;
}

int fabric_connect(struct fabric *f, const struct fabric_address *all, const uint16_t *peers,
		   uint32_t links)
{
	int err = 0;

	f->peers = peers;
	f->targets = calloc(links, sizeof(*f->targets));
	if (!f->targets)
		return error_memory();
	pthread_mutex_lock(&setup_lock);
	for (uint32_t link = 0; !err && link < links; link++) {
		const struct fabric_address *peer = &all[peers[link]];
		struct target *t = &f->targets[link];

		t->key = peer->key;
		t->base = peer->base;
		if (memcmp(peer->provider, f->provider, sizeof(f->provider)) != 0)
			err = error_set(EINVAL,
					"chose provider %s, but rank %u chose %.32s: set "
					"FERRY_PROVIDER",
					f->provider, peers[link], peer->provider);
		else if (fi_av_insert(f->av, peer->name, 1, &t->address, 0, NULL) != 1)
			err = error_set(EHOSTUNREACH, "provider %s refuses the address of rank %u",
					f->provider, peers[link]);
	}
	pthread_mutex_unlock(&setup_lock);
	return err;
}

const char *fabric_provider(const struct fabric *f)
{
	return f->provider;
}

void fabric_close(struct fabric *f)
{
	if (!f)
		return;
	/* cxi wants a region closed before its endpoint. */
	void *const objects[] = {f->mr, f->ep, f->cq, f->av, f->domain, f->fabric};

	pthread_mutex_lock(&setup_lock);
	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		if (objects[i])
			fi_close(objects[i]);
	pthread_mutex_unlock(&setup_lock);
	fi_freeinfo(f->info);
	free(f->targets);
	free(f);
}

static int write_failed(const struct fabric *f, uint32_t link, int code, const char *detail)
{
	return error_set(EIO, "a write to rank %u failed on %s (provider %s): %s%s%s",
			 f->peers[link], f->info->domain_attr->name, f->provider, fi_strerror(code),
			 detail ? ": " : "", detail ? detail : "");
}

int fabric_write(struct fabric *f, const struct fabric_write *w)
{
	const struct target *t = &f->targets[w->link];
	struct op *op = f->free_ops;
	ssize_t result;

	if (!op)
		return -EAGAIN;
	result = fi_writedata(f->ep, f->region + w->from, w->bytes, fi_mr_desc(f->mr), w->immediate,
			      t->address, t->base + w->to, t->key, op);
	if (result == -FI_EAGAIN)
		return -EAGAIN;
	if (result)
		return w->vital ? write_failed(f, w->link, (int)-result, NULL) : 0;
	f->free_ops = op->next;
	op->link = w->link;
	op->vital = w->vital;
	f->pending[w->vital]++;
	return 0;
}

static void op_finish(struct fabric *f, struct op *op)
{
	f->pending[op->vital]--;
	op->next = f->free_ops;
	f->free_ops = op;
}

static int poll_error(struct fabric *f)
{
	struct fi_cq_err_entry entry = {0};
	const char *detail;
	struct op *op;

	if (fi_cq_readerr(f->cq, &entry, 0) != 1)
		return 0;
	op = entry.op_context;
	detail = entry.prov_errno ? fi_cq_strerror(f->cq, entry.prov_errno, entry.err_data, NULL, 0)
				  : NULL;
	if ((uintptr_t)op - (uintptr_t)f->ops >= sizeof(f->ops))
		return check(f, entry.err, "receive");
	op_finish(f, op);
	return op->vital ? write_failed(f, op->link, entry.err, detail) : 1;
}

int fabric_poll(struct fabric *f, uint32_t immediates[FABRIC_BATCH], uint32_t *n)
{
	struct fi_cq_data_entry entries[FABRIC_BATCH];
	int got = (int)fi_cq_read(f->cq, entries, FABRIC_BATCH);

	*n = 0;
	if (got == -FI_EAVAIL)
		return poll_error(f);
	if (got < 0)
		return got == -FI_EAGAIN ? 0 : check(f, got, "read its completions");
	/* An arrival has no context of ours. This rank's own writes complete with FI_WRITE. */
	for (int i = 0; i < got; i++) {
		if (entries[i].flags & FI_REMOTE_CQ_DATA && !(entries[i].flags & FI_WRITE))
			immediates[(*n)++] = (uint32_t)entries[i].data;
		else
			op_finish(f, entries[i].op_context);
	}
	return got;
}

uint32_t fabric_pending(const struct fabric *f, bool vital)
{
	return f->pending[true] + (vital ? 0 : f->pending[false]);
}
