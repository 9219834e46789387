/* SPDX-License-Identifier: MIT */
#include "profile/profile.h"
#include "api/sized.h"
#include "profile/json.h"
#include "profile/profile_file.h"
#include "util/clock.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static_assert(FERRY_MAX_NICS == MAX_RAILS, "a profile has room for every rail");

struct profile {
	struct profile_file profile_file;
	struct ferry_group *group;
	pthread_mutex_t lock; /* guards the copy */
	struct counters *copy;
};

enum ferry_operation operation_of(const struct kernel_args *k)
{
	static const enum ferry_operation operations[] = {
		[CALL_BARRIER] = FERRY_OP_BARRIER,
		[CALL_DISPATCH] = FERRY_OP_DISPATCH,
		[CALL_ROUTE_AND_DISPATCH] = FERRY_OP_DISPATCH,
		[CALL_WEIGHTS] = FERRY_OP_COMBINE,
		[CALL_COMBINE] = FERRY_OP_COMBINE,
	};

	/* Also the first launch of a dispatch whose host waits for the counts. */
	if (k->fresh && !k->moves)
		return FERRY_OP_ROUTE;
	return operations[k->shape[SHAPE_KIND]];
}

void profile_aim(struct kernel_args *k)
{
	k->token_bytes = k->payload_bytes + k->scale_count * k->scale_bytes;
	k->entry = &k->view.counters->operations[operation_of(k)][size_range(
		(uint64_t)k->route.tokens * k->token_bytes)];
}

/* With the lock held. A launch that is under way has given its entry only its start, or its end. */
static int profile_fetch(struct profile *p)
{
	int err = p->group->device->ops->fetch(p->group->device);

	for (size_t i = 0; i < (size_t)FERRY_OPERATIONS * FERRY_SIZE_RANGES; i++) {
		struct ferry_calls *c =
			&p->copy->operations[i / FERRY_SIZE_RANGES][i % FERRY_SIZE_RANGES];

		if (c->ns > COUNTERS_EPOCH / 2)
			c->ns += (int64_t)c->ns < 0 ? p->copy->began : -p->copy->began;
		c->ns = c->ns > COUNTERS_EPOCH / 2 ? 0 : c->ns;
		c->wait_ns = MIN(c->wait_ns, c->ns);
	}
	return err;
}

static void numbers_write(FILE *to, const char *key, const uint64_t *numbers, uint32_t n)
{
	fprintf(to, ",\n\"%s\": [", key);
	for (uint32_t i = 0; i < n; i++)
		fprintf(to, "%s%" PRIu64, i ? ", " : "", numbers[i]);
	fputs("]", to);
}

static void nics_write(FILE *to, const struct ferry_group *g)
{
	fputs(",\n\"nics\": [", to);
	for (uint32_t i = 0; i < g->wire.rails; i++) {
		struct ferry_nic nic = endpoint_count(g->wire.endpoints[i]);

		fputs(i ? ",\n{\"name\": " : "\n{\"name\": ", to);
		json_text(to, g->wire.provider.nic[g->wire.places[i].nic].name, true);
		fprintf(to,
			", \"writes\": %" PRIu64 ", \"bytes\": %" PRIu64 ", \"retries\": %" PRIu64
			", \"busy_ns\": %" PRIu64 "}",
			nic.writes, nic.bytes, nic.retries, nic.busy_ns);
	}
	fputs("]", to);
}

/* If the device does not answer, the last copy will do. */
static void profile_write(struct profile_file *s, FILE *to)
{
	static const char *const names[FERRY_OPERATIONS] = {"barrier", "route", "dispatch",
							    "combine"};
	struct profile *p = (struct profile *)s;
	const struct ferry_group *g = p->group;
	const uint64_t *experts = p->copy->expert_rows;
	uint32_t first = 0, end = FERRY_MAX_EXPERTS;

	pthread_mutex_lock(&p->lock);
	profile_fetch(p);
	while (end && !experts[end - 1])
		end--;
	while (first < end && !experts[first])
		first++;
	fprintf(to,
		",\n\"group\": \"%016" PRIx64
		"\", \"rank\": %u, \"ranks\": %u, \"first_expert\": %u",
		g->homes->birth, g->view.rank, g->view.ranks, first);
	if (g->homes[g->view.rank].job_rank >= 0)
		fprintf(to, ", \"job_rank\": %d", g->homes[g->view.rank].job_rank);
	profile_file_operations(to, names, FERRY_OPERATIONS, p->copy->operations);
	numbers_write(to, "peer_rows", p->copy->peer_rows, g->view.ranks);
	numbers_write(to, "peer_bytes", p->copy->peer_bytes, g->view.ranks);
	numbers_write(to, "expert_rows", experts + first, end - first);
	pthread_mutex_unlock(&p->lock);
	nics_write(to, g);
}

bool profile_is_wanted(const struct ferry_group *g)
{
	return *g->settings.text[SET_PROFILE] || g->opts.profile;
}

int profile_open(struct ferry_group *g)
{
	const char *folder = g->settings.text[SET_PROFILE];
	struct profile *p;
	char name[32];
	int err;

	if (!profile_is_wanted(g))
		return 0;
	p = g->profile = calloc(1, sizeof(*p));
	if (!p)
		return error_memory();
	p->profile_file =
		(struct profile_file){.log = &g->log, .source = "ferry", .write = profile_write};
	p->group = g;
	p->profile_file.began_ns = clock_ns();
	pthread_mutex_init(&p->lock, NULL);
	snprintf(name, sizeof(name), "%016" PRIx64 "-%u", g->homes->birth, g->view.rank);
	err = g->device->ops->counters(g->device, &g->view.counters, &p->copy);
	return err || !*folder ? err : profile_file_open(&p->profile_file, folder, name);
}

void profile_close(struct profile *p)
{
	if (!p)
		return;
	profile_file_close(&p->profile_file);
	pthread_mutex_destroy(&p->lock);
	free(p);
}

static void array_give(void *to, const void *from, size_t bytes)
{
	if (to)
		memcpy(to, from, bytes);
}

int ferry_group_profile(struct ferry_group *g, struct ferry_profile *profile)
{
	struct ferry_profile asked;
	struct profile *p;
	int err = group_check(g);

	if (!err)
		err = sized_copy(&asked, sizeof(asked), profile, "ferry_profile");
	if (err)
		return err;
	p = g->profile;
	if (!p)
		return error_set(ENOTSUP, "the group keeps no profile: set FERRY_PROFILE, or its "
					  "option `profile`");
	pthread_mutex_lock(&p->lock);
	err = profile_fetch(p);
	array_give(asked.operations, p->copy->operations, sizeof(p->copy->operations));
	array_give(asked.peer_rows, p->copy->peer_rows, g->view.ranks * sizeof(uint64_t));
	array_give(asked.peer_bytes, p->copy->peer_bytes, g->view.ranks * sizeof(uint64_t));
	array_give(asked.expert_rows, p->copy->expert_rows, sizeof(p->copy->expert_rows));
	pthread_mutex_unlock(&p->lock);
	profile->nics = g->wire.rails;
	profile->elapsed_ns = clock_ns() - p->profile_file.began_ns;
	for (uint32_t i = 0; i < FERRY_MAX_NICS; i++)
		profile->nic[i] = i < g->wire.rails ? endpoint_count(g->wire.endpoints[i])
						    : (struct ferry_nic){0};
	return err;
}
