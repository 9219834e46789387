/* SPDX-License-Identifier: MIT */
/* Ranks that leave and join, one story a test. test/faults/histories.c draws others at random. */
#include "test/support/crowd.h"
#include "test/support/fakes.h"
#include "test/support/survivors.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(joins, .timeout = 300);

enum {
	GROWTH_BYTES = 256 << 10
};

/* How far the story has come, for those that wait for their cue. */
struct cues {
	uint32_t began, reached, given, stopped;
	bool replaces;
};

static struct cues *cues_of(const struct rank *r)
{
	return crowd_of(r)->arg;
}

static void cue(uint32_t *word)
{
	__atomic_add_fetch(word, 1, __ATOMIC_RELEASE);
}

static void story_run(struct team team, uint32_t capacity, void (*keeper)(struct rank *r))
{
	crowd_run(team, (struct crowd){.capacity = capacity}, sizeof(struct cues), keeper);
}

static void ranks_await(struct rank *keeper)
{
	for (uint32_t rank = 0; rank < crowd_of(keeper)->capacity; rank++)
		crowd_end(keeper, crowd_of(keeper)->pids[rank], 0);
}

static void stop_await(struct rank *keeper, uint32_t rank)
{
	while (!waitpid(crowd_of(keeper)->pids[rank], NULL, WUNTRACED | WNOHANG))
		rank_pause(keeper);
}

/* A founder may then stop: no other needs its proxy any more. */
static void life_begin(struct rank *r)
{
	if (!r->group) {
		OK(r, crowd_join(r));
		return;
	}
	round_trip_default(r);
	cue(&cues_of(r)->began);
	rank_await(r, &cues_of(r)->began, crowd_of(r)->founders);
}

static void newcomers_take(struct rank *r, uint32_t rank_bits)
{
	OK(r, crowd_admit(r, rank_bits));
	OK(r, ferry_mask_clear(r->group, r->stream));
}

/* ---- Graphs through a loss, a replacement and growth ---- */

struct loop {
	struct round_trip t;
	struct survivors survivors;
	void *graphs[2];
};

static void loop_open(struct rank *r, struct loop *l)
{
	*l = (struct loop){0};
	round_trip_plan_real(r, &l->t, DECODE, (struct shape){.experts = 12, .topk = 4});
	survivors_open(r, &l->survivors);
	round_trip_open(r, &l->t);
}

/* An answer must be where its token has arrived, so each call is checked before the next. */
static void loop_step(struct rank *r, struct loop *l)
{
	struct exchange *x = &l->t.x;
	void **graphs = l->graphs;

	for (int combines = 0; combines < 2; combines++) {
		survivors_begin(r, &l->survivors, &l->t);
		if (r->stream && !graphs[combines])
			stream_capture(r->stream);
		if (!graphs[combines])
			OK(r, combines ? exchange_combine(x, NULL)
				       : exchange_dispatch(x, ROUTE_FUSED, NULL));
		if (r->stream && !graphs[combines])
			graphs[combines] = stream_capture_end(r->stream);
		if (r->stream)
			stream_replay(r->stream, graphs[combines]);
		OK(r, rank_outcome(r, 0));
		(combines ? survivors_combined : survivors_dispatched)(r, &l->survivors, &l->t);
	}
}

static void loop_run(struct rank *r, struct loop *l, uint32_t masked)
{
	for (int step = 0; step < 3; step++)
		loop_step(r, l);
	CHECK(r, crowd_masked(r) == masked && !rank_stats(r).lost_calls,
	      "the wrong masks, or a loss");
}

static void loop_live(struct rank *r)
{
	const bool is_founder = r->group;
	struct loop l;

	if (!is_founder)
		OK(r, crowd_join(r));
	loop_open(r, &l);
	if (is_founder) {
		loop_run(r, &l, 0x30);
		if (r->id == 1)
			return;
		loop_run(r, &l, 0x32);
		cue(&cues_of(r)->reached);
		newcomers_take(r, 0x02);
	}
	if (r->id < 4) {
		loop_run(r, &l, 0x30);
		newcomers_take(r, 0x30);
	}
	loop_run(r, &l, 0);
	CHECK(r, rank_stats(r).nodes == 3, "the nodes");
}

