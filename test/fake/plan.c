/* SPDX-License-Identifier: MIT */
#include "test/fake/plan.h"
#include "test/fake/common.h"
#include "util/arith.h"

#define FAKE_FIELD_ENTRY(name, fallback) {#name, &plan->name, fallback},

/* A plan outlives its thread, since its endpoints may. */
static struct fake_plan *plan_make(void)
{
	static struct fake_plan *all;
	struct fake_plan *plan = zeroed(sizeof(*plan));
	const struct field fields[] = {FAKE_FIELDS(FAKE_FIELD_ENTRY)};

	fields_read("FAKE_NIC", fields, ARRAY_LENGTH(fields));
	RULE(plan->nics <= FAKE_NICS, "a machine has at most %d fake NICs", FAKE_NICS);
	plan->next = __atomic_exchange_n(&all, plan, __ATOMIC_RELAXED);
	return plan;
}

EXPORTED struct fake_plan *fake_plan(void)
{
	static _Thread_local struct fake_plan *plan;

	if (!plan)
		plan = plan_make();
	return plan;
}
