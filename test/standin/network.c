/* SPDX-License-Identifier: MIT */
/*
 * The two NICs and the wire. A source is read some time after its post, and a plain completion
 * comes as soon as it has left. The target then holds each fragment for a time of its own.
 */
#include "check/job.h"
#include "test/standin/standin.h"
#include "util/clock.h"

uint64_t network_due(struct endpoint *e, uint64_t bytes)
{
	uint32_t most_ns = e->domain->plan->delay_us * (bytes <= 1024 ? 100 : 1000);

	return clock_ns() + random_below(&e->random, most_ns);
}

static void packet_append(struct packet **list, struct packet *p)
{
	while (*list)
		list = &(*list)->next;
	p->next = NULL;
	*list = p;
}

static struct packet *packet_make(struct head head, uint32_t peer)
{
	struct packet *p = malloc(sizeof(*p) + head.bytes);

	RULE(p, "out of memory");
	*p = (struct packet){.peer = peer, .head = head};
	return p;
}

/* cxi counts from the start of a region, and efa takes the target's own addresses. */
char *network_target(struct endpoint *e, const struct head *h, uint64_t access,
		     struct region **found)
{
	struct region *r = NULL;
	uint64_t offset;

	for (int i = 0; i < MAX_REGIONS; i++)
		if (e->domain->regions[i] && e->domain->regions[i]->key == h->key)
			r = e->domain->regions[i];
	RULE(r && r->enabled && r->access & access, "no enabled region gives key %#llx that access",
	     (long long)h->key);
	offset = h->address - (personality.cxi ? 0 : (uintptr_t)r->at);
	RULE(offset <= r->bytes && h->total <= r->bytes - offset,
	     "the address %#llx is outside its region", (long long)h->address);
	*found = r;
	return r->at + offset + h->offset;
}

/* In order, as PCIe keeps them. */
static void posted_land(struct endpoint *e, uint64_t until_ns)
{
	for (struct packet *p; (p = e->posted) && p->due_ns <= until_ns; free(p)) {
		struct region *r;
		char *to = network_target(e, &p->head, FI_REMOTE_WRITE, &r);

		region_copy(r, to, p->payload, p->head.bytes, true);
		e->posted = p->next;
	}
}

void network_read(struct endpoint *e, struct op *op)
{
	struct region *r;
	char *from = network_target(e, &op->head, FI_REMOTE_READ, &r);

	RULE(!memcmp(e->av->peer[op->peer].name, e->name, NAME_BYTES),
	     "the stand-in reads only from itself");
	posted_land(e, UINT64_MAX);
	region_copy(r, op->source, from, op->head.total, false);
	e->domain->plan->reads++;
	op->fetched = true;
}

static void op_fetch(struct endpoint *e, struct op *op)
{
	bool injected = op->head.flags & FI_INJECT;
	struct head h = op->head;

	if (h.kind == PACKET_READ) {
		network_read(e, op);
		return;
	}
	op->fetched = true;
	for (; h.offset < h.total; h.offset += h.bytes, op->unsent++) {
		struct packet *p;

		h.bytes = h.total - h.offset < FRAGMENT_BYTES ? h.total - h.offset : FRAGMENT_BYTES;
		p = packet_make(h, op->peer);
		p->op = op;
		region_copy(injected ? NULL : op->region, p->payload,
			    injected ? op->copy : op->source + h.offset, h.bytes, false);
		if (op->spoilt && !h.offset)
			p->payload[h.bytes / 2] ^= 1;
		packet_append(&e->leaving, p);
	}
	e->domain->plan->nic_bytes[e->domain->nic] += h.total;
}

void network_complete(struct endpoint *e, struct op **at)
{
	static const uint64_t flags[] = {[PACKET_WRITE] = FI_RMA | FI_WRITE,
					 [PACKET_MESSAGE] = FI_MSG | FI_SEND,
					 [PACKET_READ] = FI_RMA | FI_READ};
	struct op *op = *at;

	context_check(e, op->context);
	cq_push(e->cq, (struct fi_cq_err_entry){op->context, flags[op->head.kind], .err = op->err,
						.prov_errno = op->err});
	e->outstanding--;
	*at = op->next;
	free(op);
}

/* A write's context and length mean nothing at the target, so these would mislead. */
void network_show(struct endpoint *e, const struct head *h, void *receive_context)
{
	if (h->kind == PACKET_MESSAGE) {
		context_check(e, receive_context);
		cq_push(e->cq, (struct fi_cq_err_entry){receive_context, FI_MSG | FI_RECV,
							.len = h->total});
	} else if (h->flags & FI_REMOTE_CQ_DATA) {
		cq_push(e->cq,
			(struct fi_cq_err_entry){
				e, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
				.data = h->data & ((UINT64_C(1) << e->domain->plan->bits) - 1)});
	}
}

