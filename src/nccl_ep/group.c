/* SPDX-License-Identifier: MIT */
/* Groups and their masks. */
#include "nccl_ep/layer.h"
#include <stdlib.h>
#include <string.h>

ncclResult_t ncclEpGetVersion(int *version)
{
	ENTER;
	if (GIVEN(version))
		*version = NCCL_EP_VERSION_CODE;
	return RESULT;
}

/* Variables win over the configuration. */
static uint32_t timeout_of(const ncclEpGroupConfig_t *config)
{
	const char *text = getenv("NCCL_EP_TIMEOUT_MS"), *own = getenv("FERRY_TIMEOUT_MS");
	uint64_t ms =
		own && *own ? 0 : config->timeout_ns / 1000000 + !!(config->timeout_ns % 1000000);

	if (text && *text &&
	    ARGUMENT(!text[strspn(text, "0123456789")],
		     "NCCL_EP_TIMEOUT_MS=%.99s: expected a whole number", text))
		ms = strtoull(text, NULL, 10);
	return ms < INT32_MAX ? (uint32_t)ms : INT32_MAX;
}

/* Gives each call its SMs, and returns the group's budget, which they can only lower. */
static uint32_t sms_share(ncclEpGroupConfig_t *k)
{
	if (!k->max_num_sms)
		return 0;
	if (!k->dispatch_num_sms)
		k->dispatch_num_sms = k->max_num_sms;
	if (!k->combine_num_sms)
		k->combine_num_sms = k->max_num_sms;
	return k->dispatch_num_sms > k->combine_num_sms ? k->dispatch_num_sms : k->combine_num_sms;
}

static bool config_check(const ncclEpGroupConfig_t *k)
{
	bool fast = k->algorithm == NCCL_EP_ALGO_LOW_LATENCY;
	uint32_t rows = k->max_recv_tokens_per_rank;

	ARGUMENT(k->algorithm <= NCCL_EP_ALGO_HIGH_THROUGHPUT, "algorithm is %u", k->algorithm);
	ARGUMENT(k->overflow_policy <= NCCL_EP_OVERFLOW_DROP, "overflow_policy is %u",
		 k->overflow_policy);
	ARGUMENT(k->zero_copy <= NCCL_EP_ZERO_COPY_ON, "zero_copy is %u", k->zero_copy);
	ARGUMENT(k->num_experts && k->max_dispatch_tokens_per_rank,
		 "num_experts and max_dispatch_tokens_per_rank must not be 0");
	ARGUMENT(fast || !rows || rows >= k->max_dispatch_tokens_per_rank,
		 "max_recv_tokens_per_rank is %u, below max_dispatch_tokens_per_rank", rows);
	USAGE(fast || rows || k->overflow_policy != NCCL_EP_OVERFLOW_DROP,
	      "NCCL_EP_OVERFLOW_DROP needs max_recv_tokens_per_rank");
	return USAGE(!k->alloc.alloc_fn == !k->alloc.free_fn,
		     "give both alloc_fn and free_fn, or neither");
}

ncclResult_t ncclEpCreateGroup(ncclEpGroup_t *group, ncclComm_t comm,
			       const ncclEpGroupConfig_t *config)
{
	ncclEpGroupConfig_t k = {0};
	ncclEpGroup_t g;

	ENTER;
	READ(k, config, 96);
	const uint32_t sms = sms_share(&k);
	const struct ferry_opts opts = {
		.timeout_ms = timeout_of(&k),
		.sms = sms,
		.max_tokens = k.max_dispatch_tokens_per_rank,
		.hidden = k.max_token_bytes / 2,
		.experts = k.num_experts,
		.topk = k.num_topk,
		.masks = !!k.enable_mask,
		.traps = !k.enable_mask,
	};

	if (!GIVEN(group) || !GIVEN(config) || !config_check(&k) || !GIVEN(comm))
		return RESULT;
	if (!(g = malloc(sizeof(*g))))
		return ncclSystemError;
	*g = (struct ncclEpGroup){.config = k, .comm = comm};
	ferry_ep_join(g, &opts);
	if (!RESULT &&
	    ARGUMENT(k.num_experts % g->ranks == 0,
		     "num_experts is %u: expected a multiple of %u ranks", k.num_experts, g->ranks))
		*group = g;
	else
		ncclEpGroupDestroy(g);
	return RESULT;
}

ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t group)
{
	ferry_group_destroy(group ? group->core : NULL);
	free(group);
	return ncclSuccess;
}

static bool has_masks(ncclEpGroup_t group)
{
	return GIVEN(group) &&
	       USAGE(group->config.enable_mask, "the group was created without enable_mask");
}

ncclResult_t ncclEpMaskQuery(ncclEpGroup_t group, int *active, cudaStream_t stream)
{
	ENTER;
	if (has_masks(group) && GIVEN(active))
		ferry_ep_note(ferry_mask_query(group->core, NULL, active, stream));
	return RESULT;
}

ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t group, const int *active, cudaStream_t stream)
{
	int32_t masked[FERRY_MAX_RANKS];

	ENTER;
	if (!has_masks(group) || !GIVEN(active) ||
	    ferry_ep_note(ferry_mask_peek(group->core, masked)))
		return RESULT;
	for (uint32_t rank = 0; rank < group->ranks; rank++)
		USAGE(!active[rank] || !(masked[rank] || group->masked[rank]),
		      "rank %u is masked, and only ncclEpMaskClean can readmit it", rank);
	for (uint32_t rank = 0; !RESULT && rank < group->ranks; rank++)
		if (!active[rank])
			group->masked[rank] =
				!ferry_ep_note(ferry_mask_set(group->core, rank, stream));
	return RESULT;
}

ncclResult_t ncclEpMaskClean(ncclEpGroup_t group, cudaStream_t stream)
{
	ENTER;
	if (has_masks(group) && !ferry_ep_note(ferry_mask_clear(group->core, stream)))
		memset(group->masked, 0, sizeof(group->masked));
	return RESULT;
}

ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t group, int *error)
{
	struct ferry_stats stats = {.size = sizeof(stats)};

	ENTER;
	if (has_masks(group) && GIVEN(error) &&
	    !ferry_ep_note(ferry_group_stats(group->core, &stats)))
		*error =
			stats.lapses + stats.lost_calls != group->losses_seen || stats.culprit >= 0;
	return RESULT;
}

ncclResult_t ncclEpErrorClear(ncclEpGroup_t group)
{
	struct ferry_stats stats = {.size = sizeof(stats)};

	ENTER;
	if (has_masks(group) && !ferry_ep_note(ferry_group_stats(group->core, &stats)))
		group->losses_seen = stats.lapses + stats.lost_calls;
	return RESULT;
}