static void loop_keep(struct rank *r)
{
	crowd_found(r, loop_live);
	crowd_end(r, crowd_of(r)->pids[1], 0);
	rank_await(r, &cues_of(r)->reached, 3);
	crowd_start(r, 1, loop_live);
	crowd_start(r, 4, loop_live);
	crowd_start(r, 5, loop_live);
	ranks_await(r);
}

Test(joins, graphs_outlive_a_forwarders_leave_its_replacement_and_growth)
{
	story_run((struct team){.ranks = 4}, 6, loop_keep);
}

/* ---- An earlier life ---- */

/* It wakes while its successor's rows wait in the buffers that were its own. */
static void lives_meet(struct rank *r)
{
	const bool is_earlier = r->group && r->id == 2;
	struct round_trip t;
	uint32_t call;

	life_begin(r);
	round_trip_plan_real(r, &t, DECODE, (struct shape){.tokens = 64});
	t.job.seed += is_earlier;
	round_trip_open(r, &t);
	if (is_earlier) {
		raise(SIGSTOP);
		exchange_dispatch(&t.x, ROUTE_FUSED, &call);
		rank_sleep_ms(300);
		return;
	}
	if (r->id != 2)
		newcomers_take(r, 1 << 2);
	DISPATCH(r, &t, &call);
	cue(&cues_of(r)->reached);
	rank_await(r, &cues_of(r)->given, 1);
	OK(r, ferry_complete(r->group, call, r->stream));
	COMBINE(r, &t, NULL);
	round_trip_check(r, &t);
	CHECK(r, !crowd_masked(r), "its farewell was taken for its successor's");
}

static void lives_keep(struct rank *r)
{
	pid_t earlier;

	crowd_found(r, lives_meet);
	earlier = crowd_of(r)->pids[2];
	stop_await(r, 2);
	crowd_start(r, 2, lives_meet);
	rank_await(r, &cues_of(r)->reached, 3);
	rank_sleep_ms(100);
	kill(earlier, SIGCONT);
	crowd_end(r, earlier, 0);
	cue(&cues_of(r)->given);
	ranks_await(r);
}

Test(joins, the_writes_and_messages_of_a_ranks_earlier_life_are_shut_out)
{
	const struct team team = {.ranks = 3, .per_node = 1};

	if (team_on_gpu())
		cr_skip_test("a stopped process would hold up MPS");
	story_run(team, 3, lives_keep);
}

Test(joins, so_they_are_on_efa)
{
	if (team_on_gpu())
		cr_skip_test("a stopped process would hold up MPS");
	fakes_start(NULL, "");
	story_run((struct team){.ranks = 3, .per_node = 1}, 3, lives_keep);
}

static void sleeper_wake(struct rank *r, struct round_trip *t)
{
	uint32_t call;
	int err;

	DISPATCH(r, t, &call);
	rank_sleep_ms(200);
	raise(SIGSTOP);
	err = ferry_complete(r->group, call, NULL);
	CHECK(r, err == -ENOTCONN || !err, ferry_last_error());
	if (!err && !rank_stats(r).lost_calls && !crowd_masked(r))
		DISPATCHED(r, t);
}

/*
 * Writes to the sleeper read their source only when it wakes. efa starts a large one once its
 * target answers, but forgets that with the address. A small one stays in the NIC if the way is
 * full.
 */
static void sleeper_pass(struct rank *r)
{
	const bool is_founder = r->group;
	const uint32_t hidden = cues_of(r)->replaces ? 128 : 8192;
	struct round_trip t, other;

	life_begin(r);
	round_trip_plan_real(r, &t, DECODE, (struct shape){.hidden = hidden});
	round_trip_plan(r, &other, DECODE, (struct shape){.tokens = 1, .hidden = hidden});
	round_trip_open(r, &t);
	round_trip_open(r, &other);
	if (is_founder && r->id == 2) {
		sleeper_wake(r, &t);
		return;
	}
	if (is_founder) {
		rank_await(r, &cues_of(r)->given, 1);
		rank_sleep_ms(300 * r->id);
		DISPATCH(r, &t, NULL);
		OK(r, ferry_mask_set(r->group, 2, NULL));
	}
	if (is_founder && cues_of(r)->replaces)
		newcomers_take(r, 1 << 2);
	for (int i = 0; i < 4; i++)
		DISPATCH(r, &other, NULL);
	cue(&cues_of(r)->reached);
	rank_await(r, &cues_of(r)->given, 2);
}

