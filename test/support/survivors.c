/* SPDX-License-Identifier: MIT */
#include "test/support/survivors.h"
#include <stdlib.h>
#include <string.h>

enum {
	BITS = 32
};

void survivors_open(struct rank *r, struct survivors *m)
{
	m->masked = stream_alloc(r->stream, sizeof(int32_t[2][BITS]));
}

void survivors_close(struct rank *r, struct survivors *m)
{
	stream_free(r->stream, m->masked);
}

void survivors_begin(struct rank *r, struct survivors *m)
{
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

/* The rows are those of the whole job, in order, less all those of some masked ranks. */
void survivors_dispatched(struct rank *r, struct survivors *m, struct round_trip *t)
{
	const struct buffer *b = t->x.buffers;
	uint32_t after = survivors_masked(r, m), present = 0;
	size_t rows = t->x.route.rows, *from = host_alloc(rows * sizeof(*from)), wanted = 0;
	char *got[BUFFERS] = {0};

	for (enum buffer_id id = OUT_ROWS; id <= OUT_SOURCES; id++)
		got[id] = round_trip_read(t, id);
	for (size_t row = 0; row < rows; row++)
		present |= source_bit(got[OUT_SOURCES], row);
	CHECK(r, !(present & bits_read(r, m->masked)), "a masked rank's rows were delivered");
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

/* Each token lacks the ranks that were masked before, and any of those that have been since. */
void survivors_combined(struct rank *r, struct survivors *m, struct round_trip *t)
{
	uint32_t before = bits_read(r, m->masked), since = survivors_masked(r, m) & ~before;
	char *sums = round_trip_read(t, OUT_SUMS);
	float *grads = round_trip_read(t, OUT_GRADS);
	struct token token;

	token_open(&token, &t->job);
	for (uint32_t index = 0; index < t->x.route.tokens; index++) {
		token_load(&token, r->id, index);
		for (uint32_t lost = since;
		     !sum_is(&token, before | lost, sums + index * t->x.buffers[OUT_SUMS].row_bytes,
			     grads + (t->job.grads ? index * t->job.topk : 0));
		     lost = (lost - 1) & since)
			CHECK(r, lost, "a sum is wrong");
	}
	token_close(&token);
	free(sums);
	free(grads);
}
