/* SPDX-License-Identifier: MIT */
#include "profile/nccl_profile.h"
#include "profile/nccl_calls.h"
#include "profile/profile_file.h"
#include "util/arith.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/thread.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct communicator {
	struct communicator *next;
	uint64_t hash;
	int *events;
	uint64_t uncounted;    /* broadcasts that the GPU counts, and NCCL's profiler may not */
	void *broadcast_group; /* those of its last broadcast */
	int broadcast_root;
};

/* What the file says besides the totals. */
struct facts {
	int version;
	int ranks, rank; /* in the largest communicator */
	int local_ranks; /* the most that this process has had in one communicator */
	bool times_dropped;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these, and the calls */
static struct communicator *communicators;
static struct facts facts;
static uintptr_t api_groups;
static bool channels_off;

/* ---- The file ---- */

/* An exit from a signal handler waits for this, and may have interrupted the lock's holder. */
static void profile_fill(struct profile_file *file, struct json_object *root)
{
	static struct nccl_totals totals;
	static struct facts known;
	struct timespec deadline;

	(void)file;
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec++;
	if (!pthread_mutex_timedlock(&lock, &deadline)) {
		totals_copy(&totals);
		known = facts;
		pthread_mutex_unlock(&lock);
	}
	json_add(root, "rank", json_object_new_int(known.rank));
	json_add(root, "ranks", json_object_new_int(known.ranks));
	json_add(root, "local_ranks", json_object_new_int(known.local_ranks));
	json_add(root, "nccl_interface", json_object_new_int(known.version));
	if (known.times_dropped)
		json_add(root, "times_dropped", json_object_new_boolean(true));
	totals_add(&totals, root);
}

static struct log own_log = {.level = LOG_WARN, .fd = STDERR_FILENO};
static struct profile_file profile_file = {.log = &own_log, .source = "nccl", .fill = profile_fill};

/* One file serves all communicators, until the process ends: the plugin is never unloaded. */
static void *file_open(void *unused)
{
	const char *folder = getenv("FERRY_PROFILE");
	char name[96];

	snprintf(name, sizeof(name), "%u-%d-%" PRIx64, own_log.rank, getpid(), clock_ns());
	if (!folder || !*folder)
		log_warn(&own_log,
			 "NCCL's collectives are not profiled, since FERRY_PROFILE is unset");
	else if (profile_file_open(&profile_file, folder, name))
		log_warn(&own_log, "NCCL's collectives are not profiled: %s", ferry_last_error());
	return unused;
}

/* A write can raise SIGXFSZ or SIGPIPE, which a thread of ferry's blocks and takes with it. */
static void file_start(void)
{
	pthread_t opener;

	pthread_mutex_lock(&lock);
	own_log.rank = (uint32_t)facts.rank;
	pthread_mutex_unlock(&lock);
	gethostname(own_log.host, sizeof(own_log.host) - 1);
	if (thread_start(&opener, "ferry-profile", NULL, file_open, NULL))
		log_warn(&own_log, "NCCL's collectives are not profiled: %s", ferry_last_error());
	else
		pthread_join(opener, NULL);
}

/* A child has neither the thread that writes the file nor one that may have held the lock. */
static void parent_forget(void)
{
	pthread_mutex_init(&lock, NULL);
	communicators = NULL;
	profile_file.open = false;
}

__attribute__((constructor)) static void forks_watch(void)
{
	pthread_atfork(NULL, NULL, parent_forget);
}

/* ---- Communicators ---- */

/* The link that points to it, or the last one. NCCL's threads may outlive a context. */
static struct communicator **communicator_link(const void *context)
{
	struct communicator **link = &communicators;

	while (*link && *link != context)
		link = &(*link)->next;
	return link;
}

/* With the lock held. NCCL reads the mask at each call; relaxed, as it vouches for nothing else. */
static void events_ask(int *events)
{
	int wanted = EVENT_GROUP | EVENT_COLLECTIVE | EVENT_POINT;

	if (!channels_off)
		wanted |= EVENT_CHANNEL;
	if (facts.version >= 5)
		wanted |= EVENT_GROUP_API | EVENT_COLLECTIVE_API;
	if (facts.version >= 6)
		wanted |= EVENT_COPY_ENGINE;
	if (!profile_file.open)
		wanted = 0;
	if (events)
		__atomic_store_n(events, wanted, __ATOMIC_RELAXED);
}

void *communicator_add(int version, int *events, uint64_t hash, int ranks, int rank)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct communicator *c = malloc(sizeof(*c));
	int local_ranks = 1;