static void sleeper_keep(struct rank *r)
{
	const bool replaces = cues_of(r)->replaces;
	pid_t sleeper;

	crowd_found(r, sleeper_pass);
	sleeper = crowd_of(r)->pids[2];
	stop_await(r, 2);
	cue(&cues_of(r)->given);
	if (replaces)
		crowd_start(r, 2, sleeper_pass);
	rank_await(r, &cues_of(r)->reached, 2 + replaces);
	kill(sleeper, SIGCONT);
	rank_sleep_ms(300);
	/* The others would not take leave of it, and cxi aborts at a peer that is closing. */
	if (replaces)
		crowd_end(r, sleeper, 0);
	cue(&cues_of(r)->given);
	ranks_await(r);
}

static void sleeper_run(bool replaces)
{
	if (team_on_gpu())
		cr_skip_test("a stopped process would hold up MPS");
	fakes_start(NULL, "");
	crowd_run((struct team){.ranks = 3, .per_node = 1, .timeout_ms = 3000},
		  (struct crowd){.capacity = 3, .arg = &(struct cues){.replaces = replaces}},
		  sizeof(struct cues), sleeper_keep);
}

Test(joins, a_masked_rank_that_wakes_gets_nothing_of_later_calls)
{
	sleeper_run(false);
}

Test(joins, nor_does_it_get_what_was_meant_for_its_successor)
{
	sleeper_run(true);
}

/* ---- Many lives ---- */

static uint32_t lives_count(void)
{
	return getenv("TEST_LONG") ? 200 : 12;
}

static void loss_meet(struct rank *r, uint32_t nth)
{
	struct round_trip t;

	round_trip_plan_real(r, &t, DECODE, (struct shape){.hidden = 8192});
	round_trip_open(r, &t);
	cue(&cues_of(r)->reached);
	rank_await(r, &cues_of(r)->stopped, nth);
	DISPATCH(r, &t, NULL);
	round_trip_close(r, &t);
}

/*
 * Rank 0 sees rank 1 replaced on its own node, and rank 2 on another. Every second life is killed,
 * and rank 2's has writes under way to it then, which a provider may never end.
 */
static void lives_pass(struct rank *r)
{
	const bool is_killed = r->id % 3 && cues_of(r)->given % 2;
	size_t used = 0;
	int files = 0;

	if (!r->group)
		OK(r, crowd_join(r));
	round_trip_default(r);
	if (is_killed)
		pause();
	for (uint32_t round = 1; r->id % 3 == 0 && round <= lives_count(); round++) {
		if (round % 2 == 0)
			loss_meet(r, round / 2);
		newcomers_take(r, 0x06);
		round_trip_default(r);
		if (round == lives_count() / 3) {
			used = rank_memory_used(r);
			files = folder_entries("/proc/self/fd");
		}
	}
	CHECK(r, !files || folder_entries("/proc/self/fd") <= files + 2, "files have piled up");
#ifdef __SANITIZE_ADDRESS__ /* which holds on to what is freed */
	used = 0;
#endif
	CHECK(r, !used || rank_memory_used(r) < used + GROWTH_BYTES, "memory grew");
}

static void many_lives_keep(struct rank *r)
{
	crowd_found(r, lives_pass);
	for (uint32_t round = 1; round <= lives_count(); round++) {
		const int signal = round % 2 ? 0 : SIGKILL;

		if (signal) {
			rank_await(r, &cues_of(r)->reached, round);
			kill(crowd_of(r)->pids[2], SIGSTOP);
			cue(&cues_of(r)->stopped);
			rank_sleep_ms(50);
		}
		for (uint32_t rank = 1; rank <= 2; rank++)
			crowd_end(r, crowd_of(r)->pids[rank], signal);
		cue(&cues_of(r)->given);
		for (uint32_t rank = 1; rank <= 2; rank++)
			crowd_start(r, rank, lives_pass);
	}
	ranks_await(r);
}

