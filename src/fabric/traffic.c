/* SPDX-License-Identifier: MIT */
/*
 * Moves writes and their tags. A tag rides on its write as an immediate, or follows it in a note
 * once the provider has confirmed delivery. Either way it counts against its link's quota until the
 * peer says that it has taken it, which bounds what an endpoint can be left holding.
 */
#include "fabric/state.h"
#include "proto/host_window.h"
#include "util/clock.h"
#include "util/error.h"
#include <string.h>

#define LINK_MASK ((1U << ENDPOINT_LINK_BITS) - 1)

/* Relaxed: statistics vouch for nothing. */
static void count(uint64_t *counter, uint64_t n)
{
	__atomic_store_n(counter, *counter + n, __ATOMIC_RELAXED);
}

static struct link *op_link(const struct endpoint *f, const struct op *op)
{
	return &f->links[op->imm_data & LINK_MASK];
}

static int link_failed(const struct endpoint *f, uint32_t link, int code, int err)
{
	if (!f->listener.failed)
		return err;
	f->listener.failed(f->listener.context, link, code);
	return 0;
}

static int op_failed(const struct endpoint *f, const struct op *op, int code, const char *detail)
{
	if (op->kind == OP_RECEIVE || op->kind == OP_FLUSH)
		return endpoint_check(f, code, op->kind == OP_FLUSH ? "flush" : "receive", detail);
	op_link(f, op)->lost += op->kind == OP_WRITE ? 1 : op->note.n;
	return link_failed(f, op->imm_data & LINK_MASK, code,
			   error_set(EIO, "a %s to rank %u failed on %s (provider %s): %s%s%s",
				     op->kind == OP_WRITE ? "write" : "message",
				     f->peers.peers[op->imm_data & LINK_MASK], f->o.nic->name,
				     f->o.provider->name, library.fi_strerror(code),
				     detail ? ": " : "", detail ? detail : ""));
}

void endpoint_listen(struct endpoint *f, struct endpoint_listener listener)
{
	f->listener = listener;
}

/* The next operation, which stays free unless op_posted() says otherwise. NULL if there is none. */
static struct op *op_prepare(struct endpoint *f, enum op_kind kind, uint32_t imm_data, bool vital)
{
	struct op *op = f->free_ops;

	if (op) {
		op->kind = kind;
		op->imm_data = imm_data;
		op->vital = vital;
	}
	return op;
}

static int op_posted(struct endpoint *f, struct op *op, ssize_t result, uint64_t counted_bytes)
{
	if (result == -FI_EAGAIN)
		return -EAGAIN;
	if (result)
		return op->vital ? op_failed(f, op, (int)-result, NULL) : 0;
	f->free_ops = op->next;
	op_link(f, op)->pending[op->vital]++;
	count(&f->counts.bytes, counted_bytes);
	count(&f->counts.writes, !!counted_bytes);
	if (op->kind == OP_WRITE && !f->writing++)
		f->busy_since_ns = clock_ns();
	return 0;
}

static void op_free(struct endpoint *f, struct op *op)
{
	struct op **list = op->kind == OP_RECEIVE ? &f->idle_receives : &f->free_ops;

	op_link(f, op)->pending[op->vital] -= op->kind != OP_RECEIVE;
	if (op->kind == OP_WRITE && !--f->writing)
		count(&f->counts.busy_ns, clock_ns() - f->busy_since_ns);
	op->next = *list;
	*list = op;
}

static void note_due(struct endpoint *f, uint32_t link)
{
	if (!f->links[link].due)
		f->due[f->dues++] = link;
	f->links[link].due = true;
}

static void imm_queue(struct endpoint *f, uint32_t imm_data)
{
	struct link *l = &f->links[imm_data & LINK_MASK];

	l->queue[l->queued++] = imm_data & ~LINK_MASK;
	l->vital = true;
	note_due(f, imm_data & LINK_MASK);
}

static bool link_is_full(const struct endpoint *f, const struct link *l)
{
	return l->given - l->credited >= f->quota + l->lost ||
	       l->queued + l->pending[true] >= f->quota || l->pending[true] >= f->shares[true];
}

/*
 * tcp delivers the immediate of a write that names no memory, and so has needed no key. But its
 * immediates have 64 bits, so they can be sealed with the receiver's secret.
 */
