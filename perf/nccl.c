/* SPDX-License-Identifier: MIT */
/* NCCL, found at run time. The little of it that is used has been the same since 2.10. */
#include "api/group.h"
#include "perf/bench.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	NCCL_SUM = 0,
	NCCL_UINT8 = 1,
	NCCL_BFLOAT16 = 9,
	NCCL_OLDEST = 21000,
};

struct nccl_id {
	char bytes[128];
};

#define NCCL_CALLS(X)                                                                              \
	X(int, GetVersion, (int *version))                                                         \
	X(const char *, GetErrorString, (int result))                                              \
	X(int, GetUniqueId, (struct nccl_id * id))                                                 \
	X(int, CommInitRank, (void **comm, int ranks, struct nccl_id id, int rank))                \
	X(int, CommDestroy, (void *comm))                                                          \
	X(int, GroupStart, (void))                                                                 \
	X(int, GroupEnd, (void))                                                                   \
	X(int, Send, (const void *from, size_t n, int type, int peer, void *comm, void *stream))   \
	X(int, Recv, (void *to, size_t n, int type, int peer, void *comm, void *stream))           \
	X(int, AllGather,                                                                          \
	  (const void *from, void *to, size_t n, int type, void *comm, void *stream))              \
	X(int, ReduceScatter,                                                                      \
	  (const void *from, void *to, size_t n, int type, int op, void *comm, void *stream))

#define DECLARE(type, name, parameters)                                                            \
	type(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
#define FIND(type, name, parameters) found &= (nccl.name = dlsym(library, "nccl" #name)) != NULL;

static struct {
	NCCL_CALLS(DECLARE)
	int version;
	bool shared_gpu;
	void *comm;
} nccl;

static void must(int result)
{
	char text[256];

	if (!result)
		return;
	snprintf(text, sizeof(text), "NCCL failed: %s; NCCL_DEBUG=WARN says more",
		 nccl.GetErrorString(result));
	bench_abort(text);
}

/* Whether any two ranks have the same GPU. Their counts cannot tell: a launcher may hide GPUs. */
static bool gpu_shared(const struct bench *b)
{
	char uuids[FERRY_MAX_RANKS][sizeof(b->group->comm->device->uuid)];
	double same = 0;

	MPI_Allgather(b->group->comm->device->uuid, sizeof(*uuids), MPI_BYTE, uuids, sizeof(*uuids),
		      MPI_BYTE, MPI_COMM_WORLD);
	for (uint32_t rank = 0; rank < b->rank; rank++)
		same += !memcmp(uuids[rank], uuids[b->rank], sizeof(*uuids));
	ranks_reduce(&same, 1, MPI_MAX);
	return same > 0;
}

const char *nccl_load(const struct bench *b)
{
	static char text[512];
	bool found = true;
	void *library;

	nccl.shared_gpu = gpu_shared(b);
	if (!b->stream)
		return "NCCL needs GPUs, and these are CPU ranks";
	/* NCCL takes ranks that share a GPU only as separate hosts. */
	snprintf(text, sizeof(text), "ferry_perf-%u", b->rank);
	if (nccl.shared_gpu)
		setenv("NCCL_HOSTID", text, 1);
	if (nccl.shared_gpu && b->group->comm->placement.machines == 1)
		setenv("NCCL_SOCKET_IFNAME", "lo", 0);
	library = dlopen("libnccl.so.2", RTLD_NOW);
	if (!library) {
		snprintf(text, sizeof(text),
			 "%s; add its folder, such as pip's nvidia/nccl/lib, to LD_LIBRARY_PATH",
			 dlerror());
		return text;
	}
	NCCL_CALLS(FIND)
	if (!found || nccl.GetVersion(&nccl.version) || nccl.version < NCCL_OLDEST)
		return "libnccl.so.2 is older than 2.10";
	return NULL;
}

void nccl_open(const struct bench *b, struct timing *t)
{
	struct nccl_id id = {0};

	snprintf(t->how, sizeof(t->how), "GPU memory, NCCL %d.%d%s", nccl.version / 10000,
		 nccl.version / 100 % 100, nccl.shared_gpu ? ", each rank its own host" : "");
	if (nccl.comm)
		return;
	if (!b->rank)
		must(nccl.GetUniqueId(&id));
	MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
	must(nccl.CommInitRank(&nccl.comm, (int)b->ranks, id, (int)b->rank));
}

static void alltoall_run(const struct bench *b, const struct transfer *t)
{
	size_t row = t->row_bytes;

	must(nccl.GroupStart());
	for (int peer = 0; peer < (int)b->ranks; peer++) {
		if (t->sent[peer])
			must(nccl.Send(t->from + t->sent_at[peer] * row, t->sent[peer] * row,
				       NCCL_UINT8, peer, nccl.comm, b->stream));
		if (t->got[peer])
			must(nccl.Recv(t->to + t->got_at[peer] * row, t->got[peer] * row,
				       NCCL_UINT8, peer, nccl.comm, b->stream));
	}
	must(nccl.GroupEnd());
}

void nccl_run(const struct bench *b, enum mover mover, enum phase phase, const struct transfer *t)
{
	size_t n = t->sent[0] * t->row_bytes / 2;

	if (mover == NCCL_ALLTOALL)
		alltoall_run(b, t);
	else if (phase == DISPATCH)
		must(nccl.AllGather(t->from, t->to, n, NCCL_BFLOAT16, nccl.comm, b->stream));
	else
		must(nccl.ReduceScatter(t->from, t->to, n, NCCL_BFLOAT16, NCCL_SUM, nccl.comm,
					b->stream));
}

void nccl_close(void)
{
	if (nccl.comm)
		nccl.CommDestroy(nccl.comm);
}
