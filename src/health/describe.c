/* SPDX-License-Identifier: MIT */
/* A failure in words. They name the rank at fault, and no rank that only suffered from it. */
#include "api/group.h"
#include "fabric/library.h"
#include "proxy/proxy.h"
#include "util/error.h"
#include "util/names.h"
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const char *const shape_names[SHAPE_ROW_BYTES + 1] = {
	[SHAPE_MAX_TOKENS] = "max_tokens",
	[SHAPE_EXPERTS] = "experts",
	[SHAPE_TOPK] = "topk",
	[SHAPE_FORMAT] = "format",
	[SHAPE_DTYPE] = "the rows' dtype",
	[SHAPE_HIDDEN] = "hidden",
	[SHAPE_ROW_BYTES] = "hidden, in bytes,",
	[SHAPE_SCALE_DTYPE] = "the scales' dtype",
	[SHAPE_SCALE_COUNT] = "scale_count",
	[SHAPE_SCALE_BYTES] = "scale_bytes",
};

const char *const call_kind_names[] = {
	[CALL_BARRIER] = "a barrier",
	[CALL_ROUTE] = "a route",
	[CALL_DISPATCH] = "a dispatch on a kept route",
	[CALL_ROUTE_AND_DISPATCH] = "a dispatch with FERRY_NEW_ROUTE",
	[CALL_WEIGHTS] = "a combine with FERRY_NEW_WEIGHTS",
	[CALL_COMBINE] = "a combine",
};

const char *const wait_names[] = {
	[FAULT_WAIT_HEADER] = "make this call",	   [FAULT_WAIT_ROWS] = "send its tokens",
	[FAULT_WAIT_SUMS] = "send its sums",	   [FAULT_WAIT_ROOM] = "take what it was sent",
	[FAULT_WAIT_SELF] = "finish its own work",
};

static const char *const cause_names[CAUSES] = {
	[CAUSE_UNKNOWN] = "is late or gone",
	[CAUSE_LATE] = "is running, but late",
	[CAUSE_SILENT] = "does not answer",
	[CAUSE_DEAF] = "hears nothing on its NIC",
	[CAUSE_ENDED] = "has died, or has destroyed its group",
	[CAUSE_CYCLE] = "waits too, as when ranks make different calls or a write is lost",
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
	if (code == FAULT_SHORT)
		return error_set(EINVAL, "x ends before the last row that its route has filled");
	return error_set(EINVAL, "recv_part was not filled by a dispatch with this many rows");
}

uint32_t fault_culprit(const struct fault *f)
{
	bool wait = f->code >= FAULT_WAIT_HEADER && f->code <= FAULT_WAIT_SELF;

	return wait || f->code == FAULT_SHAPE || f->code == FAULT_GARBLED || f->code == FAULT_WRITE
		       ? f->who
		       : f->by;
}

static int flags_describe(const struct fault *f)
{
#define NAMED(flag)                                                                                \
	{                                                                                          \
		flag, #flag                                                                        \
	}
	static const struct {
		uint32_t flag;
		const char *name;
	} flags[] = {
		NAMED(FERRY_WEIGHTED),	  NAMED(FERRY_GRADS),	    NAMED(FERRY_NEW_WEIGHTS),
		NAMED(FERRY_SUM_GRADS),	  NAMED(FERRY_NO_NODE_SUM), NAMED(FERRY_SUM_AT_HOME),
		NAMED(FERRY_ROW_WEIGHTS),
	};

	for (size_t i = 0; i < sizeof(flags) / sizeof(*flags); i++) {
		bool ours = f->want & flags[i].flag, theirs = f->got & flags[i].flag;

		if (ours != theirs)
			return error_set(EINVAL, "a combine has %s on rank %u, but not on rank %u",
					 flags[i].name, ours ? f->by : f->who,
					 ours ? f->who : f->by);
	}
	return error_set(
		EINVAL,
		"rank %u and rank %u have routes of different layouts, which a combine with "
		"FERRY_SUM_AT_HOME cannot mix",
		f->who, f->by);
}

/* Another rank wrote it, so it may be any bytes. */
static const char *dtype_text(uint32_t dtype, char text[5])
{
	memcpy(text, &dtype, 4);
	text[4] = 0;
	for (char *at = text; *at; at++)
		if (!isgraph((unsigned char)*at))
			*at = '?';
	return *text ? text : "unnamed";
}

