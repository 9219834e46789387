/* SPDX-License-Identifier: MIT */
/*
 * The SMs that a group's calls may hold. Coops that wait keep their SMs, and streams start in any
 * order, so unless its caller has named a number, each of a GPU's groups needs room beside all the
 * others. One more share is left for the kernels that they may be waiting for: experts, or another
 * library's collective.
 */
#ifndef FERRY_API_BUDGET_H
#define FERRY_API_BUDGET_H

#include "plan/schedule.h"
#include "setup/comm.h"

struct sm_budget {
	const struct comm *comm; /* NULL until it has joined */
	uint32_t sms;
	struct sm_budget *next; /* of this process's GPU ranks */
};

/* Leaving accepts one that has not joined. */
void budget_join(struct sm_budget *budget, const struct comm *comm);
void budget_leave(struct sm_budget *budget);

/* It changes as other groups come and go. Relaxed: any of its values will do for a call. */
static inline uint32_t budget_sms(const struct sm_budget *budget)
{
	return __atomic_load_n(&budget->sms, __ATOMIC_RELAXED);
}

/* For a call that has asked for at most `sms`, or 0 if it has not. */
struct device_share budget_share(const struct sm_budget *budget, uint32_t sms);

#endif
