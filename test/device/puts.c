/* SPDX-License-Identifier: MIT */
/* Puts, signals and barriers from a caller's kernel, and from the host. */
#include "test/device/script.h"
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(puts, .timeout = 240);

enum {
	COOPS = 3,
	BARRIER = COOPS, /* the signal after the coops' own */
	BURST = 4,	 /* puts that one signal follows */
	GUARD_BYTES = 40,
	SIGNALS = COOPS + 1,
};

/* A put of a walk. Its slot has guards on both sides, and all ranks can work it out. */
struct piece {
	uint64_t from_offset, to_offset, bytes, pattern;
};

struct walk {
	uint64_t seed;
	uint32_t ranks, rounds, most_bytes;
	enum ferry_coop coop;
};

static uint64_t slot_bytes(const struct walk *w)
{
	return w->most_bytes + 3 * GUARD_BYTES;
}

static uint64_t slot_at(const struct walk *w, uint32_t rank, uint32_t coop, uint32_t nth)
{
	return (((uint64_t)rank * COOPS + coop) * BURST + nth) * slot_bytes(w);
}

/* Sizes gather about 0 and the largest that goes in a cell. Both ends have any alignment. */
static struct piece piece_of(const struct walk *w, uint32_t round, uint32_t from, uint32_t to,
			     uint32_t coop, uint32_t nth)
{
	uint64_t state =
		w->seed << 40 | (uint64_t)round << 24 | from << 16 | to << 8 | coop << 4 | nth;
	const uint32_t sizes[] = {random_below(&state, 20),
				  FERRY_SMALL_BYTES - 3 + random_below(&state, 6),
				  random_below(&state, w->most_bytes)};
	const uint32_t skew = random_below(&state, 32);

	return (struct piece){
		slot_at(w, to, coop, nth) + skew,
		slot_at(w, from, coop, nth) + GUARD_BYTES +
			(random_below(&state, 2) ? skew + 8 : random_below(&state, 32)),
		sizes[random_below(&state, LENGTH(sizes))],
		random_next(&state) | 1,
	};
}

/* Only the last put of a burst has a signal. Each source is wiped as soon as it may be. */
static void bursts_send(struct script *s, const struct walk *w, uint32_t round, uint32_t coop,
			char *in, char *out)
{
	for (uint32_t i = 0; i < w->ranks * BURST; i++) {
		const uint32_t to = i / BURST, nth = i % BURST;
		const struct piece p = piece_of(w, round, s->rank->id, to, coop, nth);

		STEP(s, coop, DO_FILL, .to = out, .to_offset = p.from_offset, .bytes = p.bytes,
		     .value = p.pattern);
		STEP(s, coop, DO_PUT, .rank = to,
		     .signal = nth == BURST - 1 ? coop : FERRY_NO_SIGNAL, .to = in, .from = out,
		     .to_offset = p.to_offset, .from_offset = p.from_offset, .bytes = p.bytes);
	}
	STEP(s, coop, DO_FLUSH);
	for (uint32_t to = 0; to < w->ranks; to++)
		STEP(s, coop, DO_FILL, .to = out, .to_offset = slot_at(w, to, coop, 0),
		     .bytes = BURST * slot_bytes(w));
}

static void bursts_check(struct script *s, const struct walk *w, uint32_t round, uint32_t coop,
			 char *in)
{
	for (uint32_t i = 0; i < w->ranks * BURST; i++) {
		const uint32_t from = i / BURST, nth = i % BURST;
		const struct piece p = piece_of(w, round, from, s->rank->id, coop, nth);

		if (!nth)
			STEP(s, coop, DO_WAIT, .rank = from, .signal = coop, .value = round + 1);
		STEP(s, coop, DO_CHECK, .to = in, .to_offset = p.to_offset, .bytes = p.bytes,
		     .value = p.pattern);
		STEP(s, coop, DO_FILL, .to = in, .to_offset = p.to_offset, .bytes = p.bytes);
		STEP(s, coop, DO_CHECK, .to = in, .to_offset = slot_at(w, from, coop, nth),
		     .bytes = slot_bytes(w));
	}
}

