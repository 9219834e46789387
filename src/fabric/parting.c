/* SPDX-License-Identifier: MIT */
/*
 * Keeps a closing endpoint from harming its peers. cxi takes a message that such an endpoint
 * refuses for flow control, and aborts its sender when that endpoint is gone. So there each peer is
 * told first, and answers once it has nothing under way. Other providers only need a quiet time: a
 * goodbye to a peer that has closed could itself crash shm, and block verbs.
 */
#include "fabric/state.h"
#include "util/clock.h"
#include "util/error.h"
#include <stdio.h>

enum {
	GOODBYE_MS = 500
};

static void link_part(struct endpoint *ep, uint32_t link)
{
	ep->links[link].is_parting = true;
	message_make_due(ep, link);
}

int goodbye_send(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];
	int err = 0;

	if (l->pending[ESSENTIAL] || l->pending[OPTIONAL])
		return -EAGAIN;
	if (!l->goodbye_sent)
		err = endpoint_ctrl_send(ep, link, (struct ctrl_payload){CTRL_GOODBYE, .data = ""});
	l->goodbye_sent = !err;
	return err;
}

void goodbye_take(struct endpoint *ep, uint32_t link)
{
	ep->links[link].goodbye_heard = true;
	link_part(ep, link);
}

static bool has_parted(const struct endpoint *ep)
{
	for (uint32_t link = 0; link < ep->peers.links; link++)
		if (ep->links[link].handshake_sent &&
		    (!ep->links[link].goodbye_heard || endpoint_is_busy(ep, link)))
			return false;
	return true;
}

void endpoint_linger(struct endpoint *ep)
{
	const struct rules *rules = ep->o.provider->rules;
	const bool says_goodbye = rules->cassini && ep->is_connected;
	uint64_t ends_ns = clock_ns(), polls = 0;
	uint32_t imm_data[ENDPOINT_BATCH], n;
	char cause[ERROR_BYTES];

	if (says_goodbye)
		ends_ns += GOODBYE_MS * NS_PER_MS;
	else if (ep->counts.writes)
		ends_ns += rules->quiet_ms * NS_PER_MS;
	/* The caller may be closing for an error, whose text must outlast those of writes. */
	snprintf(cause, sizeof(cause), "%s", ferry_last_error());
	ep->listener = (struct endpoint_listener){0};
	for (uint32_t link = 0; says_goodbye && link < ep->peers.links; link++)
		if (ep->links[link].handshake_sent)
			link_part(ep, link);
	while (clock_ns() < ends_ns && !has_parted(ep)) {
		endpoint_poll(ep, imm_data, &n);
		clock_idle(++polls);
	}
	error_text("%s", cause);
}
