/* SPDX-License-Identifier: MIT */
#include "perf/trace.h"
#include "check/job.h"
#include "perf/table.h"
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum column_kind {
	COLUMN_ID,
	COLUMN_WEIGHT,
	COLUMN_OTHER,
};

struct reader {
	struct trace *trace;
	const char *path;
	size_t line_number, room;
	const char *header; /* the last line before the first token */
	char separator;	    /* 0 until then */
	uint32_t columns, largest_id;
	uint32_t count[2], column[2][TABLE_COLUMNS]; /* by enum column_kind */
	struct cells cells;
};

__attribute__((format(printf, 2, 3))) static bool refuse(struct reader *r, const char *format, ...)
{
	char cause[256], line[32] = "";
	va_list args;

	va_start(args, format);
	vsnprintf(cause, sizeof(cause), format, args);
	va_end(args);
	for (char *c = cause; *c; c++)
		if ((unsigned char)*c < ' ')
			*c = '?';
	if (r->line_number)
		snprintf(line, sizeof(line), ", line %zu", r->line_number);
	snprintf(r->trace->problem, sizeof(r->trace->problem), "%.200s%s: %s", r->path, line,
		 cause);
	return false;
}

static enum column_kind column_kind(const char *name)
{
	name += strspn(name, "# ");
	if (strcasestr(name, "weight") || strcasestr(name, "prob") || strcasestr(name, "score"))
		return COLUMN_WEIGHT;
	if (strcasestr(name, "expert") || strcasestr(name, "topk"))
		return COLUMN_ID;
	/* e0, id_0, w0 */
	if (!strpbrk(name, "0123456789") || strcspn(name, "0123456789") > 3)
		return COLUMN_OTHER;
	return strchr("wW", *name) ? COLUMN_WEIGHT
				   : (strchr("eEiI", *name) ? COLUMN_ID : COLUMN_OTHER);
}

static long column_number(const char *name)
{
	return strtol(name + strcspn(name, "0123456789"), NULL, 10);
}

/* A header may put the columns in any order, and add others. */
static bool columns_by_name(struct reader *r)
{
	struct cells names;

	table_split(r->header, r->separator, &names);
	for (uint32_t i = 0; names.n == r->columns && i < names.n; i++) {
		enum column_kind kind = column_kind(names.text[i]);
		uint32_t at;

		if (kind == COLUMN_OTHER)
			continue;
		for (at = r->count[kind]++;
		     at && column_number(names.text[r->column[kind][at - 1]]) >
				   column_number(names.text[i]);
		     at--)
			r->column[kind][at] = r->column[kind][at - 1];
		r->column[kind][at] = i;
	}
	/* With no weights named, a column of unknown meaning could be one. */
	return r->count[COLUMN_ID] && (r->count[COLUMN_WEIGHT] || r->count[COLUMN_ID] == names.n);
}

static bool columns_by_place(struct reader *r)
{
	uint32_t first = 0, topk = r->trace->topk, n;
	bool fractions = false;

	while (!r->cells.text[first][0])
		first++;
	n = r->columns - first;
	for (uint32_t i = first + n / 2; i < r->columns; i++)
		fractions |= strpbrk(r->cells.text[i], ".,eE") != NULL;
	if (!topk && !fractions)
		return refuse(r,
			      "cannot tell which of %u whole numbers are weights: add a header or "
			      "give --topk",
			      n);
	topk = topk ? topk : n / 2;
	if (n != topk && n != 2 * topk)
		return refuse(r, "%u columns: expected %u ids, then as many weights", n, topk);
	r->count[COLUMN_ID] = topk;
	r->count[COLUMN_WEIGHT] = n - topk;
	for (uint32_t i = 0; i < n; i++)
		r->column[i / topk][i % topk] = first + i;
	return true;
}

static bool columns_find(struct reader *r)
{
	uint32_t topk;

	r->columns = r->cells.n;
	if (r->columns > TABLE_COLUMNS)
		return refuse(r, "more than %d columns", TABLE_COLUMNS);
	if (!columns_by_name(r) && !columns_by_place(r))
		return false;
	topk = r->count[COLUMN_ID];
	if (r->count[COLUMN_WEIGHT] && r->count[COLUMN_WEIGHT] != topk)
		return refuse(r, "the header names %u ids but %u weights", topk,
			      r->count[COLUMN_WEIGHT]);
	if (topk > FERRY_MAX_TOPK)
		return refuse(r, "%u ids a token: the limit is %d", topk, FERRY_MAX_TOPK);
	if (r->trace->topk && r->trace->topk != topk)
		return refuse(r, "%u ids a token, but --topk is %u", topk, r->trace->topk);
	r->trace->topk = topk;
	return true;
}

