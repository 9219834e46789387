/* SPDX-License-Identifier: MIT */
/*
 * Stamped calls, whose rows travel in boxes or are tagged there. Their results are those of any
 * other call, so these tests look into a rank's window to see which path it took.
 */
#include "proto/chunks.h"
#include "test/support/inside.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(stamped, .timeout = 180, .init = log_capture);

enum {
	TOPK = 8,
	HIDDEN = 1168, /* its last piece, strip and FP8 block are all short */
	ODD_RANK = 1,
};

/* Bits of a trip's kind. */
enum {
	PER_EXPERT = 1 << 0,
	PACKED = 1 << 1,
	LATE_WEIGHTS = 1 << 2,
	FEW_KINDS = 1 << 3,
	MANY = FEW_KINDS,  /* more tokens than a box holds */
	IN_PLACE = 1 << 4, /* and ranks lend their rows, and offer their fixed sections */
	KINDS = IN_PLACE + FEW_KINDS,
};

#define each_late_kind(kind)                                                                       \
	for (uint32_t kind = LATE_WEIGHTS; (kind) < KINDS; (kind) = ((kind) + 1) | LATE_WEIGHTS)

/* A call that goes by its work list sends a header, also to its own rank. */
static bool was_stamped(struct rank *r, uint32_t channel)
{
	const struct transport t = inside_transport(r, channel);
	const uint64_t header =
		inside_word(r, &t.signals[(size_t)r->id * CHANNELS].seq[SIGNAL_HEADER]);

	return header / 2 + SEQ_PER_CALL <= inside_word(r, &t.own_channel->seq);
}

static void trip_run(struct rank *r, struct round_trip *t, bool dispatch, bool combine)
{
	round_trip_run(r, t);
	CHECK(r, was_stamped(r, 0) == dispatch, "the dispatch took the other path");
	CHECK(r, was_stamped(r, 1) == combine, "the combine took the other path");
}

/* For the odd rank, which has the most tokens: whether the first has had a tag from rank `from`. */
static bool was_tagged(struct rank *r, uint32_t channel, size_t from)
{
	const struct transport t = inside_transport(r, channel);
	const uint64_t tag = inside_word(r, &t.boxes[from * CHANNELS * BOX_CELLS + BOX_TAGS_AT]);

	return tag >> 32 == stamp_of(inside_word(r, &t.own_channel->seq) - SEQ_PER_CALL);
}

/* ---- Teams and trips ---- */

static void node_run(uint32_t ranks, uint32_t sms, void (*body)(struct rank *r))
{
	team_run((struct team){.ranks = ranks, .per_node = ranks, .sms = sms}, body);
}

static void nodes_run(void (*body)(struct rank *r))
{
	node_run(2, team_on_gpu() ? 0 : 7, body);
	node_run(3, 2, body);
	node_run(BOX_RANKS, 1, body);
}

/* Uneven batches of real values, with some slots empty and some experts named twice. */
static void trip_plan(struct rank *r, struct round_trip *t, uint32_t kind, struct shape shape)
{
	const uint32_t most = shape.tokens;
	const uint32_t each[BOX_RANKS] = {most / 2, most, 0, 1, most - 1, most, most, most / 3};
	struct job *job = &t->job;

	snprintf(r->note, sizeof(r->note), ", kind %u, %u tokens of top-%u and hidden %u", kind,
		 most, shape.topk, shape.hidden);
	shape.each = each;
	shape.experts = 37;
	round_trip_plan(r, t, PREFILL, shape);
	job_route_evenly(job, kind * 100 + most);
	for (size_t at = 5; at < job_slots(job, r->ranks, 0); at += 7)
		job->ids[at] = at % 2 ? -1 : job->ids[at - 1];
	t->routing = ROUTE_FUSED;
	job->plain = false;
	job->layout = kind & PER_EXPERT ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	job->late_weights = kind & LATE_WEIGHTS;
	job->weighted = job->late_weights || most % 2;
	job->zero_pad = most % 3 == 0;
	job->max_tokens = most;
	job->answers_in_place = kind & IN_PLACE ? JOB_ALL_RANKS : 0;
	if (kind == IN_PLACE || kind == (IN_PLACE | LATE_WEIGHTS))
		job->rows_in_place = job->scales_in_place = JOB_ALL_RANKS;
	inside_set_in_place(r, sizeof(uint16_t) * 2 * HIDDEN);
	if (kind & PACKED)
		job->rows = r->ranks * most * shape.topk;
	else
		job->stride = kind & PER_EXPERT ? 2 * r->ranks * most : most;
}

