/* SPDX-License-Identifier: MIT */
#include "perf/placement.h"
#include <math.h>
#include <string.h>

static void columns_span(struct columns *c, uint32_t first, uint32_t n)
{
	c->n = n;
	for (uint32_t i = 0; i < n; i++)
		c->at[i] = first + i;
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
static bool ends_like_weights(const struct evidence *e)
{
	const struct header *h = e->header;

	if (e->token->n != 2 * h->ids.n || h->names.n > e->token->n)
		return false;
	for (uint32_t i = 0; i < h->names.n; i++)
		if (h->kinds[i] != (i < h->ids.n ? COLUMN_ID : COLUMN_UNKNOWN))
			return false;
	return has_fractions(e->token, h->ids.n);
}

static bool columns_by_name(const struct evidence *e, struct placement *p)
{
	const struct header *h = e->header;
	uint32_t topk = h->ids.n;

	if (*h->ambiguity)
		return reader_refuse(e->reader, "%s", h->ambiguity);
	if (h->weights.n && h->weights.n != topk)
		return reader_refuse(e->reader, "the header names %u ids but %u weights", topk,
				     h->weights.n);
	p->ids = h->ids;
	p->weights = h->weights;
	p->named = true;
	if (!ends_like_weights(e))
		return true;
	columns_span(&p->weights, topk, topk);
	p->named = h->names.n == e->token->n;
	return true;
}

/* A header that names no ids may still show that the places are not as expected. */
static bool places_agree(const struct evidence *e, const struct placement *p)
{
	const struct header *h = e->header;

	if (h->names.n != e->token->n || h->names.numbers || h->ids.n)
		return true;
	for (uint32_t i = p->ids.at[0]; i < e->token->n; i++) {
		bool among_ids = i < p->ids.at[0] + p->ids.n;

		if (h->kinds[i] == COLUMN_LABEL || (among_ids && h->kinds[i] == COLUMN_WEIGHT))
			return reader_refuse(e->reader,
					     "the header has '%s' but names no ids: name them "
					     "expert0, expert1 and so on",
					     h->names.text[i]);
	}
	return true;
}

/* Margins and a data frame's index come first, with an empty cell in the token or the header. */
static uint32_t first_column(const struct evidence *e)
{
	const struct cells *names = &e->header->names;
	uint32_t first = 0;

	while (names->n == e->token->n && !names->text[first][0])
		first++;
	while (!e->token->text[first][0])
		first++;
	return first;
}

static bool columns_by_place(const struct evidence *e, struct placement *p)
{
	uint32_t first = first_column(e), n = e->token->n - first, topk = e->reader->trace->topk;

	p->halved = !topk;
	if (p->halved && !has_fractions(e->token, first + n / 2))
		return reader_refuse(e->reader,
				     "cannot tell which of %u whole numbers are weights: add a "
				     "header with expert0, expert1 and so on, or give --topk",
				     n);
	if (p->halved)
		topk = n / 2;
	if (n != topk && n != 2 * topk)
		return reader_refuse(e->reader, "%u columns: expected %u ids, then as many weights",
				     n, topk);
	columns_span(&p->ids, first, topk);
	columns_span(&p->weights, first + topk, n - topk);
	return places_agree(e, p);
}

/* A header that says "ids, then weights" without a name for each column: topk_ids,topk_weights. */
static bool header_is_caption(const struct evidence *e)
{
	const struct header *h = e->header;
	uint32_t half = e->token->n / 2;

	if (!h->ids.n || h->ids.n != h->weights.n || h->ids.at[0] > h->weights.at[0])
		return false;
	if (e->token->n % 2 || !is_fraction(e->token->text[half]))
		return false;
	if (h->ids.n == half)
		return h->names.n > e->token->all && h->weights.at[half - 1] >= e->token->n;
	return h->ids.n == 1 && table_filled(&h->names) == 2 &&
	       table_filled(e->token) == e->token->n;
}

bool placement_find(const struct evidence *e, struct placement *p)
{
	const struct header *h = e->header;
	uint32_t width = e->token->n;
	bool fits, is_setting;

	*p = (struct placement){.width = width};
	if (width > TABLE_COLUMNS)
		return reader_refuse(e->reader, "more than %d columns", TABLE_COLUMNS);
	if (header_is_caption(e))
		return columns_by_place(e, p);
	if (h->sure)
		return columns_by_name(e, p);
	/* Between spaces, any title has cells. */
	fits = h->names.n == width && (h->separator != ' ' || h->weights.n == width / 2);
	is_setting = h->names.numbers && h->ids.n == 1 && !h->weights.n; /* experts,64 */
	if (fits && h->ids.n && !is_setting)
		return columns_by_name(e, p);
	return columns_by_place(e, p);
}

/* Cells may be missing at the end only if no lost one could have moved another into their place. */
static bool fits_header(const struct evidence *e, const struct placement *p)
{
	uint32_t used = p->ids.n + p->weights.n;

	if (e->token->n > e->header->names.all)
		return false;
	if (e->token->all >= e->header->names.n)
		return true;
	for (uint32_t slot = 0; slot < p->ids.n; slot++)
		if (p->ids.at[slot] >= used || (p->weights.n && p->weights.at[slot] >= used))
			return false;
	return e->token->n >= used;
}

bool placement_fits(const struct evidence *e, const struct placement *p)
{
	if (p->named && !fits_header(e, p))
		return reader_refuse(e->reader, "%u columns, but the header has %u", e->token->n,
				     e->header->names.n);
	if (!p->named && e->token->n != p->width)
		return reader_refuse(e->reader, "%u columns, but the first token has %u",
				     e->token->n, p->width);
	return true;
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

bool placement_confirm(struct reader *r, const struct placement *p)
{
	if (!p->halved || !first_weights_are_ids(r->trace))
		return true;
	return reader_refuse(r,
			     "cannot tell whether the whole numbers of column %u are ids or "
			     "weights: add a header with expert0, weight0 and so on",
			     p->weights.at[0] + 1);
}
