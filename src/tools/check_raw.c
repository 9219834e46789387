/* SPDX-License-Identifier: MIT */
/* Checks of the bare fabric. Each rank writes to the one half the job away, over all its rails. */
#include "tools/burst.h"
#include "tools/check.h"
#include <errno.h>
#include <string.h>

enum {
	SPAN_BYTES = 4 << 20
};

/* Each rank is a node, so it has a link with every other. */
static uint32_t link_to(const struct rank *m, uint32_t shift)
{
	uint32_t peer = (m->rank + shift) % m->ranks;

	return peer - (peer > m->rank);
}

/* Collective. Returns the slowest rank's seconds, or 0 if any rank failed. */
static double burst_run(struct check *t, uint32_t bytes, uint32_t writes)
{
	struct rank *m = t->m;
	struct burst b = {t->group, m->stream, .span_bytes = SPAN_BYTES};
	int err;

	b.out[link_to(m, m->ranks / 2)] = (struct flow){bytes, writes};
	b.in[link_to(m, m->ranks - m->ranks / 2)] = (struct flow){bytes, writes};
	burst_load(&b);
	rank_most(m, 0);
	err = burst_move(&b);
	if (!err)
		err = burst_check(&b);
	if (err)
		check_fail(t, err, NULL);
	return check_stands(t) ? rank_most(m, (double)b.ns / 1e9) : 0;
}

static uint32_t size_of(const struct check *t, int i)
{
	static const uint32_t sizes[RATE_SIZES] = {MIN_WRITE_BYTES, 8 << 10, 128 << 10, 1 << 20};

	return i < RATE_SIZES && sizes[i] <= t->group->view.host_layout.buffer_bytes ? sizes[i] : 0;
}

static bool sizes_check(struct check *t)
{
	for (int i = 0; size_of(t, i); i++)
		if (!burst_run(t, size_of(t, i), i < 2 ? 64 : 8))
			return false;
	return true;
}

/* A way of signalling that the provider lacks is no failure, unless the user demands it. */
static bool raw_open(struct check *t, const char *signal, const char *gdr)
{
	enum signal_way asked = t->settings.number[SET_SIGNAL];
	int err = settings_put(&t->settings, SET_SIGNAL, signal);

	if (asked == SIGNAL_BY_MESSAGE && t->settings.number[SET_SIGNAL] != asked)
		return check_say(t, SKIP, "FERRY_SIGNAL is message");
	if (!err && gdr)
		err = settings_put(&t->settings, SET_GDR, gdr);
	if (!err)
		err = check_open(t, false, false);
	if (err == -ENOSYS && asked == SIGNAL_BY_BEST && strstr(ferry_last_error(), ", but "))
		return check_say(t, SKIP, "ferry will signal by message, as %s",
				 strstr(ferry_last_error(), ", but ") + 6);
	return !err || check_fail(t, err, NULL);
}

void check_host_rma(struct check *t)
{
	const struct net *w = raw_open(t, "message", "off") ? &t->group->wire : NULL;

	if (w && sizes_check(t))
		check_say(t, PASS, "provider %s; %u ranks on %u machine%s; rank 0 uses %s",
			  w->provider.name, t->m->ranks, t->group->machines,
			  t->group->machines > 1 ? "s" : "", w->nics);
}

void check_cuda_rma(struct check *t)
{
	enum choice asked = t->settings.number[SET_GDR];

	if (!t->m->stream || asked == CHOICE_OFF) {
		check_say(t, SKIP, t->m->stream ? "FERRY_GDR is off" : "these are CPU ranks");
	} else if (raw_open(t, "message", "on")) {
		if (sizes_check(t))
			check_say(t, PASS, "%s a flush", t->group->wire.flush ? "with" : "without");
	} else if (asked == CHOICE_AUTO && strstr(ferry_last_error(), ", but ")) {
		/* A provider that never reaches GPUs is not broken. One that should, and cannot,
		 * is. */
		t->result.outcome = PASS;
		check_say(t, strstr(ferry_last_error(), NO_GPU_NICS) ? SKIP : FAIL,
			  "%s; FERRY_GDR=off settles for host memory",
			  strstr(ferry_last_error(), ", but ") + 6);
	}
}

void check_immediate(struct check *t)
{
	if (raw_open(t, "immediate", NULL) && sizes_check(t))
		check_say(t, PASS, "32 bits arrive whole, of %u that the provider claims",
			  t->group->wire.addresses->claimed_bits);
}

/* Doubles a burst until it is long enough to time. */
static void rates_measure(struct check *t)
{
	for (int i = 0; size_of(t, i); i++) {
		uint32_t writes = 4;
		double seconds;

		do
			seconds = burst_run(t, size_of(t, i), writes *= 2);
		while (seconds && seconds < 0.05);
		if (!seconds)
			return;
		t->result.rates[i].bytes = size_of(t, i);
		t->result.rates[i].writes_per_s = writes / seconds;
	}
	check_say(t, PASS, "the slowest rank, from %s memory, while it receives as much",
		  t->group->wire.direct && t->m->stream ? "GPU" : "host");
}

void check_immediate_rate(struct check *t)
{
	if (raw_open(t, "immediate", NULL))
		rates_measure(t);
}

void check_message_rate(struct check *t)
{
	if (raw_open(t, "message", NULL))
		rates_measure(t);
}
