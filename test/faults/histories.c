/* SPDX-License-Identifier: MIT */
/*
 * Seeded histories of a group whose ranks are killed, stopped, leave, join and are replaced, at any
 * moment of its calls and of each other. scripts/soak sets their number.
 *
 * A history is a few scenes. In each, the ranks may admit newcomers and clear their masks, and then
 * walk on, while the keeper strikes. Every element of every call is checked.
 */
#include "test/support/crowd.h"
#include "test/support/fakes.h"
#include "test/support/walk.h"
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(histories, .timeout = 86400);

enum {
	SCENES = 6, /* of which the last is calm */
	MOVES = 12,
	BARRIERS = 3, /* by the last of which all have the same view */
	DEADLINE_MS = 2000,
	HANG_S = 120,
	PLACE_BYTES = 1 << 20,
};

enum blow {
	BLOW_NONE,
	BLOW_KILL,
	BLOW_LEAVE,
	BLOW_PAUSE,   /* for much less than the deadline */
	BLOW_STOP,    /* until the scene has ended, or longer */
	BLOW_RESTART, /* a newcomer is killed, and another takes its place */
	BLOWS,
};

struct scene {
	uint32_t players, newcomers, victims; /* a bit for each rank */
	enum blow blow;
	bool clears, admits_beside_calls;
};

struct report {
	uint32_t scenes; /* that it has ended */
	uint32_t masked, lost_calls;
	bool is_out, has_gone;
};

struct history {
	uint64_t seed;
	struct scene scenes[SCENES];
	uint32_t founded;	/* ranks */
	uint32_t begun, struck; /* scenes */
	struct report reports[CROWD_PLACES];
};

static struct history *history_of(const struct rank *r)
{
	return crowd_of(r)->arg;
}

static bool has(uint32_t bits, uint32_t rank)
{
	return bits >> rank & 1;
}

#define each_rank(rank, bits)                                                                      \
	for (uint32_t rank = 0; (rank) < CROWD_PLACES; (rank)++)                                   \
		if (has(bits, rank))

/* ---- A rank ---- */

struct player {
	struct rank *r;
	struct walk walk;
	uint32_t nth; /* of its scene */
	const struct scene *scene;
	size_t heap_bytes; /* after its first scene, as is the next */
	int files;
};

static void *admission_run(void *arg)
{
	const struct player *p = arg;
	const int err = crowd_admit(p->r, p->scene->newcomers);

	CHECK(p->r, !err || (err == -ETIMEDOUT && p->scene->blow), ferry_last_error());
	return NULL;
}

static int moves_make(struct player *p)
{
	int err = 0;

	for (int move = 0; !err && move < MOVES; move++)
		err = walk_move(p->r, &p->walk);
	return err ? err : walk_finish(p->r, &p->walk);
}

static int outcome_check(struct player *p, int err)
{
	CHECK(p->r, !err || err == -ENOTCONN, ferry_last_error());
	walk_give_up(p->r, &p->walk);
	return err;
}

static void newcomers_admit(struct player *p)
{
	pthread_t thread;

	CHECK(p->r, !pthread_create(&thread, NULL, admission_run, p), "no thread");
	if (p->scene->admits_beside_calls)
		outcome_check(p, moves_make(p));
	pthread_join(thread, NULL);
}

/* A newcomer has reset its masks already, and may or may not do so again. */
static int masks_lift(struct player *p)
{
	struct rank *r = p->r;

	walk_restart(&p->walk, history_of(r)->seed + p->nth);
	if (has(p->scene->newcomers, r->id) && one_in(&p->walk.own, 2))
		return 0;
	if (one_in(&p->walk.own, 2))
		return ferry_mask_reset(r->group, r->stream);
	return ferry_mask_clear(r->group, r->stream);
}

/* A place's first link takes a file and the provider's buffers. joins.c has many lives in one. */
static void growth_check(struct player *p)
{
	const int files = folder_entries("/proc/self/fd");

	if (!p->files) {
		p->heap_bytes = heap_used();
		p->files = files;
	}
	CHECK(p->r, files <= p->files + (int)p->r->ranks, "files have piled up");
	CHECK(p->r, heap_used() <= p->heap_bytes + (size_t)PLACE_BYTES * p->r->ranks,
	      "memory grew");
}

