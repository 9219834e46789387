/* SPDX-License-Identifier: MIT */
/*
 * A profiler plugin for NCCL, which adds a process's collectives to the FERRY_PROFILE folder. A
 * call lasts from the first start to the last end of its channels, by the GPU's clock. NCCL never
 * says that those are all in, so each report corrects the totals.
 */
#include "core/clock.h"
#include "core/error.h"
#include "layout.h"
#include "profile/nccl_events.h"
#include "profile/sheet.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	RECORDS = 1 << 16, /* calls that the host may be ahead of the GPU */
};

/* The first is the sends and receives of one group, which run together, and the last the rest. */
static const char *const names[] = {"SendRecv",	 "AllGather", "ReduceScatter", "AllReduce",
				    "Broadcast", "Reduce",    "Other"};

#define OPERATIONS (sizeof(names) / sizeof(*names))

struct record {
	uintptr_t number; /* its handle */
	size_t operation; /* OPERATIONS while a group has nothing of its own */
	uint64_t bytes, first_ns, last_ns;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static struct record records[RECORDS];
static struct ferry_calls totals[OPERATIONS][FERRY_SIZE_RANGES];
static uintptr_t last_number;
static int most_ranks, own_rank; /* in the largest communicator */

/* `sign` is 1, or -1 to take it out again. */
static void record_count(const struct record *r, uint64_t sign)
{
	struct ferry_calls *total;

	if (r->operation == OPERATIONS)
		return;
	total = &totals[r->operation][size_range(r->bytes)];
	total->calls += sign;
	total->bytes += sign * r->bytes;
	total->ns += sign * (r->last_ns > r->first_ns ? r->last_ns - r->first_ns : 0);
}

/* Adds the bytes and times of `more` to a record, unless a later one has taken its place. */
static void record_extend(void *handle, struct record more)
{
	struct record *r = &records[(uintptr_t)handle % RECORDS];

	pthread_mutex_lock(&lock);
	if (handle && r->number == (uintptr_t)handle) {
		record_count(r, -1);
		r->operation = MIN(r->operation, more.operation);
		r->bytes += more.bytes;
		r->first_ns = MIN(r->first_ns, more.first_ns);
		r->last_ns = MAX(r->last_ns, more.last_ns);
		record_count(r, 1);
	}
	pthread_mutex_unlock(&lock);
}

static void *record_new(void)
{
	uintptr_t number;

	pthread_mutex_lock(&lock);
	number = ++last_number;
	records[number % RECORDS] = (struct record){number, OPERATIONS, .first_ns = UINT64_MAX};
	pthread_mutex_unlock(&lock);
	return (void *)number; /* NOLINT(performance-no-int-to-ptr) */
}

/* A type's name has its bits: ncclBfloat16, ncclFloat8e4m3. NCCL calls some single bytes Unknown.
 */
static uint64_t bytes_of(const char *datatype, size_t count)
{
	uint64_t bits = strtoull(datatype + strcspn(datatype, "0123456789"), NULL, 10);

	return count * MAX(bits / 8, 1);
}

static int event_start(void *context, void **handle, const struct nccl_event *e)
{
	struct record more = {0, OPERATIONS, .first_ns = UINT64_MAX};

	(void)context;
	*handle = e->type == EVENT_GROUP || e->type == EVENT_COLLECTIVE ? record_new() : e->parent;
	if (e->type == EVENT_COLLECTIVE) {
		for (more.operation = 1; more.operation + 1 < OPERATIONS; more.operation++)
			if (!strcmp(e->collective.name, names[more.operation]))
				break;
		more.bytes = bytes_of(e->collective.datatype, e->collective.count);
	} else if (e->type == EVENT_POINT) {
		more.operation = 0;
		more.bytes = strcmp(e->point.name, "Send")
				     ? 0
				     : bytes_of(e->point.datatype, e->point.count);
	} else if (e->type == EVENT_CHANNEL) {
		more.first_ns = e->channel.ns;
	}
	record_extend(*handle, more);
	return 0;
}

static int state_record(void *handle, int state, const uint64_t *ns)
{
	if (state == STATE_CHANNEL_END)
		record_extend(handle, (struct record){0, OPERATIONS, 0, UINT64_MAX, *ns});
	return 0;
}

static int nothing(void *unused)
{
	(void)unused;
	return 0;
}

static void totals_write(struct sheet *s, FILE *to)
{
	struct ferry_calls copy[OPERATIONS][FERRY_SIZE_RANGES];
	int rank, ranks;

	(void)s;
	pthread_mutex_lock(&lock);
	memcpy(copy, totals, sizeof(copy));
	rank = own_rank;
	ranks = most_ranks;
	pthread_mutex_unlock(&lock);
	fprintf(to, ",\n\"rank\": %d, \"ranks\": %d", rank, ranks);
	sheet_operations(to, names, OPERATIONS, copy);
}

static struct log own_log = {.level = LOG_WARN, .fd = STDERR_FILENO};
static struct sheet sheet = {.log = &own_log, .source = "nccl", .write = totals_write};

/* One file serves all communicators, until the process ends: the plugin is never unloaded. */
static void sheet_start(void)
{
	const char *folder = getenv("FERRY_PROFILE");
	char name[96];

	own_log.rank = (uint32_t)own_rank;
	gethostname(own_log.host, sizeof(own_log.host) - 1);
	snprintf(name, sizeof(name), "%d-%d-%" PRIx64, own_rank, getpid(), clock_ns());
	if (!folder || !*folder)
		log_warn(&own_log,
			 "NCCL's collectives are not profiled, since FERRY_PROFILE is unset");
	else if (sheet_open(&sheet, folder, name))
		log_warn(&own_log, "NCCL's collectives are not profiled: %s", ferry_last_error());
}

static int communicator_add(void **context, int *events, const char *name, uint64_t hash, int nodes,
			    int ranks, int rank, void *logger)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	(void)name, (void)hash, (void)nodes, (void)logger;
	pthread_mutex_lock(&lock);
	own_rank = ranks > most_ranks ? rank : own_rank;
	most_ranks = MAX(most_ranks, ranks);
	pthread_mutex_unlock(&lock);
	pthread_once(&once, sheet_start);
	*context = &sheet;
	*events = sheet.open ? EVENT_GROUP | EVENT_COLLECTIVE | EVENT_POINT | EVENT_CHANNEL : 0;
	return 0;
}

__attribute__((visibility("default"))) const struct nccl_profiler ncclProfiler_v4 = {
	"ferry", communicator_add, event_start, nothing, state_record, nothing,
};
