/* SPDX-License-Identifier: MIT */
#include "setup/echo.h"
#include "setup/reach.h"

/* It differs by rank, and from the zeros or ones that a lost read gives. */
static uint64_t word_of(uint32_t p2p_rank)
{
	return UINT64_C(0x5a3c96e1d2b40000) + p2p_rank;
}

int echo_offer(const struct windows *w, struct device *device)
{
	uint64_t words[FERRY_MAX_RANKS] = {0};

	words[w->own] = word_of(w->own);
	return device->ops->upload(device, own_device_window(w), words, w->count * sizeof(*words));
}

int echo_check(const struct windows *w, const struct rank_map *map, struct device *device,
	       struct reach *reach)
{
	uint64_t words[FERRY_MAX_RANKS];
	int err = device->ops->download(device, words, own_device_window(w),
					w->count * sizeof(*words));

	if (err)
		return err;
	for (uint32_t i = 0; i < w->count; i++)
		if (i != w->own && words[i] != word_of(w->own))
			err = reach_note(reach, map->p2p_members[i], REACH_NO_ECHO);
	return err;
}
