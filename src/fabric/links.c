/* SPDX-License-Identifier: MIT */
/* Connects an endpoint with its peers, and with those that take their places. */
#include "fabric/ops.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>

static bool is_on_queue_pair(const struct endpoint *ep, const struct link *l,
			     const struct endpoint_address *peer)
{
	return ep->o.provider->rules->reuses_queues && !l->is_vacant &&
	       !memcmp(l->queue_pair, peer->name, sizeof(l->queue_pair));
}

/*
 * A new process may get the queue pair of another link's dead one. If that one's address were
 * removed then, efa would lose the other's packets, and crash at its close.
 */
static void queue_pair_note(struct endpoint *ep, struct link *l,
			    const struct endpoint_address *peer)
{
	memcpy(l->queue_pair, peer->name, sizeof(l->queue_pair));
	for (struct link *other = ep->links; other < ep->links + ep->peers.links; other++)
		if (is_on_queue_pair(ep, other, peer))
			l->shares_queue_pair = other->is_displaced = true;
}

/* Whether it was on this endpoint's queue pair. With that address, efa would remove its own. */
static bool is_forerunner(const struct endpoint *ep, const struct endpoint_address *peer)
{
	return peer->life != ep->self.life && is_on_queue_pair(ep, &ep->self, peer);
}

/* With the library's lock, for a vacant link. */
static int link_fill(struct endpoint *ep, uint32_t link, const struct endpoint_address *peer)
{
	struct link *l = &ep->links[link];
	int err = ep->o.life ? link_region_renew(ep, link) : 0;

	if (err)
		return err;
	if (fi_av_insert(ep->av, peer->name, 1, &l->address, 0, NULL) != 1)
		return error_set(
			EHOSTUNREACH,
			"provider %s refuses the address of rank %u on %s: that rank's NIC "
			"may have another kind of address, which ferry_info -v shows",
			ep->o.provider->name, link_rank(ep, link), ep->o.nic->name);
	queue_pair_note(ep, l, peer);
	l->key = peer->key;
	l->base = peer->base;
	l->secret = peer->secret;
	l->life = peer->life;
	l->is_vacant = false;
	return 0;
}

/*
 * tcp would finish a write that it has begun unless the connection goes, and efa can crash at a
 * write to a key that is closed. Others may never complete what they have under way for an address
 * that is removed. An address that has not been heard may be the dead one of two on a queue pair.
 */
static bool address_must_go(const struct endpoint *ep, uint32_t link)
{
	const struct rules *rules = ep->o.provider->rules;
	const struct link *l = &ep->links[link];

	if (rules->reuses_queues)
		return !l->is_displaced && (l->heard || !l->shares_queue_pair);
	return rules->sockets || !endpoint_is_busy(ep, link);
}

/* efa drops a removed address's operations in silence. Any that did end were read a life ago. */
static void ops_reclaim(struct endpoint *ep, uint32_t link)
{
	for (struct op *op = ep->ops; op < ep->ops + ops_bytes(ep) / sizeof(*op); op++)
		if (op->is_dropped && link_of(op->imm_data) == link)
			op_free(ep, op);
}

static void ops_drop(struct endpoint *ep, uint32_t link)
{
	for (struct op *op = ep->ops; op < ep->ops + ops_bytes(ep) / sizeof(*op); op++)
		if (op->is_taken && link_of(op->imm_data) == link && !op_is_outlived(ep, op))
			op->is_dropped = true;
}

/* With the library's lock. */
static void link_vacate(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];

	if (endpoint_is_writing(ep, link))
		l->free_from_ns = MAX(l->free_from_ns, l->lease.granted_until_ns);
	l->handshake_sent = true;
	l->is_parting = false;
	endpoint_drop(ep, link);
	if (ep->held && link_of(ep->held->imm_data) == link) {
		op_free(ep, ep->held);
		ep->held = NULL;
	}
	if (address_must_go(ep, link)) {
		ops_reclaim(ep, link);
		if (ep->o.provider->rules->forgets)
			ops_drop(ep, link);
		fi_av_remove(ep->av, &l->address, 1, 0);
	}
	*l = (struct link){
		.mr = l->mr, .queue = l->queue, .free_from_ns = l->free_from_ns, .is_vacant = true};
}

int endpoint_relink(struct endpoint *ep, uint32_t link, const struct endpoint_address *peer)
{
	int err = 0;

	pthread_mutex_lock(&library_lock);
	if (!ep->links[link].is_vacant)
		link_vacate(ep, link);
	if (!is_forerunner(ep, peer))
		err = link_fill(ep, link, peer);
	pthread_mutex_unlock(&library_lock);
	return err;
}

/* A link's first message is the handshake, which brings it up. One that fails can be sent again. */
void endpoint_greet(struct endpoint *ep, uint32_t link)
{
	if (ep->links[link].handshake_sent || clock_ns() < ep->links[link].free_from_ns)
		return;
	ep->links[link].due_importance = ESSENTIAL;
	message_make_due(ep, link);
}

int endpoint_connect(struct endpoint *ep, const struct endpoint_peers *peers)
{
	int err = 0;

	ep->quota = MIN(MAX(peers->room / peers->most_links, 2), MAX_QUOTA);
	ep->shares[OPTIONAL] = MAX(ep->sends / 4 / peers->most_links, 2);
	ep->shares[ESSENTIAL] = MAX((ep->sends - ep->sends / 4) / peers->most_links, 1);
	ep->links = calloc(peers->links + 1, sizeof(*ep->links));
	ep->due = calloc(peers->links + 1, sizeof(*ep->due));
	ep->queues = calloc(peers->links + 1, sizeof(*ep->queues) * ep->quota);
	if (!ep->links || !ep->due || !ep->queues)
		return error_memory();
	ep->peers = *peers;
	ep->links[peers->links] = ep->self;
	for (uint32_t link = 0; link <= peers->links; link++) {
		ep->links[link].queue = ep->queues + (size_t)link * ep->quota;
		ep->links[link].is_vacant = link < peers->links;
	}
	for (uint32_t link = 0; !err && link < peers->links; link++)
		if (peers->peers[link] < peers->present)
			err = endpoint_relink(ep, link, &peers->all[peers->peers[link]]);
	for (uint32_t link = 0; link < greeted_links(ep); link++)
		if (!ep->links[link].is_vacant)
			endpoint_greet(ep, link);
	ep->is_connected = !err;
	return err;
}
