/* SPDX-License-Identifier: MIT */
#include "test/providers/choice.h"
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

void choice_check(struct rank *r)
{
	const struct choice *want = r->team->arg;
	const struct fake_plan *plan = fakes_plan();
	const uint32_t before = plan->immediates;
	struct ferry_stats stats = rank_stats(r);

	CHECK(r, !strncmp(stats.provider, want->provider, strlen(want->provider)), stats.provider);
	CHECK(r, !strcmp(stats.signal, want->signal), stats.signal);
	CHECK(r, !want->nics[0] || !strcmp(stats.nics, want->nics[r->id]), stats.nics);
	rank_meet(r);
	round_trip_default(r);
	CHECK(r, plan->operations, "the NIC had no work");
	/* Where writes are emulated, the NIC sees only messages. */
	CHECK(r, !plan->writes || (plan->immediates > before) == !strcmp(want->signal, "immediate"),
	      "the immediates that the NIC saw");
}

void choice_expect(const char *asked, struct choice want)
{
	team_run((struct team){.provider = asked, .arg = &want}, choice_check);
}

int fabric_variables(void)
{
	int n = 0;

	for (char **entry = environ; *entry; entry++)
		n += !fnmatch("@(FI_CXI|FI_EFA|FI_MR|FI_OFI|CXI|RDMAV|IBV)_*", *entry,
			      FNM_EXTMATCH);
	return n;
}
