/* SPDX-License-Identifier: MIT */
/* Checks of the bare fabric. Each rank writes to the one half the job away, over all its rails. */
#include "tools/burst.h"
#include "tools/check.h"
#include "util/names.h"

enum {
	SPAN_BYTES = 4 << 20
};

/* Each rank is a node, so it has a link with every other. */
static uint32_t link_to(const struct rank *m, uint32_t shift)
{
	uint32_t peer = (m->rank + shift) % m->ranks;

	return peer > m->rank ? peer - 1 : peer;
}

/* Collective. Returns the slowest rank's seconds, or 0 if any rank failed. */
static double burst_run(struct check *t, uint32_t bytes, uint32_t writes)
{
	struct rank *m = t->m;
	struct burst b = {t->comm, m->stream, .span_bytes = SPAN_BYTES};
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

	return i < RATE_SIZES && sizes[i] <= t->comm->windows.plan.host.buffer_bytes ? sizes[i] : 0;
}

static bool sizes_check(struct check *t)
{
	for (int i = 0; size_of(t, i); i++)
		if (!burst_run(t, size_of(t, i), i < 2 ? 64 : 8))
			return false;
	return true;
}

/* Connects the ranks with that way of signalling, and with FERRY_GDR as given, if it is. */
static int raw_connect(struct check *t, const char *signal, const char *gdr)
{
	const struct ferry_opts opts = check_opts(t, false);
	int err = settings_put(&t->settings, SET_SIGNAL, signal);

	if (!err && gdr)
		err = settings_put(&t->settings, SET_GDR, gdr);
	return comm_open(&opts, &t->settings, err, &t->comm);
}

static bool connected(struct check *t, int err)
{
	return !err || check_fail(t, comm_error_for_user(err), NULL);
}

/* A provider that lacks them is no failure, unless the user demands them. */
static bool immediates_connect(struct check *t)
{
	const enum signal_way asked = t->settings.number[SET_SIGNAL];
	int err;

	if (asked == SIGNAL_BY_MESSAGE)
		return check_say(t, SKIP, "FERRY_SIGNAL is message");
	err = raw_connect(t, "immediate", NULL);
	if (err == -ENOIMMEDIATES && asked == SIGNAL_BY_BEST)
		return check_say(t, SKIP, "ferry will signal by message, as %s",
				 ferry_last_error());
	return connected(t, err);
}

void check_host_rma(struct check *t)
{
	uint32_t machines;

	if (!connected(t, raw_connect(t, "message", "off")) || !sizes_check(t))
		return;
	machines = t->comm->placement.machines;
	check_say(t, PASS, "provider %s; %u ranks on %u machine%s; rank 0 uses %s",
		  t->comm->rails.provider.name, t->m->ranks, machines, machines > 1 ? "s" : "",
		  t->comm->rails.nics);
}

void check_cuda_rma(struct check *t)
{
	const enum choice asked = t->settings.number[SET_GDR];
	int err;

	if (!t->m->stream || asked == CHOICE_OFF) {
		check_say(t, SKIP, t->m->stream ? "FERRY_GDR is off" : "these are CPU ranks");
		return;
	}
	err = raw_connect(t, "message", "on");
	/* A provider that never reaches GPUs is not broken. One that should, and cannot, is. */
	if (asked == CHOICE_AUTO && (err == -ENOGPUNICS || err == -ENODIRECT))
		check_say(t, err == -ENOGPUNICS ? SKIP : FAIL,
			  "%s; FERRY_GDR=off settles for host memory", ferry_last_error());
	else if (connected(t, err) && sizes_check(t))
		check_say(t, PASS, "%s a flush", t->comm->rails.flush ? "with" : "without");
}

void check_immediate(struct check *t)
{
	if (immediates_connect(t) && sizes_check(t))
		check_say(t, PASS, "32 bits arrive whole, of %u that the provider claims",
			  t->comm->net.addresses->claimed_bits);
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
		  t->comm->net.on_gpu ? "GPU" : "host");
	if (*t->comm->rails.shortage)
		text_add(t->result.text, sizeof(t->result.text),
			 "; the fabric may be faster, since %s", t->comm->rails.shortage);
}

void check_immediate_rate(struct check *t)
{
	if (immediates_connect(t))
		rates_measure(t);
}

void check_message_rate(struct check *t)
{
	if (connected(t, raw_connect(t, "message", NULL)))
		rates_measure(t);
}