static void trip_plan_usual(struct rank *r, struct round_trip *t, uint32_t kind)
{
	trip_plan(r, t, kind, (struct shape){kind >= MANY ? 19 : BOX_TOKENS, HIDDEN, .topk = TOPK});
}

static void trip_once(struct rank *r, struct round_trip *t, bool dispatch, bool combine)
{
	round_trip_open(r, t);
	trip_run(r, t, dispatch, combine);
	round_trip_close(r, t);
}

/* ---- Shapes ---- */

static const uint32_t formats[] = {FERRY_BF16, FERRY_FP8, FERRY_FP8_POW2, FERRY_FP8_UE8M0,
				   FERRY_BYTES};

static void sizes_run(struct rank *r)
{
	struct round_trip t;

	for (uint32_t kind = 0; kind < FEW_KINDS; kind++) {
		for (uint32_t most = 1; most <= BOX_TOKENS; most += 1 + (kind + most < 7)) {
			trip_plan(r, &t, kind, (struct shape){most, HIDDEN, .topk = TOPK});
			t.job.format = formats[(kind + most) % LENGTH(formats)];
			t.job.column_scales = kind % 3 == 0;
			trip_once(r, &t, true, true);
		}
	}
}

Test(stamped, every_kind_and_format_is_exact_in_boxes)
{
	nodes_run(sizes_run);
}

static void tags_run(struct rank *r)
{
	static const uint32_t tokens[] = {BOX_TOKENS + 1, 37, 70, TAGGED_TOKENS, TAGGED_TOKENS + 1};
	struct round_trip t;

	for (uint32_t kind = MANY; kind < KINDS; kind++) {
		for (uint32_t i = 0; i < LENGTH(tokens); i++) {
			const uint32_t topk = tokens[i] < TAGGED_TOKENS ? TOPK + kind % 4 : 2;

			if (tokens[i] > 37 && (kind + i + r->ranks) % 4)
				continue;
			trip_plan(r, &t, kind, (struct shape){tokens[i], HIDDEN, .topk = topk});
			t.job.format = formats[(kind + i) % LENGTH(formats)];
			t.job.column_scales = kind % 3 == 0;
			t.job.answers_in_place &= ~((uint64_t)(i % 2) << ODD_RANK);
			t.job.rows_in_place &= ~(uint64_t)(kind == IN_PLACE && i % 2);
			trip_once(r, &t, tokens[i] <= TAGGED_TOKENS, tokens[i] <= TAGGED_TOKENS);
		}
	}
}

Test(stamped, more_tokens_are_tagged_up_to_the_limit_whoever_offers_or_lends)
{
	nodes_run(tags_run);
}

static void limits_run(struct rank *r)
{
	static const struct shape largest[] = {
		{8, 16, .topk = 1},  {8, 48, .topk = 3},   {6, 64, .topk = 10},
		{2, 32, .topk = 32}, {8, 8192, .topk = 2}, {3, 20480, .topk = 4},
	};
	struct round_trip t;

	for (uint32_t i = 0; i < 2 * LENGTH(largest); i++) {
		struct shape shape = largest[i / 2];

		shape.tokens += i % 2;
		trip_plan(r, &t, LATE_WEIGHTS | i / 2 % 4, shape);
		trip_once(r, &t, true, true);
		if (r->id == ODD_RANK)
			CHECK(r,
			      was_tagged(r, 0, ODD_RANK) == i % 2 && was_tagged(r, 1, 0) == i % 2,
			      "the rows took the other path");
	}
}

Test(stamped, a_box_holds_two_batches_and_128_kib_of_tokens)
{
	nodes_run(limits_run);
}

/* Every word is 0, all ones, or one of the first stamps. */
static void stamps_imitate(uint32_t rank, uint32_t token, uint16_t *row)
{
	for (uint32_t i = 0; i < HIDDEN / sizeof(*row); i++)
		row[i] = (rank + token + i / 2) % 3 ? (uint16_t)(i % 2 ? 0 : i / 2 % 5) : 0xffff;
}

