/* SPDX-License-Identifier: MIT */
#include "health/describe.h"
#include "util/error.h"
#include "util/names.h"
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const char *const shape_names[SHAPE_ROW_BYTES + 1] = {
	[SHAPE_MAX_TOKENS] = "max_tokens",
	[SHAPE_EXPERTS] = "experts",
	[SHAPE_TOPK] = "topk",
	[SHAPE_DTYPE] = "the rows' dtype",
	[SHAPE_HIDDEN] = "hidden",
	[SHAPE_ROW_BYTES] = "hidden, in bytes,",
	[SHAPE_SCALE_DTYPE] = "the scales' dtype",
	[SHAPE_SCALE_COUNT] = "scale_count",
	[SHAPE_SCALE_BYTES] = "scale_bytes",
};

const char *const call_kind_names[COLLECTIVE_KINDS] = {
	[CALL_BARRIER] = "a barrier",
	[CALL_ROUTE] = "a route",
	[CALL_DISPATCH] = "a dispatch on a kept route",
	[CALL_ROUTE_AND_DISPATCH] = "a dispatch with FERRY_NEW_ROUTE",
	[CALL_WEIGHTS] = "a combine with FERRY_NEW_WEIGHTS",
	[CALL_COMBINE] = "a combine",
};

const char *const wait_names[FAULT_CODES] = {
	[FAULT_WAIT_HEADER] = "make this call",
	[FAULT_WAIT_ROWS] = "send its tokens",
	[FAULT_WAIT_SUMS] = "send its sums",
	[FAULT_WAIT_CREDIT] = "take what it was sent",
	[FAULT_WAIT_SELF] = "finish its own work",
	[FAULT_WAIT_SIGNAL] = "raise its signal",
	[FAULT_WAIT_ARRAY] = "allocate or free its array",
};

static const char *const cause_names[CAUSES] = {
	[CAUSE_UNKNOWN] = "is late or gone",
	[CAUSE_LATE] = "is running, but late",
	[CAUSE_SILENT] = "does not answer",
	[CAUSE_DEAF] = "hears nothing on its NIC",
	[CAUSE_PARTED] = "has parted from another rank",
	[CAUSE_ENDED] = "has died, or has destroyed its group",
	[CAUSE_CYCLE] = "waits too, as when ranks make different calls or a write is lost",
};

const char *rank_text(const struct health_opts *o, uint32_t rank, uint32_t rail,
		      char text[RANK_TEXT_BYTES])
{
	const struct host_info *h = &o->hosts[rank];

	*text = 0;
	text_add(text, RANK_TEXT_BYTES, "rank %u (host %.64s, ", rank, h->host);
	if (h->job_rank >= 0)
		text_add(text, RANK_TEXT_BYTES, "job rank %d, ", h->job_rank);
	text_add(text, RANK_TEXT_BYTES, "process %d, ", h->pid);
	if (h->device >= FERRY_DEVICE_GPU(0))
		text_add(text, RANK_TEXT_BYTES, "GPU %d at %.15s, ",
			 h->device - FERRY_DEVICE_GPU(0), h->bus_id);
	else
		text_add(text, RANK_TEXT_BYTES, "no GPU, ");
	if (o->rails)
		text_add(text, RANK_TEXT_BYTES, "NIC %.63s)", h->nics[rail]);
	else
		text_add(text, RANK_TEXT_BYTES, "no NIC)");
	return text;
}

bool fault_is_valid(const struct health_opts *o, const struct fault *f)
{
	const union fault_detail *detail = &f->detail;

	if (f->code == FAULT_NONE || f->code == FAULT_ABORTED || f->code >= FAULT_CODES ||
	    f->cause >= CAUSES)
		return false;
	if (f->witness >= o->map->ranks || f->culprit >= o->map->ranks ||
	    f->rail >= MAX(o->rails, 1))
		return false;
	if (f->code == FAULT_SHAPE)
		return detail->shape.field <= SHAPE_ROW_BYTES;
	if (f->code == FAULT_WRITE || f->code == FAULT_NIC)
		return o->proxy && detail->net.error > 0 && detail->net.error <= MAX_ERRNO;
	return true;
}

int bad_id_describe(uint32_t token, int64_t id, uint32_t experts)
{
	return error_set(EINVAL, "token %u has expert id %" PRId64 ": ids go from -1 to %u", token,
			 id, experts - 1);
}

