/* SPDX-License-Identifier: MIT */
/* Endpoints, with their address vectors and completion queues. */
#include "test/standin/lane.h"

enum {
	OPT_CUDA_API_PERMITTED = 10,
	OPT_SHARED_MEMORY_PERMITTED = 11,
};

uint32_t av_find(struct av *av, const char *name)
{
	uint32_t i = 0;

	while (i < av->peers && memcmp(av->peer[i].name, name, NAME_BYTES) != 0)
		i++;
	if (i == av->peers) {
		RULE(av->peers++ < MAX_PEERS, "too many peers for the stand-in");
		memcpy(av->peer[i].name, name, NAME_BYTES);
		if (av->endpoint->carrier)
			av->peer[i].carried_to = carrier_address(av->endpoint->carrier, name);
	}
	return i;
}

/* Addresses are no indexes, so a program that assumes a table's is caught. */
static int av_insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *address,
		     uint64_t flags, void *context)
{
	struct av *av = (struct av *)fid;
	uint32_t i;

	(void)context;
	RULE(count == 1 && !flags && av->endpoint,
	     "the stand-in inserts one address, after the bind");
	i = av_find(av, name);
	if (!av->endpoint->carrier && !av->peer[i].inserted)
		lane_offer(av->endpoint, &av->peer[i]);
	av->peer[i].inserted = true;
	*address = (uintptr_t)&av->peer[i];
	return 1;
}

static int av_close(struct fid *fid)
{
	struct av *av = (struct av *)fid;

	RULE(!av->endpoint, "an address vector was closed before its endpoint");
	av->domain->children--;
	free(av);
	return 0;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = av_close};
	static struct fi_ops_av own = {sizeof(own), .insert = av_insert};
	struct av *av = zeroed(sizeof(*av));

	RULE(attr->type == FI_AV_UNSPEC, "the stand-in chooses its own kind of address");
	av->fid = (struct fid_av){{FI_CLASS_AV, context, &ops}, &own};
	av->domain = (struct domain *)domain;
	av->domain->children++;
	*out = &av->fid;
	return 0;
}

void cq_push(struct cq *cq, struct fi_cq_err_entry entry)
{
	struct standin_plan *plan = cq->domain->plan;

	cq->unread += !!(entry.flags & FI_REMOTE_CQ_DATA);
	plan->immediates += !!(entry.flags & FI_REMOTE_CQ_DATA);
	if (cq->unread > plan->most_unread)
		plan->most_unread = cq->unread;
	RULE(!personality.cxi || cq->unread <= personality.universe,
	     "%u unread immediates overflow cxi's control queue", cq->unread);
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
		cq->unread -= !!(e->flags & FI_REMOTE_CQ_DATA);
		out[n] = (struct fi_cq_data_entry){e->op_context, e->flags, e->len, NULL, e->data};
	}
	return n ? (ssize_t)n : -FI_EAGAIN;
}

/* A real NIC works while nobody reads. Here a read drives it, and a deaf one then shows nothing. */
static ssize_t cq_read(struct fid_cq *fid, void *out, size_t count)
{
	struct cq *cq = (struct cq *)fid;
	ssize_t got;

	domain_enter(cq->domain);
	if (cq->endpoint->carrier)
		network_progress(cq->endpoint);
	else
		pace_progress(cq->endpoint);
	got = cq->domain->plan->deaf ? -FI_EAGAIN : cq_take(cq, out, count);
	domain_leave(cq->domain);
	return got;
}

/* Writes as much as libfabric does at the API that was asked for. */
static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *out, uint64_t flags)
{
	struct cq *cq = (struct cq *)fid;
	const size_t old_bytes = offsetof(struct fi_cq_err_entry, err_data_size) + sizeof(size_t);

	(void)flags;
	if (cq->head == cq->tail || !cq->entries[cq->head % cq->size].err)
		return -FI_EAGAIN;
	memcpy(out, &cq->entries[cq->head++ % cq->size], old_bytes);
	if (cq->domain->fabric->fid.api_version >= FI_VERSION(1, 20))
		memset((char *)out + old_bytes, 0xff, sizeof(fi_addr_t));
	return 1;
}

static const char *cq_error_text(struct fid_cq *fid, int code, const void *data, char *text,
				 size_t bytes)
{
	(void)fid, (void)code, (void)data, (void)text, (void)bytes;
	return "the stand-in's own words";
}

