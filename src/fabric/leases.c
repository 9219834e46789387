/* SPDX-License-Identifier: MIT */
/*
 * A link's send buffers pass to its peer's next life, though a write to a stopped peer may have yet
 * to read them. If that peer woke, it would get rows that were meant for its successor. So where
 * peers may be replaced, an endpoint takes a link's writes only under a lease from their sender. It
 * runs from when it was asked for, and the sender fills no such buffer again until it has run out.
 * Only writes prompt a request, so an idle link is silent, and its next write waits a round trip.
 */
#include "fabric/state.h"
#include "util/clock.h"
#include <string.h>

enum {
	LONGEST_LEASE_MS = 1000,
	RETRY_MS = 50, /* of a request that was refused or lost */
};

struct lease_msg {
	uint64_t asked_ns;
	uint64_t lasts_ns; /* 0 in a request */
};

static void lease_send(struct endpoint *ep, uint32_t link, struct lease_msg msg)
{
	endpoint_ctrl_send(ep, link, (struct ctrl_payload){CTRL_LEASE, &msg, .bytes = sizeof(msg)});
}

void endpoint_forgo(struct endpoint *ep, uint32_t link, bool forgoes)
{
	ep->links[link].lease.is_forgone = forgoes;
}

bool lease_renew(struct endpoint *ep, uint32_t link, uint64_t now_ns)
{
	struct link *l = &ep->links[link];

	if (now_ns >= l->lease.renews_ns && l->heard && !l->lease.is_forgone) {
		l->lease.renews_ns = now_ns + RETRY_MS * NS_PER_MS;
		lease_send(ep, link, (struct lease_msg){.asked_ns = now_ns});
	}
	return now_ns < l->lease.ends_ns;
}

void lease_hear(struct endpoint *ep, uint32_t link, const void *payload)
{
	struct lease *lease = &ep->links[link].lease;
	struct lease_msg msg;

	memcpy(&msg, payload, sizeof(msg));
	if (msg.lasts_ns) {
		lease->ends_ns = MAX(lease->ends_ns, msg.asked_ns + msg.lasts_ns);
		lease->renews_ns = lease->ends_ns - msg.lasts_ns / 2;
		return;
	}
	/* A successor may have to wait for so long, while the others wait a deadline for it. */
	msg.lasts_ns = MIN(ep->o.deadline_ms * NS_PER_MS / 4, LONGEST_LEASE_MS * NS_PER_MS);
	lease->granted_until_ns = clock_ns() + msg.lasts_ns;
	lease_send(ep, link, msg);
}
