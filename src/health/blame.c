/* SPDX-License-Identifier: MIT */
/*
 * Whom a wait that lasts should blame. A rank that shows itself to be waiting too is excused: at
 * the end of that chain is one that is silent or late, and whoever awaits it will say so. The
 * depths in the heartbeats tell a chain from a cycle, in which they count up to their limit.
 */
#include "health/watchdog.h"
#include "util/clock.h"
#include "util/error.h"

enum {
	ANSWER_MS = 1000, /* for the target of a failed write to show that it lives */
	ANSWERS = 3,	  /* the first may have been on their way */
	VAIN_TICKS = 3,	  /* the first may show waits that had yet to see a rank's last flags */
	SUSPECT_MS = 5000,
};

/* A remote rank's header and tokens come by way of its forwarder. */
static struct peer_health *supplier_of(struct watchdog *w, uint32_t rank, enum fault_code code)
{
	const struct ferry_group *g = w->group;
	struct place p = g->nodes.places[rank];

	if (code <= FAULT_WAIT_ROWS && p.node != g->view.node && p.forwarder != g->view.local)
		rank = g->nodes.p2p_rank_ranks[p.forwarder];
	return rank == g->view.rank ? &w->self : &w->contacts[w->contact_of[rank]];
}

/* Returns the longest wait for another rank. */
static uint64_t waits_read(struct watchdog *w)
{
	uint64_t longest_ns = 0;

	w->self.waited_ns = 0;
	for (uint32_t i = 0; i < w->n; i++)
		w->contacts[i].waited_ns = 0;
	for (uint32_t rank = 0; rank < w->group->view.ranks; rank++) {
		/* Relaxed: a wait vouches for nothing. */
		uint64_t wait = __atomic_load_n(&peer_state_of(group_ctrl(w->group), rank)->wait,
						__ATOMIC_RELAXED);
		uint64_t waited_ns = wait >> WAIT_CODE_BITS;
		struct peer_health *c = wait ? supplier_of(w, rank, (uint8_t)wait) : NULL;

		if (!c || waited_ns <= c->waited_ns)
			continue;
		c->waited_ns = waited_ns;
		c->code = (uint8_t)wait;
		if (c != &w->self)
			longest_ns = MAX(longest_ns, waited_ns);
	}
	return longest_ns;
}

/*
 * The proxy holds its credits back for the node's slowest rank. While anybody is stuck, that counts
 * as a wait, since no step need be waiting for that rank itself.
 */
static void lag_note(struct watchdog *w, struct peer_health *c)
{
	const struct host_ctrl *own = group_ctrl(w->group);
	bool lags = false, moved = false;

	for (uint32_t i = 0; i < CHANNELS; i++) {
		uint64_t progress = __atomic_load_n(&c->ctrl->progress[i], __ATOMIC_RELAXED);

		lags |= progress < __atomic_load_n(&own->progress[i], __ATOMIC_RELAXED);
		moved |= progress != c->progress[i];
		c->progress[i] = progress;
	}
	if (!lags || moved || w->now_ns - w->troubled_ns > w->timeout_ns / 4)
		c->lags_since_ns = w->now_ns;
	if (!c->waited_ns) {
		c->waited_ns = w->now_ns - c->lags_since_ns;
		c->code = FAULT_WAIT_ROOM;
	}
}

static bool is_silent(const struct watchdog *w, const struct peer_health *c, uint32_t rail)
{
	return c->rails[rail].silent_ns >= w->timeout_ns / 2;
}

/* Its own heartbeat no longer returns, or none comes from any of several nodes that must be there.
 */
static bool rail_is_deaf(const struct watchdog *w, uint32_t rail)
{
	bool hears = w->group->view.nodes <= 2 || w->group->opts.masks;

	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		hears |= !c->ctrl && !is_silent(w, c, rail);
	return !hears || (w->self.rails[rail].heartbeat.beat && is_silent(w, &w->self, rail));
}

uint32_t contact_depth(const struct watchdog *w, const struct peer_health *c)
{
	return contact_silence_ns(c) < w->timeout_ns / 4 ? c->heartbeat.beat & HEARTBEAT_DEPTH : 0;
}

/* A local peer may end once its own calls have. It is at fault only if it is awaited after that. */
static void end_note(struct peer_health *c)
{
	if (!c->waited_ns)
		c->vain_ticks = 0;
	else if (c->waited_ns != c->vain_ns)
		c->vain_ticks++;
	c->vain_ns = c->waited_ns;
}

/* The deadline may be minutes away. */
static void silence_warn(const struct watchdog *w, const struct peer_health *c)
{
	char home[HOME_BYTES];

	if (MIN(contact_silence_ns(c), c->waited_ns) >= SUSPECT_MS * NS_PER_MS)
		log_warn(&w->group->log, "%s is awaited, and has not answered for %d s",
			 home_text(w->group, c->rank, c->worst, home), SUSPECT_MS / 1000);
}

/* A rank that has not answered for a deadline is overdue as soon as it is awaited. */
static bool is_overdue(const struct watchdog *w, const struct peer_health *c)
{
	if (c->vain_ticks >= VAIN_TICKS)
		return true;
	return c->waited_ns && (contact_silence_ns(c) >= w->timeout_ns + w->timeout_ns / 8 ||
				MIN(c->waited_ns, w->now_ns - c->excused_ns) >= w->timeout_ns);
}

