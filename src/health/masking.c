/* SPDX-License-Identifier: MIT */
/*
 * Masks that the watchdog sets, and the exclusion of a rank that the others have gone on without.
 * One peer's mask is not enough for that, or a rank with a bad NIC would take the healthy ones with
 * it.
 */
#include "health/watchdog.h"
#include "util/error.h"
#include <stdio.h>

static bool is_excluded(const struct ferry_group *g)
{
	return __atomic_load_n(&group_ctrl(g)->excluded, __ATOMIC_ACQUIRE);
}

int exclusion_check(const struct ferry_group *g)
{
	char home[HOME_BYTES], cause[64] = "hears nothing on its NIC";
	uint32_t excluders;

	if (!is_excluded(g))
		return 0;
	excluders = __atomic_load_n(&g->watch->excluders, __ATOMIC_RELAXED);
	if (excluders)
		snprintf(cause, sizeof(cause), "has been masked by %u of its peers", excluders);
	return error_set(ENOTCONN,
			 "%s %s, and has no results until a clear of the masks readmits it",
			 home_text(g, g->view.rank, 0, home), cause);
}

static uint32_t excluders_count(const struct watchdog *w)
{
	uint32_t excluders = 0;

	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		if (c->excludes && !(c->heartbeat.beat & HEARTBEAT_OUT))
			excluders++;
	return excluders;
}

bool lapses_outweigh(const struct watchdog *w, const struct peer_health *lost)
{
	uint32_t left = 0;

	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		if (c != lost && !watch_masks(w, c->rank))
			left++;
	return excluders_count(w) > left;
}

/* The heartbeat and `excluded` come first, so that nobody takes the masks for a survivor's. */
void rank_exclude(struct watchdog *w)
{
	struct ferry_group *g = w->group;

	if (is_excluded(g))
		return;
	w->heartbeat.beat |= HEARTBEAT_OUT;
	heartbeat_store(&group_ctrl(g)->heartbeat, w->heartbeat);
	__atomic_store_n(&w->excluders, excluders_count(w), __ATOMIC_RELAXED);
	__atomic_store_n(&w->lapses, w->lapses + 1, __ATOMIC_RELAXED);
	__atomic_store_n(&group_ctrl(g)->excluded, 1, __ATOMIC_RELEASE);
	exclusion_check(g);
	log_error(&g->log, false, ferry_last_error());
	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		if (!watch_masks(w, c->rank))
			watch_mask(w, c->rank, MASK_FOUND);
}

void lapse_add(struct watchdog *w, struct peer_health *c, const struct fault *f)
{
	struct ferry_group *g = w->group;
	char home[HOME_BYTES];

	if (watch_masks(w, c->rank))
		return;
	c->excludes = !f;
	if (lapses_outweigh(w, c)) {
		rank_exclude(w);
		return;
	}
	__atomic_store_n(&w->lapses, w->lapses + 1, __ATOMIC_RELAXED);
	watch_mask(w, c->rank, MASK_FOUND);
	if (f)
		fault_describe(g, f);
	else
		error_text("%s has %s", home_text(g, c->rank, 0, home),
			   c->heartbeat.beat & HEARTBEAT_OUT ? "failed, or is excluded"
							     : "masked this rank");
	log_warn(&g->log, "lapse %u: masked rank %u: %s", w->lapses, c->rank, ferry_last_error());
}
