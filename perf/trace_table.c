/* SPDX-License-Identifier: MIT */
/* A trace as a table, whose lines are titles, headers, comments, tokens or totals. */
#include "perf/placement.h"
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
	struct placement columns;
};

static struct value cell_value(const struct table *t, uint32_t column)
{
	struct value v = {.text = t->cells.text[column], .unit = "column", .place = column + 1};

	v.is_number = table_number(v.text, &v.number);
	return v;
}

static bool token_read(struct table *t)
{
	const struct evidence e = {t->reader, &t->header, &t->cells};
	const struct placement *p = &t->columns;

	if (!t->reader->trace->tokens && !placement_find(&e, &t->columns))
		return false;
	if (!placement_fits(&e, p) || !reader_token(t->reader, p->ids.n))
		return false;
	for (uint32_t slot = 0; slot < p->ids.n; slot++) {
		struct value id = cell_value(t, p->ids.at[slot]), weight;

		if (p->weights.n)
			weight = cell_value(t, p->weights.at[slot]);
		if (!reader_slot(t->reader, slot, &id, p->weights.n ? &weight : NULL))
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
	return 2 * t->cells.numbers > table_filled(&t->cells) && !is_frame_header(t, separator);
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
			sum += c == &t->columns.ids ? (double)trace->ids[i] : trace->weights[i];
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
			return t->reader->trace->tokens > 1 &&
			       columns_are_sums(t, &t->columns.ids) &&
			       columns_are_sums(t, &t->columns.weights);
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
	if (!t->header.sure)
		header_read(&t->header, t->header_line, separator);
	return token_read(t);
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
	return placement_confirm(r, &t.columns);
}
