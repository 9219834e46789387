/* SPDX-License-Identifier: MIT */
/*
 * A name is a stem and a slot's number: expert_0, 2nd expert, first_expert, expertA. Columns with
 * one stem are a series. Each kind takes the one series that outranks its rivals, or none.
 */
#include "perf/header.h"
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lists of words, each between spaces. */
static const char *const ordinals[] = {
	" first second third fourth fifth sixth seventh eighth ",
	" one two three four five six seven eight ",
	" primary secondary tertiary ",
	" best ",
};
static const char letters[] = " a b c d e f g h ";
/* With one of these, a name that mentions experts or weights tells something about them. */
static const char statistics[] =
	" count counts total sum mean avg max min std size load node gpu device name capacity ";
static const char labels[] =
	" token tokens layer rank step batch seq sequence position pos req request sample row index"
	" unnamed prompt problem word text type model time timestamp latency loss entropy logprob ";

struct name {
	char stem[CELL_BYTES];
	long outer, inner; /* its last two numbers, as in layer3_expert1, or 0 */
	uint32_t numbers;
	enum column_kind kind;
	int strength; /* of the word that gave the kind */
	bool in_series;
};

/* The word's place in the list from 1, or 0. */
static long word_place(const char *list, const char *word)
{
	char spaced[CELL_BYTES + 2];
	const char *found;
	long place = 0;

	snprintf(spaced, sizeof(spaced), " %s ", word);
	found = strstr(list, spaced);
	for (const char *at = list; found && at <= found; at++)
		if (*at == ' ')
			place++;
	return place;
}

/* Takes a run of digits, or of letters up to a new capital, in lower case. False at the end. */
static bool word_take(const char **text, char word[CELL_BYTES])
{
	const unsigned char *at = (const unsigned char *)*text;
	size_t n = 0;

	while (*at && !isalnum(*at))
		at++;
	while (isalnum(*at)) {
		bool same_class = !isdigit(at[0]) == !isdigit(at[1]);
		bool capital_follows = islower(at[0]) && isupper(at[1]);

		word[n++] = (char)tolower(*at++);
		if (!same_class || capital_follows)
			break;
	}
	word[n] = 0;
	*text = (const char *)at;
	return n;
}

/* The slot's number that a word gives, or -1. */
static long word_number(const struct name *name, const char *word, bool last)
{
	if (isdigit((unsigned char)*word))
		return strtol(word, NULL, 10);
	for (size_t i = 0; i < sizeof(ordinals) / sizeof(*ordinals); i++)
		if (word_place(ordinals[i], word))
			return word_place(ordinals[i], word);
	if (last && *name->stem && !name->numbers && word_place(letters, word))
		return word_place(letters, word);
	return -1;
}

static void kind_set(struct name *name, enum column_kind kind, int strength)
{
	name->kind = kind;
	name->strength = strength;
}

/* `has_w` is for a word of its own, as in expert_w0. */
static void kind_find(struct name *name, bool has_w)
{
	const char *stem = name->stem;
	bool abbreviated = name->numbers && *stem && strlen(stem) <= 3; /* e0, id_0, w0 */
	bool of_experts = strstr(stem, "expert") || strstr(stem, "topk");

	if (strstr(stem, "weight"))
		kind_set(name, COLUMN_WEIGHT, 3);
	else if (strstr(stem, "prob") || strstr(stem, "score") || has_w ||
		 (abbreviated && *stem == 'w'))
		kind_set(name, COLUMN_WEIGHT, 2);
	else if (!strcmp(stem, "gate"))
		kind_set(name, COLUMN_WEIGHT, 1);
	else if (of_experts && !strstr(stem, "rank")) /* a rank is a place, or else a host */
		kind_set(name, COLUMN_ID, 2);
	else if (of_experts ||
		 (abbreviated && (*stem == 'e' || *stem == 'i' || !strcmp(stem, "top"))))
		kind_set(name, COLUMN_ID, 1);
	else
		kind_set(name, COLUMN_UNKNOWN, 0);
}

static void name_parse(struct name *name, const char *text)
{
	bool statistic = false, label = false, has_w = false, after_number = false;
	bool setting = strpbrk(text, "=:"); /* of a title: top_k=8 */
	char word[CELL_BYTES];

	*name = (struct name){0};
	while (word_take(&text, word)) {
		long number = word_number(name, word, !*text);
		size_t n = strlen(name->stem);

		if (number >= 0) {
			name->outer = name->inner;
			name->inner = number;
			name->numbers++;
		} else if (!after_number || !word_place(" st nd rd th ", word)) {
			snprintf(name->stem + n, sizeof(name->stem) - n, "%s", word);
			statistic |= word_place(statistics, word) != 0;
			statistic |= !n && *text && word_place(" n num number ", word);
			label |= word_place(labels, word) != 0;
			has_w |= word_place(" w wt ", word) != 0;
		}
		after_number = number >= 0;
	}
	kind_find(name, has_w);
	statistic |= !name->numbers && !strcmp(name->stem, "topk");
	if (statistic || (label && !name->numbers && name->kind != COLUMN_ID))
		kind_set(name, COLUMN_LABEL, 0);
	else if (setting)
		kind_set(name, COLUMN_UNKNOWN, 0);
}

