/* SPDX-License-Identifier: MIT */
#include "plan/tables.h"
#include <string.h>

struct tables tables_at(const struct rank_map *map, const struct window_plan *plan, char *first)
{
	return (struct tables){
		.view = map->masks ? (struct view *)first : NULL,
		.places = (struct rank_place *)(first + plan->places_at),
		.node_infos = (struct node_info *)(first + plan->node_infos_at),
		.members = (uint16_t *)(first + plan->members_at),
		.link_infos = (struct link_info *)(first + plan->link_infos_at),
		.sources = (uint16_t *)(first + plan->sources_at),
	};
}

/* Who plays a rank's part as a forwarder. A node's live ranks take its masked ones in turn. */
static uint16_t holder_of(const struct rank_map *map, const struct rank_set *live, uint16_t rank)
{
	const struct node_info node = map->node_infos[map->places[rank].node];
	uint16_t heirs[MOST_SEATS];
	uint32_t count = 0, earlier = 0;

	for (uint32_t i = 0; i < node.size; i++) {
		const uint16_t other = map->members[node.first + i];

		if (rank_set_has(live, other))
			heirs[count++] = other;
		else if (other < rank)
			earlier++;
	}
	return count && !rank_set_has(live, rank) ? heirs[earlier % count] : rank;
}

static void links_choose(const struct rank_map *map, const struct rank_set *live, struct tables to)
{
	for (uint32_t link = 0; link < map->links; link++)
		to.link_infos[link].is_idle =
			!rank_set_has(live, map->peers[link]) ||
			to.places[map->peers[link]].forwarder != map->local_rank;
	for (uint32_t node = 0; node < map->nodes; node++) {
		struct node_info *info = &to.node_infos[node];

		info->forwarder = holder_of(map, live, info->forwarder);
		info->link = map->places[info->forwarder].link;
		if (node != map->node && rank_set_has(live, info->forwarder))
			to.link_infos[info->link].is_idle = false;
	}
}

static void seats_list(const struct rank_map *map, const struct rank_set *live, struct tables to)
{
	struct seat_info *seats = to.view->seats, *last = &seats[map->local_rank];

	to.view->live = 0;
	for (uint32_t seat = 0; seat < map->local_ranks; seat++) {
		seats[seat] = (struct seat_info){NOBODY, NOBODY};
		to.view->live |= (uint32_t)rank_set_has(live, local_members_of(map)[seat]) << seat;
	}
	for (uint32_t rank = 0; rank < map->ranks; rank++)
		if (rank_set_has(live, rank))
			seats[map->places[rank].forwarder].holder = to.places[rank].forwarder;
	for (uint16_t seat = 0; seat < map->local_ranks; seat++) {
		if (seat != map->local_rank && seats[seat].holder == map->local_rank) {
			last->next = seat;
			last = &seats[seat];
		}
	}
}

/* A masked rank's tokens would come to this rank, so that no table leads to a missing window. */
static void view_fill(const struct rank_map *map, const struct rank_set *live, struct tables to)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		const uint16_t usual = local_members_of(map)[map->places[rank].forwarder];

		to.view->masked[rank] = !rank_set_has(live, rank);
		to.places[rank].forwarder = map->places[holder_of(map, live, usual)].local_rank;
		if (to.view->masked[rank])
			to.places[rank].forwarder = (uint16_t)map->local_rank;
	}
	links_choose(map, live, to);
	seats_list(map, live, to);
}

void tables_fill(const struct rank_map *map, const struct rank_set *live, struct tables to)
{
	memcpy(to.places, map->places, map->ranks * sizeof(*to.places));
	memcpy(to.node_infos, map->node_infos, map->nodes * sizeof(*to.node_infos));
	memcpy(to.members, map->members, map->ranks * sizeof(*to.members));
	for (uint32_t link = 0; link < map->links; link++)
		to.link_infos[link] = (struct link_info){map->peers[link], .is_idle = false};
	rank_map_sources(map, to.sources);
	if (to.view)
		view_fill(map, live, to);
}
