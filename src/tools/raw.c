/* SPDX-License-Identifier: MIT */
/* Trials of the bare fabric. Each rank writes to the one half the job away, over all its rails. */
#include "check/job.h"
#include "core/clock.h"
#include "tools/trial.h"
#include <stdlib.h>
#include <string.h>

enum {
	SPAN_BYTES = 4 << 20,		   /* of a box, that the writes cycle through */
	TAG_WRITE = 1 << FABRIC_LINK_BITS, /* a tag without it says that all writes have come */
};

struct burst {
	uint32_t to, from; /* links */
	uint32_t bytes, writes, slots;
	uint32_t sent, got, tag_sum, tag_bits;
	bool thanked, was_thanked;
};

/* The other bits of the n-th write's tag. They take every value in turn. */
static uint32_t tag_of(uint32_t n)
{
	return TAG_WRITE | ~n * 0x9e3779b1 << (FABRIC_LINK_BITS + 1);
}

/* Each rank is a node, so it has a link with every other. */
static uint32_t link_to(const struct member *m, uint32_t shift)
{
	uint32_t peer = (m->rank + shift) % m->ranks;

	return peer - (peer > m->rank);
}

static int burst_poll(const struct ferry_group *g, struct burst *b, struct fabric *f)
{
	const struct far_layout *far = &g->view.far_layout;
	uint32_t tags[FABRIC_BATCH], n;
	int done = 0;

	for (int i = 0; !done && i < FABRIC_BATCH / MAX_RAILS && b->sent < b->writes; i++) {
		uint64_t at = (uint64_t)(b->sent % b->slots) * b->bytes;

		done = fabric_write(
			f, tag_of(b->sent) | b->to, far_box_at(far, b->to, 0, OUTBOX) + at,
			far_box_at(far, g->nodes.back_links[b->to], 0, INBOX) + at, b->bytes);
		b->sent += !done;
	}
	if (done && done != -EAGAIN)
		return done;
	if (b->got == b->writes && !b->thanked)
		b->thanked = !fabric_signal(f, b->from);
	done = fabric_poll(f, tags, &n);
	for (uint32_t i = 0; i < n; i++) {
		b->was_thanked |= !(tags[i] & TAG_WRITE);
		b->got += !!(tags[i] & TAG_WRITE);
		b->tag_sum += tags[i] & ~(TAG_WRITE - 1U);
		b->tag_bits |= tags[i];
	}
	return done;
}

static bool burst_move(struct trial *t, struct burst *b)
{
	const struct ferry_group *g = t->group;
	uint64_t deadline_ns = clock_ns() + g->view.timeout_ns, idle = 0;

	for (bool busy = true; busy;) {
		busy = false;
		for (uint32_t i = 0; i < g->wire.rails; i++) {
			int done = burst_poll(g, b, g->wire.fabrics[i]);

			if (done < 0)
				return trial_say(t, FAIL, "rank %u: %s", t->m->rank,
						 ferry_last_error());
			idle = done ? 0 : idle + 1;
			busy |= !b->thanked || !b->was_thanked ||
				fabric_busy(g->wire.fabrics[i], true);
		}
		if (clock_ns() > deadline_ns)
			return trial_say(t, FAIL,
					 "rank %u got %u of rank %u's %u writes on %s in %u ms "
					 "(FERRY_TIMEOUT_MS); FERRY_NIC chooses other NICs",
					 t->m->rank, b->got, g->nodes.peers[b->from], b->writes,
					 g->wire.nics, g->opts.timeout_ms);
		if (idle)
			clock_idle(MIN(idle, 1));
	}
	return true;
}

static void pattern_fill(uint64_t *words, size_t bytes, uint32_t rank, uint32_t salt)
{
	uint64_t state = (uint64_t)rank << 32 | salt;

	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = random_next(&state);
}

static bool burst_check(struct trial *t, const struct burst *b, const char *got, const char *want,
			size_t span)
{
	const struct ferry_group *g = t->group;
	uint32_t tag_sum = 0;
	size_t at = 0;

	for (uint32_t i = 0; i < b->writes; i++)
		tag_sum += tag_of(i);
	if (tag_sum != b->tag_sum)
		return trial_say(t, FAIL,
				 "signals reach rank %u changed, with no bit set above bit %d; "
				 "FERRY_SIGNAL=message uses no immediates",
				 t->m->rank, 31 - __builtin_clz(b->tag_bits));
	while (at < span && got[at] == want[at])
		at++;
	return at == span ||
	       trial_say(t, FAIL,
			 "byte %zu of a write of %u from rank %u to rank %u on %s is wrong; %s",
			 at % b->bytes, b->bytes, g->nodes.peers[b->from], t->m->rank, g->wire.nics,
			 g->wire.direct && t->m->stream
				 ? "try FERRY_GDR_FLUSH=on, then FERRY_GDR=off"
				 : "FERRY_NIC chooses other NICs");
}

