/* SPDX-License-Identifier: MIT */
#include "perf/reader.h"
#include "perf/table.h"
#include <errno.h>
#include <ferry.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *reader_line(struct reader *r)
{
	const char *line = table_line(&r->rest);

	r->line_number = line ? r->line_number + 1 : 0;
	return line;
}

bool reader_refuse(struct reader *r, const char *format, ...)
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

static bool arrays_grow(struct reader *r)
{
	struct trace *t = r->trace;
	int64_t *ids;
	float *weights;

	r->room = 2 * r->room + 64;
	ids = reallocarray(t->ids, r->room * t->topk, sizeof(*ids));
	if (!ids)
		return false;
	t->ids = ids;
	weights = reallocarray(t->weights, r->room * t->topk, sizeof(*weights));
	if (!weights)
		return false;
	t->weights = weights;
	return true;
}

bool reader_token(struct reader *r, size_t topk)
{
	struct trace *t = r->trace;

	if (!topk)
		return reader_refuse(r, "a token has no ids");
	if (topk > FERRY_MAX_TOPK)
		return reader_refuse(r, "%zu ids a token: the limit is %d", topk, FERRY_MAX_TOPK);
	if (t->tokens && topk != t->topk)
		return reader_refuse(r, "%zu ids, but the first token has %u", topk, t->topk);
	if (t->topk && topk != t->topk)
		return reader_refuse(r, "%zu ids a token, but --topk is %u", topk, t->topk);
	t->topk = (uint32_t)topk;
	if (t->tokens == r->room && !arrays_grow(r))
		return reader_refuse(r, "out of memory");
	t->tokens++;
	return true;
}

bool reader_slot(struct reader *r, uint32_t slot, const struct value *id,
		 const struct value *weight)
{
	struct trace *t = r->trace;
	uint32_t experts = t->experts ? t->experts : FERRY_MAX_EXPERTS;
	size_t at = (size_t)(t->tokens - 1) * t->topk + slot;
	bool used = id->number >= 0;

	if (!id->is_number || id->number != floor(id->number))
		return reader_refuse(r, "the id '%.64s' in %s %u is not a whole number", id->text,
				     id->unit, id->place);
	if (id->number < -1 || id->number >= experts)
		return reader_refuse(
			r, "the id %.64s is out of range: with %u experts%s, ids go from -1 to %u",
			id->text, experts, t->experts ? "" : " at most", experts - 1);
	if (weight && (!weight->is_number || (used && !(fabs(weight->number) <= FLT_MAX))))
		return reader_refuse(r, "the weight '%.64s' in %s %u is not a finite number",
				     weight->text, weight->unit, weight->place);
	t->ids[at] = (int64_t)id->number;
	t->weights[at] = weight ? (float)weight->number : 1;
	if (id->number > r->largest_id)
		r->largest_id = (uint32_t)id->number;
	return true;
}

bool trace_read(struct trace *t, const char *path)
{
	char *text = table_load(path);
	struct reader r = {.trace = t, .path = path, .rest = text};
	bool ok;

	if (!text)
		return reader_refuse(&r, "%s", strerror(errno));
	if (trace_is_json(text))
		ok = trace_json_read(&r);
	else
		ok = trace_table_read(&r);
	free(text);
	if (!t->experts)
		t->experts = r.largest_id + 1;
	return ok;
}

void trace_free(struct trace *t)
{
	free(t->ids);
	free(t->weights);
}