int bad_route_describe(enum fault_code code)
{
	if (code == FAULT_ROUTE)
		return error_set(EINVAL, "send_part holds no route that was made on this rank with "
					 "these tokens, experts, topk, layout, align and stride");
	if (code == FAULT_SHORT)
		return error_set(EINVAL, "x ends before the last row that its route has filled");
	return error_set(EINVAL, "recv_part was not filled by a dispatch with this many rows");
}

int bad_put_describe(enum fault_code code, uint64_t value, uint64_t bytes, uint32_t ranks)
{
	if (code == FAULT_RANK)
		return error_set(EINVAL, "rank is %" PRIu64 ", but the group has %u", value, ranks);
	if (code == FAULT_SIGNAL && !bytes)
		return error_set(EINVAL,
				 "the group has no signals: create it with some to put or wait");
	if (code == FAULT_SIGNAL)
		return error_set(EINVAL, "signal is %" PRIu64 ", but the group has %" PRIu64, value,
				 bytes);
	return error_set(ERANGE,
			 "a put's %s of %" PRIu64 " bytes at offset %" PRIu64
			 " is not within one registered array",
			 code == FAULT_SOURCE ? "source" : "target", bytes, value);
}

int exclusion_describe(const struct health_opts *o, bool is_asked, uint32_t excluders)
{
	char rank[RANK_TEXT_BYTES];

	if (is_asked)
		error_text("has masked itself");
	else if (excluders)
		error_text("has been masked by %u of its peers", excluders);
	else
		error_text("%s", cause_names[CAUSE_DEAF]);
	return error_set(ENOTCONN,
			 "%s %s, and has no results until a clear of the masks readmits it",
			 rank_text(o, o->map->rank, 0, rank), ferry_last_error());
}

/* ---- Two ranks that disagree ---- */

static int flags_describe(const struct fault *f)
{
	static const struct {
		uint32_t flag;
		const char *name;
	} flags[] = {
		{FERRY_WEIGHTED, "FERRY_WEIGHTED"},	  {FERRY_GRADS, "FERRY_GRADS"},
		{FERRY_NEW_WEIGHTS, "FERRY_NEW_WEIGHTS"}, {FERRY_SUM_GRADS, "FERRY_SUM_GRADS"},
		{FERRY_NO_NODE_SUM, "FERRY_NO_NODE_SUM"}, {FERRY_SUM_AT_HOME, "FERRY_SUM_AT_HOME"},
		{FERRY_ROW_WEIGHTS, "FERRY_ROW_WEIGHTS"}, {FERRY_FP8_SUMS, "FERRY_FP8_SUMS"},
	};
	const uint32_t differences = f->detail.shape.culprits ^ f->detail.shape.witnesses;

	for (size_t i = 0; i < ARRAY_LENGTH(flags); i++) {
		uint32_t with = f->culprit, without = f->witness;

		if (f->detail.shape.witnesses & flags[i].flag) {
			with = f->witness;
			without = f->culprit;
		}
		if (differences & flags[i].flag)
			return error_set(EINVAL, "a combine has %s on rank %u, but not on rank %u",
					 flags[i].name, with, without);
	}
	return error_set(
		EINVAL,
		"rank %u and rank %u have routes of different layouts, which a combine with "
		"FERRY_SUM_AT_HOME cannot mix",
		f->culprit, f->witness);
}

/* Other ranks wrote these two, so they may be anything. */
static const char *dtype_text(uint32_t dtype, char text[5])
{
	memcpy(text, &dtype, 4);
	text[4] = 0;
	for (char *at = text; *at; at++)
		if (!isgraph((unsigned char)*at))
			*at = '?';
	return *text ? text : "unnamed";
}

static const char *kind_text(uint32_t kind)
{
	return kind < COLLECTIVE_KINDS ? call_kind_names[kind] : "something unknown";
}

static const char *format_text(uint32_t format)
{
	return ferry_format_info(format) ? ferry_format_info(format)->name : "unknown";
}

