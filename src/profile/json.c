/* SPDX-License-Identifier: MIT */
#include "profile/json.h"

/* The length of the well-formed UTF-8 character at `at`, or 0. */
static int character_bytes(const unsigned char *at)
{
	int n = *at < 0x80 ? 1 : (*at < 0xc2 ? 0 : (*at < 0xe0 ? 2 : (*at < 0xf0 ? 3 : 4)));
	unsigned pair = (unsigned)at[0] << 8 | at[1];

	for (int i = 1; i < n; i++)
		if (at[i] >> 6 != 2)
			return 0;
	if ((pair >= 0xe080 && pair < 0xe0a0) || (pair >= 0xeda0 && pair < 0xee00) ||
	    (pair >= 0xf080 && pair < 0xf090) || pair >= 0xf490)
		return 0;
	return n;
}

void json_text(FILE *to, const char *text, bool quoted)
{
	fputs(quoted ? "\"" : "", to);
	for (const unsigned char *at = (const unsigned char *)text; *at;) {
		int n = character_bytes(at);

		if (!n || *at < ' ' || (quoted && (*at == '"' || *at == '\\')))
			fprintf(to, "\\u%04x", *at++);
		else
			at += fwrite(at, 1, (size_t)n, to) ? n : 1;
	}
	fputs(quoted ? "\"" : "", to);
}
