/* SPDX-License-Identifier: MIT */
/* Trials of the bare fabric. Each rank writes to the one half the job away, over all its rails. */
#include "tools/burst.h"
#include "tools/check.h"
#include <errno.h>
#include <string.h>

enum {
	SPAN_BYTES = 4 << 20
};

/* Each rank is a node, so it has a link with every other. */
static uint32_t link_to(const struct member *m, uint32_t shift)
{
	uint32_t peer = (m->rank + shift) % m->ranks;

	return peer - (peer > m->rank);
}

/* Collective. Returns the slowest rank's seconds, or 0 if any rank failed. */
static double burst_run(struct trial *t, uint32_t bytes, uint32_t writes)
{
	struct member *m = t->m;
	struct burst b = {t->group, m->stream, .span_bytes = SPAN_BYTES};
	int err;

	b.out[link_to(m, m->ranks / 2)] = (struct flow){bytes, writes};
	b.in[link_to(m, m->ranks - m->ranks / 2)] = (struct flow){bytes, writes};
	burst_load(&b);
	member_most(m, 0);
	err = burst_move(&b);
	if (!err)
		err = burst_check(&b);
	if (err)
		trial_fail(t, err, NULL);
	return trial_stands(t) ? member_most(m, (double)b.ns / 1e9) : 0;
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
	return !err || trial_fail(t, err, NULL);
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
