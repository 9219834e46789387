/* SPDX-License-Identifier: MIT */
/*
 * The paced network. An endpoint sends in the order of its posts, and takes in what reaches it in
 * the order of the first bytes, each at the link's rate. The bytes themselves move as fast as they
 * can, and an arrival shows once they are in place and the model says so.
 */
#include "test/standin/lane.h"
#include "util/clock.h"
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#define LOOKAHEAD_NS 2000
#define COPY_LIMIT_NS (3000 * NS_PER_MS)

static uint64_t wire_ns(const struct endpoint *e, uint64_t bytes)
{
	uint64_t mb_per_s = e->domain->plan->mb_per_s;

	return DIV_UP(bytes * 1000, mb_per_s);
}

void pace_open(struct endpoint *e)
{
	e->domain->endpoint = e;
	e->pace.reading_ns = UINT64_MAX;
	for (struct op *op = e->op; op < e->op + MAX_SENDS; e->free_ops = op++) {
		const uint64_t began_ns = clock_ns(), took_ns = clock_ns() - began_ns;

		op->next = e->free_ops;
		e->pace.reading_ns = MIN(e->pace.reading_ns, took_ns);
	}
}

/* A spin ends up to one reading of the clock late, so the next is that much shorter. */
void pace_charge(struct pace *p, uint64_t began_ns, uint64_t ns)
{
	const uint64_t due_ns = began_ns + ns - MIN(p->overpaid_ns, ns);
	uint64_t now_ns = due_ns;

	while (ns && (now_ns = clock_ns()) < due_ns)
		;
	p->overpaid_ns = now_ns - due_ns;
}

bool pace_has_room(const struct endpoint *e, const struct peer *peer)
{
	const struct lane *l = peer->out;

	return l && l->posted - __atomic_load_n(&l->shown, __ATOMIC_ACQUIRE) < LANE_FLIGHTS &&
	       e->outstanding < ENGINE_COPIES;
}

/* The sender's GPU does the placing, so the target's own check would come too late. */
static uint64_t copy_post(struct endpoint *e, struct peer *peer, const struct op *op)
{
	const struct head *h = &op->head;
	const struct target *targets = peer->out->targets;
	uint32_t nth = 0;
	uint64_t offset;

	targets_accept(e, peer);
	while (nth < peer->imported && targets[nth].key != h->key)
		nth++;
	RULE(nth < peer->imported, "the target has no GPU region with key %#" PRIx64, h->key);
	offset = h->address - targets[nth].address;
	RULE(offset <= targets[nth].bytes && h->total <= targets[nth].bytes - offset,
	     "the address %#" PRIx64 " is outside its region", h->address);
	e->domain->plan->gpu_bytes += h->total;
	return gpu_post(e->domain->gpu, peer->targets[nth] + offset, op->source, h->total);
}

void pace_post(struct endpoint *e, struct op *op, uint64_t posted_ns)
{
	struct peer *peer = &e->av->peer[op->peer];
	struct lane *l = peer->out;
	struct flight *f = &l->flights[l->posted % LANE_FLIGHTS];
	const uint64_t start_ns = MAX(posted_ns, e->pace.egress_ns);

	/* A source in host memory is pinned, and so has the same address on the GPU. */
	if (e->domain->gpu && op->head.kind == PACKET_WRITE) {
		op->copy_number = copy_post(e, peer, op);
	} else {
		op->lane_at = peer->promised;
		peer->promised += op->head.total;
	}
	op->flight = l->posted;
	op->due_ns = e->pace.egress_ns = start_ns + wire_ns(e, op->head.total);
	f->head = op->head;
	f->first_ns = start_ns + e->domain->plan->latency_ns;
	f->by_gpu = op->copy_number;
	f->copied = false;
	__atomic_store_n(&l->posted, l->posted + 1, __ATOMIC_RELEASE);
}