	pthread_mutex_lock(&lock);
	for (const struct communicator *other = communicators; other; other = other->next)
		if (other->hash == hash)
			local_ranks++;
	if (c) {
		*c = (struct communicator){.next = communicators, .hash = hash, .events = events};
		communicators = c;
	}
	facts.version = version;
	facts.local_ranks = MAX(facts.local_ranks, local_ranks);
	if (ranks > facts.ranks) {
		facts.ranks = ranks;
		facts.rank = rank;
	}
	pthread_mutex_unlock(&lock);

	pthread_once(&once, file_start);
	pthread_mutex_lock(&lock);
	events_ask(events);
	pthread_mutex_unlock(&lock);
	return c;
}

void communicator_drop(void *context)
{
	struct communicator **link;

	pthread_mutex_lock(&lock);
	link = communicator_link(context);
	if (*link) {
		*link = (*link)->next;
		free(context);
	}
	pthread_mutex_unlock(&lock);
}

/* ---- Events, with the lock held. `c` is NULL for a context that is unknown. ---- */

static bool is_broadcast(const char *name)
{
	return name && !strcmp(name, "Broadcast");
}

static bool broadcasts_are_fused(void)
{
	const char *enabled = getenv("NCCL_ALLGATHERV_ENABLE");

	return !enabled || strcmp(enabled, "0") != 0;
}

/*
 * NCCL matches times to calls by counting a channel's work on both the host and the GPU. The host
 * misses some broadcasts, and from then on gives the communicator's calls the times of others.
 *
 * From version 7 that is any broadcast whose launch is not reported. In version 6 it is a group's
 * broadcasts from several roots, which run fused. There NCCL's proxy would also wait for times
 * that never come, and a destroy for the proxy, so the plugin asks for no more of them.
 */
static void broadcast_made(struct communicator *c, void *group, int root)
{
	bool other_root = group && group == c->broadcast_group && root != c->broadcast_root;

	c->broadcast_group = group;
	c->broadcast_root = root;
	if (facts.version >= 7) {
		c->uncounted++;
	} else if (facts.version == 6 && other_root && broadcasts_are_fused()) {
		c->uncounted++;
		channels_off = true;
		events_ask(c->events);
	}
}

/* The handle that a call's channels get: none, if their times cannot be trusted. */
static void *channels_parent(const struct communicator *c, void *call)
{
	bool trusted = !channels_off && !(c && c->uncounted);

	if (trusted)
		return call;
	facts.times_dropped = true;
	return NULL;
}

static void *collective_made(struct communicator *c, void *group, const union nccl_details *d)
{
	void *call = call_new();

	if (c && is_broadcast(d->api.name))
		broadcast_made(c, group, d->api.root);
	if (!d->api.captured)
		call_set_collective(call, d->api.name, d->api.datatype, d->api.count);
	return call;
}

static void collective_count(void *call, const union nccl_details *d)
{
	call_set_collective(call, d->collective.name, d->collective.datatype, d->collective.count);
}

static void *collective_launched(struct communicator *c, void *made, const union nccl_details *d)
{
	void *call = call_launch(made);

	if (c && c->uncounted && is_broadcast(d->collective.name))
		c->uncounted--;
	collective_count(call, d);
	return channels_parent(c, call);
}

static void *event_take(void *context, uint64_t type, void *parent, const union nccl_details *d)
{
	switch (type) {
	case EVENT_GROUP_API:
		return (void *)++api_groups; /* NOLINT(performance-no-int-to-ptr) */
	case EVENT_COLLECTIVE_API:
		return collective_made(*communicator_link(context), parent, d);
	case EVENT_GROUP:
		return call_new();
	case EVENT_COLLECTIVE:
		return collective_launched(*communicator_link(context), parent, d);
	case EVENT_POINT:
		call_add_point(parent, d->point.name, d->point.datatype, d->point.count);
		return channels_parent(*communicator_link(context), parent);
	case EVENT_COPY_ENGINE:
		/* It adds no time, and no news unless the program's call went unreported. */
		if (!parent)
			collective_count(call_new(), d);
		return NULL;
	case EVENT_CHANNEL:
		call_add_start(parent, d->channel.ns);
		return parent;
	default:
		return NULL;
	}
}

void *event_start(void *context, uint64_t type, void *parent, const union nccl_details *details)
{
	void *handle;

	pthread_mutex_lock(&lock);
	handle = event_take(context, type, parent, details);
	pthread_mutex_unlock(&lock);
	return handle;
}

void channel_end(void *handle, uint64_t ns)
{
	pthread_mutex_lock(&lock);
	call_add_end(handle, ns);
	pthread_mutex_unlock(&lock);
}
