/* SPDX-License-Identifier: MIT */
/* Prints a tree of fields, indented as fi_info does or as one line of JSON. */
#ifndef FERRY_TOOLS_PRINT_H
#define FERRY_TOOLS_PRINT_H

#include <stdbool.h>
#include <stdio.h>

void print_begin(bool json);
void print_end(void);

/* A list holds records. In text, a record's first field heads it, under the name `kind`. */
void print_list(const char *key);
void print_record(const char *kind);
void print_close(void); /* the innermost list or record */

__attribute__((format(printf, 2, 3))) void print_text(const char *key, const char *format, ...);
void print_number(const char *key, double number); /* NAN if there is none */
void print_bool(const char *key, bool yes);

/* Any text as the rest of one line, in valid UTF-8 and with no control character. */
void print_line(FILE *to, const char *text);

#endif
