/* SPDX-License-Identifier: MIT */
/* Fabrics, domains and memory regions. */
#include "test/standin/standin.h"
#include <fcntl.h>

#define MR_DMABUF (UINT64_C(1) << 40)

struct dmabuf {
	int fd;
	uint64_t offset;
	size_t bytes;
	char *base;
};

_Atomic uint32_t open_domains;

void domain_enter(struct domain *d)
{
	/* Relaxed, so that the check does not hide a race from ThreadSanitizer. */
	RULE(!__atomic_exchange_n(&d->entered, true, __ATOMIC_RELAXED),
	     "two threads are in one domain");
}

void domain_leave(struct domain *d)
{
	__atomic_store_n(&d->entered, false, __ATOMIC_RELAXED);
}

void region_copy(struct region *r, void *to, const void *from, size_t bytes, bool inwards)
{
	if (!r || !r->gpu) {
		memcpy(to, from, bytes);
		return;
	}
	gpu_copy(r->gpu, to, from, bytes, inwards);
	r->domain->plan->gpu_bytes += bytes;
}

static int region_close(struct fid *fid)
{
	struct region *r = (struct region *)fid;

	for (int i = 0; i < MAX_REGIONS; i++)
		if (r->domain->regions[i] == r)
			r->domain->regions[i] = NULL;
	if (r->domain->on_gpu == r)
		r->domain->on_gpu = NULL;
	if (r->bound)
		r->bound->regions--;
	r->domain->children--;
	if (r->gpu && !--r->domain->gpu_regions)
		gpu_close(r->gpu);
	free(r);
	return 0;
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct region *r = (struct region *)fid;

	RULE(personality.cxi, "efa cannot bind a region");
	RULE(to->fclass == FI_CLASS_EP && !flags && !r->bound,
	     "a region is bound once, to an endpoint");
	r->bound = (struct endpoint *)to;
	r->bound->regions++;
	return 0;
}

static int region_control(struct fid *fid, int command, void *arg)
{
	struct region *r = (struct region *)fid;

	(void)arg;
	RULE(personality.cxi && command == FI_ENABLE, "a region takes no command %d", command);
	RULE(r->bound && r->bound->enabled, "a region was enabled before its endpoint was");
	r->enabled = true;
	r->fid.key = r->key;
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
			d->fabric->fid.api_version >= FI_VERSION(1, 20)),
	     "a dmabuf needs efa, API 1.20 and GPU memory");
	RULE(!flags || fcntl(file->fd, F_GETFD) >= 0, "the dmabuf is no open file");
	if (d->plan->no_register >= (flags ? REFUSE_DMABUF : (gpu ? REFUSE_GPU : REFUSE_ALL)))
		return gpu ? -FI_ENOSYS : -FI_ENOMEM;
	r->at = flags ? file->base + file->offset : attr->mr_iov->iov_base;
	r->bytes = flags ? file->bytes : attr->mr_iov->iov_len;
	if (gpu && !d->gpu_regions++)
		d->gpu = gpu_open(r->at, d->plan);
	r->gpu = gpu ? d->gpu : NULL;
	if (attr->access & FI_REMOTE_READ)
		d->plan->readable_bytes += r->bytes;
	if (attr->access & FI_REMOTE_WRITE && attr->access & FI_WRITE)
		d->plan->writable_sources++;
	if (gpu && d->plan->mb_per_s && attr->access & FI_REMOTE_WRITE) {
		RULE(!d->on_gpu, "a paced domain has one target on the GPU");
		d->on_gpu = r;
	}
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
	d->children++;
	/* cxi's keys need all 64 bits, and exist only once the region is enabled. */
	r->key = (++d->keys + (uintptr_t)d) * 0x9e3779b97f4a7c15 >> (personality.cxi ? 0 : 32);
	r->enabled = !personality.cxi;
	r->fid.key = r->enabled ? r->key : FI_KEY_NOTAVAIL;
	*out = &r->fid;
	return 0;
}

static int domain_close(struct fid *fid)
{
	struct domain *d = (struct domain *)fid;

	RULE(!d->children, "a domain was closed before its objects");
	d->fabric->children--;
	open_domains--;
	free(d);
	return 0;
}

static int hybrid_enable(struct fid *fid, bool enable)
{
	struct domain *d = (struct domain *)fid;

	RULE(!d->children, "hybrid descriptors come before the endpoint");
	d->hybrid = enable;
	return 0;
}

static int domain_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops,
			   void *context)
{
	static int (*cxi_ops[])(struct fid *, bool) = {NULL, NULL, hybrid_enable};

	(void)fid, (void)flags, (void)context;
	*ops = cxi_ops;
	return personality.cxi && !strcmp(name, "dom_ops_v3") ? 0 : -FI_EINVAL;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out,
		       void *context)
{
	static struct fi_ops ops = {sizeof(ops), domain_close, .ops_open = domain_ops_open};
	static struct fi_ops_domain objects = {sizeof(objects), av_open, cq_open,
					       .endpoint = endpoint_open};
	static struct fi_ops_mr regions = {sizeof(regions), .regattr = region_open};
	const char *name = info->domain_attr->name;
	struct domain *d;

	if (standin_plan()->no_domain)
		return -(int)standin_plan()->no_domain;
	d = zeroed(sizeof(*d));
	d->fid = (struct fid_domain){{FI_CLASS_DOMAIN, context, &ops}, &objects, &regions};
	d->fabric = (struct fabric *)fabric;
	d->plan = standin_plan();
	d->nic = (uint32_t)strtoul(name + strcspn(name, "0123456789"), NULL, 10);
	d->caps = info->caps;
	d->writedata = personality.writedata && info->domain_attr->cq_data_size &&
		       info->domain_attr->mr_mode & FI_MR_PROV_KEY;
	RULE(!(d->plan->down >> d->nic & 1), "%s is down", name);
	d->fabric->children++;
	open_domains++;
	*out = &d->fid;
	return 0;
}

static int fabric_close(struct fid *fid)
{
	RULE(!((struct fabric *)fid)->children, "a fabric was closed before its domain");
	free(fid);
	return 0;
}

int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = fabric_close};
	static struct fi_ops_fabric objects = {sizeof(objects), .domain = domain_open};
	struct fabric *f = zeroed(sizeof(*f));

	f->fid = (struct fid_fabric){{FI_CLASS_FABRIC, context, &ops}, &objects, 0};
	f->direct = !strcmp(attr->name, "efa-direct");
	*out = &f->fid;
	return 0;
}
