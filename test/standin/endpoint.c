/* SPDX-License-Identifier: MIT */
/* Endpoints, with their address vectors and completion queues. */
#include "test/standin/lane.h"

enum {
	OPT_CUDA_API_PERMITTED = 10
};

uint32_t av_find(struct av *av, const char *name)
{
	uint32_t i = 0;

	while (i < av->peers && memcmp(av->peer[i].name, name, NAME_BYTES) != 0)
		i++;
	if (i == av->peers) {
		RULE(av->peers++ < MAX_PEERS, "too many peers for the stand-in");
		memcpy(av->peer[i].name, name, NAME_BYTES);
	}
	return i;
}

static int av_insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *address,
		     uint64_t flags, void *context)
{
	struct av *av = (struct av *)fid;
	uint32_t i;

	(void)context;
	RULE(count == 1 && !flags && av->endpoint,
	     "the stand-in inserts one address, after the bind");
	i = av_find(av, name);
	if (!av->peer[i].inserted)
		lane_offer(av->endpoint, &av->peer[i]);
	av->peer[i].inserted = true;
	*address = i;
	return 1;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = object_close};
	static struct fi_ops_av own = {sizeof(own), .insert = av_insert};
	struct av *av = zeroed(sizeof(*av));

	(void)domain, (void)attr;
	av->fid = (struct fid_av){{FI_CLASS_AV, context, &ops}, &own};
	*out = &av->fid;
	return 0;
}

void cq_push(struct cq *cq, struct fi_cq_err_entry entry)
{
	RULE(cq->tail - cq->head < cq->size, "the completion queue overflowed");
	cq->entries[cq->tail++ % cq->size] = entry;
}

static ssize_t cq_take(struct cq *cq, struct fi_cq_data_entry *out, size_t count)
{
	size_t n = 0;

	for (; n < count && cq->head != cq->tail; n++, cq->head++) {
		const struct fi_cq_err_entry *e = &cq->entries[cq->head % cq->size];

		if (e->err)
			return n ? (ssize_t)n : -FI_EAVAIL;
		out[n] = (struct fi_cq_data_entry){e->op_context, e->flags, e->len, NULL, e->data};
	}
	return n ? (ssize_t)n : -FI_EAGAIN;
}

/* A read drives the link. */
static ssize_t cq_read(struct fid_cq *fid, void *out, size_t count)
{
	struct cq *cq = (struct cq *)fid;
	const uint64_t began_ns = pace_progress(cq->endpoint);
	const ssize_t n = cq_take(cq, out, count);

	if (n > 0)
		pace_charge(&cq->endpoint->pace, began_ns,
			    (uint64_t)n * cq->endpoint->domain->plan->entry_ns);
	return n;
}

static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *out, uint64_t flags)
{
	struct cq *cq = (struct cq *)fid;

	(void)flags;
	if (cq->head == cq->tail || !cq->entries[cq->head % cq->size].err)
		return -FI_EAGAIN;
	*out = cq->entries[cq->head++ % cq->size];
	return 1;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = object_close};
	static struct fi_ops_cq own = {sizeof(own), cq_read, .readerr = cq_read_error};
	size_t size = attr->size ? attr->size : 1024;
	struct cq *cq = zeroed(sizeof(*cq) + size * sizeof(*cq->entries));

	(void)domain;
	RULE(attr->format == FI_CQ_FORMAT_DATA, "the stand-in has one format of entry");
	cq->fid = (struct fid_cq){{FI_CLASS_CQ, context, &ops}, &own};
	cq->size = size;
	*out = &cq->fid;
	return 0;
}

static int endpoint_close(struct fid *fid)
{
	struct endpoint *e = (struct endpoint *)fid;

	pace_close(e);
	free(e);
	return 0;
}

static int endpoint_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct endpoint *e = (struct endpoint *)fid;

	RULE(!e->enabled, "a bind after fi_enable()");
	if (to->fclass == FI_CLASS_AV) {
		e->av = (struct av *)to;
		e->av->endpoint = e;
	} else {
		RULE(to->fclass == FI_CLASS_CQ && flags == (FI_TRANSMIT | FI_RECV),
		     "the stand-in takes one queue for both directions");
		e->cq = (struct cq *)to;
		e->cq->endpoint = e;
	}
	return 0;
}

static int alias_close(struct fid *fid)
{
	(void)fid;
	return 0;
}

static int endpoint_control(struct fid *fid, int command, void *arg)
{
	static struct fi_ops alias_ops = {sizeof(alias_ops), .close = alias_close};
	struct endpoint *e = (struct endpoint *)fid;
	const bool gpu = e->domain->caps & FI_HMEM;

	if (command == FI_ALIAS) {
		e->alias = e->handle;
		e->alias.fid.fid.ops = &alias_ops;
		*((struct fi_alias *)arg)->fid = &e->alias.fid.fid;
		return 0;
	}
	RULE(command == FI_ENABLE && e->av && e->cq,
	     "an endpoint needs its binds, then fi_enable()");
	RULE(personality.cxi || !gpu || e->cuda_forbidden,
	     "efa would call CUDA while a kernel waits");
	RULE(!personality.cxi || !gpu || !personality.host_register,
	     "cxi would pin memory through CUDA");
	e->enabled = true;
	return 0;
}

static int endpoint_option(struct fid *fid, int level, int option, const void *value, size_t bytes)
{
	struct endpoint *e = (struct endpoint *)fid;

	(void)level, (void)bytes;
	if (option != OPT_CUDA_API_PERMITTED)
		return -FI_ENOPROTOOPT;
	if (!e->domain->plan->p2p)
		return -FI_EOPNOTSUPP;
	e->cuda_forbidden = !*(const bool *)value;
	return 0;
}

static int endpoint_name(struct fid *fid, void *name, size_t *bytes)
{
	struct endpoint *e = (struct endpoint *)fid;

	RULE(e->enabled && *bytes >= NAME_BYTES, "an endpoint has a name once it is enabled");
	memcpy(name, e->name, *bytes = NAME_BYTES);
	return 0;
}

int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out,
		  void *context)
{
	static struct fi_ops ops = {sizeof(ops), endpoint_close, endpoint_bind,
				    .control = endpoint_control};
	static struct fi_ops_ep own = {sizeof(own), .setopt = endpoint_option};
	static struct fi_ops_cm names = {sizeof(names), .getname = endpoint_name};
	struct endpoint *e = zeroed(sizeof(*e));

	(void)info;
	e->handle.endpoint = e;
	e->handle.fid = (struct fid_ep){
		{FI_CLASS_EP, context, &ops}, &own, &names, &message_ops, .rma = &rma_ops};
	e->domain = (struct domain *)domain;
	e->listener = lanes_listen(e->name);
	pace_open(e);
	*out = &e->handle.fid;
	return 0;
}
