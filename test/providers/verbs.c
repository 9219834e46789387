/* SPDX-License-Identifier: MIT */
/* libfabric's verbs provider. roce.sh runs these on Soft-RoCE, and elsewhere they skip. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void verbs_needed(void)
{
	if (strcmp(team_provider(), "verbs") != 0)
		cr_skip_test("it runs under test/providers/roce.sh");
	unsetenv("FERRY_SIGNAL");
}

TestSuite(verbs, .timeout = 600, .init = verbs_needed);

static int connections_count(struct rank *r)
{
	/* NOLINTNEXTLINE(cert-env33-c) */
	FILE *list = popen("rdma resource show qp", "re");
	char line[256];
	int n = 0;

	CHECK(r, list, "no rdma command");
	while (fgets(line, sizeof(line), list))
		n += strstr(line, "type RC") != NULL;
	pclose(list);
	return n;
}

static _Thread_local int first_connections;

/* The first all-gather after the handshakes comes before the proxies start. */
static int gather_and_count(const void *mine, void *all, size_t bytes, void *r)
{
	rank_gather(r, mine, all, bytes);
	if (!first_connections)
		first_connections = connections_count(r);
	rank_meet(r);
	return 0;
}

static void connections_are_there(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.allgather = gather_and_count;
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
	rank_sleep_ms(3000);
	CHECK(r, first_connections && connections_count(r) == first_connections,
	      "a proxy has made a connection");
}

Test(verbs, create_makes_every_connection)
{
	team_run((struct team){.ranks = 2, .per_node = 1, .no_group = true}, connections_are_there);
}

static void signals_by_message(struct rank *r)
{
	round_trip_default(r);
	CHECK(r, !strcmp(rank_stats(r).signal, "message"), "the way of signalling");
}

Test(verbs, a_shared_receive_queue_means_messages)
{
	setenv("FI_OFI_RXM_USE_SRX", "1", 1);
	setenv("FI_OFI_RXM_MSG_RX_SIZE", "512", 1);
	team_run((struct team){.ranks = 2, .per_node = 1}, signals_by_message);
	setenv("FERRY_SIGNAL", "immediate", 1);
	team_refused((struct team){.ranks = 2, .per_node = 1}, ENOSYS, "FI_OFI_RXM_USE_SRX");
}
