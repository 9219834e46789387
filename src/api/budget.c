/* SPDX-License-Identifier: MIT */
/*
 * The SMs of a group whose caller has named no number. Coops that wait keep their SMs, and streams
 * start in any order, so each of a GPU's groups needs room beside all the others. One more share is
 * left for the kernels that they may be waiting for: experts, or another library's collective.
 */
#include "api/group.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_group *first; /* of this process's GPU ranks */

static bool is_twin(const struct ferry_group *a, const struct ferry_group *b)
{
	return a->device->id == b->device->id && a->homes->birth == b->homes->birth;
}

/* Ranks of one group have divided their GPU already, so they count once. */
static uint32_t groups_on(int32_t device)
{
	uint32_t groups = 0;

	for (const struct ferry_group *g = first; g; g = g->next) {
		const struct ferry_group *twin = first;

		while (!is_twin(twin, g))
			twin = twin->next;
		if (twin == g && g->device->id == device)
			groups++;
	}
	return groups;
}

static void budgets_renew(int32_t device)
{
	uint32_t shares = groups_on(device) + 1;

	for (struct ferry_group *g = first; g; g = g->next)
		if (g->device->id == device && !g->opts.sms)
			__atomic_store_n(&g->sms, MAX(g->most_sms / shares, 1), __ATOMIC_RELAXED);
}

void budget_join(struct ferry_group *g)
{
	if (g->device->id == FERRY_DEVICE_CPU)
		return;
	pthread_mutex_lock(&lock);
	g->next = first;
	first = g;
	budgets_renew(g->device->id);
	pthread_mutex_unlock(&lock);
}

void budget_leave(struct ferry_group *g)
{
	struct ferry_group **at = &first;

	if (!g->device || g->device->id == FERRY_DEVICE_CPU)
		return;
	pthread_mutex_lock(&lock);
	while (*at && *at != g)
		at = &(*at)->next;
	if (*at)
		*at = g->next;
	budgets_renew(g->device->id);
	pthread_mutex_unlock(&lock);
}
