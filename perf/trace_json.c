/* SPDX-License-Identifier: MIT */
/* A trace as JSON lines: objects with topk_ids and perhaps topk_weights, among other lines. */
#include "perf/reader.h"
#include <json-c/json.h>
#include <string.h>

enum {
	MOST_DEPTH = 256 /* lines of other kinds may hold a whole configuration */
};

/* Whether the text has this key of an object, whole or damaged. A table's names have no colon. */
static bool has_key(const char *text, const char *key)
{
	for (const char *at = text; (at = strstr(at, key)); at++) {
		const char *after = at + strlen(key);
		bool quoted = *after == '"' || *after == '\'';

		if (quoted && after[1 + strspn(after + 1, " \t")] == ':')
			return true;
	}
	return false;
}

static bool starts_object(const char *line)
{
	line += strspn(line, " \t");
	return *line == '{' && line[1 + strspn(line + 1, " \t")] == '"';
}

/* Two objects with no routes in them are no table either, and get the message that helps. */
bool trace_is_json(const char *text)
{
	const char *second = text + strcspn(text, "\r\n");

	second += strspn(second, "\r\n");
	return has_key(text, "topk_ids") || (starts_object(text) && starts_object(second));
}

static bool is_list(const struct json_object *o)
{
	return json_object_is_type(o, json_type_array);
}

static struct value item_value(struct json_object *list, uint32_t slot)
{
	struct json_object *item = json_object_array_get_idx(list, slot);

	return (struct value){
		.text = json_object_to_json_string(item),
		.is_number = json_object_is_type(item, json_type_int) ||
			     json_object_is_type(item, json_type_double),
		.number = json_object_get_double(item),
		.unit = "slot",
		.place = slot + 1,
	};
}

/* `weights` may be NULL, here and below. */
static bool lists_check(struct reader *r, struct json_object *ids, struct json_object *weights)
{
	if (!is_list(ids))
		return reader_refuse(r, "topk_ids has %.64s where a list belongs",
				     json_object_to_json_string(ids));
	if (!weights)
		return true;
	if (!is_list(weights))
		return reader_refuse(r, "topk_weights has %.64s where a list belongs",
				     json_object_to_json_string(weights));
	if (json_object_array_length(ids) != json_object_array_length(weights))
		return reader_refuse(r, "topk_ids has %zu items, but topk_weights has %zu",
				     json_object_array_length(ids),
				     json_object_array_length(weights));
	return true;
}

static bool token_read(struct reader *r, struct json_object *ids, struct json_object *weights)
{
	if (!lists_check(r, ids, weights) || !reader_token(r, json_object_array_length(ids)))
		return false;
	for (uint32_t slot = 0; slot < r->trace->topk; slot++) {
		struct value id = item_value(ids, slot), weight;

		if (weights)
			weight = item_value(weights, slot);
		if (!reader_slot(r, slot, &id, weights ? &weight : NULL))
			return false;
	}
	return true;
}

/* The lists are one token's, or a batch's, with a list for each token. */
static bool tokens_read(struct reader *r, struct json_object *ids, struct json_object *weights)
{
	size_t n;

	if (!lists_check(r, ids, weights))
		return false;
	n = json_object_array_length(ids);
	if (n && !is_list(json_object_array_get_idx(ids, 0)))
		return token_read(r, ids, weights);
	for (size_t i = 0; i < n; i++) {
		struct json_object *own = NULL;

		if (weights)
			own = json_object_array_get_idx(weights, i);
		if (!token_read(r, json_object_array_get_idx(ids, i), own))
			return false;
	}
	return true;
}

static bool object_read(struct reader *r, struct json_object *object)
{
	struct json_object *ids, *weights = json_object_object_get(object, "topk_weights");

	if (json_object_object_get_ex(object, "topk_ids", &ids))
		return tokens_read(r, ids, weights);
	if (weights)
		return reader_refuse(r, "there is topk_weights, but no topk_ids");
	return true;
}

/* A line that is or was a route must parse, so that no token is lost in silence. */
static bool line_read(struct reader *r, struct json_tokener *tokener, const char *line)
{
	size_t bytes = strlen(line);
	struct json_object *object;
	bool ok;

	if (!starts_object(line) && !has_key(line, "topk_ids") && !has_key(line, "topk_weights"))
		return true;
	json_tokener_reset(tokener);
	object = json_tokener_parse_ex(tokener, line, (int)bytes + 1);
	if (json_tokener_get_error(tokener) != json_tokener_success)
		ok = reader_refuse(r, "expected one JSON object a line: %s",
				   json_tokener_error_desc(json_tokener_get_error(tokener)));
	else if (!json_object_is_type(object, json_type_object) ||
		 json_tokener_get_parse_end(tokener) < bytes)
		ok = reader_refuse(r, "expected one JSON object a line, and nothing else");
	else
		ok = object_read(r, object);
	json_object_put(object);
	return ok;
}

bool trace_json_read(struct reader *r)
{
	struct json_tokener *tokener = json_tokener_new_ex(MOST_DEPTH);
	bool ok = true;

	if (!tokener)
		return reader_refuse(r, "out of memory");
	for (const char *line; ok && (line = reader_line(r));)
		ok = line_read(r, tokener, line);
	json_tokener_free(tokener);
	if (ok && !r->trace->tokens)
		return reader_refuse(r,
				     "no tokens: expected JSON lines with a list named topk_ids");
	return ok;
}
