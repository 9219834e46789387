/* SPDX-License-Identifier: MIT */
/* Gives one text to every setting. It is refused by name, or its tidied form means the same. */
#include "config/settings.h"
#include "test/fuzz/fuzz.h"
#include "util/names.h"
#include <errno.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	static struct settings first, again;
	char *text = strndup((const char *)data, bytes);

	for (enum setting_id id = 0; id < SETTINGS; id++) {
		int err = settings_put(&first, id, text);

		if (err) {
			HOLDS(err == -EINVAL && strstr(ferry_last_error(), setting_table[id].name));
			continue;
		}
		HOLDS(id >= COMMON_SETTINGS || strlen(first.text[id]) < WORD_BYTES);
		HOLDS(!setting_table[id].most || first.number[id] <= setting_table[id].most);
		HOLDS(!settings_put(&again, id, first.text[id]));
		HOLDS(again.number[id] == first.number[id]);
		HOLDS(!strcmp(again.text[id], first.text[id]));
		if (id == SET_NIC)
			names_match(first.text[id], "cxi0");
	}
	names_distance(text, strlen(text), "FERRY_PROVIDER");
	free(text);
	return 0;
}
