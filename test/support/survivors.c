/* SPDX-License-Identifier: MIT */
#include "test/support/survivors.h"
#include <stdlib.h>
#include <string.h>

enum {
	BITS = 32,
	MOST_TOKENS = 1024,
};

void survivors_open(struct rank *r, struct survivors *m)
{
	m->masked = stream_alloc(r->stream, sizeof(int32_t[2][BITS]));
	m->lost = stream_alloc(r->stream, sizeof(uint32_t[MOST_TOKENS]));
}

void survivors_close(struct rank *r, struct survivors *m)
{
	stream_free(r->stream, m->masked);
	stream_free(r->stream, m->lost);
}

void survivors_begin(struct rank *r, struct survivors *m, struct round_trip *t)
{
	m->lost_calls = rank_stats(r).lost_calls;
	t->x.combine.out_lost = m->lost;
	OK(r, ferry_mask_query(r->group, m->masked, NULL, r->stream));
}

static uint32_t bits_read(struct rank *r, const int32_t *from)
{
	int32_t masked[BITS];
	uint32_t bits = 0;

	stream_copy(r->stream, masked, from, r->ranks * sizeof(*masked));
	for (uint32_t rank = 0; rank < r->ranks; rank++)
		bits |= (uint32_t)masked[rank] << rank;
	return bits;
}

uint32_t survivors_masked(struct rank *r, struct survivors *m)
{
	OK(r, ferry_mask_query(r->group, m->masked + BITS, NULL, r->stream));
	return bits_read(r, m->masked + BITS);
}

/* Whether any call has been lost since this one began. A caller can tell by the masks too. */
static bool may_be_lost(struct rank *r, const struct survivors *m, uint32_t masked)
{
	const bool has_risen = rank_stats(r).lost_calls != m->lost_calls;

	CHECK(r, !has_risen || masked, "a call was lost, and no rank is masked");
	return has_risen;
}

/* The source of a row, as a bit; 0 if it holds no token. */
static uint32_t source_bit(const char *sources, size_t row)
{
	int32_t source = ((const int32_t *)sources)[2 * row];

	return source < 0 ? 0 : 1U << source;
}

static bool row_is(const struct buffer *b, const char *got, size_t row, size_t wanted)
{
	return !b->rows ||
	       !memcmp(got + row * b->row_bytes, b->want + wanted * b->row_bytes, b->row_bytes);
}

static void answers_move(struct rank *r, const struct buffer *b, const size_t *from, size_t rows)
{
	char *moved = host_alloc(b->rows * b->row_bytes);

	for (size_t row = 0; b->rows && row < rows; row++)
		memcpy(moved + row * b->row_bytes, b->want + from[row] * b->row_bytes,
		       b->row_bytes);
	stream_copy(r->stream, b->at, moved, b->rows * b->row_bytes);
	free(moved);
}

static bool is_void(const struct round_trip *t, char *const got[BUFFERS], size_t row)
{
	const struct buffer *ids = &t->x.buffers[OUT_IDS];
	bool empty = true;

	for (size_t i = 0; ids->rows && i < ids->row_bytes; i++)
		empty &= (uint8_t)got[OUT_IDS][row * ids->row_bytes + i] == 0xff;
	return empty;
}

/* A call that has run twice may have left something beyond its counts. */
static void uncounted_forget(struct round_trip *t, int32_t (*sources)[2])
{
	const enum buffer_id id =
		t->job.layout == FERRY_PER_EXPERT ? OUT_EXPERT_ROWS : OUT_RANK_TOKENS;
	const size_t sections =
		t->x.buffers[OUT_STARTS].rows * t->x.buffers[OUT_STARTS].row_bytes / 4 - 1;
	int32_t *starts = round_trip_read(t, OUT_STARTS), *counts = round_trip_read(t, id);

	for (int64_t row = 0; row < t->x.route.rows; row++) {
		bool is_counted = false;

		for (size_t i = 0; i < sections; i++)
			is_counted |= row >= starts[i] && row < starts[i] + counts[i];
		if (!is_counted)
			sources[row][0] = -1;
	}
	free(starts);
	free(counts);
}

