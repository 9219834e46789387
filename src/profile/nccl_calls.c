/* SPDX-License-Identifier: MIT */
/*
 * A call lasts from the first start to the last end of its channels, by the GPU's clock. NCCL never
 * says whether those will come, or that they are all in. So a call counts as untimed at once, and
 * each later report corrects the totals.
 */
#include "profile/nccl_calls.h"
#include "profile/profile_file.h"
#include "util/arith.h"
#include <stdlib.h>
#include <string.h>

enum {
	RECORDS = 1 << 16, /* calls that the host may be ahead of the GPU */
	SEND_RECV = 0,	   /* the sends and receives of one launch, which run together */
	OTHER = NCCL_OPERATIONS - 1,
};

static const char *const names[NCCL_OPERATIONS] = {
	"SendRecv", "AllGather", "ReduceScatter", "AllReduce", "Broadcast",
	"Reduce",   "AlltoAll",	 "Gather",	  "Scatter",   "Other",
};

struct record {
	uintptr_t number; /* its handle */
	uint64_t bytes, first_ns, last_ns;
	uint32_t operation;
	bool counts, launched;
};

static struct record records[RECORDS];
static struct nccl_totals totals;
static uintptr_t last_number;

/* NULL if a later one has taken its place. */
static struct record *record_find(const void *handle)
{
	struct record *r = &records[(uintptr_t)handle % RECORDS];

	if (!handle || r->number != (uintptr_t)handle)
		return NULL;
	return r;
}

/* `sign` is 1, or -1 to take it out again. */
static void record_count(const struct record *r, uint64_t sign)
{
	struct ferry_calls *total = &totals.untimed[r->operation][size_range(r->bytes)];

	if (!r->counts)
		return;
	if (r->first_ns <= r->last_ns) {
		total = &totals.timed[r->operation][size_range(r->bytes)];
		total->ns += sign * (r->last_ns - r->first_ns);
	}
	total->calls += sign;
	total->bytes += sign * r->bytes;
}

void *call_new(void)
{
	uintptr_t number = ++last_number;

	records[number % RECORDS] = (struct record){.number = number, .first_ns = UINT64_MAX};
	return (void *)number; /* NOLINT(performance-no-int-to-ptr) */
}

void *call_launch(void *made)
{
	struct record *r = record_find(made);

	if (!r || r->launched)
		return call_new();
	r->launched = true;
	return made;
}

/* A type's name has its bits: ncclBfloat16, ncclFloat8e4m3. NCCL calls ncclUint8 Unknown. */
static uint64_t bytes_of(const char *datatype, size_t count)
{
	uint64_t bits = 0;

	if (datatype)
		bits = strtoull(datatype + strcspn(datatype, "0123456789"), NULL, 10);
	return count * MAX(bits / 8, 1);
}

static uint32_t operation_named(const char *name)
{
	for (uint32_t i = 0; name && i < OTHER; i++)
		if (!strcmp(name, names[i]))
			return i;
	return OTHER;
}

void call_set_collective(void *handle, const char *name, const char *datatype, size_t count)
{
	struct record *r = record_find(handle);

	if (!r)
		return;
	record_count(r, -1);
	r->counts = true;
	r->operation = operation_named(name);
	r->bytes = bytes_of(datatype, count);
	record_count(r, 1);
}

void call_add_point(void *handle, const char *name, const char *datatype, size_t count)
{
	struct record *r = record_find(handle);

	if (!r)
		return;
	record_count(r, -1);
	r->counts = true;
	r->operation = SEND_RECV;
	if (name && !strcmp(name, "Send"))
		r->bytes += bytes_of(datatype, count);
	record_count(r, 1);
}

static void call_widen(void *handle, uint64_t first_ns, uint64_t last_ns)
{
	struct record *r = record_find(handle);

	if (!r)
		return;
	record_count(r, -1);
	r->first_ns = MIN(r->first_ns, first_ns);
	r->last_ns = MAX(r->last_ns, last_ns);
	record_count(r, 1);
}

void call_add_start(void *handle, uint64_t ns)
{
	call_widen(handle, ns, 0);
}

void call_add_end(void *handle, uint64_t ns)
{
	call_widen(handle, UINT64_MAX, ns);
}

void totals_copy(struct nccl_totals *copy)
{
	*copy = totals;
}

void totals_add(const struct nccl_totals *copy, struct json_object *root)
{
	json_add(root, "operations", calls_json(names, NCCL_OPERATIONS, copy->timed));
	json_add(root, "untimed", calls_json(names, NCCL_OPERATIONS, copy->untimed));
}