static int shape_describe(const struct fault *f)
{
	const uint32_t field = f->detail.shape.field;
	const uint32_t culprits = f->detail.shape.culprits, witnesses = f->detail.shape.witnesses;
	char texts[2][5];

	switch (field) {
	case SHAPE_FLAGS:
		return flags_describe(f);
	case SHAPE_FORMAT:
		return error_set(EINVAL, "format is %s on rank %u, but %s on rank %u",
				 format_text(culprits), f->culprit, format_text(witnesses),
				 f->witness);
	case SHAPE_DTYPE:
	case SHAPE_SCALE_DTYPE:
		return error_set(EINVAL, "%s is %s on rank %u, but %s on rank %u",
				 shape_names[field], dtype_text(culprits, texts[0]), f->culprit,
				 dtype_text(witnesses, texts[1]), f->witness);
	case SHAPE_ROUTE:
		return error_set(EINVAL,
				 "rank %u and rank %u passed routes from different calls or groups",
				 f->culprit, f->witness);
	case SHAPE_KIND:
		return error_set(EINVAL, "rank %u called %s, but rank %u called %s", f->culprit,
				 kind_text(culprits), f->witness, kind_text(witnesses));
	default:
		return error_set(EINVAL, "%s is %u on rank %u, but %u on rank %u",
				 shape_names[field], culprits, f->culprit, witnesses, f->witness);
	}
}

/* ---- What one rank did. These texts have no subject. ---- */

static int wait_describe(const struct health_opts *o, const struct fault *f)
{
	if (f->cause == CAUSE_ENDED)
		return error_set(ETIMEDOUT, "%s: it did not %s", cause_names[f->cause],
				 wait_names[f->code]);
	return error_set(ETIMEDOUT, "%s: %s did not %s in %u ms (FERRY_TIMEOUT_MS)",
			 cause_names[f->cause], f->cause == CAUSE_DEAF ? "a peer" : "it",
			 wait_names[f->code], OR_DEFAULT(f->detail.wait.timeout_ms, o->timeout_ms));
}

static int net_describe(const struct health_opts *o, const struct fault *f)
{
	const char *cause = proxy_strerror(f->detail.net.error), *words = "";

	/* Only the witness has the provider's own words. */
	if (f->witness == o->map->rank)
		words = proxy_error_text(o->proxy, f->rail);
	if (f->code == FAULT_NIC)
		return error_set(f->detail.net.error, "failed in its provider: %s",
				 *words ? words : cause);
	if (f->culprit != f->witness)
		return error_set(EIO, "does not answer, and a write to it failed: %s", cause);
	if (*words)
		return error_set(EIO, "reports that %s", words);
	return error_set(EIO, "reports that a write failed: %s", cause);
}

static int bad_call(int err)
{
	return error_set(-err, "made a bad call: %s", ferry_last_error());
}

static int deed_describe(const struct health_opts *o, const struct fault *f)
{
	const union fault_detail *d = &f->detail;

	if (fault_is_wait(f->code))
		return wait_describe(o, f);
	switch (f->code) {
	case FAULT_ID:
		return bad_call(bad_id_describe(d->id.token, d->id.value, d->id.experts));
	case FAULT_ROUTE:
	case FAULT_UNFILLED:
	case FAULT_SHORT:
		return bad_call(bad_route_describe(f->code));
	case FAULT_RANK:
	case FAULT_SIGNAL:
	case FAULT_SOURCE:
	case FAULT_TARGET:
		return bad_call(
			bad_put_describe(f->code, d->put.value, d->put.bytes, o->map->ranks));
	case FAULT_LATE_ID:
		return bad_call(error_set(EINVAL,
					  "its combine names expert %" PRId64
					  " for token %u, more often than its dispatch did",
					  d->id.value, d->id.token));
	case FAULT_ROWS:
		return error_set(EOVERFLOW, "needs %" PRIu64 " rows, but the route's `rows` is %u",
				 d->rows.needed, d->rows.room);
	case FAULT_STRIDE:
		return error_set(EOVERFLOW,
				 "needs %" PRIu64
				 " rows in one section, but the route's `stride` is %u",
				 d->rows.needed, d->rows.room);
	case FAULT_CANCELED:
		return error_set(ECANCELED, "aborted the group");
	case FAULT_WRITE:
	case FAULT_NIC:
		return net_describe(o, f);
	default:
		return error_set(EPROTO, "sent a count out of range");
	}
}

int fault_describe(const struct health_opts *o, const struct fault *f)
{
	char culprit[RANK_TEXT_BYTES], witness[RANK_TEXT_BYTES];
	int err;

	rank_text(o, f->culprit, f->rail, culprit);
	rank_text(o, f->witness, f->rail, witness);
	if (f->code == FAULT_SHAPE) {
		err = shape_describe(f);
		error_text("%s: those are %s and %s", ferry_last_error(), culprit, witness);
		return err;
	}
	err = deed_describe(o, f);
	error_text("%s %s", culprit, ferry_last_error());
	if (f->culprit != f->witness)
		error_text("%s; seen from %s", ferry_last_error(), witness);
	return err;
}