static uint64_t immediate_seal(const struct endpoint *f, const struct link *receiver)
{
	return f->o.provider->rules->sockets ? receiver->secret : 0;
}

static int write_post(struct endpoint *f, uint32_t imm_data, uint64_t from, uint64_t to,
		      uint64_t bytes)
{
	struct link *l = &f->links[imm_data & LINK_MASK];
	struct op *op = link_is_full(f, l) ? NULL : op_prepare(f, OP_WRITE, imm_data, true);
	void *desc = fi_mr_desc(f->mr[REGION_SEND]);
	const struct iovec source = {f->o.region + from, bytes};
	const struct fi_rma_iov target = {l->base + to, bytes, l->key};
	const struct fi_msg_rma write = {&source, &desc, 1, l->address, &target, 1, op, 0};
	const uint32_t immediate =
		(imm_data & ~LINK_MASK) | f->peers.back_links[imm_data & LINK_MASK];
	ssize_t result;

	if (!op)
		return -EAGAIN;
	/* cxi refuses an immediate in fi_writemsg(). A plain completion can precede the data. */
	if (f->peers.immediates)
		result = fi_writedata(f->ep, source.iov_base, bytes, desc,
				      immediate ^ immediate_seal(f, l), l->address, target.addr,
				      l->key, op);
	else
		result = fi_writemsg(f->ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE);
	l->given += result != -FI_EAGAIN;
	return op_posted(f, op, result, bytes);
}

int endpoint_write(struct endpoint *f, uint32_t imm_data, uint64_t from, uint64_t to,
		   uint64_t bytes)
{
	struct link *l = &f->links[imm_data & LINK_MASK];
	int err = write_post(f, imm_data, from, to, bytes);

	count(&f->counts.retries, err == -EAGAIN && !l->refused);
	l->refused = err == -EAGAIN;
	return err;
}

static int note_post(struct endpoint *f, uint32_t link, struct ctrl_msg note, size_t bytes,
		     bool vital, bool counted)
{
	struct link *l = &f->links[link];
	struct op *op = op_prepare(f, OP_NOTE, link, vital);
	void *desc = fi_mr_desc(f->mr[REGION_OPS]);
	struct iovec body = {NULL, offsetof(struct ctrl_msg, imm_batch) + bytes};
	const struct fi_msg message = {&body, &desc, 1, l->address, op, 0};
	/* Sites make cxi send all but injected messages by rendezvous. */
	bool inject = body.iov_len <= f->o.nic->info->tx_attr->inject_size;
	int err;

	if (!op)
		return -EAGAIN;
	note.link = link < f->peers.links ? f->peers.back_links[link] : (uint16_t)link;
	note.taken = l->taken;
	note.secret = l->secret;
	op->note = note;
	body.iov_base = &op->note;
	err = op_posted(f, op,
			fi_sendmsg(f->ep, &message, FI_COMPLETION | (inject ? FI_INJECT : 0)),
			counted ? body.iov_len : 0);
	l->told = err ? l->told : l->taken;
	return err;
}

int endpoint_ctrl_send(struct endpoint *f, uint32_t link, uint32_t kind, const void *word,
		       size_t bytes)
{
	struct ctrl_msg note = {.kind = (uint8_t)kind};

	if (f->links[link].pending[false] >= f->shares[false])
		return -EAGAIN;
	memcpy(note.word, word, bytes);
	return note_post(f, link, note, bytes, false, kind == 1);
}

void endpoint_drop(struct endpoint *f, uint32_t link)
{
	struct link *l = &f->links[link];

	l->lost += l->queued;
	l->queued = 0;
	for (uint32_t i = 0; l->due; i++) {
		if (f->due[i] == link) {
			f->due[i] = f->due[--f->dues];
			l->due = l->vital = false;
		}
	}
}

static int note_send(struct endpoint *f, uint32_t link)
{
	struct link *l = &f->links[link];
	struct ctrl_msg note = {.n = (uint8_t)MIN(l->queued, NOTE_TAGS)};
	int err;

	memcpy(note.imm_batch, l->queue, note.n * sizeof(uint32_t));
	err = note_post(f, link, note, note.n * sizeof(uint32_t), l->vital, l->greeted);
	if (err)
		return err;
	l->queued -= note.n;
	memmove(l->queue, l->queue + note.n, l->queued * sizeof(uint32_t));
	l->greeted = true;
	l->due = l->queued;
	l->vital &= l->due;
	return 0;
}

