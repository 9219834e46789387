/* SPDX-License-Identifier: MIT */
/* Experts that run beside both transfers: a dispatch's `out_ready`, and a combine's `ready`. */
#include "test/device/script.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>

TestSuite(overlap, .timeout = 240);

enum {
	MOST_WORDS = 256,
	SLEEP_NS = 200000,
};

struct overlap_case {
	struct team team;
	enum mode mode;
	uint32_t tokens, ready_rows;
	uint32_t sums, answers_in_place;
	bool late_weights, zero_pad, by_expert;
};

/* The experts' stand-in, with what it reads and writes. */
struct experts {
	struct round_trip t;
	struct script script;
	uint32_t *words;
	char *seen;    /* each expert's rows, as they were when it became ready */
	char *answers; /* until they are due */
};

static size_t buffer_bytes(const struct round_trip *t, enum buffer_id id)
{
	return t->x.buffers[id].rows * t->x.buffers[id].row_bytes;
}

static void experts_open(struct rank *r, struct experts *e, const struct overlap_case *c)
{
	round_trip_plan_real(
		r, &e->t, c->mode,
		(struct shape){.tokens = c->tokens, .experts = 3 * r->ranks, .topk = 3});
	e->t.job.sums = c->sums;
	e->t.job.late_weights = c->late_weights;
	e->t.job.answers_in_place = c->answers_in_place;
	if (c->by_expert)
		e->t.job.layout = FERRY_PER_EXPERT;
	if (c->zero_pad) {
		e->t.job.zero_pad = true;
		e->t.job.align = 16;
	}
	round_trip_open(r, &e->t);
	e->words = stream_alloc(r->stream, sizeof(*e->words) * MOST_WORDS);
	e->seen = stream_alloc(r->stream, buffer_bytes(&e->t, OUT_ROWS) + 1);
	e->answers = stream_alloc(r->stream, buffer_bytes(&e->t, IN_ANSWERS) + 1);
	script_open(r, &e->script, FERRY_BLOCK, 1, 3 * MOST_WORDS);
}

static void experts_close(struct rank *r, struct experts *e)
{
	script_close(&e->script);
	stream_free(r->stream, e->words);
	stream_free(r->stream, e->seen);
	stream_free(r->stream, e->answers);
	round_trip_close(r, &e->t);
}

static void words_clear(struct rank *r, struct experts *e)
{
	stream_fill(r->stream, e->words, 0, sizeof(*e->words) * MOST_WORDS);
	stream_wait(r->stream);
}

static void dispatch_overlap(struct rank *r, struct experts *e)
{
	struct exchange *x = &e->t.x;
	const struct buffer *rows = &x->buffers[OUT_ROWS];
	char *seen = host_alloc(buffer_bytes(&e->t, OUT_ROWS) + 1);
	uint32_t words[MOST_WORDS];

	words_clear(r, e);
	for (uint32_t i = 0; i < x->local_experts; i++) {
		STEP(&e->script, 0, DO_EXPERT_WAIT, .to = e->words + i);
		if (e->t.job.layout == FERRY_PER_EXPERT)
			STEP(&e->script, 0, DO_COPY, .to = e->seen, .from = rows->at,
			     .to_offset = x->starts[i] * rows->row_bytes,
			     .from_offset = x->starts[i] * rows->row_bytes,
			     .bytes = x->section_rows[i] * rows->row_bytes);
	}
	script_load(&e->script);
	script_start(&e->script);
	x->dispatch.out_ready = e->words;
	rank_sleep_ms(3 * r->id);
	DISPATCH(r, &e->t, NULL);
	script_check(&e->script, script_end(&e->script));
	DISPATCHED(r, &e->t);

	stream_copy(r->stream, words, e->words, sizeof(words));
	stream_copy(r->stream, seen, e->seen, buffer_bytes(&e->t, OUT_ROWS));
	for (uint32_t i = 0; i <= x->local_experts; i++)
		CHECK(r, words[i] == (i < x->local_experts ? FERRY_READY : 0), "a wrong word");
	for (uint32_t i = 0; e->t.job.layout == FERRY_PER_EXPERT && i < x->local_experts; i++)
		CHECK(r,
		      !memcmp(seen + x->starts[i] * rows->row_bytes,
			      rows->want + x->starts[i] * rows->row_bytes,
			      x->section_rows[i] * rows->row_bytes),
		      "an expert was ready before its rows");
	free(seen);
}

