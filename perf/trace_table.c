/* SPDX-License-Identifier: MIT */
/* A trace as a table. Its columns go by a header's names, or else by their places. */
#include "perf/header.h"
#include "perf/reader.h"
#include "util/names.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

struct table {
	struct reader *reader;
	const char *header_line; /* the last sure header before the tokens, or else the last line */
	struct header header;
	char separator; /* 0 until the first token */
	struct cells cells;
	bool named;
	uint32_t width; /* of the first token */
	struct columns ids, weights;
	bool halved; /* only its fractions told where the weights begin */
};

static void columns_span(struct columns *c, uint32_t first, uint32_t n)
{
	c->n = n;
	for (uint32_t i = 0; i < n; i++)
		c->at[i] = first + i;
}

static uint32_t cells_filled(const struct cells *cells)
{
	uint32_t filled = 0;

	for (uint32_t i = 0; i < cells->n; i++)
		if (cells->text[i][0])
			filled++;
	return filled;
}

static bool is_fraction(const char *cell)
{
	double value;

	return table_number(cell, &value) && strpbrk(cell, ".,eE");
}

static bool has_fractions(const struct cells *cells, uint32_t first)
{
	for (uint32_t i = first; i < cells->n; i++)
		if (is_fraction(cells->text[i]))
			return true;
	return false;
}

/* Whether a token has the ids first, then as many cells of no known meaning, with fractions. */
static bool ends_like_weights(const struct table *t)
{
	const struct header *h = &t->header;

	if (t->cells.n != 2 * h->ids.n || h->names.n > t->cells.n)
		return false;
	for (uint32_t i = 0; i < h->names.n; i++)
		if (h->kinds[i] != (i < h->ids.n ? COLUMN_ID : COLUMN_UNKNOWN))
			return false;
	return has_fractions(&t->cells, h->ids.n);
}

static bool columns_by_name(struct table *t)
{
	const struct header *h = &t->header;
	uint32_t topk = h->ids.n;

	if (*h->ambiguity)
		return reader_refuse(t->reader, "%s", h->ambiguity);
	if (h->weights.n && h->weights.n != topk)
		return reader_refuse(t->reader, "the header names %u ids but %u weights", topk,
				     h->weights.n);
	t->ids = h->ids;
	t->weights = h->weights;
	t->named = true;
	if (!ends_like_weights(t))
		return true;
	columns_span(&t->weights, topk, topk);
	t->named = h->names.n == t->cells.n;
	return true;
}

/* A header that names no ids may still show that the places are not as expected. */
static bool places_agree(struct table *t)
{
	const struct header *h = &t->header;

	if (h->names.n != t->width || h->names.numbers || h->ids.n)
		return true;
	for (uint32_t i = t->ids.at[0]; i < t->width; i++) {
		bool among_ids = i < t->ids.at[0] + t->ids.n;

		if (h->kinds[i] == COLUMN_LABEL || (among_ids && h->kinds[i] == COLUMN_WEIGHT))
			return reader_refuse(t->reader,
					     "the header has '%s' but names no ids: name them "
					     "expert0, expert1 and so on",
					     h->names.text[i]);
	}
	return true;
}

/* Margins and a data frame's index come first, with an empty cell in the token or the header. */
static uint32_t first_column(const struct table *t)
{
	const struct cells *names = &t->header.names;
	uint32_t first = 0;

	while (names->n == t->width && !names->text[first][0])
		first++;
	while (!t->cells.text[first][0])
		first++;
	return first;
}

static bool columns_by_place(struct table *t)
{
	uint32_t first = first_column(t), n = t->width - first, topk = t->reader->trace->topk;

	t->halved = !topk;
	if (t->halved && !has_fractions(&t->cells, first + n / 2))
		return reader_refuse(t->reader,
				     "cannot tell which of %u whole numbers are weights: add a "
				     "header with expert0, expert1 and so on, or give --topk",
				     n);
	if (t->halved)
		topk = n / 2;
	if (n != topk && n != 2 * topk)
		return reader_refuse(t->reader, "%u columns: expected %u ids, then as many weights",
				     n, topk);
	columns_span(&t->ids, first, topk);
	columns_span(&t->weights, first + topk, n - topk);
	return places_agree(t);
}