/* This and the other pollers return how much they did, or an error. A refused link blocks none. */
static int notes_send(struct endpoint *f)
{
	uint32_t kept = 0;
	int sent = 0, err = 0;

	for (uint32_t i = 0; i < f->dues; i++) {
		uint32_t link = f->due[i];

		if (!err || err == -EAGAIN)
			err = note_send(f, link);
		sent += !err;
		if (f->links[link].due)
			f->due[kept++] = link;
	}
	f->dues = kept;
	return err && err != -EAGAIN ? err : sent;
}

static int receives_post(struct endpoint *f)
{
	for (struct op *op; (op = f->idle_receives); f->idle_receives = op->next) {
		ssize_t result;

		/* Or a stranger's empty message would repeat the last note. */
		op->note.secret = 0;
		result = fi_recv(f->ep, &op->note, sizeof(op->note), fi_mr_desc(f->mr[REGION_OPS]),
				 FI_ADDR_UNSPEC, op);
		if (result)
			return result == -FI_EAGAIN ? 0 : op_failed(f, op, (int)-result, NULL);
	}
	return 0;
}

static int garbled(const struct endpoint *f)
{
	return error_set(EPROTO, "got a tag on %s that no peer should send", f->o.nic->name);
}

static int imm_arrive(struct endpoint *f, uint32_t imm_data)
{
	if ((imm_data & LINK_MASK) >= f->peers.links || f->arrived - f->given == MAX_UNREAD)
		return garbled(f);
	f->arrivals[f->arrived++ % MAX_UNREAD] = imm_data;
	return 0;
}

static int immediate_read(struct endpoint *f, uint64_t data)
{
	uint64_t seal = immediate_seal(f, &f->self), imm_data = data ^ seal;
	bool forged = seal && (imm_data > UINT32_MAX || (imm_data & LINK_MASK) >= f->peers.links);

	return forged || !f->peers.immediates ? 0 : imm_arrive(f, (uint32_t)imm_data);
}

static int note_read(struct endpoint *f, const struct ctrl_msg *note)
{
	struct link *l;
	int err = 0;

	if (note->secret != f->self.secret)
		return 0;
	if (note->link >= f->peers.links + !!note->kind || note->n > (note->kind ? 0 : NOTE_TAGS))
		return garbled(f);
	l = &f->links[note->link];
	l->heard = true;
	/* Notes may overtake each other. */
	if (note->taken - l->credited <= l->given - l->credited)
		l->credited = note->taken;
	if (note->kind && f->listener.heard)
		f->listener.heard(f->listener.context, note->link, note->kind, note->word);
	for (uint32_t i = 0; !err && i < note->n; i++)
		err = imm_arrive(f, (note->imm_batch[i] & ~LINK_MASK) | note->link);
	return err;
}

static int op_complete(struct endpoint *f, struct op *op)
{
	op_free(f, op);
	if (op->kind == OP_WRITE && !f->peers.immediates)
		imm_queue(f, op->imm_data);
	if (op->kind == OP_FLUSH) {
		f->safe = f->flushing;
		f->flush_pending = false;
		f->flush_proven = true;
	}
	return op->kind == OP_RECEIVE ? note_read(f, &op->note) : 0;
}

static int failure_read(struct endpoint *f)
{
	struct failure failure = {0};
	const struct fi_cq_err_entry *e = &failure.entry;
	const char *detail = NULL;
	struct op *op;

	if (fi_cq_readerr(f->cq, &failure.entry, 0) != 1)
		return 0;
	op = e->op_context;
	if (e->prov_errno)
		detail = fi_cq_strerror(f->cq, e->prov_errno, e->err_data, NULL, 0);
	if ((uintptr_t)op - (uintptr_t)f->ops < sizeof(*op) * (MAX_SENDS + MAX_RECEIVES)) {
		op_free(f, op);
		if (op->kind != OP_RECEIVE)
			return op->vital ? op_failed(f, op, e->err, detail) : 1;
	}
	/*
	 * Nothing says who sent what failed to arrive: a stranger, or a peer that has left. If it
	 * was needed, its sender's own failure or a deadline will tell.
	 */
	return 1;
}

