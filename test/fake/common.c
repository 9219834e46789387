/* SPDX-License-Identifier: MIT */
#include "test/fake/common.h"
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void breach(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("breach: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

void *zeroed(size_t bytes)
{
	void *at = calloc(1, bytes);

	RULE(at, "out of memory");
	return at;
}

bool countdown(_Atomic uint32_t *left)
{
	uint32_t seen = *left;

	while (seen && !atomic_compare_exchange_weak(left, &seen, seen - 1))
		;
	return seen == 1;
}

static bool word_is(const char *text, const char *word)
{
	return strcspn(text, "= ") == strlen(word) && !strncmp(text, word, strlen(word));
}

bool variable_names(const char *variable, const char *name)
{
	const char *text = getenv(variable);

	return text && word_is(text, name);
}

static void field_read(const char *text, const struct field *fields, size_t n)
{
	for (size_t i = 0; i < n; i++) {
		if (word_is(text, fields[i].name) && text[strlen(fields[i].name)] == '=') {
			*fields[i].value = (uint32_t)strtoul(strchr(text, '=') + 1, NULL, 0);
			return;
		}
	}
	RULE(word_is(text, ""), "no field and value start '%s'", text);
}

void fields_read(const char *variable, const struct field *fields, size_t n)
{
	for (size_t i = 0; i < n; i++)
		*fields[i].value = fields[i].fallback;
	for (const char *text = getenv(variable); text && (text = strchr(text, ' '));)
		field_read(++text, fields, n);
}

struct pci_address nic_address(uint32_t nic)
{
	struct pci_address address = {0xfff0, nic, 0};
	char *text = getenv("NIC_BUSES");

	for (uint32_t i = 0; text && i <= nic; i++) {
		address.domain = (unsigned)strtoul(text, &text, 16);
		address.bus = (unsigned)strtoul(text + 1, &text, 16);
		address.device = (unsigned)strtoul(text + 1, &text, 16);
		text = strchr(text, ',');
		if (text)
			text++;
	}
	return address;
}
