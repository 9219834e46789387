/* SPDX-License-Identifier: MIT */
#include "proto/status.h"
#include "health/watchdog.h"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A group runs as well without one. */
int status_open(void)
{
	int file = memfd_create(STATUS_NAME, MFD_CLOEXEC);

	if (file >= 0)
		fchmod(file, S_IRUSR);
	return file;
}

/* A forked child may keep the file, and must not show a group that has gone. */
void status_close(int file)
{
	if (file < 0)
		return;
	(void)!ftruncate(file, 0);
	close(file);
}

/* Of the ranks that this one awaits, shows the one that is nearest to the cause. */
static void wait_show(const struct watchdog *w, struct status *s)
{
	const struct snapshot *seen = &w->seen;
	const struct peer_health *chosen = NULL;

	for_each_peer (peer, seen) {
		if (!peer->waited_ns)
			continue;
		if (chosen)
			s->others++;
		if (!chosen || blame_peer_depth(seen, peer) < blame_peer_depth(seen, chosen))
			chosen = peer;
	}
	if (!chosen)
		return;
	s->waited_ns = chosen->waited_ns;
	s->silent_ns = peer_silence_ns(chosen);
	s->code = chosen->waited_for;
	s->awaited = chosen->rank;
	s->depth = blame_peer_depth(seen, chosen);
	memcpy(s->host, w->health->o.hosts[chosen->rank].host, sizeof(s->host));
}

void status_publish(const struct watchdog *w)
{
	struct health *h = w->health;
	const struct ferry_nic wire = proxy_count(h->o.proxy);
	struct status s;

	memset(&s, 0, sizeof(s));
	s.format = STATUS_FORMAT;
	s.rank = h->o.map->rank;
	s.ranks = h->o.map->ranks;
	s.group = h->o.group_id;
	s.tick_ns = w->seen.now_ns;
	for (uint32_t i = 0; i < CHANNELS; i++)
		s.step += __atomic_load_n(&h->ctrl->progress[i], __ATOMIC_RELAXED) / SEQ_PER_CALL;
	for_each_peer (peer, &w->seen)
		if (!peer->is_vacant && mask_load(h->ctrl, peer->rank) != MASK_NONE)
			s.masked[peer->rank / 64] |= UINT64_C(1) << peer->rank % 64;
	s.lapses = __atomic_load_n(&h->lapses, __ATOMIC_RELAXED);
	s.wire_bytes = wire.bytes;
	s.writes = wire.writes;
	if (health_culprit(h) >= 0 && health_check(h))
		snprintf(s.failure, sizeof(s.failure), "%s", ferry_last_error());
	else
		wait_show(w, &s);
	(void)!pwrite(w->status_file, &s, sizeof(s), 0);
}