/* False if it has left. The second walk comes after the blow. */
static bool scene_play(struct player *p)
{
	struct rank *r = p->r;
	const uint32_t lost_before = rank_stats(r).lost_calls;
	struct report *report = &history_of(r)->reports[r->id];
	int err = 0;

	if (p->scene->newcomers && !has(p->scene->newcomers, r->id))
		newcomers_admit(p);
	if (p->scene->clears)
		err = masks_lift(p);
	if (!err)
		err = moves_make(p);
	if (p->scene->blow == BLOW_LEAVE && has(p->scene->victims, r->id)) {
		outcome_check(p, err);
		return false;
	}
	if (!err)
		rank_await(r, &history_of(r)->struck, p->nth + 1);
	if (!err)
		err = moves_make(p);
	for (int i = 0; !err && i < BARRIERS; i++)
		err = rank_outcome(r, ferry_barrier(r->group, r->stream));
	outcome_check(p, err);
	/* One that has been replaced has no part in the history any more. */
	if (crowd_of(r)->pids[r->id] != getpid())
		return false;
	growth_check(p);
	report->is_out = err;
	report->masked = crowd_masked(r);
	report->lost_calls = rank_stats(r).lost_calls - lost_before;
	__atomic_store_n(&report->scenes, p->nth + 1, __ATOMIC_RELEASE);
	return true;
}

static void history_play(struct rank *r)
{
	struct history *h = history_of(r);
	struct player p = {r, .nth = __atomic_load_n(&h->begun, __ATOMIC_ACQUIRE) - 1};
	const int err = r->group ? 0 : crowd_join(r);
	bool stays = !err;

	CHECK(r, !err || (err == -ETIMEDOUT && h->scenes[p.nth].blow), ferry_last_error());
	if (stays)
		walk_open(r, &p.walk, h->seed, h->seed % 4);
	__atomic_add_fetch(&h->founded, 1, __ATOMIC_RELEASE);
	for (; stays && p.nth < SCENES; p.nth++) {
		rank_await(r, &h->begun, p.nth + 1);
		p.scene = &h->scenes[p.nth];
		snprintf(r->note, sizeof(r->note), ", seed %llu, scene %u, blow %u",
			 (unsigned long long)h->seed, p.nth, p.scene->blow);
		if (has(p.scene->players, r->id))
			stays = scene_play(&p);
	}
	if (crowd_of(r)->pids[r->id] == getpid())
		__atomic_store_n(&h->reports[r->id].has_gone, true, __ATOMIC_RELEASE);
}

/* ---- The keeper ---- */

struct keeper {
	struct rank *r;
	struct crowd *crowd;
	struct history *history;
	uint64_t state;
	uint32_t members;  /* of the view */
	uint32_t outcasts; /* alive and masked, but linked with all members */
	uint32_t stopped;  /* since an earlier scene */
	pid_t zombie;	   /* stopped, and replaced */
};

static uint32_t count(uint32_t bits)
{
	return (uint32_t)__builtin_popcount(bits);
}

/* Up to so many of these ranks. */
static uint32_t ranks_draw(struct keeper *k, uint32_t from, uint32_t most)
{
	uint32_t drawn = 0;

	while (count(drawn) < most && drawn != from)
		drawn |= from & 1U << random_below(&k->state, CROWD_PLACES);
	return drawn;
}

static void ranks_end(struct keeper *k, uint32_t ranks, int signal)
{
	each_rank (rank, ranks)
		crowd_end(k->r, k->crowd->pids[rank], signal);
}

static void ranks_signal(const struct keeper *k, uint32_t ranks, int signal)
{
	each_rank (rank, ranks)
		kill(k->crowd->pids[rank], signal);
}

static void reports_await(struct keeper *k, uint32_t ranks, uint32_t scenes)
{
	each_rank (rank, ranks)
		while (__atomic_load_n(&k->history->reports[rank].scenes, __ATOMIC_ACQUIRE) <
			       scenes &&
		       !__atomic_load_n(&k->history->reports[rank].has_gone, __ATOMIC_ACQUIRE))
			crowd_pause(k->r, rank);
}