/* A header that says "ids, then weights" without a name for each column: topk_ids,topk_weights. */
static bool header_is_caption(const struct table *t)
{
	const struct header *h = &t->header;
	uint32_t half = t->width / 2;

	if (!h->ids.n || h->ids.n != h->weights.n || h->ids.at[0] > h->weights.at[0])
		return false;
	if (t->width % 2 || !is_fraction(t->cells.text[half]))
		return false;
	if (h->ids.n == half)
		return h->names.n > t->cells.all && h->weights.at[half - 1] >= t->width;
	return h->ids.n == 1 && cells_filled(&h->names) == 2 && cells_filled(&t->cells) == t->width;
}

static bool columns_find(struct table *t)
{
	struct header *h = &t->header;
	bool fits, is_setting;

	t->width = t->cells.n;
	if (t->width > TABLE_COLUMNS)
		return reader_refuse(t->reader, "more than %d columns", TABLE_COLUMNS);
	if (!h->sure)
		header_read(h, t->header_line, t->separator);
	if (header_is_caption(t))
		return columns_by_place(t);
	if (h->sure)
		return columns_by_name(t);
	/* Between spaces, any title has cells. */
	fits = h->names.n == t->width && (t->separator != ' ' || h->weights.n == t->width / 2);
	is_setting = h->names.numbers && h->ids.n == 1 && !h->weights.n; /* experts,64 */
	if (fits && h->ids.n && !is_setting)
		return columns_by_name(t);
	return columns_by_place(t);
}

/* Cells may be missing at the end only if no lost one could have moved another into their place. */
static bool fits_header(const struct table *t)
{
	uint32_t used = t->ids.n + t->weights.n;

	if (t->cells.n > t->header.names.all)
		return false;
	if (t->cells.all >= t->header.names.n)
		return true;
	for (uint32_t slot = 0; slot < t->ids.n; slot++)
		if (t->ids.at[slot] >= used || (t->weights.n && t->weights.at[slot] >= used))
			return false;
	return t->cells.n >= used;
}

static struct value cell_value(const struct table *t, uint32_t column)
{
	struct value v = {.text = t->cells.text[column], .unit = "column", .place = column + 1};

	v.is_number = table_number(v.text, &v.number);
	return v;
}

static bool token_read(struct table *t)
{
	if (t->named && !fits_header(t))
		return reader_refuse(t->reader, "%u columns, but the header has %u", t->cells.n,
				     t->header.names.n);
	if (!t->named && t->cells.n != t->width)
		return reader_refuse(t->reader, "%u columns, but the first token has %u",
				     t->cells.n, t->width);
	if (!reader_token(t->reader, t->ids.n))
		return false;
	for (uint32_t slot = 0; slot < t->ids.n; slot++) {
		struct value id = cell_value(t, t->ids.at[slot]), weight;

		if (t->weights.n)
			weight = cell_value(t, t->weights.at[slot]);
		if (!reader_slot(t->reader, slot, &id, t->weights.n ? &weight : NULL))
			return false;
	}
	return true;
}

/* A data frame without names heads its columns 0, 1, 2 and so on, and its index with nothing. */
static bool is_frame_header(const struct table *t, char separator)
{
	uint32_t first = t->cells.text[0][0] ? 0 : 1;

	for (uint32_t i = first; i < t->cells.n; i++) {
		char number[16];

		snprintf(number, sizeof(number), "%u", i - first);
		if (strcmp(t->cells.text[i], number) != 0)
			return false;
	}
	if (first)
		return t->reader->rest[0] == '0' && t->reader->rest[1] == separator;
	return t->cells.n >= 4 && t->cells.n != t->reader->trace->topk && !*t->header_line;
}

/* Titles and headers are mostly words, so a first token with a typing error is still reported. */
static bool starts_tokens(const struct table *t, char separator)
{
	if (t->header.sure)
		return t->cells.numbers;
	return 2 * t->cells.numbers > cells_filled(&t->cells) && !is_frame_header(t, separator);
}

/* Splits a line before the tokens. A column of text can mislead the guess, but not a header. */
static char separator_choose(struct table *t, const char *line)
{
	const struct header *h = &t->header;
	char separator = table_separator(line);

	table_split(line, separator, &t->cells);
	if (h->sure && h->separator != ' ' && strchr(line, h->separator) &&
	    t->cells.numbers < h->names.n) {
		separator = h->separator;
		table_split(line, separator, &t->cells);
	}
	return separator;
}