/* The rows are those of the whole job, in order, less all those of some masked ranks. */
void survivors_dispatched(struct rank *r, struct survivors *m, struct round_trip *t)
{
	const struct buffer *b = t->x.buffers;
	uint32_t after = survivors_masked(r, m), present = 0;
	size_t rows = t->x.route.rows, *from = host_alloc(rows * sizeof(*from)), wanted = 0;
	char *got[BUFFERS] = {0};

	for (enum buffer_id id = OUT_ROWS; id <= OUT_SOURCES; id++)
		got[id] = round_trip_read(t, id);
	if (t->routing == ROUTE_FUSED)
		uncounted_forget(t, (void *)got[OUT_SOURCES]);
	for (size_t row = 0; row < rows; row++)
		present |= source_bit(got[OUT_SOURCES], row);
	CHECK(r, !(present & after & bits_read(r, m->masked)),
	      "a masked rank's rows were delivered");
	if (!may_be_lost(r, m, after) || present)
		present |= ~after;
	for (size_t row = 0; row <= rows; row++) {
		if (row < rows && !source_bit(got[OUT_SOURCES], row)) {
			CHECK(r, is_void(t, got, row), "a row without a token has an id");
			continue;
		}
		while (wanted < rows && !(source_bit(b[OUT_SOURCES].want, wanted) & present))
			wanted++;
		CHECK(r, (row < rows) == (wanted < rows), "a row is missing, or is one too many");
		for (enum buffer_id id = OUT_ROWS; row < rows && id <= OUT_SOURCES; id++)
			CHECK(r, row_is(&b[id], got[id], row, wanted), "a row is wrong");
		if (row < rows)
			from[row] = wanted++;
	}
	answers_move(r, &b[IN_ANSWERS], from, rows);
	answers_move(r, &b[IN_GRADS], from, rows);
	for (enum buffer_id id = OUT_ROWS; id <= OUT_SOURCES; id++)
		free(got[id]);
	free(from);
}

/* Whether a token's sum and gradients are those without the experts of some ranks. */
static bool sum_is(struct token *token, uint32_t without, const char *sum, const float *grads)
{
	const struct job *job = token->job;
	const int64_t *whole = token->ids;
	void *row = host_alloc(reference_sum_bytes(job));
	int64_t ids[FERRY_MAX_TOPK];
	bool equal = true;

	for (uint32_t slot = 0; slot < job->topk; slot++)
		ids[slot] = whole[slot] >= 0 && without >> reference_owner(job, whole[slot]) & 1
				    ? -1
				    : whole[slot];
	token->ids = ids;
	token_combine(token, row);
	for (uint32_t slot = 0; job->grads && slot < job->topk; slot++)
		equal &= grads[slot] == token_grad(token, slot);
	token->ids = whole;
	equal &= !memcmp(row, sum, reference_sum_bytes(job));
	free(row);
	return equal;
}

/* The ranks whose experts these slots of a token name. */
static uint32_t owners_of(const struct token *token, uint32_t slots)
{
	uint32_t owners = 0;

	for (uint32_t slot = 0; slot < token->job->topk; slot++)
		if (slots >> slot & 1 && token->ids[slot] >= 0)
			owners |= 1U << reference_owner(token->job, token->ids[slot]);
	return owners;
}

/* Each token lacks just what it says, and all lack the same ranks: masked ones, or every one. */
void survivors_combined(struct rank *r, struct survivors *m, struct round_trip *t)
{
	const uint32_t after = survivors_masked(r, m), before = bits_read(r, m->masked) & after;
	char *sums = round_trip_read(t, OUT_SUMS);
	float *grads = round_trip_read(t, OUT_GRADS);
	uint32_t lost[MOST_TOKENS], lacking = 0, answering = 0;
	struct token token;

	stream_copy(r->stream, lost, m->lost, t->x.route.tokens * sizeof(*lost));
	token_open(&token, &t->job);
	for (uint32_t index = 0; index < t->x.route.tokens; index++) {
		token_load(&token, r->id, index);
		lacking |= owners_of(&token, lost[index]);
		answering |= owners_of(&token, ~lost[index]);
		CHECK(r,
		      sum_is(&token, owners_of(&token, lost[index]),
			     sums + index * t->x.buffers[OUT_SUMS].row_bytes,
			     grads + (t->job.grads ? index * t->job.topk : 0)),
		      "a sum is wrong");
	}
	CHECK(r, !(answering & (lacking | before)), "a lost rank has answered");
	CHECK(r, (may_be_lost(r, m, after) && !answering) || !(lacking & ~after),
	      "a live rank's answer is missing");
	token_close(&token);
	free(sums);
	free(grads);
}