static int cq_close(struct fid *fid)
{
	struct cq *cq = (struct cq *)fid;

	RULE(!cq->endpoint, "a completion queue was closed before its endpoint");
	cq->domain->children--;
	free(cq);
	return 0;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context)
{
	static struct fi_ops ops = {sizeof(ops), .close = cq_close};
	static struct fi_ops_cq own = {sizeof(own), cq_read, .readerr = cq_read_error,
				       .strerror = cq_error_text};
	size_t size = attr->size ? attr->size : 1024;
	struct cq *cq = zeroed(sizeof(*cq) + size * sizeof(*cq->entries));

	RULE(attr->format == FI_CQ_FORMAT_DATA, "the stand-in has one format of entry");
	cq->fid = (struct fid_cq){{FI_CLASS_CQ, context, &ops}, &own};
	cq->domain = (struct domain *)domain;
	cq->size = size;
	cq->domain->children++;
	*out = &cq->fid;
	return 0;
}

static int endpoint_close(struct fid *fid)
{
	struct endpoint *e = (struct endpoint *)fid;

	RULE(!e->regions, "cxi wants its regions closed before their endpoint");
	for (int i = 0; !personality.cxi && e->receives && i <= MAX_REGIONS; i++) {
		RULE(i < MAX_REGIONS, "a region was closed while receives were posted in it");
		if (e->domain->regions[i] && e->domain->regions[i]->access & FI_RECV)
			break;
	}
	if (e->carrier)
		carrier_close(e->carrier);
	else
		pace_close(e);
	network_drop(e);
	if (e->av)
		e->av->endpoint = NULL;
	if (e->cq)
		e->cq->endpoint = NULL;
	e->domain->children--;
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

static int endpoint_control(struct fid *fid, int command, void *arg)
{
	struct endpoint *e = (struct endpoint *)fid;
	bool gpu = e->domain->caps & FI_HMEM,
	     copies = !personality.cxi && !e->domain->fabric->direct;

	(void)arg;
	RULE(command == FI_ENABLE && e->av && e->cq,
	     "an endpoint needs its binds, then fi_enable()");
	RULE(!copies || e->shm_forbidden, "efa would pass local writes through shared memory");
	RULE(!copies || !gpu || e->cuda_forbidden, "efa would call CUDA while a kernel waits");
	RULE(!personality.cxi || !gpu || !personality.host_register,
	     "cxi would pin memory through CUDA");
	e->enabled = true;
	return 0;
}

static int endpoint_option(struct fid *fid, int level, int option, const void *value, size_t bytes)
{
	struct endpoint *e = (struct endpoint *)fid;

	RULE(!e->enabled && level == FI_OPT_ENDPOINT && bytes == sizeof(bool),
	     "an option is a bool, and comes before fi_enable()");
	if (personality.cxi && (!personality.recent || option != OPT_CUDA_API_PERMITTED))
		return -FI_ENOPROTOOPT;
	/* cxi is taken to lack gdrcopy, and neither takes the option without CUDA. */
	if (option == OPT_CUDA_API_PERMITTED &&
	    (personality.cxi || !e->domain->plan->p2p || !(e->domain->caps & FI_HMEM)))
		return -FI_EOPNOTSUPP;
	e->cuda_forbidden |= option == OPT_CUDA_API_PERMITTED && !*(const bool *)value;
	e->shm_forbidden |= option == OPT_SHARED_MEMORY_PERMITTED && !*(const bool *)value;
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
	static uint64_t endpoints;
	struct endpoint *e = zeroed(sizeof(*e));

	(void)info;
	e->fid = (struct fid_ep){
		{FI_CLASS_EP, context, &ops}, &own, &names, &message_ops, .rma = &rma_ops};
	e->domain = (struct domain *)domain;
	e->random = (uint64_t)e->domain->plan->seed << 32 |
		    __atomic_fetch_add(&endpoints, 1, __ATOMIC_RELAXED);
	if (e->domain->plan->mb_per_s)
		e->listener = lanes_listen(e->name);
	else
		e->carrier = carrier_open(e->domain->plan->shm, e->name);
	e->domain->children++;
	*out = &e->fid;
	return 0;
}
