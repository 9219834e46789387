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

static void wait_note(const struct watchdog *w, struct status *s)
{
	const struct peer_health *chosen = NULL;

	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++) {
		s->masked += watch_masks(w, c->rank);
		if (!c->waited_ns)
			continue;
		s->others += chosen != NULL;
		if (!chosen || contact_depth(w, c) < contact_depth(w, chosen))
			chosen = c;
	}
	if (!chosen || *s->failure)
		return;
	s->waited_ns = chosen->waited_ns;
	s->silent_ns = contact_silence_ns(chosen);
	s->code = chosen->code;
	s->awaited = chosen->rank;
	s->depth = contact_depth(w, chosen);
	memcpy(s->host, w->group->homes[chosen->rank].host, sizeof(s->host));
}

void status_publish(const struct watchdog *w)
{
	struct ferry_group *g = w->group;
	struct status s;

	memset(&s, 0, sizeof(s));
	s.format = STATUS_FORMAT;
	s.rank = g->view.rank;
	s.ranks = g->view.ranks;
	s.group = g->homes->birth;
	s.tick_ns = w->now_ns;
	for (uint32_t i = 0; i < CHANNELS; i++)
		s.step +=
			__atomic_load_n(&group_ctrl(g)->progress[i], __ATOMIC_RELAXED) / CALL_STEP;
	if (fault_find(g) ? fault_check(g) : exclusion_check(g))
		snprintf(s.failure, sizeof(s.failure), "%s", ferry_last_error());
	wait_note(w, &s);
	(void)!pwrite(w->status, &s, sizeof(s), 0);
}
