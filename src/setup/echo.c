/* SPDX-License-Identifier: MIT */
#include "setup/echo.h"
#include "setup/reach.h"

/* It differs by rank, and from the zeros or ones that a lost read gives. */
static uint64_t word_of(uint32_t local_rank)
{
	return UINT64_C(0x5a3c96e1d2b40000) + local_rank;
}

int echo_offer(const struct windows *w, struct device *device)
{
	uint64_t words[FERRY_MAX_RANKS] = {0};

	words[w->own] = word_of(w->own);
	return device->ops->upload(device, own_device_window(w), words,
				   w->present * sizeof(*words));
}

int echo_check(const struct windows *w, const struct rank_map *map, struct device *device,
	       struct reach *reach)
{
	uint64_t words[FERRY_MAX_RANKS];
	int err = device->ops->download(device, words, own_device_window(w),
					w->present * sizeof(*words));

	if (err)
		return err;
	for (uint32_t i = 0; i < w->present; i++)
		if (i != w->own && words[i] != word_of(w->own))
			err = reach_note(reach, local_members_of(map)[i], REACH_NO_ECHO);
	return err;
}