/* A stopped rank that is its node's only one may be replaced as it is. The others wake, or die. */
static void stopped_settle(struct keeper *k, uint32_t nth, struct scene *s)
{
	each_rank (rank, k->stopped) {
		if (k->r->team->per_node == 1 && !k->zombie && one_in(&k->state, 2)) {
			k->zombie = k->crowd->pids[rank];
			s->newcomers |= 1U << rank;
		} else if (one_in(&k->state, 4)) {
			ranks_end(k, 1U << rank, SIGKILL);
		} else {
			ranks_signal(k, 1U << rank, SIGCONT);
			reports_await(k, 1U << rank, nth);
			CHECK(k->r, k->history->reports[rank].is_out,
			      "a rank that was stopped went on alone");
			k->outcasts |= 1U << rank;
		}
	}
	k->stopped = 0;
}

/* Two members stay well, and those that are only late stay fewer, or none could tell who is out. */
static void scene_draw(struct keeper *k, uint32_t nth, struct scene *s)
{
	const uint32_t spare = count(k->members) - 2;
	uint32_t empty;

	stopped_settle(k, nth, s);
	empty = ((1U << k->crowd->capacity) - 1) & ~(k->members | k->outcasts | s->newcomers);
	if (nth == SCENES - 1)
		s->newcomers |= empty;
	else if (nth && (!spare || one_in(&k->state, 2)))
		s->newcomers |= ranks_draw(k, empty, 1 + random_below(&k->state, 2));
	s->clears = s->newcomers || nth == SCENES - 1 || one_in(&k->state, 3);
	s->admits_beside_calls = one_in(&k->state, 2);
	s->players = k->members | (s->clears ? k->outcasts | s->newcomers : 0);
	s->blow = nth < SCENES - 1 ? random_below(&k->state, BLOWS) : BLOW_NONE;
	if (s->blow == BLOW_RESTART)
		s->victims = ranks_draw(k, s->newcomers, 1);
	else if (s->blow == BLOW_KILL && one_in(&k->state, 3))
		s->victims = ranks_draw(k, k->members, spare < 2 ? spare : 2);
	else if (s->blow)
		s->victims = ranks_draw(k, k->members, spare || s->blow == BLOW_PAUSE);
	if (s->blow && !s->victims) {
		s->victims = ranks_draw(k, s->newcomers, 1);
		s->blow = s->victims ? BLOW_KILL : BLOW_NONE;
	}
}

static void newcomers_start(struct keeper *k, uint32_t ranks)
{
	each_rank (rank, ranks) {
		k->history->reports[rank] = (struct report){0};
		crowd_start(k->r, rank, history_play);
	}
}

static void blow_strike(struct keeper *k, const struct scene *s)
{
	usleep(random_below(&k->state, s->newcomers ? 200000 : 20000));
	if (s->blow == BLOW_KILL || s->blow == BLOW_RESTART)
		ranks_end(k, s->victims, SIGKILL);
	if (s->blow == BLOW_RESTART)
		newcomers_start(k, s->victims);
	if (s->blow == BLOW_PAUSE || s->blow == BLOW_STOP)
		ranks_signal(k, s->victims, SIGSTOP);
	if (s->blow == BLOW_PAUSE) {
		rank_sleep_ms(k->r->team->timeout_ms / 10);
		ranks_signal(k, s->victims, SIGCONT);
	}
}

/* A blow may cost a newcomer its place, or an outcast. It costs no other member. */
static void scene_check(struct keeper *k, const struct scene *s, uint32_t present)
{
	const struct report *reports = k->history->reports;
	const bool is_calm = !s->blow || s->blow == BLOW_PAUSE;
	const uint32_t safe = is_calm ? s->players : k->members & ~s->victims;
	const uint32_t view =
		((1U << k->crowd->capacity) - 1) & ~reports[__builtin_ctz(safe)].masked;

	CHECK(k->r, !(safe & ~view), log_find("masked rank"));
	CHECK(k->r, !(view & ~present), "a rank that is gone is not masked");
	each_rank (rank, view) {
		CHECK(k->r, !reports[rank].is_out, log_find("readmits"));
		CHECK(k->r, !(reports[rank].masked & view), "the survivors differ in their masks");
		CHECK(k->r,
		      !is_calm || !s->clears || s->admits_beside_calls || !reports[rank].lost_calls,
		      "a call was lost, and no rank");
	}
	k->members = view;
}

