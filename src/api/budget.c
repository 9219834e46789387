/* SPDX-License-Identifier: MIT */
#include "api/budget.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sm_budget *first;

/* Ranks that share a GPU divide it evenly. */
static uint32_t rank_sms(const struct comm *comm)
{
	uint32_t share = comm->device->sms / comm->placement.gpu_ranks;

	return MIN(share, OR_DEFAULT(comm->config.opts.sms, UINT32_MAX));
}

static bool is_on(const struct sm_budget *budget, int32_t device)
{
	return budget->comm->device->id == device;
}

/* Ranks of one group have divided their GPU already, so they count once. */
static uint32_t groups_on(int32_t device)
{
	uint32_t groups = 0;

	for (const struct sm_budget *b = first; b; b = b->next) {
		const struct sm_budget *earliest = first;

		if (!is_on(b, device))
			continue;
		while (!is_on(earliest, device) || earliest->comm->id != b->comm->id)
			earliest = earliest->next;
		if (earliest == b)
			groups++;
	}
	return groups;
}

static void budgets_renew(int32_t device)
{
	uint32_t shares = groups_on(device) + 1;

	for (struct sm_budget *b = first; b; b = b->next)
		if (is_on(b, device) && !b->comm->config.opts.sms)
			__atomic_store_n(&b->sms, MAX(rank_sms(b->comm) / shares, 1),
					 __ATOMIC_RELAXED);
}

void budget_join(struct sm_budget *budget, const struct comm *comm)
{
	*budget = (struct sm_budget){.comm = comm, .sms = rank_sms(comm)};
	if (!device_is_gpu(comm->device))
		return;
	pthread_mutex_lock(&lock);
	budget->next = first;
	first = budget;
	budgets_renew(comm->device->id);
	pthread_mutex_unlock(&lock);
}

void budget_leave(struct sm_budget *budget)
{
	struct sm_budget **at = &first;

	if (!budget->comm || !device_is_gpu(budget->comm->device))
		return;
	pthread_mutex_lock(&lock);
	while (*at != budget)
		at = &(*at)->next;
	*at = budget->next;
	budgets_renew(budget->comm->device->id);
	pthread_mutex_unlock(&lock);
}

struct device_share budget_share(const struct sm_budget *budget, uint32_t sms)
{
	const struct device *device = budget->comm->device;
	struct device_share share = {
		.sms = budget_sms(budget),
		.coops_per_sm = device->coops_per_sm,
		.cache_bytes = device->cache_bytes / budget->comm->placement.gpu_ranks,
		.in_place = device->in_place,
	};

	if (sms && sms < share.sms)
		share.sms = sms;
	return share;
}