/* Collective. Returns the slowest rank's seconds, or 0 if any rank failed. */
static double burst_run(struct trial *t, uint32_t bytes, uint32_t writes)
{
	const struct far_layout *far = &t->group->view.far_layout;
	struct member *m = t->m;
	struct stream *stream = t->group->wire.direct ? m->stream : NULL;
	struct burst b = {link_to(m, m->ranks / 2), link_to(m, m->ranks - m->ranks / 2), bytes,
			  writes, .slots = MIN(MIN(far->box_bytes, SPAN_BYTES) / bytes, writes)};
	char *boxes = group_boxes(t->group);
	size_t span = (size_t)b.slots * bytes;
	void *want = host_alloc(span), *got = host_alloc(span);
	uint64_t ns;

	pattern_fill(want, span, m->rank, bytes + writes);
	stream_copy(stream, boxes + far_box_at(far, b.to, 0, OUTBOX), want, span);
	member_most(m, 0);
	ns = clock_ns();
	if (burst_move(t, &b)) {
		ns = clock_ns() - ns;
		pattern_fill(want, span, t->group->nodes.peers[b.from], bytes + writes);
		stream_copy(stream, got, boxes + far_box_at(far, b.from, 0, INBOX), span);
		burst_check(t, &b, got, want, span);
	}
	free(want);
	free(got);
	return trial_stands(t) ? member_most(m, (double)ns / 1e9) : 0;
}

static uint32_t size_of(const struct trial *t, int i)
{
	static const uint32_t sizes[RATE_SIZES] = {MIN_WRITE_BYTES, 8 << 10, 128 << 10, 1 << 20};

	return i < RATE_SIZES && sizes[i] <= t->group->view.far_layout.box_bytes ? sizes[i] : 0;
}

static bool sizes_check(struct trial *t)
{
	for (int i = 0; size_of(t, i); i++)
		if (!burst_run(t, size_of(t, i), i < 2 ? 64 : 8))
			return false;
	return true;
}

/* A way of signalling that the provider lacks is no failure, unless the user demands it. */
static bool raw_open(struct trial *t, const char *signal, const char *gdr)
{
	enum signal_way asked = t->settings.number[SET_SIGNAL];
	int err = settings_put(&t->settings, SET_SIGNAL, signal);

	if (asked == SIGNAL_MESSAGE && t->settings.number[SET_SIGNAL] != asked)
		return trial_say(t, SKIP, "FERRY_SIGNAL is message");
	if (!err && gdr)
		err = settings_put(&t->settings, SET_GDR, gdr);
	if (!err)
		err = trial_open(t, false, false);
	if (err == -ENOSYS && asked == SIGNAL_AUTO && strstr(ferry_last_error(), ", but "))
		return trial_say(t, SKIP, "ferry will signal by message, as %s",
				 strstr(ferry_last_error(), ", but ") + 6);
	return !err || trial_say(t, FAIL, "%s", ferry_last_error());
}

void trial_host_rma(struct trial *t)
{
	const struct wire *w = raw_open(t, "message", "off") ? &t->group->wire : NULL;

	if (w && sizes_check(t))
		trial_say(t, PASS, "provider %s; %u ranks on %u machine%s; rank 0 uses %s",
			  w->provider.name, t->m->ranks, t->group->machines,
			  t->group->machines > 1 ? "s" : "", w->nics);
}

void trial_cuda_rma(struct trial *t)
{
	enum choice asked = t->settings.number[SET_GDR];

	if (!t->m->stream || asked == CHOICE_OFF) {
		trial_say(t, SKIP, t->m->stream ? "FERRY_GDR is off" : "these are CPU ranks");
	} else if (raw_open(t, "message", "on")) {
		if (sizes_check(t))
			trial_say(t, PASS, "%s a flush", t->group->wire.flush ? "with" : "without");
	} else if (asked == CHOICE_AUTO && strstr(ferry_last_error(), ", but ")) {
		/* A provider that never reaches GPUs is not broken. One that should, and cannot,
		 * is. */
		t->verdict.outcome = PASS;
		trial_say(t, strstr(ferry_last_error(), NO_GPU_NICS) ? SKIP : FAIL,
			  "%s; FERRY_GDR=off settles for host memory",
			  strstr(ferry_last_error(), ", but ") + 6);
	}
}

void trial_immediate(struct trial *t)
{
	if (raw_open(t, "immediate", NULL) && sizes_check(t))
		trial_say(t, PASS, "32 bits arrive whole, of %u that the provider claims",
			  t->group->wire.addresses->claimed_bits);
}

/* Doubles a burst until it is long enough to time. */
static void rates_measure(struct trial *t)
{
	for (int i = 0; size_of(t, i); i++) {
		uint32_t writes = 4;
		double seconds;

		do
			seconds = burst_run(t, size_of(t, i), writes *= 2);
		while (seconds && seconds < 0.05);
		if (!seconds)
			return;
		t->verdict.rates[i].bytes = size_of(t, i);
		t->verdict.rates[i].writes_per_s = writes / seconds;
	}
	trial_say(t, PASS, "the slowest rank, from %s memory, while it receives as much",
		  t->group->wire.direct && t->m->stream ? "GPU" : "host");
}

void trial_immediate_rate(struct trial *t)
{
	if (raw_open(t, "immediate", NULL))
		rates_measure(t);
}

void trial_message_rate(struct trial *t)
{
	if (raw_open(t, "message", NULL))
		rates_measure(t);
}
