/* SPDX-License-Identifier: MIT */
/* What the files of NCCL EP's interface share. They use ferry through ferry.h alone. */
#ifndef FERRY_NCCL_EP_LAYER_H
#define FERRY_NCCL_EP_LAYER_H

#include <ferry.h>
#include <nccl_ep.h>
#include <stdbool.h>

struct ncclEpGroup {
	struct ferry_group *core;
	ncclEpGroupConfig_t config;
	ncclComm_t comm;
	uint32_t ranks, losses_seen;
	bool masked[FERRY_MAX_RANKS]; /* by an update, which may not have run yet */
	bool knows_arrays;	      /* the program has allocated one, or has been told of them */
};

struct ncclEpHandle {
	ncclEpGroup_t group;
	struct ferry_route route; /* its tokens and rows are each call's own */
	uint32_t most_topk;
	bool fast, eager, owned, updated; /* `fast` is low latency */
	bool knows_tokens;		  /* by an update or an import */
	const void *ids;
	uint32_t call; /* that awaits ncclEpComplete(), or 0 */
	cudaStream_t stream;
};

/* The thread's current call. Only its first failure is logged and kept, so checks may all go on. */
extern _Thread_local struct ferry_ep_state {
	const char *call;
	ncclResult_t result;
	ncclComm_t comm; /* that has its tensors' windows */
} ferry_ep_state;

#define ENTER                                                                                      \
	ferry_ep_state = (struct ferry_ep_state)                                                   \
	{                                                                                          \
		__func__, ncclSuccess, NULL                                                        \
	}
#define RESULT (ferry_ep_state.result)

bool ferry_ep_holds(bool holds, ncclResult_t result, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/* True if all is still well. */
#define ARGUMENT(holds, ...) ferry_ep_holds(holds, ncclInvalidArgument, __VA_ARGS__)
#define USAGE(holds, ...) ferry_ep_holds(holds, ncclInvalidUsage, __VA_ARGS__)
#define GIVEN(pointer) (ARGUMENT(pointer, #pointer " is NULL") && (pointer))
#define WITHIN(group) (GIVEN(group) && (ferry_ep_state.comm = (group)->comm))

/* Takes what a ferry call returned, and returns the result so far. */
ncclResult_t ferry_ep_note(int err);

/* Copies a struct of API 1 or later. What it lacks, or all if it is NULL, stays as it is. */
void ferry_ep_read(const char *name, void *to, size_t bytes, const void *from, size_t first_bytes);
#define READ(to, from, first_bytes) ferry_ep_read(#from, &(to), sizeof(to), from, first_bytes)

#define ANY SIZE_MAX
#define TYPE(type) (1U << (type))
#define INTEGERS (TYPE(ncclInt32) | TYPE(ncclInt64))

/* What a tensor must be. A check fills in what was ANY, the one type, and its size. */
struct form {
	unsigned types, ndim;
	size_t sizes[3];
	bool slack; /* the first size may be larger */
	uint32_t element_bytes;
};

/* Returns a required tensor's address. */
void *ferry_ep_tensor(const char *name, const ncclEpTensor_t *t, struct form *f);
#define TENSOR(t, form) ferry_ep_tensor(#t, t, form)
#define OPTIONAL(t, form) ((t) ? TENSOR(t, form) : NULL)
#define FORM(types, ndim, ...) ((struct form){types, ndim, {__VA_ARGS__}, false, 0})

/* memory.c: once for a group that asks for zero_copy and has no memory that allows it. */
void ferry_ep_warn_of_copies(ncclEpGroup_t group);

/* comm.c, which alone calls NCCL. Joining fills in the core and the ranks. */
void ferry_ep_join(ncclEpGroup_t g, const struct ferry_opts *opts);
void *ferry_ep_window(const char *name, const ncclEpTensor_t *t);

#endif