/* Whether the source has been read. */
static bool op_move(struct endpoint *e, struct op *op, uint64_t copies, uint64_t now_ns)
{
	struct lane *l = e->av->peer[op->peer].out;
	const char *from = op->source;
	uint64_t fed;

	if (!op->copy_number) {
		fed = l->fed - op->lane_at;
		return fed <= op->head.total &&
		       fed + lane_feed(l, from + fed, op->head.total - fed) == op->head.total;
	}
	if (op->copy_number <= copies) {
		__atomic_store_n(&l->flights[op->flight % LANE_FLIGHTS].copied, true,
				 __ATOMIC_RELEASE);
		return true;
	}
	/* An error, not a breach: a process that dies while its kernels run spoils MPS. */
	if (now_ns > op->due_ns + COPY_LIMIT_NS) {
		op->err = FI_ETIMEDOUT;
	}
	if (op->err && op->copy_number == copies + 1) {
		fprintf(stderr,
			"stand-in: the NIC's kernel is stuck at copy %" PRIu64
			": it needs a free SM, and a queue (CUDA_DEVICE_MAX_CONNECTIONS), and no "
			"kernel may be loading\n",
			copies);
	}
	return op->err;
}

/* On both real NICs a completion is the target's answer, so it takes the latency back. */
static bool op_is_over(const struct endpoint *e, const struct op *op, uint64_t now_ns)
{
	const struct lane *l = e->av->peer[op->peer].out;

	if (op->err || op->head.kind == PACKET_READ)
		return true;
	return __atomic_load_n(&l->shown, __ATOMIC_ACQUIRE) > op->flight &&
	       l->flights[op->flight % LANE_FLIGHTS].due_ns + e->domain->plan->latency_ns <= now_ns;
}

/* A flush. */
static void op_read(struct endpoint *e, struct op *op)
{
	struct region *r;
	const char *from = region_find(e->domain, &op->head, FI_REMOTE_READ, &r);

	RULE(!memcmp(e->av->peer[op->peer].name, e->name, NAME_BYTES) &&
		     op->head.total == sizeof(uint32_t),
	     "the stand-in reads only a word, from itself");
	if (r->gpu)
		gpu_read_word(r->gpu, op->source, from);
	else
		memcpy(op->source, from, sizeof(uint32_t));
	op->fetched = true;
}

static void op_complete(struct endpoint *e, struct op **at)
{
	static const uint64_t flags[] = {[PACKET_WRITE] = FI_RMA | FI_WRITE,
					 [PACKET_MESSAGE] = FI_MSG | FI_SEND,
					 [PACKET_READ] = FI_RMA | FI_READ};
	struct op *op = *at;

	cq_push(e->cq, (struct fi_cq_err_entry){op->context, flags[op->head.kind], .err = op->err});
	e->outstanding--;
	*at = op->next;
	op->next = e->free_ops;
	e->free_ops = op;
}

static void ops_advance(struct endpoint *e, uint64_t now_ns)
{
	struct gpu *gpu = e->domain->gpu;
	uint64_t copies = gpu ? gpu_done(gpu, &e->pace.launches) : 0;
	struct op *kept = NULL;

	for (struct op **at = &e->ops, *op; (op = *at);) {
		/* Those behind it are still further from their end. */
		if (op->copy_number && op->due_ns > now_ns + LOOKAHEAD_NS)
			return;
		if (!op->fetched && op->head.kind == PACKET_READ)
			op_read(e, op);
		op->fetched = op->fetched || op_move(e, op, copies, now_ns);
		if (op->fetched && op_is_over(e, op, now_ns))
			op_complete(e, at);
		else
			at = &(kept = op)->next;
	}
	e->last_op = kept;
}

static struct flight *flight_next(struct lane *l)
{
	return l && __atomic_load_n(&l->posted, __ATOMIC_ACQUIRE) != l->shown
		       ? &l->flights[l->shown % LANE_FLIGHTS]
		       : NULL;
}

