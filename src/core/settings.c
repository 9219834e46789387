/* SPDX-License-Identifier: MIT */
#include "core/settings.h"
#include "core/error.h"
#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
	DEFAULT_WINDOW_BYTES = 256 << 20,
	DEFAULT_TIMEOUT_MS = 100000,
	MAX_STRUCT_BYTES = 4096,
};

/* These sizes are released. When a struct grows, its old size must still be taken, with zeros. */
static_assert(sizeof(struct ferry_opts) == 80 && sizeof(struct ferry_stats) == 56 &&
		      sizeof(struct ferry_route) == 88 && sizeof(struct ferry_counts) == 24 &&
		      sizeof(struct ferry_dispatch) == 168 && sizeof(struct ferry_combine) == 88,
	      "a public struct has changed");

int settings_copy(void *to, size_t bytes, const void *from, const char *name)
{
	uint32_t size;

	if (!from)
		return error_set(EINVAL, "the struct %s is NULL", name);
	size = *(const uint32_t *)from;
	if (size < bytes || size > MAX_STRUCT_BYTES)
		return error_set(EINVAL, "%s.size is %u: set it to sizeof(struct %s), %zu", name,
				 size, name, bytes);
	for (size_t i = bytes; i < size; i++)
		if (((const char *)from)[i])
			return error_set(EINVAL,
					 "struct %s sets a field that ferry %s does not have", name,
					 ferry_version());
	memcpy(to, from, bytes);
	return 0;
}

static const char *skip_spaces(const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

/* Leaves *value alone if it is set already, or if the variable is unset or blank. */
static int number_fill(const char *name, const char *suffixes, uint64_t most, uint64_t *value)
{
	const char *text = getenv(name), *suffix;
	unsigned shift = 0;
	uint64_t number;
	char *end;

	if (*value || !text || !*skip_spaces(text))
		return 0;
	number = strtoull(text, &end, 10);
	suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
	if (suffix)
		shift = 10 * (unsigned)(suffix - suffixes + 1);
	if (!isdigit((unsigned char)*skip_spaces(text)) || *skip_spaces(end + !!suffix) ||
	    !number || number > most >> shift)
		return error_set(EINVAL, "%s=%s: expected a whole number from 1 to %" PRIu64 "%s",
				 name, text, most, *suffixes ? ", which may end in K, M or G" : "");
	*value = number << shift;
	return 0;
}

static int provider_fill(const char *name, char provider[PROVIDER_BYTES])
{
	size_t length;

	name = name ? name : getenv("FERRY_PROVIDER");
	name = name ? skip_spaces(name) : "";
	for (length = strlen(name); length && isspace((unsigned char)name[length - 1]);)
		length--;
	if (length >= PROVIDER_BYTES)
		return error_set(EINVAL, "FERRY_PROVIDER=%s: no provider has so long a name", name);
	memset(provider, 0, PROVIDER_BYTES);
	for (size_t i = 0; i < length; i++)
		provider[i] = (char)tolower((unsigned char)name[i]);
	return 0;
}

int settings_fill(struct ferry_opts *opts, char provider[PROVIDER_BYTES])
{
	uint64_t timeout_ms = opts->timeout_ms, ranks_per_node = opts->ranks_per_node;
	int err = provider_fill(opts->provider, provider);

	if (!err)
		err = number_fill("FERRY_WINDOW_BYTES", "KMG", UINT64_C(1) << 40,
				  &opts->window_bytes);
	if (!err)
		err = number_fill("FERRY_TIMEOUT_MS", "", UINT32_MAX, &timeout_ms);
	if (!err)
		err = number_fill("FERRY_RANKS_PER_NODE", "", FERRY_MAX_RANKS, &ranks_per_node);
	if (!opts->window_bytes)
		opts->window_bytes = DEFAULT_WINDOW_BYTES;
	opts->timeout_ms = timeout_ms ? (uint32_t)timeout_ms : DEFAULT_TIMEOUT_MS;
	opts->ranks_per_node = (uint32_t)ranks_per_node;
	return err;
}
