/* SPDX-License-Identifier: MIT */
/*
 * A clear is a meeting of the watches, which agree on the call to go on from. A rank shows in its
 * pulse that it has come, but decides whom to admit only once a launch needs that. So it does not
 * matter how far apart the ranks come, if all have come before the first of them goes on.
 */
#include "health/watchdog.h"
#include "util/clock.h"

enum {
	ABSENT_MS = 2000 /* for a rank that was masked, or that had masked this one */
};

/* With no launch under way. The call to go on from is later than any that this rank has made. */
void join_begin(struct watch *w, bool patient)
{
	struct mail *mail = group_mail(w->group);
	uint64_t made = MAX(mail->progress[0], mail->progress[1]) / CALL_STEP;

	pthread_mutex_lock(&w->lock);
	if (!pulse_is_joining(w->pulse))
		w->pulse.joining = MAX(made, w->pulse.joined) + 1;
	w->clears++;
	w->patient = patient;
	w->join_ns = 0;
	watch_mask(w, w->self.rank, MASK_NONE);
	for (const struct contact *c = w->contacts; c < w->contacts + w->n; c++)
		if (watch_masks(w, c->rank))
			watch_mask(w, c->rank, MASK_FOUND);
	__atomic_store_n(&mail->excluded, 0, __ATOMIC_RELAXED);
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
}

bool join_masks(struct watch *w, uint32_t rank)
{
	bool masked;

	pthread_mutex_lock(&w->lock);
	if (pulse_is_joining(w->pulse))
		masked = mask_load(group_mail(w->group), rank) == MASK_ASKED;
	else
		masked = watch_masks(w, rank);
	pthread_mutex_unlock(&w->lock);
	return masked;
}

static bool has_admitted(const struct watch *w, struct pulse p)
{
	return p.joined == w->pulse.joining && !(p.beat & PULSE_MASKED);
}

/* It has come to the same call, or has left it with this rank, and no old write is under way. */
static bool has_joined(const struct watch *w, const struct contact *c)
{
	for (uint32_t i = 0; i < (c->mail ? 1 : w->group->wire.rails); i++) {
		struct pulse p = c->rails[i].pulse;
		bool comes = pulse_is_joining(p) && p.joining == w->pulse.joining;

		if (!(p.beat & PULSE_SETTLED) || !(comes || has_admitted(w, p)))
			return false;
	}
	return true;
}

/* All take the highest call that any offers, until one of them has gone on from it. */
static void call_agree(struct watch *w)
{
	uint64_t highest = w->pulse.joining;

	for (const struct contact *c = w->contacts; c < w->contacts + w->n; c++) {
		if (has_admitted(w, c->pulse))
			return;
		if (pulse_is_joining(c->pulse))
			highest = MAX(highest, c->pulse.joining);
	}
	w->pulse.joining = highest;
}

static uint64_t absence_limit_ns(const struct watch *w)
{
	return MIN(w->timeout_ns / 2, ABSENT_MS * NS_PER_MS);
}

static bool is_awaited(const struct watch *w, const struct contact *c)
{
	enum mask mask = mask_load(group_mail(w->group), c->rank);
	bool parted = mask || c->pulse.beat & PULSE_MASKED;
	uint64_t absent_ns = w->now_ns - w->join_ns;

	if (mask == MASK_ASKED || c->ended || has_joined(w, c))
		return false;
	if (w->patient)
		absent_ns = MIN(absent_ns, contact_silence_ns(c));
	return !parted || absent_ns < absence_limit_ns(w);
}

static void join_end(struct watch *w)
{
	struct mail *mail = group_mail(w->group);

	for (struct contact *c = w->contacts; c < w->contacts + w->n; c++) {
		bool answers = !c->ended && contact_silence_ns(c) < absence_limit_ns(w) / 2;

		c->excludes = false;
		if (mask_load(mail, c->rank) == MASK_ASKED)
			continue;
		c->excludes =
			answers && c->pulse.beat & PULSE_MASKED && !pulse_is_joining(c->pulse);
		watch_mask(w, c->rank, has_joined(w, c) ? MASK_NONE : MASK_FOUND);
	}
	w->pulse.joined = w->pulse.joining;
	w->self.excused_ns = w->now_ns;
	if (lapses_outweigh(w, NULL))
		rank_exclude(w);
	mail->resume_round = w->pulse.joined * CALL_STEP;
	/* Pairs with the wait in clear_apply(). */
	__atomic_store_n(&mail->cleared, w->clears, __ATOMIC_RELEASE);
}

bool join_tick(struct watch *w)
{
	const struct mail *mail = group_mail(w->group);
	bool waits = false;

	call_agree(w);
	if (!w->patient && __atomic_load_n(&mail->clear_awaited, __ATOMIC_ACQUIRE) != w->clears)
		return false;
	if (!w->join_ns)
		w->join_ns = w->now_ns;
	for (const struct contact *c = w->contacts; c < w->contacts + w->n; c++)
		waits |= is_awaited(w, c);
	if (waits && w->now_ns - w->join_ns < w->timeout_ns)
		return true;
	join_end(w);
	return false;
}