static void ops_advance(struct endpoint *e, uint64_t now_ns)
{
	bool stalled = e->domain->plan->stall >> e->domain->nic & 1;

	for (struct op **at = &e->ops, *op; (op = *at);) {
		if (!op->fetched && !stalled && op->due_ns <= now_ns)
			op_fetch(e, op);
		if (!op->fetched || op->unsent ||
		    (op->head.flags & FI_DELIVERY_COMPLETE && !op->delivered && !op->err))
			at = &op->next;
		else
			network_complete(e, at);
	}
}

/* Counts a write's fragments. True for the last. */
static bool write_is_whole(struct endpoint *e, const struct packet *p)
{
	struct packet **at = &e->partial, *tally;

	while (*at && ((*at)->peer != p->peer || (*at)->head.id != p->head.id))
		at = &(*at)->next;
	if (!*at)
		*at = packet_make((struct head){.id = p->head.id}, p->peer);
	tally = *at;
	tally->head.total += p->head.bytes;
	if (tally->head.total < p->head.total)
		return false;
	*at = tally->next;
	free(tally);
	return true;
}

static void write_place(struct endpoint *e, struct packet *p, uint64_t now_ns)
{
	const struct standin_plan *plan = e->domain->plan;
	struct head h = p->head, delivered = {.kind = PACKET_DELIVERED, .id = h.id};
	bool whole = write_is_whole(e, p);
	uint32_t peer = p->peer;

	p->due_ns = now_ns + plan->posted_ms * UINT64_C(1000000);
	packet_append(&e->posted, p);
	posted_land(e, now_ns);
	if (whole)
		network_show(e, &h, NULL);
	memcpy(delivered.from, e->name, NAME_BYTES);
	if (whole && h.flags & FI_DELIVERY_COMPLETE)
		packet_append(&e->leaving, packet_make(delivered, peer));
}

static void packet_place(struct endpoint *e, struct packet *p, uint64_t now_ns)
{
	if (p->head.kind == PACKET_WRITE) {
		write_place(e, p, now_ns);
		return;
	}
	if (p->head.kind == PACKET_MESSAGE) {
		const struct receive *r = &e->receive[--e->receives];

		RULE(p->head.bytes <= r->bytes, "a message is larger than its receive");
		memcpy(r->at, p->payload, p->head.bytes);
		network_show(e, &p->head, r->context);
	}
	for (struct op *op = e->ops; p->head.kind == PACKET_DELIVERED && op; op = op->next)
		op->delivered |= op->head.id == p->head.id;
	free(p);
}

static void held_advance(struct endpoint *e, uint64_t now_ns)
{
	for (struct packet **at = &e->held, *p; (p = *at);) {
		if (p->due_ns > now_ns || (p->head.kind == PACKET_MESSAGE && !e->receives)) {
			at = &p->next;
			continue;
		}
		*at = p->next;
		packet_place(e, p, now_ns);
	}
}

static void carrier_advance(struct endpoint *e)
{
	struct packet **at = &e->leaving, *p;
	bool left, refused[MAX_PEERS];
	int err;

	/* A dead peer is refused for ever, and must not hold up the others. */
	memset(refused, 0, *at ? sizeof(refused) : 0);
	while ((p = *at)) {
		struct packet *next = p->next;
		uint32_t peer = p->peer;

		if (!refused[peer] && carrier_send(e->carrier, e->av->peer[peer].carried_to, p))
			*at = next;
		else
			at = &p->next, refused[peer] = true;
	}
	while ((p = carrier_poll(e->carrier, &left, &err))) {
		if (left && p->op) {
			p->op->unsent--;
			p->op->err = err ? err : p->op->err;
		}
		if (left) {
			free(p);
			continue;
		}
		p->peer = av_find(e->av, p->head.from);
		RULE(!e->domain->fabric->direct || e->av->peer[p->peer].inserted,
		     "efa-direct refuses a sender that the target has not inserted");
		p->due_ns = network_due(e, p->head.total);
		/* On a busy machine all that is held falls due at once, so shuffle it here too. */
		if (e->held && random_below(&e->random, 2)) {
			p->next = e->held;
			e->held = p;
			e->domain->plan->overtaken++;
		} else {
			packet_append(&e->held, p);
		}
	}
}

void network_progress(struct endpoint *e)
{
	uint64_t now_ns = clock_ns();

	ops_advance(e, now_ns);
	carrier_advance(e);
	held_advance(e, now_ns);
	posted_land(e, now_ns);
}

void network_drop(struct endpoint *e)
{
	struct packet *lists[] = {e->leaving, e->held, e->partial, e->posted};

	for (size_t i = 0; i < sizeof(lists) / sizeof(lists[0]); i++) {
		for (struct packet *p; (p = lists[i]); free(p))
			lists[i] = p->next;
	}
	for (struct op *op; (op = e->ops); free(op))
		e->ops = op->next;
}
