/* SPDX-License-Identifier: MIT */
#include "test/support/inject.h"
#include "util/clock.h"
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *const failure_names[FAILURES] = {
	"late", "abort", "mute NIC", "deaf NIC", "dead NIC", "failed completion", "stop", "kill",
};

static void *strike(void *arg)
{
	struct injection *i = arg;

	usleep(i->delay_us);
	i->began_ms = clock_ns() / NS_PER_MS;
	__atomic_store_n(&i->struck, 1, __ATOMIC_RELEASE);
	if (i->failure == FAILURE_ABORT)
		ferry_group_abort(i->rank->group);
	if (i->failure == FAILURE_MUTE)
		i->plan->stall = UINT32_MAX;
	if (i->failure == FAILURE_DEAF)
		i->plan->deaf = 1;
	if (i->failure == FAILURE_DEAD)
		i->plan->dead = UINT32_MAX;
	if (i->failure == FAILURE_COMPLETION)
		i->plan->bad_entry = 1;
	if (i->failure >= FAILURE_STOP)
		kill(i->pid, i->failure == FAILURE_KILL ? SIGKILL : SIGSTOP);
	return NULL;
}

void inject_start(struct rank *r, struct injection *i)
{
	i->rank = r;
	i->pid = getpid();
	i->plan = failure_is_a_nics(i->failure) ? fakes_plan() : NULL;
	CHECK(r, !pthread_create(&i->timer, NULL, strike, i), "no thread");
	i->timed = true;
	if (i->failure == FAILURE_LATE)
		rank_await(r, &i->done, r->ranks - 1);
}

void inject_end(struct rank *r, struct injection *i)
{
	if (r->id != i->victim &&
	    __atomic_add_fetch(&i->done, 1, __ATOMIC_ACQ_REL) == r->ranks - 1 &&
	    i->failure == FAILURE_STOP)
		kill(i->pid, SIGCONT);
	rank_await(r, &i->done, r->ranks - 1);
	if (r->id != i->victim || !i->timed)
		return;
	pthread_join(i->timer, NULL);
	if (i->plan)
		i->plan->stall = i->plan->deaf = i->plan->dead = i->plan->bad_entry = 0;
}

void inject_check_blame(struct rank *r, struct injection *i, int err)
{
	char words[128], host[65] = "";

	CHECK(r, err && ferry_group_error(r->group) == err, ferry_last_error());
	CHECK(r, __atomic_load_n(&i->struck, __ATOMIC_ACQUIRE), ferry_last_error());
	/* It may be the last to hear, and by then nobody need be listening. */
	if (r->id == i->victim && (i->failure == FAILURE_LATE || i->failure == FAILURE_STOP))
		return;
	i->slowest_ms = clock_ns() / NS_PER_MS - i->began_ms;
	gethostname(host, sizeof(host) - 1);
	snprintf(words, sizeof(words), "rank %u (host %.*s", i->victim, (int)strcspn(host, "."),
		 host);
	CHECK(r, !strncmp(ferry_last_error(), words, strlen(words)), ferry_last_error());
	CHECK(r, strstr(ferry_last_error(), *rank_stats(r).nics ? ", NIC " : ", no NIC"),
	      ferry_last_error());
	CHECK(r, rank_stats(r).culprit == (int32_t)i->victim, ferry_last_error());
}

void inject_regroup(struct rank *r, const struct injection *i)
{
	const struct team *whole = r->team;
	uint32_t *nodes = host_alloc(r->ranks * sizeof(*nodes));
	struct team team = {.nodes = nodes,
			    .provider = whole->provider,
			    .window_bytes = whole->window_bytes,
			    .processes = whole->processes};
	struct ferry_opts opts;

	for (uint32_t rank = 0; rank < r->ranks; rank++)
		nodes[rank] = whole->nodes[rank + (rank >= i->victim)];
	r->team = &team;
	opts = rank_opts(r);
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
	r->team = whole;
	free(nodes);
}
