/* SPDX-License-Identifier: MIT */
#include "api/pairing.h"
#include "util/clock.h"
#include "util/error.h"
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	PAUSE_US = 5000,
	KEY_BYTES = 32,
};

struct card {
	uint64_t group_id;
	uint32_t for_life; /* of its reader, if it has only one */
	struct host_info host;
	char machine[sizeof(((struct peer_info *)0)->machine)], gpu[16];
	struct share_address share;
	struct endpoint_address addresses[MAX_RAILS];
	struct rank_set wanted,
		newcomers; /* with whom a newcomer should pair, and which are new too */
};

struct pair {
	struct card card; /* the peer's */
	bool has_room, has_answer, has_given, has_windows, is_done;
	char hitch[ERROR_BYTES]; /* what holds it up, if that is known */
};

struct pairing {
	struct ferry_group *group;
	struct comm *comm;
	const struct records *records;
	bool is_newcomer;
	struct card own;
	int listener;
	uint32_t done;
	struct pair pairs[]; /* [ranks] */
};

int pairing_pause(void)
{
	usleep(PAUSE_US);
	return interrupt_poll() ? error_set(ECANCELED, "the call was interrupted") : 0;
}

/* ---- Cards ---- */

static const char *card_key(uint32_t from, uint32_t to, char key[KEY_BYTES])
{
	if (to == NOBODY)
		snprintf(key, KEY_BYTES, "ferry/%u", from);
	else
		snprintf(key, KEY_BYTES, "ferry/%u/%u", from, to);
	return key;
}

static int card_write(struct pairing *p, uint32_t to, uint32_t life)
{
	char key[KEY_BYTES];

	p->own.for_life = life;
	return record_write(p->records, card_key(p->comm->map.rank, to, key), &p->own,
			    sizeof(p->own));
}

/* Returns whether there is one of this group, or an error. A stranger's counts as none. */
static int card_read(struct pairing *p, uint32_t from, uint32_t to, struct card *card)
{
	char key[KEY_BYTES];
	const int err = record_read(p->records, card_key(from, to, key), card, sizeof(*card));

	if (err == -EACCES || err == -EINVAL)
		snprintf(p->pairs[from].hitch, ERROR_BYTES, "%s", ferry_last_error());
	else if (err && err != -ENOENT)
		return err;
	return !err && card->group_id == p->comm->id &&
	       (to == NOBODY || card->for_life == p->own.host.life);
}

static void own_card_fill(struct pairing *p, const struct rank_set *newcomers)
{
	const struct comm *c = p->comm;
	const bool is_excluded = health_check_exclusion(&p->group->health);

	p->own.group_id = c->id;
	p->own.host = c->hosts[c->map.rank];
	memcpy(p->own.machine, c->info.machine, sizeof(p->own.machine));
	memcpy(p->own.gpu, c->info.gpu, sizeof(p->own.gpu));
	memcpy(p->own.addresses, c->net.addresses, sizeof(p->own.addresses));
	if (!newcomers)
		return;
	p->own.wanted = p->own.newcomers = *newcomers;
	for (uint32_t rank = 0; rank < c->map.ranks; rank++) {
		const struct tenant tenant = health_tenant(&p->group->health, rank);

		if (tenant.is_linked && !tenant.has_ended && (!tenant.is_given_up || is_excluded))
			rank_set_add(&p->own.wanted, rank);
	}
}

/* ---- One pair ---- */

static bool is_local(const struct pairing *p, uint32_t rank)
{
	return p->comm->map.places[rank].node == p->comm->map.node;
}

/* Once the mask's kernel and all before it have run, none touches those windows again. */
static int windows_free(struct pairing *p, uint32_t rank, struct tenant last)
{
	int err = last.is_in_view ? mask_launch(p->group, rank, NULL) : 0;

	if (!err && last.is_linked)
		err = group_drain(p->group);
	if (!err)
		windows_drop(&p->comm->windows, p->comm->device,
			     p->comm->map.places[rank].local_rank);
	return err;
}