static void walk_run(struct rank *r)
{
	const struct walk *w = r->team->arg;
	const size_t bytes = slot_at(w, w->ranks, 0, 0);
	char *in = array_of_zeros(r, bytes), *out = array_of_zeros(r, bytes);
	struct script s;

	snprintf(r->note, sizeof(r->note), ", TEST_SEED=%llu", (unsigned long long)w->seed);
	script_open(r, &s, w->coop, COOPS, 7 * BURST * w->ranks);
	for (uint32_t round = 0; round < w->rounds; round++) {
		for (uint32_t coop = 0; coop < COOPS; coop++) {
			bursts_send(&s, w, round, coop, in, out);
			bursts_check(&s, w, round, coop, in);
		}
		script_run(&s);
		STEP(&s, 0, DO_BARRIER, .signal = BARRIER);
		script_run(&s);
	}
	script_close(&s);
	OK(r, ferry_array_free(r->group, out));
}

static void walks_run(uint64_t seeds)
{
	const uint64_t first = team_number("TEST_SEED", 0);

	for (uint64_t seed = first; seed < first + seeds; seed++) {
		uint64_t state = seed;
		struct walk w = {seed, 3 + random_below(&state, 3), 6, 3000, seed % 3};
		uint32_t nodes[5] = {0, 1};

		for (uint32_t rank = 2; rank < w.ranks; rank++)
			nodes[rank] = random_below(&state, 3);
		team_run((struct team){.ranks = w.ranks,
				       .nodes = nodes,
				       .signals = SIGNALS,
				       .sms = STANDIN_SMS,
				       .arg = &w},
			 walk_run);
	}
}

Test(puts, change_only_their_own_bytes_and_come_before_their_signals)
{
	walks_run(team_number("TEST_SEEDS", 3));
}

Test(puts, keep_that_order_on_nics_that_keep_none)
{
	fakes_start(NULL, "nics=8 delay_us=400 drop=20");
	walks_run(2);
}

Test(puts, keep_it_in_the_memory_that_the_nic_reaches)
{
	standin_start("cxi-2.5", "latency_ns=5000");
	walks_run(3);
}

/* Each signal must vouch for its own word, though far more are put than a ring holds. */
static void flood_run(struct rank *r)
{
	enum {
		EACH = 3 * FERRY_PUTS_UNDER_WAY / 2,
		WORD = 8
	};
	const uint32_t peer = (r->id + r->ranks - 1) % r->ranks, next = (r->id + 1) % r->ranks;
	char *in = array_of_zeros(r, (size_t)COOPS * EACH * WORD);
	char *out = array_of_zeros(r, (size_t)COOPS * WORD);
	struct round_trip t;
	struct script s;

	round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 40});
	round_trip_open(r, &t);
	script_open(r, &s, FERRY_THREAD, 2 * COOPS, 3 * EACH);
	for (uint32_t i = 0; i < COOPS * EACH; i++) {
		const uint32_t coop = i / EACH;
		const uint64_t at = (uint64_t)i * WORD, from = (uint64_t)coop * WORD;

		STEP(&s, coop, DO_FILL, .to = out, .to_offset = from, .bytes = WORD,
		     .value = i + 1);
		STEP(&s, coop, DO_PUT, .rank = next, .signal = coop, .to = in, .from = out,
		     .to_offset = at, .from_offset = from, .bytes = WORD);
		STEP(&s, COOPS + coop, DO_WAIT_NEXT, .rank = peer, .signal = coop, .value = 1);
		STEP(&s, COOPS + coop, DO_CHECK, .to = in, .to_offset = at, .bytes = WORD,
		     .value = i + 1);
	}
	script_load(&s);
	script_start(&s);
	for (int step = 0; step < 10; step++)
		round_trip_run(r, &t);
	script_check(&s, script_end(&s));
	script_close(&s);
	round_trip_close(r, &t);
}

Test(puts, a_full_ring_pushes_back_also_on_dispatches_and_combines)
{
	team_run((struct team){.signals = SIGNALS, .sms = STANDIN_SMS}, flood_run);
}

static void flood_behind_a_stall(struct rank *r)
{
	pthread_t timer;

	rank_meet(r);
	timer = fakes_stall(r->id == 1, 300);
	flood_run(r);
	pthread_join(timer, NULL);
}

