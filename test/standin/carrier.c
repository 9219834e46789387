/* SPDX-License-Identifier: MIT */
/* Carries the stand-in's packets as messages of the real tcp or shm provider, on this machine. */
#include "test/standin/standin.h"
#include <pthread.h>

#define MUST(call) RULE(!(call), "the carrier failed in %s", #call)

enum {
	BUFFERS = 8,
	BUFFER_BYTES = sizeof(struct head) + FRAGMENT_BYTES,
};

struct carrier {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct packet *sending;
	struct carrier *next;
	char buffers[BUFFERS][BUFFER_BYTES];
};

/* shm's endpoints in one process read each other's memory, so none closes before the last may. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct carrier *retired;
static uint32_t in_use;

/* rxm fails a receive that matches a rendezvous whose sender has died, and drops that message. */
static void buffer_post(struct carrier *c, char *buffer)
{
	for (int dropped = 0;; dropped++) {
		ssize_t err = fi_recv(c->ep, buffer, BUFFER_BYTES, NULL, FI_ADDR_UNSPEC, buffer);

		if (!err)
			return;
		RULE(dropped < MAX_PEERS * BUFFERS, "the carrier failed in fi_recv: %zd", err);
	}
}

struct carrier *carrier_open(bool shm, char name[NAME_BYTES])
{
	struct carrier *c = zeroed(sizeof(*c));
	struct fi_info *hints = real.dupinfo(NULL);
	struct fi_av_attr av = {.count = MAX_PEERS};
	struct fi_cq_attr cq = {.size = 4096, .format = FI_CQ_FORMAT_CONTEXT};
	size_t name_bytes = NAME_BYTES;

	RULE(hints, "out of memory");
	pthread_mutex_lock(&lock);
	in_use++;
	pthread_mutex_unlock(&lock);
	hints->caps = FI_MSG;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = strdup(shm ? "shm" : "tcp");
	MUST(real.getinfo(FI_VERSION(1, 14), shm ? NULL : "127.0.0.1", NULL, shm ? 0 : FI_SOURCE,
			  hints, &c->info));
	real.freeinfo(hints);
	MUST(fi_fabric(c->info->fabric_attr, &c->fabric, NULL));
	MUST(fi_domain(c->fabric, c->info, &c->domain, NULL));
	MUST(fi_av_open(c->domain, &av, &c->av, NULL));
	MUST(fi_cq_open(c->domain, &cq, &c->cq, NULL));
	MUST(fi_endpoint(c->domain, c->info, &c->ep, NULL));
	MUST(fi_ep_bind(c->ep, &c->av->fid, 0));
	MUST(fi_ep_bind(c->ep, &c->cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_enable(c->ep));
	MUST(fi_getname(&c->ep->fid, name, &name_bytes));
	for (int i = 0; i < BUFFERS; i++)
		buffer_post(c, c->buffers[i]);
	return c;
}

static void carrier_free(struct carrier *c)
{
	void *const objects[] = {c->ep, c->cq, c->av, c->domain, c->fabric};

	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		fi_close(objects[i]);
	for (struct packet *p; (p = c->sending); free(p))
		c->sending = p->next;
	real.freeinfo(c->info);
	free(c);
}

void carrier_close(struct carrier *c)
{
	pthread_mutex_lock(&lock);
	c->next = retired;
	retired = c;
	for (in_use--; !in_use && (c = retired); carrier_free(c))
		retired = c->next;
	pthread_mutex_unlock(&lock);
}

fi_addr_t carrier_address(struct carrier *c, const char *name)
{
	fi_addr_t address;

	MUST(fi_av_insert(c->av, name, 1, &address, 0, NULL) != 1);
	/* Within a process, 2.6's shm crashes unless each end has tried to send before it polls. */
	if (!strcmp(c->info->fabric_attr->prov_name, "shm"))
		fi_inject(c->ep, &(struct head){.kind = PACKET_READ}, sizeof(struct head), address);
	return address;
}

/* A peer that has gone looks like one that is slow, as it can on the real NICs. */
bool carrier_send(struct carrier *c, fi_addr_t to, struct packet *p)
{
	int under_way = 0;

	/* A sender that stops in a rendezvous keeps the receives that it has matched. */
	for (const struct packet *other = c->sending; other; other = other->next)
		under_way += other->peer == p->peer;
	if (under_way == BUFFERS / 2 ||
	    fi_send(c->ep, &p->head, sizeof(p->head) + p->head.bytes, NULL, to, p))
		return false;
	p->next = c->sending;
	c->sending = p;
	return true;
}

struct packet *carrier_poll(struct carrier *c, bool *left, int *err)
{
	struct fi_cq_err_entry entry = {0};
	ssize_t got = fi_cq_read(c->cq, &entry, 1);
	struct packet **at = &c->sending, *p = NULL;
	struct head head;

	if (got != 1 && (got != -FI_EAVAIL || fi_cq_readerr(c->cq, &entry, 0) != 1))
		return NULL;
	*err = entry.err;
	*left = (uintptr_t)entry.op_context - (uintptr_t)c->buffers >= sizeof(c->buffers);
	if (*left) {
		while (*at && *at != entry.op_context)
			at = &(*at)->next;
		p = *at;
		*at = p ? p->next : NULL;
		return p;
	}
	memcpy(&head, entry.op_context, sizeof(head));
	if (!entry.err && head.kind != PACKET_READ) {
		p = zeroed(sizeof(*p) + head.bytes);
		p->head = head;
		memcpy(p->payload, (char *)entry.op_context + sizeof(head), head.bytes);
	}
	buffer_post(c, entry.op_context);
	return p;
}