static int link_free(struct pairing *p, uint32_t rank, const struct card *card)
{
	struct device *device = p->comm->device;
	int err;

	device->ops->enter(device);
	err = proxy_relink(p->group->proxy, rank, card->addresses);
	device->ops->leave(device);
	return err == -ENODIRECT ? -EIO : err;
}

/* Ends all with the place's last process, and tells the next. Nothing can take a mapping back. */
static int room_make(struct pairing *p, uint32_t rank, const struct card *card)
{
	const struct tenant last = health_tenant(&p->group->health, rank);
	struct pair *pair = &p->pairs[rank];
	int err;

	if (is_local(p, rank) &&
	    memcmp(card->machine, p->own.machine, sizeof(card->machine)) != 0) {
		uint32_t *astray = &p->comm->astray[p->comm->map.places[rank].local_rank];

		if (*astray == card->host.life)
			return 0;
		*astray = card->host.life;
		card_write(p, rank, card->host.life);
		return error_set(
			EXDEV,
			"ranks %u and %u are of one node, but run on %.64s and %.64s, or in "
			"two containers: FERRY_RANKS_PER_NODE shapes the nodes at create",
			p->comm->map.rank, rank, p->own.host.host, card->host.host);
	}
	if (is_local(p, rank) && last.is_linked && !last.has_ended) {
		snprintf(
			pair->hitch, ERROR_BYTES,
			"process %d still holds its place, and can write to this node: end it first",
			p->comm->hosts[rank].pid);
		return 0;
	}
	*pair = (struct pair){.card = *card, .has_room = true};
	health_unlink(&p->group->health, rank, &card->host);
	err = is_local(p, rank) ? windows_free(p, rank, last) : link_free(p, rank, card);
	return err ? err : card_write(p, rank, card->host.life);
}

/* Each life is tried once, so a card that is no newer than the last tells nothing. */
static int cards_read(struct pairing *p, uint32_t rank)
{
	const bool is_new = rank_set_has(&p->own.newcomers, rank);
	struct pair *pair = &p->pairs[rank];
	struct card card;
	int found = card_read(p, rank, is_new ? NOBODY : p->comm->map.rank, &card), err = 0;

	if (found > 0 && card.host.life != p->comm->hosts[rank].life)
		err = room_make(p, rank, &card);
	if (found < 0 || err || !pair->has_room || pair->has_answer)
		return found < 0 ? found : err;
	found = card_read(p, rank, p->comm->map.rank, &card);
	pair->has_answer = found > 0 && card.host.life == pair->card.host.life;
	if (pair->has_answer && p->is_newcomer) {
		rank_set_join(&p->own.wanted, &card.wanted);
		rank_set_join(&p->own.newcomers, &card.newcomers);
	}
	return MIN(found, 0);
}

static void pair_advance(struct pairing *p, uint32_t rank)
{
	struct pair *pair = &p->pairs[rank];

	if (is_local(p, rank) && !pair->has_given)
		pair->has_given = !share_send(&pair->card.share, p->own.host.life,
					      p->comm->files.own, SHARE_FILES, INTERRUPT_MS);
	if (is_local(p, rank))
		pair->is_done = pair->has_given && pair->has_windows;
	else
		pair->is_done = proxy_greet(p->group->proxy, rank);
	if (!pair->is_done)
		return;
	p->done++;
	health_link(&p->group->health, rank);
}

/* They come with their giver's life. Those of a rank that has died meanwhile are dropped. */
static int windows_receive(struct pairing *p)
{
	struct comm *c = p->comm;
	int fds[SHARE_FILES], err = 0;
	uint32_t life;

	if (poll(&(struct pollfd){p->listener, POLLIN, 0}, 1, 0) <= 0 ||
	    share_receive(p->listener, &life, fds, SHARE_FILES, INTERRUPT_MS))
		return 0;
	for (uint32_t i = 0; i < c->map.local_ranks; i++) {
		const uint32_t rank = local_members_of(&c->map)[i];
		struct pair *pair = &p->pairs[rank];

		if (!pair->has_room || pair->has_windows || pair->card.host.life != life)
			continue;
		err = windows_take(&c->windows, c->device, i, fds, pair->card.gpu);
		pair->has_windows = !err;
		if (err)
			error_text("ranks %u and %u are of one node: %s", c->map.rank, rank,
				   ferry_last_error());
	}
	files_close(fds);
	return err;
}

