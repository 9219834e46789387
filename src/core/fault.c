/* SPDX-License-Identifier: MIT */
/* A group's first failure, in words: that of its steps or its proxy, or the caller's abort. */
#include "core/error.h"
#include "core/group.h"
#include "proxy/proxy.h"
#include <inttypes.h>

static const char *const shape_names[SHAPE_FIELDS] = {
	[SHAPE_MAX_TOKENS] = "max_tokens",
	[SHAPE_EXPERTS] = "experts",
	[SHAPE_TOPK] = "topk",
	[SHAPE_FORMAT] = "format",
	[SHAPE_HIDDEN] = "hidden",
	[SHAPE_SCALE_COUNT] = "scale_count",
	[SHAPE_SCALE_BYTES] = "scale_bytes",
	[SHAPE_GRADS] = "FERRY_GRADS (2 with FERRY_SUM_GRADS)",
	[SHAPE_SUMS] = "the sum of FERRY_NO_NODE_SUM and FERRY_SUM_AT_HOME, with FERRY_WEIGHTED,",
	[SHAPE_WEIGHTS] = "FERRY_NEW_WEIGHTS",
};

const char *const call_kind_names[] = {
	[CALL_BARRIER] = "a barrier",
	[CALL_ROUTE] = "a route",
	[CALL_DISPATCH] = "a dispatch on a kept route",
	[CALL_ROUTE_AND_DISPATCH] = "a dispatch with FERRY_NEW_ROUTE",
	[CALL_WEIGHTS] = "a combine with FERRY_NEW_WEIGHTS",
	[CALL_COMBINE] = "a combine",
};

static const char *const awaited[] = {
	[FAULT_WAIT_HEADER] = "make this call",	   [FAULT_WAIT_ROWS] = "send its tokens",
	[FAULT_WAIT_SUMS] = "send its sums",	   [FAULT_WAIT_ROOM] = "take what it was sent",
	[FAULT_WAIT_SELF] = "finish its own work",
};

int fault_bad_id(uint32_t token, int64_t id, uint32_t experts)
{
	return error_set(EINVAL, "token %u has expert id %" PRId64 ": ids go from -1 to %u", token,
			 id, experts - 1);
}

int fault_bad_route(enum fault_code code)
{
	if (code == FAULT_ROUTE)
		return error_set(EINVAL, "send_part holds no route that was made on this rank with "
					 "these tokens, experts, topk, layout, align and stride");
	return error_set(EINVAL, "recv_part was not filled by a dispatch with this many rows");
}

static int shape_describe(const struct fault *f, uint32_t rank)
{
	if (f->field == SHAPE_ROUTE)
		return error_set(EINVAL, "rank %u and rank %u passed routes from different calls",
				 f->who, rank);
	if (f->field == SHAPE_KIND)
		return error_set(EINVAL, "rank %u called %s, but rank %u called %s", f->who,
				 f->got <= CALL_COMBINE ? call_kind_names[f->got]
							: "something unknown",
				 rank, call_kind_names[f->want]);
	return error_set(EINVAL, "%s is %" PRId64 " on rank %u, but %" PRId64 " on rank %u",
			 shape_names[f->field], f->got, f->who, f->want, rank);
}

int fault_check(const struct ferry_group *g)
{
	const struct fault *f = &((struct mail *)group_far(g))->fault;
	/* Pairs with the release in fail(): the other fields are complete. */
	uint64_t code = __atomic_load_n(&f->code, __ATOMIC_ACQUIRE);
	int err = g->proxy ? proxy_error(g->proxy) : 0;
	uint32_t rank = g->view.rank;

	/* Relaxed: whatever an abort has caused was read above, with an acquire. */
	if (__atomic_load_n(&g->aborted, __ATOMIC_RELAXED))
		return error_set(ECANCELED, "rank %u aborted the group", rank);
	if (err || !code)
		return err;
	switch (code) {
	case FAULT_WAIT_HEADER ... FAULT_WAIT_SELF:
		return error_set(ETIMEDOUT,
				 "rank %u waited %u ms (FERRY_TIMEOUT_MS) for rank %u to %s", rank,
				 g->opts.timeout_ms, code == FAULT_WAIT_SELF ? rank : f->who,
				 awaited[code]);
	case FAULT_ID:
		return fault_bad_id(f->who, f->got, (uint32_t)f->want);
	case FAULT_SHAPE:
		return shape_describe(f, rank);
	case FAULT_ROWS:
	case FAULT_STRIDE:
		return error_set(EOVERFLOW, "rank %u needs %" PRId64 " rows%s is %" PRId64, rank,
				 f->got,
				 code == FAULT_ROWS ? ", but the route's `rows`"
						    : " in one section, but the route's `stride`",
				 f->want);
	case FAULT_ROUTE:
	case FAULT_UNFILLED:
		return fault_bad_route((enum fault_code)code);
	default:
		return error_set(EPROTO, "rank %u sent rank %u a count out of range", f->who, rank);
	}
}

int ferry_group_error(struct ferry_group *g)
{
	return g ? fault_check(g) : error_set(EINVAL, "the group is NULL");
}

int ferry_group_abort(struct ferry_group *g)
{
	if (!g)
		return error_set(EINVAL, "the group is NULL");
	if (!fault_check(g))
		__atomic_store_n(&g->aborted, true, __ATOMIC_RELAXED);
	/* Pairs with wait_long(), whose failure then shows `aborted` to fault_check(). */
	__atomic_store_n(&((struct mail *)group_far(g))->abort, 1, __ATOMIC_RELEASE);
	return 0;
}
