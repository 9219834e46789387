/* SPDX-License-Identifier: MIT */
/* Text tables as people and spreadsheets save them. */
#ifndef FERRY_PERF_TABLE_H
#define FERRY_PERF_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TABLE_SEPARATORS "\t;,| "

enum {
	TABLE_COLUMNS = 128,
	CELL_BYTES = 64,
};

/* One line's cells, without padding, quotes, or empty cells at the end. */
struct cells {
	uint32_t n;   /* one more than TABLE_COLUMNS if there were too many */
	uint32_t all; /* with the empty ones at the end */
	uint32_t numbers;
	char text[TABLE_COLUMNS + 1][CELL_BYTES];
};

/* A whole file as text with no byte-order mark, from UTF-8 or UTF-16. NULL sets errno. */
char *table_load(const char *path);

/* Cuts the next line off *text, at LF, CRLF or CR. NULL at the end. */
char *table_line(char **text);

/* The separator that finds the most numbers in a line: tab, semicolon, comma, bar or space. */
char table_separator(const char *line);
void table_split(const char *line, char separator, struct cells *cells);

/* How many cells are not empty. */
uint32_t table_filled(const struct cells *cells);

/* A decimal comma counts as a point. */
bool table_number(const char *cell, double *value);

#endif
