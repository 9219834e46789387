/* SPDX-License-Identifier: MIT */
/* The tables that a rank's kernels go by, for all of a group's ranks or for a view of them. */
#ifndef FERRY_PLAN_TABLES_H
#define FERRY_PLAN_TABLES_H

#include "plan/window_plan.h"

/* Where each is, in a copy that starts at `first`. */
struct tables {
	struct view *view; /* NULL without masks */
	struct rank_place *places;
	struct node_info *node_infos;
	uint16_t *members;
	struct link_info *link_infos;
	uint16_t *sources;
};

struct tables tables_at(const struct rank_map *map, const struct window_plan *plan, char *first);

/* With masks, for the view of the ranks in `live`. It leaves that view's round and `evicts`. */
void tables_fill(const struct rank_map *map, const struct rank_set *live, struct tables to);

#endif