static int entries_read(struct endpoint *f)
{
	struct fi_cq_data_entry entries[ENDPOINT_BATCH];
	int got = (int)fi_cq_read(f->cq, entries, ENDPOINT_BATCH), err = 0;

	if (got == -FI_EAVAIL)
		return failure_read(f);
	if (got < 0)
		return got == -FI_EAGAIN ? 0 : endpoint_check(f, got, "read its completions", NULL);
	/* An arrival has no context of ours. Own writes, and messages, may have data too. */
	for (int i = 0; !err && i < got; i++) {
		if (entries[i].flags & FI_REMOTE_CQ_DATA &&
		    !(entries[i].flags & (FI_WRITE | FI_RECV)))
			err = immediate_read(f, entries[i].data);
		else
			err = op_complete(f, entries[i].op_context);
	}
	return err ? err : got;
}

/*
 * A write's entry goes to the host and its data to the GPU, so the entry can be first. A read by
 * the same NIC cannot pass the data. One covers all that has arrived; the very first is a trial.
 */
static int arrivals_flush(struct endpoint *f)
{
	struct op *op;
	int err;

	if (!f->o.flush)
		f->safe = f->arrived;
	if (!f->o.flush || f->flush_pending || (f->safe == f->arrived && f->flush_proven) ||
	    !(op = op_prepare(f, OP_FLUSH, f->peers.links, true)))
		return 0;
	err = op_posted(f, op,
			fi_read(f->ep, &op->note, sizeof(uint32_t), fi_mr_desc(f->mr[REGION_OPS]),
				f->self.address, f->flush_address, f->flush_key, op),
			0);
	f->flushing = f->arrived;
	f->flush_pending = !err;
	return err == -EAGAIN ? 0 : err;
}

static uint32_t arrivals_take(struct endpoint *f, uint32_t imm_batch[ENDPOINT_BATCH])
{
	uint32_t n = 0;

	for (; n < ENDPOINT_BATCH && f->given != f->safe; n++) {
		uint32_t link = (imm_batch[n] = f->arrivals[f->given++ % MAX_UNREAD]) & LINK_MASK;

		/* Notes that go anyway usually say so sooner. */
		if (++f->links[link].taken - f->links[link].told >= DIV_UP(f->quota, 2))
			note_due(f, link);
	}
	return n;
}

int endpoint_poll(struct endpoint *f, uint32_t imm_batch[ENDPOINT_BATCH], uint32_t *n)
{
	int err = receives_post(f);
	int sent = err ? err : notes_send(f);
	int got = sent < 0 ? sent : entries_read(f);

	err = got < 0 ? got : arrivals_flush(f);
	*n = err ? 0 : arrivals_take(f, imm_batch);
	return err ? err : sent + got + (int)*n;
}

bool endpoint_busy(const struct endpoint *f, uint32_t link, bool words)
{
	const struct link *l = &f->links[link];

	return l->vital || l->pending[true] || (words && (l->due || l->pending[false]));
}

bool endpoint_settled(const struct endpoint *f, uint32_t link)
{
	const struct link *l = &f->links[link];

	return !endpoint_busy(f, link, false) && l->given - l->credited <= l->lost;
}

int endpoint_awaited(const struct endpoint *f)
{
	for (uint32_t link = 0; link < f->peers.links; link++)
		if (!f->links[link].heard || endpoint_busy(f, link, false))
			return f->peers.peers[link];
	return f->o.flush && !f->flush_proven ? (int)f->peers.rank : -1;
}

struct ferry_nic endpoint_count(const struct endpoint *f)
{
	return (struct ferry_nic){__atomic_load_n(&f->counts.writes, __ATOMIC_RELAXED),
				  __atomic_load_n(&f->counts.bytes, __ATOMIC_RELAXED),
				  __atomic_load_n(&f->counts.retries, __ATOMIC_RELAXED),
				  __atomic_load_n(&f->counts.busy_ns, __ATOMIC_RELAXED)};
}