Test(puts, numbers_wrap_on_nics_that_stall_and_drop)
{
	fakes_start(NULL, "drop=50");
	team_run((struct team){.ranks = 3, .per_node = 1, .signals = SIGNALS, .sms = STANDIN_SMS},
		 flood_behind_a_stall);
}

/* Far more coops than a ring has room for, so that most wait for it at once. */
static void crowd_run(struct rank *r)
{
	const uint32_t coops = r->stream ? 4096 : 16, each = 20000 / coops;
	char *array = array_of_zeros(r, 2 * (size_t)coops);
	struct script s;

	script_open(r, &s, FERRY_THREAD, coops, 4);
	for (uint32_t i = 0; i < coops; i++) {
		STEP(&s, i, DO_FILL, .to = array, .to_offset = i, .bytes = 1, .value = i + 1);
		STEP(&s, i, DO_PUT, .rank = !r->id, .again = each - 1, .to = array, .from = array,
		     .to_offset = coops + i, .from_offset = i, .bytes = 1);
		STEP(&s, i, DO_WAIT, .rank = !r->id, .value = (uint64_t)coops * each);
		STEP(&s, i, DO_CHECK, .to = array, .to_offset = coops + i, .bytes = 1,
		     .value = i + 1);
	}
	script_run(&s);
	script_close(&s);
}

Test(puts, a_crowd_of_threads_shares_one_signal)
{
	team_run((struct team){.ranks = 2, .per_node = 1, .signals = 1}, crowd_run);
	team_run((struct team){.ranks = 2, .signals = 1}, crowd_run);
}

static void pointers_run(struct rank *r)
{
	char *array = array_of_zeros(r, 100);
	struct script s;

	script_open(r, &s, FERRY_WARP, 1, 4);
	STEP(&s, 0, DO_PEER_FILL, .rank = r->id ^ 1, .to = array + 10, .bytes = 90,
	     .value = r->id + 1);
	STEP(&s, 0, DO_BARRIER);
	STEP(&s, 0, DO_CHECK, .to = array + 10, .bytes = 90, .value = (r->id ^ 1) + 1);
	script_run(&s);
	for (uint32_t bad = 0; bad < 3; bad++) {
		const uint32_t ranks[] = {r->id ^ 2, r->ranks, r->id};

		STEP(&s, 0, DO_PEER_FILL, .rank = ranks[bad], .to = array + (size_t)bad * 50);
		script_load(&s);
		script_start(&s);
		CHECK(r, script_end(&s).wrong_step == 1, "a pointer where there is none");
	}
	script_close(&s);
}

Test(puts, only_a_node_peers_array_has_a_pointer)
{
	team_run((struct team){.signals = 1}, pointers_run);
}

static void replays_run(struct rank *r)
{
	enum {
		BYTES = 5000
	};
	const uint32_t next = (r->id + 1) % r->ranks, peer = (r->id + r->ranks - 1) % r->ranks;
	char *in = array_of_zeros(r, 2 * (size_t)BYTES), *out = array_of_zeros(r, BYTES);
	struct script s;
	void *graph;

	script_open(r, &s, FERRY_BLOCK, 1, 6);
	stream_capture(s.stream);
	OK(r, ferry_put(r->group, next, in, BYTES, out, 0, BYTES, 2, s.stream));
	OK(r, ferry_wait(r->group, peer, 2, 1, s.stream));
	script_start(&s);
	graph = stream_capture_end(s.stream);
	CHECK(r, graph, "the capture was spoilt");
	rank_meet(r);
	for (uint64_t turn = 1; turn <= 20; turn++) {
		STEP(&s, 0, DO_CHECK, .to = in + BYTES, .bytes = BYTES, .value = turn - 1);
		STEP(&s, 0, DO_FILL, .to = out, .bytes = BYTES, .value = turn);
		STEP(&s, 0, DO_PUT, .rank = next, .to = in, .from = out, .bytes = BYTES);
		STEP(&s, 0, DO_WAIT_NEXT, .rank = peer, .value = 1);
		STEP(&s, 0, DO_CHECK, .to = in, .bytes = BYTES, .value = turn);
		STEP(&s, 0, DO_BARRIER, .signal = 1);
		script_load(&s);
		stream_replay(s.stream, graph);
		script_check(&s, script_end(&s));
	}
	rank_meet(r);
	stream_graph_free(graph);
	script_close(&s);
}