static bool same_stem(const struct name *a, const struct name *b)
{
	return a->kind == b->kind && !strcmp(a->stem, b->stem);
}

/* A plainer word outranks, and so does a series. Where those two disagree, neither name does. */
static bool outranks(const struct name *a, const struct name *b)
{
	if (a->kind != b->kind || a->strength < b->strength || (b->in_series && !a->in_series))
		return false;
	return a->strength > b->strength || a->in_series != b->in_series;
}

static bool is_outranked(const struct name *names, uint32_t n, const struct name *name)
{
	for (uint32_t i = 0; i < n; i++)
		if (outranks(&names[i], name))
			return true;
	return false;
}

/* Whether two columns can be different slots of one token. */
static bool are_slots(const struct name *a, const struct name *b)
{
	bool outer_differs = a->outer != b->outer, inner_differs = a->inner != b->inner;

	if (!same_stem(a, b))
		return false;
	return outer_differs != inner_differs || (!a->numbers && !b->numbers);
}

static bool comes_after(const struct name *a, const struct name *b)
{
	return a->outer > b->outer || a->inner > b->inner;
}

static void columns_choose(struct header *h, const struct name *names, enum column_kind kind,
			   struct columns *chosen)
{
	chosen->n = 0;
	for (uint32_t i = 0; i < h->names.n; i++) {
		uint32_t slot = chosen->n;

		if (names[i].kind != kind || is_outranked(names, h->names.n, &names[i]))
			continue;
		for (uint32_t j = 0; j < chosen->n && !*h->ambiguity; j++)
			if (!are_slots(&names[chosen->at[j]], &names[i]))
				snprintf(
					h->ambiguity, sizeof(h->ambiguity),
					"cannot tell whether the header's '%s' or '%s' has the %s: "
					"rename one",
					h->names.text[chosen->at[j]], h->names.text[i],
					kind == COLUMN_ID ? "ids" : "weights");
		for (; slot && comes_after(&names[chosen->at[slot - 1]], &names[i]); slot--)
			chosen->at[slot] = chosen->at[slot - 1];
		chosen->at[slot] = i;
		chosen->n++;
	}
}

/* A series of ids is sure. A single name may be a title's word, so the rest must agree. */
static bool is_sure(const struct header *h, const struct name *names)
{
	const struct name *id;

	if (!h->ids.n || h->names.n < 2 || h->names.numbers)
		return false;
	id = &names[h->ids.at[0]];
	if (h->ids.n > 1 && id->in_series)
		return true;
	if (strchr(h->names.text[h->ids.at[0]], ' '))
		return false;
	for (uint32_t i = 0; h->separator == ' ' && i < h->names.n; i++)
		if (names[i].kind == COLUMN_UNKNOWN)
			return false;
	return true;
}

/* Beside several ids, a `score` without a number is the whole token's. */
static void token_scores_demote(const struct header *h, struct name *names)
{
	for (uint32_t i = 0; h->ids.n > 1 && i < h->names.n; i++) {
		struct name *name = &names[i];
		bool alone = !name->numbers && !name->in_series;

		if (name->kind == COLUMN_WEIGHT && alone && strcmp(name->stem, "weight") != 0)
			kind_set(name, COLUMN_LABEL, 0);
	}
}

void header_read(struct header *h, const char *line, char separator)
{
	struct name names[TABLE_COLUMNS];
	const char *text = line + strspn(line, " ");
	bool is_comment = *text == '#' && (separator == ' ' || text[1] != separator);

	table_split(is_comment ? text + 1 : line, separator, &h->names);
	if (h->names.n > TABLE_COLUMNS)
		h->names.n = 0;
	h->separator = separator;
	h->ambiguity[0] = 0;
	for (uint32_t i = 0; i < h->names.n; i++)
		name_parse(&names[i], h->names.text[i]);
	for (uint32_t i = 0; i < h->names.n; i++)
		for (uint32_t j = 0; j < h->names.n; j++)
			if (i != j && same_stem(&names[i], &names[j]))
				names[i].in_series = true;
	columns_choose(h, names, COLUMN_ID, &h->ids);
	token_scores_demote(h, names);
	columns_choose(h, names, COLUMN_WEIGHT, &h->weights);
	for (uint32_t i = 0; i < h->names.n; i++)
		h->kinds[i] = names[i].kind;
	h->sure = is_sure(h, names);
}
