/* SPDX-License-Identifier: MIT */
#include "profile/profile.h"
#include "profile/profile_file.h"
#include "util/clock.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static_assert(FERRY_MAX_NICS == MAX_RAILS, "a profile has room for every rail");

struct profile {
	struct profile_file file;
	struct profile_opts o;
	pthread_mutex_t lock; /* guards the copy */
	struct counters *copy;
};

enum ferry_operation operation_of(const struct kernel_args *args)
{
	/* Also the first launch of a dispatch whose host waits for the counts. */
	if (args->call.new_route && !args->call.moves)
		return FERRY_OP_ROUTE;
	if (kind_of(args) == CALL_BARRIER)
		return FERRY_OP_BARRIER;
	if (kind_of(args) == CALL_COMBINE || kind_of(args) == CALL_WEIGHTS)
		return FERRY_OP_COMBINE;
	return FERRY_OP_DISPATCH;
}

struct ferry_calls *profile_entry(const struct kernel_args *args)
{
	uint64_t bytes = (uint64_t)args->route.tokens * token_bytes(&args->row);

	return &comm_of(args)->counters->operations[operation_of(args)][size_range(bytes)];
}

static bool is_plausible(uint64_t ns)
{
	return ns <= COUNTERS_EPOCH / 2;
}

/* A launch that is under way has given its entry only its start, or only its end. */
static void entry_mend(struct ferry_calls *entry, uint64_t began)
{
	bool has_start_alone = (int64_t)entry->ns < 0;

	if (has_start_alone)
		entry->ns += began;
	else if (!is_plausible(entry->ns))
		entry->ns -= began;
	if (!is_plausible(entry->ns))
		entry->ns = 0;
	entry->wait_ns = MIN(entry->wait_ns, entry->ns);
}

/* With the lock held. */
static int profile_fetch(struct profile *p)
{
	int err = p->o.device->ops->counters_fetch(p->o.device);

	for (int operation = 0; operation < FERRY_OPERATIONS; operation++)
		for (int range = 0; range < FERRY_SIZE_RANGES; range++)
			entry_mend(&p->copy->operations[operation][range], p->copy->began);
	return err;
}

static void numbers_add(struct json_object *root, const char *key, const uint64_t *numbers,
			uint32_t n)
{
	struct json_object *list = json_add(root, key, json_object_new_array());

	for (uint32_t i = 0; i < n; i++)
		json_add(list, NULL, json_object_new_uint64(numbers[i]));
}

/* Only the span of experts that have had rows. */
static void experts_add(struct json_object *root, const uint64_t *rows)
{
	uint32_t first = 0, end = FERRY_MAX_EXPERTS;

	while (end && !rows[end - 1])
		end--;
	while (first < end && !rows[first])
		first++;
	json_add(root, "first_expert", json_object_new_uint64(first));
	numbers_add(root, "expert_rows", rows + first, end - first);
}

static void nics_add(struct json_object *root, const struct profile_opts *o)
{
	struct json_object *list = json_add(root, "nics", json_object_new_array());

	for (uint32_t i = 0; i < o->rails; i++) {
		struct json_object *nic = json_add(list, NULL, json_object_new_object());
		const struct ferry_nic counts = endpoint_count(o->endpoints[i]);

		json_add(nic, "name", json_text(o->host->nics[i]));
		json_add(nic, "writes", json_object_new_uint64(counts.writes));
		json_add(nic, "bytes", json_object_new_uint64(counts.bytes));
		json_add(nic, "retries", json_object_new_uint64(counts.retries));
		json_add(nic, "busy_ns", json_object_new_uint64(counts.busy_ns));
	}
}

/* If the device does not answer, the last copy will do. */
static void profile_fill(struct profile_file *file, struct json_object *root)
{
	static const char *const names[FERRY_OPERATIONS] = {"barrier", "route", "dispatch",
							    "combine"};
	struct profile *p = (struct profile *)file;
	char group[17];

	snprintf(group, sizeof(group), "%016" PRIx64, p->o.group_id);
	json_add(root, "group", json_text(group));
	json_add(root, "rank", json_object_new_uint64(p->o.rank));
	json_add(root, "ranks", json_object_new_uint64(p->o.ranks));
	if (p->o.host->job_rank >= 0)
		json_add(root, "job_rank", json_object_new_int(p->o.host->job_rank));
	pthread_mutex_lock(&p->lock);
	profile_fetch(p);
	json_add(root, "operations", calls_json(names, FERRY_OPERATIONS, p->copy->operations));
	numbers_add(root, "peer_rows", p->copy->peer_rows, p->o.ranks);
	numbers_add(root, "peer_bytes", p->copy->peer_bytes, p->o.ranks);
	experts_add(root, p->copy->expert_rows);
	pthread_mutex_unlock(&p->lock);
	nics_add(root, &p->o);
}

int profile_open(const struct profile_opts *opts, struct counters **counters, struct profile **out)
{
	struct profile *p = calloc(1, sizeof(*p));
	char name[32];
	int err;

	if (!p)
		return error_memory();
	*out = p;
	p->o = *opts;
	p->file = (struct profile_file){.log = opts->log, .source = "ferry", .fill = profile_fill};
	p->file.began_ns = clock_ns();
	pthread_mutex_init(&p->lock, NULL);
	err = opts->device->ops->counters_create(opts->device, counters, &p->copy);
	if (err || !*opts->folder)
		return err;
	snprintf(name, sizeof(name), "%016" PRIx64 "-%u", opts->group_id, opts->rank);
	return profile_file_open(&p->file, opts->folder, name);
}

void profile_close(struct profile *p)
{
	if (!p)
		return;
	profile_file_close(&p->file);
	pthread_mutex_destroy(&p->lock);
	free(p);
}

static void array_give(void *to, const void *from, size_t bytes)
{
	if (to)
		memcpy(to, from, bytes);
}

int profile_read(struct profile *p, struct ferry_profile *out)
{
	int err;

	pthread_mutex_lock(&p->lock);
	err = profile_fetch(p);
	array_give(out->operations, p->copy->operations, sizeof(p->copy->operations));
	array_give(out->peer_rows, p->copy->peer_rows, p->o.ranks * sizeof(uint64_t));
	array_give(out->peer_bytes, p->copy->peer_bytes, p->o.ranks * sizeof(uint64_t));
	array_give(out->expert_rows, p->copy->expert_rows, sizeof(p->copy->expert_rows));
	pthread_mutex_unlock(&p->lock);
	out->nics = p->o.rails;
	out->elapsed_ns = clock_ns() - p->file.began_ns;
	memset(out->nic, 0, sizeof(out->nic));
	for (uint32_t i = 0; i < p->o.rails; i++)
		out->nic[i] = endpoint_count(p->o.endpoints[i]);
	return err;
}
