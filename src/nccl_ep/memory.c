/* SPDX-License-Identifier: MIT */
/* Memory for zero-copy tensors. ferry cannot map the windows that a program has given to NCCL. */
#include "nccl_ep/layer.h"
#include <stdio.h>

ncclResult_t ncclEpFerryMemAlloc(ncclEpGroup_t group, void **at, size_t bytes)
{
	ENTER;
	/* ferry checks the other arguments, so that one rank's mistake is refused on all. */
	if (GIVEN(group) && !ferry_ep_note(ferry_array_alloc(group->core, bytes, at)))
		__atomic_store_n(&group->knows_arrays, true, __ATOMIC_RELAXED);
	return RESULT;
}

ncclResult_t ncclEpFerryMemFree(ncclEpGroup_t group, void *at)
{
	ENTER;
	if (GIVEN(group))
		ferry_ep_note(ferry_array_free(group->core, at));
	return RESULT;
}

void ferry_ep_warn_of_copies(ncclEpGroup_t group)
{
	if (group->config.zero_copy == NCCL_EP_ZERO_COPY_ON &&
	    !__atomic_exchange_n(&group->knows_arrays, true, __ATOMIC_RELAXED))
		fprintf(stderr,
			"FERRY WARN %s: zero_copy is on, but rows are copied: ferry uses only "
			"memory from ncclEpFerryMemAlloc in place, and not NCCL's windows\n",
			ferry_ep_state.call);
}