static bool slot_read(struct reader *r, uint32_t slot)
{
	struct trace *t = r->trace;
	const char *text = r->cells.text[r->column[COLUMN_ID][slot]];
	uint32_t experts = t->experts ? t->experts : FERRY_MAX_EXPERTS;
	size_t at = (size_t)t->tokens * t->topk + slot;
	double id, weight = 1;

	if (!table_number(text, &id) || id != floor(id))
		return refuse(r, "the id '%s' in column %u is not a whole number", text,
			      r->column[COLUMN_ID][slot] + 1);
	if (id < -1 || id >= experts)
		return refuse(r,
			      "the id %s is out of range: with %u experts%s, ids go from -1 to %u",
			      text, experts, t->experts ? "" : " at most", experts - 1);
	text = r->count[COLUMN_WEIGHT] ? r->cells.text[r->column[COLUMN_WEIGHT][slot]] : "1";
	if (!table_number(text, &weight) || (id >= 0 && !(fabs(weight) <= FLT_MAX)))
		return refuse(r, "the weight '%s' in column %u is not a finite number", text,
			      r->column[COLUMN_WEIGHT][slot] + 1);
	t->ids[at] = (int64_t)id;
	t->weights[at] = (float)weight;
	r->largest_id = id > r->largest_id ? (uint32_t)id : r->largest_id;
	return true;
}

static bool token_read(struct reader *r)
{
	struct trace *t = r->trace;

	if (r->cells.n != r->columns)
		return refuse(r, "%u columns, but the first token has %u", r->cells.n, r->columns);
	if (t->tokens == r->room) {
		int64_t *ids =
			reallocarray(t->ids, (r->room = 2 * r->room + 64) * t->topk, sizeof(*ids));
		float *weights = reallocarray(t->weights, r->room * t->topk, sizeof(*weights));

		t->ids = ids ? ids : t->ids;
		t->weights = weights ? weights : t->weights;
		if (!ids || !weights)
			return refuse(r, "out of memory");
	}
	for (uint32_t slot = 0; slot < t->topk; slot++)
		if (!slot_read(r, slot))
			return false;
	t->tokens++;
	return true;
}

/* Titles and headers are mostly words, so a first token with a typing error is still reported. */
static bool starts_tokens(const struct reader *r)
{
	uint32_t filled = 0, counting = 0;

	for (uint32_t i = 0; i < r->cells.n; i++) {
		char number[16];

		snprintf(number, sizeof(number), "%u", i);
		filled += r->cells.text[i][0] != 0;
		counting += !strcmp(r->cells.text[i], number);
	}
	/* A data frame without names heads its columns 0, 1, 2 and so on. */
	if (counting == r->cells.n && counting >= 4 && counting != r->trace->topk && !*r->header)
		return false;
	return 2 * r->cells.numbers > filled;
}

static bool line_read(struct reader *r, const char *line)
{
	char separator = (char)(r->separator ? r->separator : table_separator(line));
	bool comment = line[strspn(line, " \t")] == '#';

	table_split(line, separator, &r->cells);
	if (!r->cells.n || (r->separator && (comment || !strcmp(line, r->header))))
		return true;
	if (!r->separator && (comment || !starts_tokens(r))) {
		r->header = line;
		return true;
	}
	if (!r->separator) {
		r->separator = separator;
		if (!columns_find(r))
			return false;
	}
	return token_read(r);
}

bool trace_read(struct trace *t, const char *path)
{
	struct reader r = {.trace = t, .path = path, .header = ""};
	char *text = table_load(path), *rest = text;
	bool ok = true;

	if (!text)
		return refuse(&r, "%s", strerror(errno));
	for (const char *line; ok && (line = table_line(&rest));) {
		r.line_number++;
		ok = line_read(&r, line);
	}
	free(text);
	r.line_number = 0;
	if (ok && !t->tokens)
		return refuse(&r, "no tokens: expected lines of expert ids, then their weights");
	if (!t->experts)
		t->experts = r.largest_id + 1;
	return ok;
}

void trace_free(struct trace *t)
{
	free(t->ids);
	free(t->weights);
}