static void bytes_run(struct rank *r)
{
	struct round_trip t;

	for (uint32_t scale_bytes = 1; scale_bytes <= 4; scale_bytes *= 2) {
		trip_plan_usual(r, &t, scale_bytes);
		t.job.format = FERRY_BYTES;
		t.job.edit = stamps_imitate;
		t.job.scale_bytes = scale_bytes;
		t.job.scale_count =
			200 / scale_bytes; /* the most have more pieces than their row */
		trip_once(r, &t, true, true);
	}
}

Test(stamped, rows_and_scales_may_have_any_bits)
{
	nodes_run(bytes_run);
}

/* Each caller overwrites its answers as soon as its stream lets it. */
static void answers_are_reused(struct rank *r)
{
	struct round_trip t;

	trip_plan_usual(r, &t, IN_PLACE | PER_EXPERT);
	round_trip_open(r, &t);
	for (uint32_t late = 0; late < r->ranks; late++) {
		const struct buffer *answers = &t.x.buffers[IN_ANSWERS];

		round_trip_renew(&t);
		DISPATCH(r, &t, NULL);
		rank_sleep_ms(r->id == late ? 10 : 0);
		COMBINE(r, &t, NULL);
		stream_fill(r->stream, answers->at, 0xff, answers->rows * answers->row_bytes);
		round_trip_check(r, &t);
		CHECK(r, was_stamped(r, 1), "the combine took the other path");
	}
	round_trip_close(r, &t);
}

Test(stamped, a_lender_stays_until_its_rows_have_been_read)
{
	nodes_run(answers_are_reused);
}

/* ---- Ranks that differ ---- */

static void halves_combine(struct rank *r, struct round_trip *t)
{
	uint32_t call;

	COMBINE(r, t, &call);
	OK(r, ferry_complete(r->group, call, r->stream));
	COMBINED(r, t);
}

static void halves_run(struct rank *r, struct round_trip *t)
{
	uint32_t call;

	DISPATCH(r, t, &call);
	OK(r, ferry_complete(r->group, call, r->stream));
	DISPATCHED(r, t);
	halves_combine(r, t);
}

static void odd_rank_runs(struct rank *r)
{
	const bool is_odd = r->id == ODD_RANK;
	struct round_trip t;

	for (uint32_t kind = 0; kind < IN_PLACE; kind += 1 + 2 * (kind >= MANY)) {
		trip_plan_usual(r, &t, kind);
		t.job.gap_bytes = is_odd ? 2 : 0;
		trip_once(r, &t, false, false);

		trip_plan_usual(r, &t, kind);
		t.job.biases = is_odd ? 1 : 0;
		trip_once(r, &t, true, false);

		trip_plan_usual(r, &t, kind);
		round_trip_open(r, &t);
		if (is_odd)
			halves_run(r, &t);
		else
			trip_run(r, &t, false, false);
		round_trip_renew(&t);
		t.routing = is_odd ? ROUTE_ANNOUNCED : ROUTE_FUSED;
		trip_run(r, &t, false, true);
		round_trip_renew(&t);
		t.routing = ROUTE_FUSED;
		trip_run(r, &t, true, true);
		round_trip_close(r, &t);
	}
}

Test(stamped, all_ranks_take_their_work_lists_if_one_must)
{
	nodes_run(odd_rank_runs);
}

/* DeepEP's low-latency calls have room for 11 slots. Here the ranks have 8, or the odd one 9. */
static void widths_run(struct rank *r)
{
	for (uint32_t kind = 0; kind < KINDS; kind++) {
		const bool are_equal = kind % 3;
		const uint32_t few = are_equal ? 8 : 5;
		struct round_trip t;

		trip_plan(r, &t, kind, (struct shape){kind >= MANY ? 19 : few, HIDDEN, .topk = 11});
		for (size_t at = 0; at < job_slots(&t.job, r->ranks, 0); at++) {
			const bool is_odd = at >= job_slots(&t.job, ODD_RANK, 0) &&
					    at < job_slots(&t.job, ODD_RANK + 1, 0);

			if (at % t.job.topk >= TOPK + (size_t)(is_odd && !are_equal))
				t.job.ids[at] = -1;
		}
		round_trip_open(r, &t);
		round_trip_narrow(&t, TOPK + (r->id == ODD_RANK && !are_equal));
		trip_run(r, &t, are_equal, are_equal);
		halves_combine(r, &t);
		round_trip_close(r, &t);
	}
}

