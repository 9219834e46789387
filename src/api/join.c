/* SPDX-License-Identifier: MIT */
/* The calls by which a rank joins a running group. */
#include "api/pairing.h"
#include "api/sized.h"
#include "util/clock.h"
#include "util/error.h"
#include <stdio.h>
#include <stdlib.h>

enum {
	STORE_TIMEOUT_MS = 300000 /* a new process may have a model to load first */
};

static int store_copy(const struct ferry_store *from, struct ferry_store *store)
{
	int err = sized_copy(store, from, SIZED_STORE);

	if (!err && (!store->set || !store->get))
		err = error_set(EINVAL, "the store's set or get is NULL");
	if (!err && !store->timeout_ms)
		store->timeout_ms = STORE_TIMEOUT_MS;
	return err;
}

static int charter_await(const struct records *records, struct charter *charter)
{
	const uint64_t deadline_ns = clock_ns() + records->store.timeout_ms * NS_PER_MS;
	int err;

	while ((err = record_read(records, CHARTER_KEY, charter, sizeof(*charter))) == -ENOENT) {
		if (clock_ns() > deadline_ns)
			return error_set(ETIMEDOUT,
					 "no group has begun to admit ranks by this store in %u ms",
					 records->store.timeout_ms);
		err = pairing_pause();
		if (err)
			break;
	}
	return err;
}

static int place_take(struct ferry_opts *o, const struct records *records, struct ferry_group **out)
{
	struct charter *charter = malloc(sizeof(*charter));
	struct settings settings;
	int err = charter ? settings_read(&settings, o) : error_memory();

	if (!err)
		err = charter_await(records, charter);
	if (!err)
		err = charter_configure(charter, o, &settings);
	if (!err)
		err = group_join(o, &settings, charter, out);
	free(charter);
	return err;
}

static int join_check(struct ferry_opts o, struct ferry_group **group)
{
	if (!group)
		return error_set(EINVAL, "the group's address is NULL");
	if (!o.secret)
		return error_set(EINVAL, "the secret is NULL: only its holders can join a group");
	o.masks = 1;
	o.capacity = o.ranks = 1;
	return opts_check(&o);
}

int ferry_group_join(struct ferry_opts *opts, const struct ferry_store *store,
		     struct ferry_group **group)
{
	struct ferry_group *g = NULL;
	struct records records;
	struct ferry_opts o;
	int err = sized_copy(&o, opts, SIZED_OPTS);

	if (!err)
		err = join_check(o, group);
	if (!err)
		err = store_copy(store, &records.store);
	if (err)
		return err;
	records.seal = seal_from(o.secret);
	interrupt_begin((struct interrupt){o.poll, .context = o.poll_context});
	err = place_take(&o, &records, &g);
	interrupt_begin((struct interrupt){o.poll, .context = o.poll_context});
	if (!err)
		err = pairs_make(g, &records, NULL);
	if (!err)
		err = masks_reset(g, false, NULL);
	interrupt_end();
	if (err) {
		char cause[ERROR_BYTES];

		snprintf(cause, sizeof(cause), "%s", ferry_last_error());
		ferry_group_destroy(g);
		return error_set(-err, "%s", cause);
	}
	opts->ranks = opts->capacity = o.ranks;
	opts->max_tokens = o.max_tokens;
	opts->hidden = o.hidden;
	*group = g;
	return 0;
}

static int newcomers_list(const struct comm *c, const uint32_t *ranks, uint32_t count,
			  struct rank_set *newcomers)
{
	if (!c->charter)
		return error_set(ENOTSUP, "the group was created without a `secret`");
	if (count && !ranks)
		return error_set(EINVAL, "ranks is NULL");
	for (uint32_t i = 0; i < count; i++) {
		if (ranks[i] >= c->map.ranks || ranks[i] == c->map.rank)
			return error_set(EINVAL, "rank %u cannot admit rank %u to a group of %u",
					 c->map.rank, ranks[i], c->map.ranks);
		rank_set_add(newcomers, ranks[i]);
	}
	return 0;
}

int ferry_group_admit(struct ferry_group *g, const struct ferry_store *store, const uint32_t *ranks,
		      uint32_t count)
{
	struct rank_set newcomers = {{0}};
	struct records records;
	int err = group_check(g);

	if (!err)
		err = newcomers_list(g->comm, ranks, count, &newcomers);
	if (!err)
		err = store_copy(store, &records.store);
	if (!err && pthread_mutex_lock(&g->admitting))
		err = error_set(EDEADLK, "this thread is admitting ranks already");
	if (err)
		return err;
	records.seal = g->comm->seal;
	interrupt_begin((struct interrupt){g->comm->config.opts.poll,
					   .context = g->comm->config.opts.poll_context});
	err = record_write(&records, CHARTER_KEY, g->comm->charter,
			   charter_bytes(g->comm->map.ranks));
	if (!err)
		err = pairs_make(g, &records, &newcomers);
	interrupt_end();
	pthread_mutex_unlock(&g->admitting);
	return err;
}