static void header_offer(struct table *t, const char *line)
{
	struct header header;

	for (const char *separator = TABLE_SEPARATORS; *separator; separator++) {
		header_read(&header, line, *separator);
		if (header.sure) {
			t->header = header;
			t->header_line = line;
			return;
		}
	}
	if (!t->header.sure)
		t->header_line = line;
}

static bool is_spreadsheet_error(const char *cell)
{
	static const char *const errors[] = {"#N/A",  "#DIV/0!", "#NAME?",
					     "#NUM!", "#REF!",	 "#VALUE!"};

	for (size_t i = 0; i < sizeof(errors) / sizeof(*errors); i++)
		if (!strcmp(cell, errors[i]))
			return true;
	return false;
}

/* A token's first cell may start with # too: a spreadsheet's error, or its text, as in ##ing. */
static bool is_comment(const struct table *t, const char *line)
{
	const struct header *h = &t->header;
	const char *cell = t->cells.text[0];

	if (line[strspn(line, " \t")] != '#')
		return false;
	if (t->cells.numbers && is_spreadsheet_error(cell))
		return false;
	if (!h->sure || h->separator == ' ' || h->kinds[0] == COLUMN_ID ||
	    h->kinds[0] == COLUMN_WEIGHT)
		return true;
	return t->cells.all != h->names.all || (cell[1] && cell[1] != '#');
}

/* Whether each of these cells is empty, or the sum of the tokens' values above it. */
static bool columns_are_sums(const struct table *t, const struct columns *c)
{
	const struct trace *trace = t->reader->trace;

	for (uint32_t slot = 0; slot < c->n; slot++) {
		double given, sum = 0;

		if (c->at[slot] >= t->cells.n || !*t->cells.text[c->at[slot]])
			continue;
		for (size_t i = slot; i < (size_t)trace->tokens * trace->topk; i += trace->topk)
			sum += c == &t->ids ? (double)trace->ids[i] : trace->weights[i];
		/* A sum may be shown rounded. */
		if (!table_number(t->cells.text[c->at[slot]], &given) || fabs(given - sum) > 0.5)
			return false;
	}
	return true;
}

/* A spreadsheet's row of totals. A token's text may be such a word, so the numbers must agree. */
static bool is_total(const struct table *t)
{
	for (uint32_t column = 0; column < t->cells.n; column++) {
		const char *text = t->cells.text[column];

		if (names_have("total,totals,grand total,sum", text, strlen(text)))
			return t->reader->trace->tokens > 1 && columns_are_sums(t, &t->ids) &&
			       columns_are_sums(t, &t->weights);
	}
	return false;
}

static bool line_read(struct table *t, const char *line)
{
	char separator;

	if (t->separator) {
		table_split(line, t->separator, &t->cells);
		if (!t->cells.n || is_comment(t, line) || !strcmp(line, t->header_line))
			return true;
		return is_total(t) || token_read(t);
	}
	separator = separator_choose(t, line);
	if (!t->cells.n)
		return true;
	if (is_comment(t, line) || !starts_tokens(t, separator)) {
		header_offer(t, line);
		return true;
	}
	t->separator = separator;
	return columns_find(t) && token_read(t);
}

/* Columns such as a token's number and layer, with no header, push ids into the weights' half. */
static bool first_weights_are_ids(const struct trace *trace)
{
	bool above_one = false, fractions = false;

	for (size_t i = 0; i < (size_t)trace->tokens * trace->topk; i++) {
		float weight = trace->weights[i];
		bool first = i % trace->topk == 0, whole = weight == floorf(weight);

		if (first && !whole)
			return false;
		above_one |= first && weight > 1;
		fractions |= !whole;
	}
	return trace->tokens > 1 && above_one && fractions;
}

bool trace_table_read(struct reader *r)
{
	struct table t = {.reader = r, .header_line = ""};

	for (const char *line; (line = reader_line(r));)
		if (!line_read(&t, line))
			return false;
	if (!r->trace->tokens)
		return reader_refuse(r,
				     "no tokens: expected lines of expert ids, then their weights");
	if (t.halved && first_weights_are_ids(r->trace))
		return reader_refuse(
			r,
			"cannot tell whether the whole numbers of column %u are ids or "
			"weights: add a header with expert0, weight0 and so on",
			t.weights.at[0] + 1);
	return true;
}