static struct fault wait_fault(const struct watchdog *w, const struct peer_health *c)
{
	const struct ferry_group *g = w->group;
	struct fault f = {.got = g->opts.timeout_ms,
			  .who = c->rank,
			  .by = (uint16_t)g->view.rank,
			  .code = c->code,
			  .cause = contact_depth(w, c) == HEARTBEAT_DEPTH ? CAUSE_CYCLE
									  : CAUSE_LATE};

	if (c->ended)
		f.cause = CAUSE_ENDED;
	if (c->ended || !is_silent(w, c, c->worst))
		return f;
	f.rail = (uint8_t)c->worst;
	f.cause = CAUSE_SILENT;
	if (!c->ctrl && rail_is_deaf(w, f.rail)) {
		f.who = f.by;
		f.cause = CAUSE_DEAF;
	}
	return f;
}

/* With masks the group goes on without the rank, unless no one rank is at fault. */
static void sentence(struct watchdog *w, struct peer_health *c, const struct fault *f)
{
	if (!w->group->opts.masks || f->cause == CAUSE_CYCLE || c == &w->self)
		fault_declare(w->group, *f);
	else if (f->cause == CAUSE_DEAF)
		rank_exclude(w);
	else
		lapse_add(w, c, f);
}

/* A write fails if either end has: if the target still answers, it was this one. */
static void writes_judge(struct watchdog *w)
{
	const struct ferry_group *g = w->group;
	struct fault *f = &w->broken;
	struct peer_health *c;

	for (uint32_t i = 0; g->proxy && i < g->view.wires * g->wire.rails; i++) {
		uint32_t link = i / g->wire.rails, rail = i % g->wire.rails;
		int code = proxy_broken(g->proxy, rail, link);

		if (!code || f->code)
			continue;
		*f = (struct fault){code > 0 && code <= MAX_ERRNO ? code : EIO,
				    g->view.rank,
				    g->nodes.peers[link],
				    (uint16_t)g->view.rank,
				    FAULT_WRITE,
				    .rail = (uint8_t)rail};
		w->broken_ns = w->now_ns;
		if (g->opts.masks) {
			sentence(w, &w->contacts[link], f);
			f->code = FAULT_NONE;
		}
	}
	if (!f->code)
		return;
	c = &w->contacts[w->contact_of[f->want]];
	w->answers += c->rails[f->rail].heard_ns == w->now_ns;
	if (w->answers < ANSWERS &&
	    w->now_ns - w->broken_ns < MIN(w->timeout_ns * 3 / 4, ANSWER_MS * NS_PER_MS))
		return;
	/* With a long deadline, silence has not lasted long enough for rail_is_deaf(). */
	if (w->answers < ANSWERS &&
	    !(w->self.rails[f->rail].heartbeat.beat &&
	      w->self.rails[f->rail].silent_ns > (w->now_ns - w->broken_ns) / 2))
		f->who = f->want;
	sentence(w, c, f);
}

uint64_t blame_tick(struct watchdog *w)
{
	const struct ferry_group *g = w->group;
	struct peer_health *guilty = NULL;
	uint64_t longest_ns = waits_read(w), depth = HEARTBEAT_DEPTH;
	bool waits = false, asks;

	writes_judge(w);
	asks = w->broken.code || longest_ns >= MIN(w->timeout_ns / 16, 100 * NS_PER_MS);
	if (asks)
		w->troubled_ns = w->now_ns;
	for (struct peer_health *c = w->contacts; c < w->contacts + w->n; c++) {
		bool cycle;

		if (c->ctrl && g->proxy && !g->opts.masks)
			lag_note(w, c);
		if (c->heartbeat.beat & HEARTBEAT_MASKED && !heartbeat_is_joining(c->heartbeat))
			lapse_add(w, c, NULL);
		if (c->ended)
			end_note(c);
		if (!c->waited_ns)
			continue;
		silence_warn(w, c);
		waits = true;
		depth = MIN(depth, contact_depth(w, c) + 1);
		cycle = contact_depth(w, c) == HEARTBEAT_DEPTH && c->waited_ns >= w->timeout_ns;
		if ((cycle || is_overdue(w, c)) &&
		    (!guilty || contact_silence_ns(c) > contact_silence_ns(guilty)))
			guilty = c;
	}
	/* The caller's own masks, too, leave fewer ranks. */
	if (g->opts.masks && lapses_outweigh(w, NULL))
		rank_exclude(w);
	/* A wait on this rank's own work outlasts the wait behind it. */
	if (waits)
		w->self.excused_ns = w->now_ns;
	else if (MIN(w->self.waited_ns, w->now_ns - w->self.excused_ns) >= 2 * w->timeout_ns)
		guilty = &w->self;
	if (guilty && !w->broken.code) {
		struct fault f = wait_fault(w, guilty);

		sentence(w, guilty, &f);
	}
	return (waits ? depth : 0) | (asks ? HEARTBEAT_ASKS : 0);
}