Test(puts, a_graph_replays_them)
{
	if (!team_on_gpu())
		cr_skip_test("it needs a GPU");
	team_run((struct team){.signals = 3}, replays_run);
}

/* Each rank sends to all, from one source that it changes at once. */
static void weights_move(struct rank *r)
{
	enum {
		BYTES = 2 * FERRY_PIECE_BYTES + 77
	};
	char *out = array_of_zeros(r, BYTES + 1), *in = array_of_zeros(r, (size_t)r->ranks * BYTES);
	char *want = host_alloc(BYTES), *got = host_alloc(BYTES);

	for (uint32_t to = 0; to < r->ranks; to++) {
		stream_copy(r->stream, out + 1, random_fill(want, BYTES, r->id * 9 + to), BYTES);
		OK(r, ferry_put(r->group, to, in, (uint64_t)r->id * BYTES, out, 1, BYTES,
				to % 2 ? 0 : FERRY_NO_SIGNAL, r->stream));
		if (to % 2 == 0)
			OK(r, ferry_put(r->group, to, NULL, 0, NULL, 0, 0, 0, r->stream));
	}
	for (uint32_t from = 0; from < r->ranks; from++) {
		OK(r, rank_outcome(r, ferry_wait(r->group, from, 0, 1, r->stream)));
		stream_copy(r->stream, got, in + (size_t)from * BYTES, BYTES);
		CHECK(r, !memcmp(got, random_fill(want, BYTES, from * 9 + r->id), BYTES),
		      "wrong bytes");
	}
	free(want);
	free(got);
}

Test(puts, the_host_moves_weights_in_stream_order)
{
	team_run((struct team){.signals = 1}, weights_move);
	team_run((struct team){.per_node = 4, .signals = 1}, weights_move);
}

/* Nobody waits for these puts, and the next array takes the same addresses. */
static void arrays_come_and_go(struct rank *r)
{
	enum {
		BYTES = 300000
	};
	char *kept = array_of_zeros(r, BYTES), got[2];

	for (int turn = 1; turn <= 5; turn++) {
		char *array = array_of_zeros(r, BYTES);

		stream_fill(r->stream, array, turn, BYTES / 2);
		OK(r, ferry_put(r->group, r->id ^ 3, array, BYTES / 2, array, 0, BYTES / 2,
				FERRY_NO_SIGNAL, r->stream));
		OK(r, ferry_put(r->group, r->id ^ 3, kept, BYTES - 1, array, 0, 1, FERRY_NO_SIGNAL,
				r->stream));
		OK(r, ferry_array_free(r->group, array));
		stream_copy(r->stream, got, kept + BYTES - 2, sizeof(got));
		CHECK(r, got[0] == 0 && got[1] == turn, "a put had not come when the free ended");
	}
}

Test(puts, a_free_waits_for_those_under_way)
{
	fakes_start(NULL, "delay_us=3000");
	team_run((struct team){.signals = 1}, arrays_come_and_go);
}

static void leaves_at_once(struct rank *r)
{
	char *array = array_of_zeros(r, 16), got = 0;

	if (r->id == 0) {
		stream_fill(r->stream, array, 7, 1);
		OK(r, ferry_put(r->group, 1, array, 8, array, 0, 1, 0, r->stream));
		ferry_group_destroy(r->group);
		r->group = NULL;
		return;
	}
	OK(r, rank_outcome(r, ferry_wait(r->group, 0, 0, 1, r->stream)));
	stream_copy(r->stream, &got, array + 8, 1);
	CHECK(r, got == 7, "the last put was lost");
}

Test(puts, a_rank_may_leave_right_after_its_last)
{
	if (team_on_gpu())
		cr_skip_test("destroy waits for all ranks' kernels, since they share a context");
	fakes_start(NULL, "delay_us=20000");
	team_run((struct team){.ranks = 2, .per_node = 1, .signals = 1}, leaves_at_once);
}