static void scene_run(struct keeper *k, uint32_t nth)
{
	struct scene *s = &k->history->scenes[nth];
	const pid_t zombie = k->zombie;
	uint32_t present;

	scene_draw(k, nth, s);
	snprintf(k->r->note, sizeof(k->r->note), ", seed %llu, scene %u, blow %u",
		 (unsigned long long)k->history->seed, nth, s->blow);
	if (getenv("FERRY_DEBUG"))
		fprintf(stderr, "%u a node%s: players %x, newcomers %x, victims %x, clears %d\n",
			k->r->team->nodes ? 0 : k->r->team->per_node, k->r->note, s->players,
			s->newcomers, s->victims, s->clears);
	__atomic_store_n(&k->history->begun, nth + 1, __ATOMIC_RELEASE);
	if (!nth)
		crowd_found(k->r, history_play);
	rank_await(k->r, &k->history->founded, k->crowd->founders);
	newcomers_start(k, s->newcomers);
	if (zombie)
		kill(zombie, SIGCONT);
	blow_strike(k, s);
	__atomic_store_n(&k->history->struck, nth + 1, __ATOMIC_RELEASE);
	present = s->players;
	if (s->blow == BLOW_KILL || s->blow == BLOW_LEAVE || s->blow == BLOW_STOP)
		present &= ~s->victims;
	reports_await(k, present, nth + 1);
	/* A fake NIC stops with its process, and efa does not close before its sends have ended. */
	if (zombie) {
		crowd_end(k->r, zombie, s->blow == BLOW_STOP ? SIGKILL : 0);
		k->zombie = 0;
	}
	if (k->zombie && (s->blow == BLOW_LEAVE || nth == SCENES - 1))
		kill(k->zombie, SIGCONT);
	if (s->blow == BLOW_LEAVE)
		ranks_end(k, s->victims, 0);
	scene_check(k, s, present);
	/* Whoever has missed a join is not linked with all, and so cannot come back. */
	if (s->blow == BLOW_STOP && s->newcomers)
		ranks_end(k, s->victims, SIGKILL);
	else if (s->blow == BLOW_STOP)
		k->stopped = s->victims;
	ranks_end(k, present & ~k->members, SIGKILL);
	k->outcasts &= ~s->players;
}

static void history_keep(struct rank *r)
{
	struct keeper k = {r, crowd_of(r), history_of(r), .state = history_of(r)->seed};

	alarm(HANG_S);
	k.members = (1U << k.crowd->founders) - 1;
	for (uint32_t nth = 0; nth < SCENES; nth++)
		scene_run(&k, nth);
	ranks_end(&k, k.members, 0);
	if (k.zombie)
		crowd_end(r, k.zombie, SIGKILL);
}

static void history_run(uint64_t seed, const char *provider)
{
	uint64_t state = ~seed;
	uint32_t nodes[MOST_RANKS];
	struct team team = team_draw(&state, 3, true, nodes);
	const uint32_t capacity = team.ranks;

	team.ranks = 2 + random_below(&state, capacity - 1);
	team.per_node = 1 + random_below(&state, 4);
	/* Uneven nodes, in any order. */
	if (team.per_node == 1 || !one_in(&state, 4))
		team.nodes = NULL;
	team.provider = provider;
	team.timeout_ms = (uint32_t)team_number("TEST_DEADLINE_MS", DEADLINE_MS);
	crowd_run(team,
		  (struct crowd){.capacity = capacity,
				 .join_ms = 2 * team.timeout_ms,
				 .arg = &(struct history){.seed = seed}},
		  sizeof(struct history), history_keep);
}

/* Unless a provider is asked for, they take turns on tcp and on efa. */
Test(histories, ranks_come_and_go_and_every_element_is_right)
{
	const bool mixes = !getenv("TEST_PROVIDER"), on_tcp = !strcmp(team_provider(), "tcp");

	if (team_on_gpu())
		cr_skip_test("its processes would take turns on the GPU");
	if (!getenv("FERRY_DEBUG"))
		log_capture();
	fakes_start(NULL, "");
	each_seed (seed, 0, 4)
		history_run(seed, on_tcp && (!mixes || seed / 4 % 2 == seed % 2) ? "tcp" : NULL);
}