Test(stamped, a_route_may_have_more_slots_than_the_ids_if_all_ranks_have_as_many)
{
	nodes_run(widths_run);
}

static void late_rank_run(struct rank *r, uint32_t kind)
{
	struct round_trip t;

	trip_plan_usual(r, &t, kind);
	round_trip_open(r, &t);
	for (uint32_t turn = 0; turn < 3 * r->ranks; turn++) {
		round_trip_renew(&t);
		for (uint32_t call = 0; call < 6; call++) {
			if ((turn + call) % 3 == 0 && r->id == turn / 3)
				rank_sleep_ms(3);
			if (call < 3)
				DISPATCH(r, &t, NULL);
			else
				COMBINE(r, &t, NULL);
		}
		round_trip_check(r, &t);
		CHECK(r, was_stamped(r, 0) && was_stamped(r, 1), "a call took the other path");
	}
	round_trip_close(r, &t);
}

static void late_rank_runs(struct rank *r)
{
	late_rank_run(r, PER_EXPERT | LATE_WEIGHTS);
	late_rank_run(r, MANY | PER_EXPERT | LATE_WEIGHTS);
}

Test(stamped, calls_may_follow_each_other_on_a_channel_while_a_rank_is_late)
{
	nodes_run(late_rank_runs);
}

/* ---- Routes ---- */

static void route_is_kept(struct rank *r)
{
	each_late_kind (kind) {
		struct round_trip t, later;

		trip_plan_usual(r, &t, kind);
		round_trip_open(r, &t);
		trip_run(r, &t, true, true);
		later = t;
		later.x.combine.flags &= ~FERRY_NEW_WEIGHTS;
		later.x.combine.weights = NULL;
		COMBINE(r, &later, NULL);
		COMBINED(r, &t);
		halves_combine(r, &later);

		round_trip_renew(&t);
		t.routing = ROUTE_KEPT;
		for (enum buffer_id id = OUT_RANK_TOKENS; id <= OUT_STARTS; id++)
			exchange_ignore(&t.x, id);
		trip_run(r, &t, false, true);
		round_trip_close(r, &t);
	}
}

Test(stamped, any_later_call_can_use_the_route_and_its_new_weights)
{
	nodes_run(route_is_kept);
}

static void ids_change(struct rank *r)
{
	each_late_kind (kind) {
		struct round_trip whole, fewer;

		trip_plan_usual(r, &whole, kind);
		trip_plan_usual(r, &fewer, kind);
		round_trip_open_with_late_drops(r, &whole, &fewer);
		DISPATCH(r, &whole, NULL);
		COMBINE(r, &whole, NULL);
		COMBINED(r, &fewer);
		CHECK(r, was_stamped(r, 1), "the combine took the other path");
		round_trip_close(r, &whole);
		round_trip_close(r, &fewer);
	}
}

Test(stamped, late_ids_may_drop_slots)
{
	nodes_run(ids_change);
}

/* ---- Failures ---- */

enum mistake {
	BAD_ID, /* a CPU rank refuses that before its call */
	OTHER_FORMAT,
	SHORT_STRIDE,
	OTHER_FLAG,
	NO_COMBINE,
	MISTAKES,
};

struct trial {
	enum mistake mistake;
	uint32_t kind;
};

static void dispatch_fails(struct rank *r, struct round_trip *t, enum mistake mistake)
{
	const int64_t bad_id = 99;
	int err;

	if (r->id == ODD_RANK && mistake == OTHER_FORMAT)
		t->x.dispatch.format = FERRY_FP8_POW2;
	if (r->id == ODD_RANK && mistake == BAD_ID)
		stream_copy(r->stream, t->x.buffers[IN_IDS].at, &bad_id, sizeof(bad_id));
	if (mistake == SHORT_STRIDE)
		t->x.route.stride = 1;
	err = rank_outcome(r, exchange_dispatch(&t->x, ROUTE_FUSED, NULL));
	/* The others may have had all that they needed of a rank with a bad id. */
	if (!err && mistake == BAD_ID && r->id != ODD_RANK)
		err = rank_outcome(r, exchange_combine(&t->x, NULL));
	else if (mistake != SHORT_STRIDE)
		round_trip_check_no_rows(r, t);
	if (mistake == SHORT_STRIDE)
		REFUSED(r, err, EOVERFLOW, "stride");
	else
		REFUSED(r, err, EINVAL, mistake == BAD_ID ? "99" : "format");
}