/* ---- All pairs ---- */

static int pairs_advance(struct pairing *p)
{
	int err = health_check_failure(&p->group->health);

	for (uint32_t rank = 0; !err && rank < p->comm->map.ranks; rank++) {
		if (rank == p->comm->map.rank || p->pairs[rank].is_done ||
		    !(p->is_newcomer || rank_set_has(&p->own.newcomers, rank)))
			continue;
		err = cards_read(p, rank);
		if (!err && is_local(p, rank))
			err = windows_receive(p);
		if (!err && p->pairs[rank].has_answer)
			pair_advance(p, rank);
	}
	return err;
}

/* The first that it still waits for, or NOBODY. */
static uint32_t pair_awaited(const struct pairing *p)
{
	const struct rank_set *awaited = p->is_newcomer ? &p->own.wanted : &p->own.newcomers;

	for (uint32_t rank = 0; rank < p->comm->map.ranks; rank++)
		if (rank != p->comm->map.rank && rank_set_has(awaited, rank) &&
		    !p->pairs[rank].is_done)
			return rank;
	return NOBODY;
}

static int timeout_explain(const struct pairing *p)
{
	const uint32_t rank = pair_awaited(p);
	const char *why = "the store has no new card of it";

	if (rank == NOBODY)
		return error_set(ETIMEDOUT, "no rank admitted rank %u in %u ms", p->comm->map.rank,
				 p->records->store.timeout_ms);
	if (p->pairs[rank].has_answer && !is_local(p, rank))
		why = "the network does not reach it: see FERRY_SOCKET_IFNAME and FERRY_NIC";
	else if (p->pairs[rank].has_room)
		why = "it has left a card, and then not answered";
	else if (*p->pairs[rank].hitch)
		why = p->pairs[rank].hitch;
	return error_set(ETIMEDOUT, "rank %u did not connect in time: %s", rank, why);
}

static bool is_awaited_by_group(const struct pairing *p)
{
	for (uint32_t rank = 0; rank < p->comm->map.ranks; rank++)
		if (health_tenant(&p->group->health, rank).is_clearing)
			return true;
	return false;
}

/* Each gives up on those that may have died, in time for a clear that waits for it. */
static int pairs_await(struct pairing *p)
{
	const uint64_t grace_ns = p->comm->dev.timeout_ns / 2;
	uint64_t deadline_ns = clock_ns() + p->records->store.timeout_ms * NS_PER_MS;

	for (;;) {
		int err = pairs_advance(p);

		if (err || (pair_awaited(p) == NOBODY && (p->done || !p->is_newcomer)))
			return err;
		if (is_awaited_by_group(p))
			deadline_ns = MIN(deadline_ns, clock_ns() + grace_ns);
		if (clock_ns() > deadline_ns && p->is_newcomer && p->done) {
			timeout_explain(p);
			log_warn(&p->comm->config.log, "%s", ferry_last_error());
			return 0;
		}
		err = clock_ns() > deadline_ns ? timeout_explain(p) : pairing_pause();
		if (err)
			return err;
	}
}

int pairs_make(struct ferry_group *g, const struct records *records,
	       const struct rank_set *newcomers)
{
	struct pairing *p = calloc(1, sizeof(*p) + g->comm->map.ranks * sizeof(*p->pairs));
	int err;

	if (!p)
		return error_memory();
	p->group = g;
	p->comm = g->comm;
	p->records = records;
	p->is_newcomer = !newcomers;
	own_card_fill(p, newcomers);
	err = share_listen(&p->own.share, &p->listener);
	if (!err && p->is_newcomer)
		err = card_write(p, NOBODY, 0);
	if (!err)
		err = pairs_await(p);
	if (p->listener >= 0)
		close(p->listener);
	free(p);
	return err;
}