/* Gives the link to the flight that reached it first. No later post can be earlier than now. */
static bool arrival_begin(struct endpoint *e, uint64_t now_ns)
{
	struct pace *p = &e->pace;
	struct flight *first = NULL;
	struct peer *from = NULL;
	struct region *r;

	for (uint32_t i = 0; i < e->av->peers; i++) {
		struct flight *f = flight_next(e->av->peer[i].in);

		if (f && (!first || f->first_ns < first->first_ns))
			first = f, from = &e->av->peer[i];
	}
	if (!first || first->first_ns > now_ns ||
	    (first->head.kind == PACKET_MESSAGE && !e->receives))
		return false;
	if (first->head.kind == PACKET_MESSAGE) {
		/* It may tell of a key, and no kernel waits for its use yet. */
		targets_accept(e, from);
		p->receive = e->receive[--e->receives];
		p->to = p->receive.at;
		RULE(first->head.total <= p->receive.bytes, "a message is larger than its receive");
	} else {
		p->to = region_find(e->domain, &first->head, FI_REMOTE_WRITE, &r);
		RULE(first->by_gpu == !!r->gpu, "a paced write joins host memory and a GPU's");
	}
	p->lane = from->in;
	p->missing = first->by_gpu ? 0 : first->head.total;
	p->ingress_ns = MAX(p->ingress_ns, first->first_ns) + wire_ns(e, first->head.total);
	first->due_ns = p->ingress_ns;
	return true;
}

/* Lateness is the stand-in's if a poll found bytes overdue. Otherwise nobody had asked sooner. */
static void lateness_count(struct pace *p, uint64_t due_ns, uint64_t now_ns)
{
	uint64_t late_ns = p->overdue_ns > due_ns ? p->overdue_ns - due_ns : 0;

	p->arrivals++;
	p->late[(late_ns > 0) + (late_ns > 2000) + (late_ns > 10000) + (late_ns > 100000)]++;
	p->late_ns += late_ns;
	p->unasked_ns += now_ns - due_ns - late_ns;
}

static void arrival_show(struct endpoint *e, const struct head *h, void *receive_context)
{
	const uint64_t immediate = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;

	if (h->kind == PACKET_MESSAGE)
		cq_push(e->cq, (struct fi_cq_err_entry){receive_context, FI_MSG | FI_RECV,
							.len = h->total});
	else if (h->flags & FI_REMOTE_CQ_DATA)
		cq_push(e->cq, (struct fi_cq_err_entry){NULL, immediate, .data = h->data});
}

static bool arrival_end(struct endpoint *e, uint64_t now_ns)
{
	struct pace *p = &e->pace;
	struct flight *f = flight_next(p->lane);

	for (uint64_t n; p->missing && (n = lane_drain(p->lane, p->to, p->missing)); p->to += n)
		p->missing -= n;
	if (now_ns < f->due_ns)
		return false;
	if (p->missing || (f->by_gpu && !__atomic_load_n(&f->copied, __ATOMIC_ACQUIRE))) {
		p->overdue_ns = now_ns;
		return false;
	}
	lateness_count(p, f->due_ns, now_ns);
	arrival_show(e, &f->head, p->receive.context);
	__atomic_store_n(&p->lane->shown, p->lane->shown + 1, __ATOMIC_RELEASE);
	p->lane = NULL;
	return true;
}

uint64_t pace_progress(struct endpoint *e)
{
	uint64_t now_ns;

	lanes_accept(e);
	now_ns = clock_ns();
	ops_advance(e, now_ns);
	while ((e->pace.lane || arrival_begin(e, now_ns)) && arrival_end(e, now_ns))
		;
	return now_ns;
}

void pace_close(struct endpoint *e)
{
	const struct pace *p = &e->pace;

	if (e->domain->plan->report && p->arrivals)
		fprintf(stderr,
			"stand-in: process %d: %" PRIu64 " arrivals, %" PRIu64 " on time; late by "
			"up to 2 us %" PRIu64 ", 10 us %" PRIu64 ", 100 us %" PRIu64
			", more %" PRIu64 "; on average %.2f us late, and polled %.2f us after; "
			"%" PRIu64 " launches\n",
			getpid(), p->arrivals, p->late[0], p->late[1], p->late[2], p->late[3],
			p->late[4], 1e-3 * (double)p->late_ns / (double)p->arrivals,
			1e-3 * (double)p->unasked_ns / (double)p->arrivals, p->launches);
	lanes_close(e);
}