static void many_lives_run(void)
{
	if (team_on_gpu())
		cr_skip_test("a GPU's free memory follows all of its processes");
	log_capture();
	story_run((struct team){.ranks = 4}, 4, many_lives_keep);
}

Test(joins, replacements_take_no_more_memory_or_files)
{
	many_lives_run();
}

/* An older efa keeps a file mapped for each peer that it has had on its own machine. */
Test(joins, nor_do_they_on_efa)
{
	fakes_start(NULL, "");
	libfabric_needed(119);
	many_lives_run();
}

/* ---- Refusals ---- */

static void stranger_try(struct rank *r)
{
	struct ferry_store store = crowd_store(r), broken = store;
	struct ferry_opts opts = crowd_opts(r);

	broken.get = NULL;
	REFUSED(r, ferry_group_join(&opts, &broken, &r->group), EINVAL, "set or get is NULL");
	opts.secret = NULL;
	REFUSED(r, ferry_group_join(&opts, &store, &r->group), EINVAL, "only its holders can join");
	opts.secret = "short";
	REFUSED(r, ferry_group_join(&opts, &store, &r->group), EINVAL, "give it 16 or more");
	opts.secret = CROWD_SECRET "?";
	REFUSED(r, ferry_group_join(&opts, &store, &r->group), EACCES, "secret");
	opts = crowd_opts(r);
	opts.rank = 9;
	REFUSED(r, ferry_group_join(&opts, &store, &r->group), EINVAL, "the group has room for 3");
	opts.rank = 1;
	store.timeout_ms = 300;
	REFUSED(r, ferry_group_join(&opts, &store, &r->group), ETIMEDOUT,
		"no rank admitted rank 1");
	cue(&cues_of(r)->given);
}

static void member_refuse(struct rank *r)
{
	struct ferry_store store = crowd_store(r);
	const uint32_t beyond = 3, vacant = 2, mate = 1;

	store.timeout_ms = 100;
	REFUSED(r, ferry_group_admit(r->group, &store, &beyond, 1), EINVAL, "to a group of 3");
	REFUSED(r, ferry_group_admit(r->group, &store, &r->id, 1), EINVAL, "cannot admit");
	REFUSED(r, ferry_group_admit(r->group, &store, NULL, 1), EINVAL, "ranks is NULL");
	REFUSED(r, ferry_group_admit(r->group, &store, &vacant, 1), ETIMEDOUT, "no new card");
	rank_await(r, &cues_of(r)->given, 1);
	if (r->id != mate)
		REFUSED(r, ferry_group_admit(r->group, &store, &mate, 1), ETIMEDOUT,
			"end it first");
	OK(r, rank_outcome(r, ferry_barrier(r->group, r->stream)));
	CHECK(r, crowd_masked(r) == 1 << vacant, "a refusal has cost a rank");
}

static void refusals_keep(struct rank *r)
{
	crowd_found(r, member_refuse);
	crowd_start(r, 2, stranger_try);
	ranks_await(r);
}

Test(joins, a_stranger_or_a_second_holder_of_a_place_is_refused_and_the_group_goes_on)
{
	story_run((struct team){.ranks = 2}, 3, refusals_keep);
}

static void options_try(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	const uint32_t rank = 3;

	BAD_CREATE(true, capacity, 6, EINVAL, "without a secret");
	BAD_CREATE(true, secret, CROWD_SECRET, EINVAL, "masks");
	opts.masks = 1;
	opts.secret = CROWD_SECRET;
	BAD_CREATE(true, capacity, 3, EINVAL, "capacity");
	BAD_CREATE(false, capacity, 6, EINVAL, "capacity");
	BAD_CREATE(false, secret, CROWD_SECRET "?", EINVAL, "secret");
	opts.secret = NULL;
	OK(r, ferry_group_create(&opts, &r->group));
	REFUSED(r, ferry_group_admit(r->group, NULL, &rank, 1), ENOTSUP, "without a `secret`");
}

Test(joins, bad_options_are_refused)
{
	team_run((struct team){.no_group = true}, options_try);
}
