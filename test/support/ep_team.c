/* SPDX-License-Identifier: MIT */
#include "test/support/ep_team.h"
#include "nccl_ep/layer.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
void __real_ferry_ep_join(ncclEpGroup_t g, const struct ferry_opts *opts);
void __wrap_ferry_ep_join(ncclEpGroup_t g, const struct ferry_opts *opts);

/* A CPU rank is its own communicator. */
void __wrap_ferry_ep_join(ncclEpGroup_t g, const struct ferry_opts *opts)
{
	struct ferry_opts filled = *opts, own;

	if (team_on_gpu()) {
		__real_ferry_ep_join(g, opts);
		return;
	}
	own = rank_opts((struct rank *)g->comm);
	filled.size = own.size;
	filled.rank = own.rank;
	filled.ranks = g->ranks = own.ranks;
	filled.device = own.device;
	filled.allgather = own.allgather;
	filled.context = own.context;
	ferry_ep_note(ferry_group_create(&filled, &g->core));
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

void ep_log_capture(void)
{
	log_capture();
	cr_assert(freopen(getenv("FERRY_DEBUG_FILE"), "ae", stderr) &&
		  !setvbuf(stderr, NULL, _IONBF, 0));
}

void ep_team_run(struct team team, void (*body)(struct rank *r))
{
	setenv("FERRY_PROVIDER", team_provider(), 1);
	setenv("FERRY_RANKS_PER_NODE", "2", 1);
	setenv("FERRY_WINDOW_BYTES", "4M", 1);
	setenv("FERRY_GDR", "off", 1);
	setenv("NCCL_SOCKET_IFNAME", "lo", 1);
	team.processes = team_on_gpu();
	team_run(team, body);
}

/* It is loaded privately, as Python loads it, and lasts as long as the process. */
ncclComm_t ep_comm(struct rank *r)
{
	static ncclComm_t comm;
	__typeof__(ncclGetUniqueId) *id_get;
	__typeof__(ncclCommInitRank) *init;
	ncclUniqueId id = {{0}}, all[4];
	char host[32];
	void *nccl;

	if (!r->stream || comm)
		return r->stream ? comm : (ncclComm_t)r;
	/* NCCL takes ranks that share a GPU only as separate hosts. */
	snprintf(host, sizeof(host), "ferry-test-%u", r->id);
	setenv("NCCL_HOSTID", host, 1);
	nccl = dlopen("libnccl.so.2", RTLD_NOW);
	CHECK(r, nccl && r->ranks <= LENGTH(all), dlerror());
	id_get = dlsym(nccl, "ncclGetUniqueId");
	init = dlsym(nccl, "ncclCommInitRank");
	EP(r, r->id ? ncclSuccess : id_get(&id));
	rank_gather(r, &id, all, sizeof(id));
	EP(r, init(&comm, (int)r->ranks, all[0], (int)r->id));
	return comm;
}

static cudaError_t counted_alloc(void **at, size_t bytes, void *context)
{
	struct ep_round_trip *p = context;

	*at = stream_alloc(p->r->stream, bytes);
	p->allocations++;
	return cudaSuccess;
}

static cudaError_t counted_free(void *at, void *context)
{
	struct ep_round_trip *p = context;

	stream_free(p->r->stream, at);
	p->allocations--;
	return cudaSuccess;
}

void ep_round_trip_plan(struct rank *r, struct ep_round_trip *p)
{
	*p = (struct ep_round_trip){.r = r};
	round_trip_plan(r, &p->t, PREFILL,
			(struct shape){0, 512, 12, 4, (uint32_t[]){70, 0, 3, 41}});
	job_route_evenly(&p->t.job, 1);
	for (size_t at = 0; at < job_slots(&p->t.job, r->ranks, 0); at += 7)
		p->t.job.ids[at] = -1;
	p->t.job.plain = false;
	p->t.job.max_tokens = 70;
	p->t.job.rows = 320;
	p->t.job.align = 16;
}

void ep_round_trip_shape(struct ep_round_trip *p, enum ep_mode mode)
{
	ep_job(&p->t.job, mode);
	p->config = ep_config(&p->t.job, mode);
	p->config.timeout_ns = 20000000000;
	if (!p->r->stream || mode % 2)
		p->config.alloc = (ncclEpAllocConfig_t){counted_alloc, counted_free, p};
}

void ep_round_trip_open(struct ep_round_trip *p, enum ep_mode mode)
{
	struct rank *r = p->r;

	snprintf(r->note, sizeof(r->note), ", %s", ep_mode_names[mode]);
	if (!p->t.x.job)
		round_trip_open(r, &p->t);
	ep_describe(&p->e, &p->t.x, mode);
	EP(r, ncclEpCreateGroup(&p->group, ep_comm(r), &p->config));
	EP(r, ncclEpInitHandle(&p->e.handle, p->group, p->e.layout, &p->e.handle_config,
			       (int)p->t.job.topk, NULL));
	CHECK(r, p->allocations == !!p->config.alloc.alloc_fn, "the callback was not used");
}

void ep_round_trip_close(struct ep_round_trip *p)
{
	stream_wait(p->r->stream);
	rank_meet(p->r);
	EP(p->r, ncclEpHandleDestroy(p->e.handle));
	EP(p->r, ncclEpGroupDestroy(p->group));
	CHECK(p->r, !p->allocations, "memory was not returned");
	round_trip_close(p->r, &p->t);
}

void ep_round_trip_run(struct ep_round_trip *p)
{
	EP(p->r, ep_dispatch(&p->e));
	EP(p->r, ncclEpComplete(p->e.handle, NULL, NULL));
	DISPATCHED(p->r, &p->t);
	EP(p->r, ep_combine(&p->e));
	EP(p->r, ncclEpComplete(p->e.handle, NULL, NULL));
	COMBINED(p->r, &p->t);
}