/* The answers are NaN until they are due: the last rows first, and each word in two steps. */
static void answers_hold_back(struct rank *r, struct experts *e, uint32_t ready_rows)
{
	struct exchange *x = &e->t.x;
	const struct buffer *b = &x->buffers[IN_ANSWERS];
	const size_t section_rows = x->route.stride ? x->route.stride : b->rows + 1;
	const size_t word_rows = ready_rows ? ready_rows : section_rows;
	const size_t section_words = (section_rows + word_rows - 1) / word_rows;

	words_clear(r, e);
	stream_copy(r->stream, e->answers, b->want, buffer_bytes(&e->t, IN_ANSWERS));
	stream_fill(r->stream, b->at, 0xff, buffer_bytes(&e->t, IN_ANSWERS));
	stream_wait(r->stream);
	for (size_t end = b->rows, first; end; end = first) {
		const size_t nth = (end - 1) % section_rows / word_rows;
		uint32_t *word = e->words + (end - 1) / section_rows * section_words + nth;

		first = (end - 1) / section_rows * section_rows + nth * word_rows;
		STEP(&e->script, 0, DO_ANSWERS_READY, .to = word);
		STEP(&e->script, 0, DO_SLEEP, .value = SLEEP_NS);
		STEP(&e->script, 0, DO_COPY, .to = b->at, .from = e->answers,
		     .to_offset = first * b->row_bytes, .from_offset = first * b->row_bytes,
		     .bytes = (end - first) * b->row_bytes);
		STEP(&e->script, 0, DO_ANSWERS_READY, .to = word);
	}
	x->combine.ready = e->words;
	x->combine.ready_rows = ready_rows;
	x->combine.ready_value = 2;
}

static void case_run(struct rank *r)
{
	const struct overlap_case *c = r->team->arg;
	struct experts e;

	experts_open(r, &e, c);
	for (int turn = 0; turn < 2; turn++) {
		round_trip_renew(&e.t);
		dispatch_overlap(r, &e);
		answers_hold_back(r, &e, c->ready_rows);
		script_load(&e.script);
		rank_meet(r);
		script_start(&e.script);
		COMBINE(r, &e.t, NULL);
		script_check(&e.script, script_end(&e.script));
		COMBINED(r, &e.t);
	}
	experts_close(r, &e);
}

Test(overlap, the_results_have_the_same_bits_on_every_path)
{
	static const struct overlap_case cases[] = {
		{{0}, DECODE, 40, .ready_rows = 0},
		{{0}, DECODE, 3, .ready_rows = 5},
		{{0}, DECODE, 3, .late_weights = true},
		{{0}, DECODE, 40, 64, .sums = FERRY_FP8_SUMS},
		{{0}, DECODE, 40, .sums = FERRY_SUM_AT_HOME},
		{{.ranks = 1}, DECODE, 40, .ready_rows = 7},
		{{.per_node = 4}, DECODE, 600, 512, .answers_in_place = 15},
		{{.ranks = 8, .per_node = 1}, DECODE, 20, .ready_rows = 16},
		{{.masks = true}, DECODE, 40, .ready_rows = 0},
		{{.window_bytes = 2 << 20}, PREFILL, 700, .ready_rows = 100},
		{{0}, PREFILL, 100, 16, .zero_pad = true, .by_expert = true},
		{{0}, PREFILL, 100, 16, .by_expert = true},
	};

	for (const struct overlap_case *c = cases; c < cases + LENGTH(cases); c++) {
		struct team team = c->team;

		team.sms = team_on_gpu() ? 8 : 2;
		team.arg = c;
		team_run(team, case_run);
	}
}

/* Rank 1's experts never finish. Its rows are finite, so a sum of them would pass for a result. */
static void answers_never_come(struct rank *r)
{
	struct experts e;

	experts_open(r, &e, r->team->arg);
	DISPATCH(r, &e.t, NULL);
	words_clear(r, &e);
	if (r->id == 1) {
		e.t.x.combine.ready = e.words;
		e.t.x.combine.ready_value = 1;
	}
	CHECK(r, rank_outcome(r, exchange_combine(&e.t.x, NULL)) == -ETIMEDOUT,
	      "it has not failed");
	CHECK(r, rank_stats(r).culprit == 1, ferry_last_error());
	round_trip_check_no_sums(r, &e.t);

	/* A kernel that waits for a failed dispatch is not left waiting. */
	STEP(&e.script, 0, DO_EXPERT_WAIT, .to = e.words);
	script_load(&e.script);
	e.t.x.dispatch.out_ready = e.words;
	CHECK(r, rank_outcome(r, exchange_dispatch(&e.t.x, e.t.routing, NULL)), "a later call");
	script_start(&e.script);
	CHECK(r, script_end(&e.script).failed_step == 1, "an expert was ready");
	experts_close(r, &e);
}

Test(overlap, answers_that_never_come_fail_the_group_and_are_not_sent)
{
	for (uint32_t tokens = 8; tokens <= 40; tokens += 32)
		team_run((struct team){.timeout_ms = 500,
				       .sms = team_on_gpu() ? 8 : 0,
				       .arg = &(struct overlap_case){.mode = DECODE,
								     .tokens = tokens}},
			 answers_never_come);
}

static void gates_refused(struct rank *r)
{
	struct round_trip trip, *t = &trip;

	round_trip_plan(r, t, PREFILL, (struct shape){0});
	round_trip_open(r, t);
	DISPATCH(r, t, NULL);
	SPOIL(combine, ready_value, 1, exchange_combine(&bad, NULL), EINVAL, "without `ready`");
	t->x.combine.ready = t->x.route.send_part;
	SPOIL(combine, ready_rows, 1, exchange_combine(&bad, NULL), EINVAL, "ready_value is 0");
	SPOIL(combine, ready_value, 1, exchange_combine(&bad, NULL), EINVAL, "has no stride");
	round_trip_close(r, t);
}

Test(overlap, a_gate_that_holds_nothing_back_is_refused)
{
	team_run((struct team){.ranks = 1}, gates_refused);
}
