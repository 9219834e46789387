/* SPDX-License-Identifier: MIT */
/* Fabrics, domains and memory regions. */
#include "test/standin/lane.h"
#include <fcntl.h>

#define MR_DMABUF (UINT64_C(1) << 40)

struct dmabuf {
	int fd;
	uint64_t offset;
	size_t bytes;
	char *base;
};

/* cxi counts from the start of a region, and efa takes the target's own addresses. */
char *region_find(const struct domain *d, const struct head *h, uint64_t access,
		  struct region **found)
{
	struct region *r = NULL;
	uint64_t offset;

	for (int i = 0; i < MAX_REGIONS; i++)
		if (d->regions[i] && d->regions[i]->key == h->key)
			r = d->regions[i];
	RULE(r && r->enabled && r->access & access, "no enabled region gives key %#llx that access",
	     (long long)h->key);
	offset = h->address - (personality.cxi ? 0 : (uintptr_t)r->at);
	RULE(offset <= r->bytes && h->total <= r->bytes - offset,
	     "the address %#llx is outside its region", (long long)h->address);
	*found = r;
	return r->at + offset;
}

int object_close(struct fid *fid)
{
	free(fid);
	return 0;
}

static int region_close(struct fid *fid)
{
	struct region *r = (struct region *)fid;

	for (int i = 0; i < MAX_REGIONS; i++)
		if (r->domain->regions[i] == r)
			r->domain->regions[i] = NULL;
	if (r->gpu && !--r->domain->gpu_regions) {
		gpu_close(r->gpu);
		r->domain->gpu = NULL;
	}
	free(r);
	return 0;
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	(void)flags;
	((struct region *)fid)->bound = to->fclass == FI_CLASS_EP;
	return 0;
}

static int region_control(struct fid *fid, int command, void *arg)
{
	struct region *r = (struct region *)fid;

	(void)arg;
	RULE(command == FI_ENABLE && r->bound, "a region is bound to its endpoint, then enabled");
	r->enabled = true;
	r->fid.key = r->key;
	target_offer(r->domain->endpoint, r);
	return 0;
}

static int region_place(struct region *r, const struct fi_mr_attr *attr, uint64_t flags)
{
	const struct dmabuf *file = (const struct dmabuf *)attr->mr_iov;
	struct domain *d = r->domain;
	bool gpu = attr->iface == FI_HMEM_CUDA;

	RULE(attr->iov_count == 1 && !attr->offset && !attr->auth_key, "a region's attributes");
	RULE(gpu ? d->caps & FI_HMEM : !attr->iface, "GPU memory in a domain without FI_HMEM");
	RULE(!flags || (flags == MR_DMABUF && gpu && !personality.cxi &&
			d->fabric->api_version >= FI_VERSION(1, 20)),
	     "a dmabuf needs efa, API 1.20 and GPU memory");
	RULE(!flags || fcntl(file->fd, F_GETFD) >= 0, "the dmabuf is no open file");
	if (gpu && d->plan->no_register >= (flags ? REFUSE_DMABUF : REFUSE_GPU))
		return -FI_ENOSYS;
	r->at = flags ? file->base + file->offset : attr->mr_iov->iov_base;
	r->bytes = flags ? file->bytes : attr->mr_iov->iov_len;
	if (gpu && !d->gpu_regions++)
		d->gpu = gpu_open(r->at, d->plan);
	r->gpu = gpu ? d->gpu : NULL;
	if (attr->access & FI_REMOTE_READ)
		d->plan->readable_bytes += r->bytes;
	if (attr->access & FI_REMOTE_WRITE && attr->access & FI_WRITE)
		d->plan->writable_sources++;
	d->plan->by_dmabuf += gpu && flags;
	d->plan->by_address += gpu && !flags;
	return 0;
}

static int region_open(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags,
		       struct fid_mr **out)
{
	static struct fi_ops ops = {sizeof(ops), region_close, region_bind, region_control,
				    .ops_open = NULL};
	struct domain *d = (struct domain *)fid;
	struct region *r = zeroed(sizeof(*r));
	int err, i = 0;

	*r = (struct region){
		{{FI_CLASS_MR, .ops = &ops}, r, FI_KEY_NOTAVAIL}, d, .access = attr->access};
	err = region_place(r, attr, flags);
	if (err) {
		free(r);
		return err;
	}
	while (i < MAX_REGIONS && d->regions[i])
		i++;
	RULE(i < MAX_REGIONS, "too many regions");
	d->regions[i] = r;
	r->key = ++d->keys;
	r->enabled = !personality.cxi;
	r->fid.key = r->enabled ? r->key : FI_KEY_NOTAVAIL;
	target_offer(d->endpoint, r);
	*out = &r->fid;
	return 0;
}

static int domain_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops,
			   void *context)
{
	(void)fid, (void)name, (void)flags, (void)ops, (void)context;
	return -FI_ENOSYS;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out,
		       void *context)
{
	static struct fi_ops ops = {sizeof(ops), object_close, .ops_open = domain_ops_open};
	static struct fi_ops_domain objects = {sizeof(objects), av_open, cq_open,
					       .endpoint = endpoint_open};
	static struct fi_ops_mr regions = {sizeof(regions), .regattr = region_open};
	struct domain *d = zeroed(sizeof(*d));

	d->fid = (struct fid_domain){{FI_CLASS_DOMAIN, context, &ops}, &objects, &regions};
	d->fabric = fabric;
	d->plan = standin_plan();
	d->caps = info->caps;
	*out = &d->fid;
	return 0;
}

static int events_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out,
		       void *context)
{
	(void)fabric, (void)attr, (void)out, (void)context;
	return -FI_ENOSYS;
}

int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = object_close};
	static struct fi_ops_fabric objects = {sizeof(objects), domain_open,
					       .eq_open = events_open};

	(void)attr;
	*out = zeroed(sizeof(**out));
	**out = (struct fid_fabric){{FI_CLASS_FABRIC, context, &ops}, &objects, 0};
	return 0;
}