static int shape_describe(const struct fault *f)
{
	char theirs[5], ours[5];

	if (f->field == SHAPE_FLAGS)
		return flags_describe(f);
	if (f->field == SHAPE_DTYPE || f->field == SHAPE_SCALE_DTYPE)
		return error_set(EINVAL, "%s is %s on rank %u, but %s on rank %u",
				 shape_names[f->field], dtype_text((uint32_t)f->got, theirs),
				 f->who, dtype_text(f->want, ours), f->by);
	if (f->field == SHAPE_ROUTE)
		return error_set(EINVAL,
				 "rank %u and rank %u passed routes from different calls or groups",
				 f->who, f->by);
	if (f->field == SHAPE_KIND)
		return error_set(EINVAL, "rank %u called %s, but rank %u called %s", f->who,
				 (uint64_t)f->got <= CALL_COMBINE ? call_kind_names[f->got]
								  : "something unknown",
				 f->by, call_kind_names[f->want]);
	return error_set(EINVAL, "%s is %" PRId64 " on rank %u, but %u on rank %u",
			 shape_names[f->field], f->got, f->who, f->want, f->by);
}

/* Only the witness has the provider's own words. */
static int provider_describe(const struct ferry_group *g, const struct fault *f)
{
	const char *words = f->by == g->view.rank ? proxy_trouble(g->proxy, f->rail) : "";
	const char *cause = library.fi_strerror((int)f->got);

	if (f->code == FAULT_NIC)
		return error_set((int)f->got, "failed in its provider: %s", *words ? words : cause);
	if (f->who != f->by)
		return error_set(EIO, "does not answer, and a write to it failed: %s", cause);
	if (*words)
		return error_set(EIO, "reports that %s", words);
	return error_set(EIO, "reports that a write failed: %s", cause);
}

/* What the rank at fault did, without a subject. */
static int deed_describe(const struct ferry_group *g, const struct fault *f)
{
	int err;

	switch (f->code) {
	case FAULT_WAIT_HEADER ... FAULT_WAIT_SELF:
		if (f->cause == CAUSE_ENDED)
			return error_set(ETIMEDOUT, "%s: it did not %s", cause_names[f->cause],
					 wait_names[f->code]);
		return error_set(ETIMEDOUT,
				 "%s: %s did not %s in %" PRId64 " ms (FERRY_TIMEOUT_MS)",
				 cause_names[f->cause], f->cause == CAUSE_DEAF ? "a peer" : "it",
				 wait_names[f->code], f->got ? f->got : g->opts.timeout_ms);
	case FAULT_ID:
	case FAULT_ROUTE:
	case FAULT_UNFILLED:
	case FAULT_SHORT:
		err = f->code == FAULT_ID ? fault_bad_id(f->who, f->got, f->want)
					  : fault_bad_route(f->code);
		return error_set(-err, "made a bad call: %s", ferry_last_error());
	case FAULT_LATE_ID:
		return error_set(EINVAL,
				 "made a bad call: its combine names expert %" PRId64
				 " for token %u, more often than its dispatch did",
				 f->got, f->who);
	case FAULT_ROWS:
	case FAULT_STRIDE:
		return error_set(EOVERFLOW, "needs %" PRId64 " rows%s is %u", f->got,
				 f->code == FAULT_ROWS
					 ? ", but the route's `rows`"
					 : " in one section, but the route's `stride`",
				 f->want);
	case FAULT_CANCELED:
		return error_set(ECANCELED, "aborted the group");
	case FAULT_WRITE:
	case FAULT_NIC:
		return provider_describe(g, f);
	default:
		return error_set(EPROTO, "sent a count out of range");
	}
}

int fault_describe(const struct ferry_group *g, const struct fault *f)
{
	char culprit[HOME_BYTES], witness[HOME_BYTES];
	int err;

	home_text(g, fault_culprit(f), f->rail, culprit);
	home_text(g, f->by, f->rail, witness);
	if (f->code == FAULT_SHAPE) {
		err = shape_describe(f);
		error_text("%s: those are %s and %s", ferry_last_error(), culprit, witness);
		return err;
	}
	err = deed_describe(g, f);
	error_text("%s %s", culprit, ferry_last_error());
	if (fault_culprit(f) != f->by)
		error_text("%s; seen from %s", ferry_last_error(), witness);
	return err;
}
