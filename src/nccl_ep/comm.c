/* SPDX-License-Identifier: MIT */
/* The layer finds the program's NCCL. A preload would put one that it linked ahead of that. */
#include "nccl_ep/layer.h"
#include <dlfcn.h>

#pragma weak ncclAllGather
#pragma weak ncclCommCount
#pragma weak ncclCommCuDevice
#pragma weak ncclCommGetAsyncError
#pragma weak ncclCommUserRank

static void *nccl_find(void *linked, const char *name)
{
	void *loaded = linked ? NULL : dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);

	return linked ? linked : dlsym(loaded ? loaded : RTLD_DEFAULT, name);
}

#define FOUND(name) ((__typeof__(name) *)nccl_find(name, #name))
#define ncclAllGather(...) FOUND(ncclAllGather)(__VA_ARGS__)
#define ncclCommCount(...) FOUND(ncclCommCount)(__VA_ARGS__)
#define ncclCommCuDevice(...) FOUND(ncclCommCuDevice)(__VA_ARGS__)
#define ncclCommGetAsyncError(...) FOUND(ncclCommGetAsyncError)(__VA_ARGS__)
#define ncclCommUserRank(...) FOUND(ncclCommUserRank)(__VA_ARGS__)
#include <ferry_nccl.h>

void ferry_ep_join(ncclEpGroup_t g, const struct ferry_opts *opts)
{
	int ranks = 0;

	if (USAGE(FOUND(ncclCommCount), "this process has loaded no NCCL") &&
	    ARGUMENT(!ncclCommCount(g->comm, &ranks), "comm is no communicator"))
		ferry_ep_note(ferry_group_create_nccl(g->comm, opts, &g->core));
	g->ranks = (uint32_t)ranks;
}

void *ferry_ep_window(const char *name, const ncclEpTensor_t *t)
{
	static _Thread_local ncclResult_t (*base_of)(ncclComm_t, ncclWindow_t, void **);
	void *base = NULL;

	base_of = nccl_find(base_of, "ncclWinGetUserPtr");
	USAGE(base_of, "%s has only a window, and this NCCL lacks ncclWinGetUserPtr", name);
	if (base_of &&
	    ARGUMENT(!base_of(ferry_ep_state.comm, t->win_hdl, &base), "%s has a bad window", name))
		return (char *)base + t->win_offset;
	return NULL;
}