static void combine_fails(struct rank *r, struct round_trip *t, enum mistake mistake)
{
	DISPATCH(r, t, NULL);
	DISPATCHED(r, t);
	rank_meet(r);
	if (r->id == ODD_RANK && mistake == NO_COMBINE)
		return;
	if (r->id == ODD_RANK)
		t->x.combine.flags ^= FERRY_WEIGHTED;
	if (mistake == NO_COMBINE)
		REFUSED(r, rank_outcome(r, exchange_combine(&t->x, NULL)), ETIMEDOUT, "rank 1");
	else
		REFUSED(r, rank_outcome(r, exchange_combine(&t->x, NULL)), EINVAL,
			"FERRY_WEIGHTED");
	round_trip_check_no_sums(r, t);
}

static void mistake_is_made(struct rank *r)
{
	const struct trial *trial = r->team->arg;
	const enum mistake mistake = trial->mistake;
	struct round_trip t;

	trip_plan_usual(r, &t, trial->kind);
	t.job.format = FERRY_FP8;
	round_trip_open(r, &t);
	trip_run(r, &t, true, true);
	snprintf(r->note, sizeof(r->note), ", kind %u, mistake %d", trial->kind, mistake);
	rank_meet(r);
	if (mistake < OTHER_FLAG)
		dispatch_fails(r, &t, mistake);
	else
		combine_fails(r, &t, mistake);
	round_trip_close(r, &t);
}

Test(stamped, a_mistake_fails_the_group_as_in_any_call)
{
	static const uint32_t kinds[] = {PER_EXPERT, MANY | PER_EXPERT, IN_PLACE | PER_EXPERT};

	for (uint32_t i = 0; i < LENGTH(kinds); i++) {
		struct trial trial = {team_on_gpu() ? BAD_ID : OTHER_FORMAT, kinds[i]};

		if (trial.kind & IN_PLACE)
			trial.mistake = OTHER_FLAG;
		for (; trial.mistake < MISTAKES; trial.mistake++)
			team_run((struct team){.per_node = 4,
					       .sms = 2,
					       .timeout_ms = trial.mistake == NO_COMBINE ? 1000 : 0,
					       .arg = &trial},
				 mistake_is_made);
	}
}

/* ---- Stamps that come round again ---- */

static void channels_move_to(struct rank *r, uint64_t seq)
{
	rank_meet(r);
	for (uint32_t channel = 0; channel < CHANNELS; channel++) {
		const struct transport t = inside_transport(r, channel);

		stream_copy(r->stream, &t.own_channel->seq, &seq, sizeof(seq));
		for (size_t rank = 0; rank < r->ranks; rank++)
			stream_copy(r->stream, &t.local_peers[rank * CHANNELS].progress, &seq,
				    sizeof(seq));
	}
	rank_meet(r);
}

static size_t cells_in_use(struct rank *r)
{
	const size_t n = (size_t)r->ranks * CHANNELS * BOX_CELLS;
	uint64_t *cells = host_alloc(n * sizeof(*cells));
	size_t used = 0;

	rank_meet(r);
	stream_copy(r->stream, cells, inside_transport(r, 0).boxes, n * sizeof(*cells));
	rank_meet(r);
	for (size_t i = 0; i < n; i++)
		used += cells[i] != 0;
	free(cells);
	return used;
}

static void epoch_ends(struct rank *r)
{
	struct round_trip t;

	trip_plan_usual(r, &t, PER_EXPERT);
	round_trip_open(r, &t);
	trip_run(r, &t, true, true);
	for (uint64_t epoch = 1; epoch <= 2; epoch++) {
		channels_move_to(r, epoch * EPOCH_SEQS - SEQ_PER_CALL);
		round_trip_renew(&t);
		trip_run(r, &t, true, true);
		CHECK(r, cells_in_use(r) > 0, "the boxes are empty");
		round_trip_renew(&t);
		trip_run(r, &t, false, false);
		CHECK(r, cells_in_use(r) == 0, "a stamp has outlived its epoch");
		round_trip_renew(&t);
		trip_run(r, &t, true, true);
	}
	round_trip_close(r, &t);
}

Test(stamped, the_first_call_of_an_epoch_empties_the_boxes)
{
	nodes_run(epoch_ends);
}
