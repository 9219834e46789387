/* SPDX-License-Identifier: MIT */
#include "perf/table.h"
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_FILE_BYTES = 1 << 30
};

/* Replaces a text that starts with UTF-16's byte order mark by its UTF-8, or by NULL. */
static char *utf16_convert(char *text, size_t *bytes)
{
	size_t room = 2 * *bytes;
	iconv_t converter = iconv_open("UTF-8", "UTF-16");
	char *converted = malloc(room + 1), *in = text, *out = converted;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	bool is_open = converter != (iconv_t)-1;
	bool done = is_open && converted && iconv(converter, &in, bytes, &out, &room) != (size_t)-1;
	int cause = errno == EINVAL ? EILSEQ : errno; /* the file ends inside a character */

	*bytes = (size_t)(out - converted);
	if (is_open)
		iconv_close(converter);
	free(text);
	if (done)
		return converted;
	free(converted);
	errno = cause;
	return NULL;
}

static char *file_read(FILE *file, size_t *bytes)
{
	char *text = NULL;

	for (size_t room = 1 << 16; room <= MAX_FILE_BYTES; room *= 2) {
		char *larger = realloc(text, room + 1);

		if (!larger)
			break;
		text = larger;
		*bytes += fread(text + *bytes, 1, room - *bytes, file);
		if (ferror(file))
			break;
		if (*bytes < room)
			return text;
		errno = EFBIG;
	}
	free(text);
	return NULL;
}

char *table_load(const char *path)
{
	FILE *file = fopen(path, "rb");
	size_t bytes = 0;
	char *text = file ? file_read(file, &bytes) : NULL;
	int cause = errno;

	if (file)
		fclose(file);
	errno = cause;
	if (text && bytes >= 2 && (!memcmp(text, "\xff\xfe", 2) || !memcmp(text, "\xfe\xff", 2)))
		text = utf16_convert(text, &bytes);
	if (!text)
		return NULL;
	/* A NUL must not hide the rest of the file; DOS ends one with Ctrl-Z. */
	for (size_t at = 0; at < bytes; at++)
		if (!text[at])
			text[at] = '?';
	text[bytes - (bytes && text[bytes - 1] == 0x1a)] = 0;
	return text;
}

char *table_line(char **text)
{
	char *line = *text, *end = line + strcspn(line, "\r\n");

	if (!*line)
		return NULL;
	*text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != 0);
	*end = 0;
	/* Joined files have a mark at the start of each. */
	return strncmp(line, "\xef\xbb\xbf", 3) ? line : line + 3;
}

bool table_number(const char *cell, double *value)
{
	char text[CELL_BYTES], *end;

	snprintf(text, sizeof(text), "%s", cell);
	end = strchr(text, ',');
	if (end)
		*end = '.';
	*value = strtod(text, &end);
	return end != text && !*end;
}

/* Bytes of padding at the start of `text`: a space, a no-break space, or a tab that is spare. */
static size_t padding(const char *text, char separator)
{
	if (*text == ' ' || (*text == '\t' && separator != '\t'))
		return 1;
	return strncmp(text, "\xc2\xa0", 2) ? 0 : 2;
}

/* Copies one cell, and returns where the next starts, or NULL. */
static const char *cell_take(const char *at, char separator, char cell[CELL_BYTES])
{
	size_t n = 0, kept = 0;
	bool quoted = false;

	for (; *at; at++) {
		size_t pad = padding(at, separator);

		if (!quoted && (separator == ' ' ? pad && n : *at == separator))
			break;
		if (*at == '"') {
			quoted = !quoted;
		} else if (pad) {
			at += pad - 1;
			if (n && n < CELL_BYTES - 1)
				cell[n++] = ' ';
		} else {
			/* Too long a cell must not pass for the number that it starts with. */
			cell[n < CELL_BYTES - 1 ? n : n - 1] =
				(char)(n < CELL_BYTES - 1 ? *at : '?');
			kept = n += n < CELL_BYTES - 1;
		}
	}
	cell[kept] = 0;
	return *at ? at + (separator != ' ') : NULL;
}

void table_split(const char *line, char separator, struct cells *cells)
{
	double value;

	cells->n = cells->numbers = 0;
	for (uint32_t i = 0; line; i += i < TABLE_COLUMNS) {
		line = cell_take(line, separator, cells->text[i]);
		cells->all = i + 1;
		if (cells->text[i][0])
			cells->n = i + 1;
		cells->numbers += table_number(cells->text[i], &value);
	}
}

char table_separator(const char *line)
{
	struct cells cells;
	uint32_t most = 0;
	char best = ',';

	for (const char *separator = TABLE_SEPARATORS; *separator; separator++) {
		table_split(line, *separator, &cells);
		if (cells.numbers > most && strchr(line, *separator)) {
			most = cells.numbers;
			best = *separator;
		}
	}
	return best;
}

uint32_t table_filled(const struct cells *cells)
{
	uint32_t filled = 0;

	for (uint32_t i = 0; i < cells->n; i++)
		if (cells->text[i][0])
			filled++;
	return filled;
}
