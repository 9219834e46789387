/* SPDX-License-Identifier: MIT */
/* A rank's two windows: the near one in its own memory, and the far one that its proxy reads. */
#include "api/group.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
	MIN_BOX_BYTES = 4 << 10,
	MAX_BOX_BYTES = 16 << 20, /* MAX_SLOTS chunks of the usual size */
	PAGE_BYTES = 64 << 10,	  /* the largest that aarch64 uses */
	GPU_PAGE_BYTES = 2 << 20,
};

static_assert(MAX_BOX_BYTES <= 1 << DESC_BITS, "a descriptor can name any part of a box");

static uint64_t most_links(const struct ferry_group *g)
{
	return g->opts.masks ? g->view.ranks - 1 : g->nodes.most_wires;
}

/* Places the view's tables from `at`, and copies them into `image` if there is one. */
static uint64_t tables_place(struct ferry_group *g, char *window, char *image)
{
	struct view *v = &g->view;
	const struct nodes *n = &g->nodes;
	const struct {
		const void *from;
		size_t bytes, room;
	} tables[] = {
		{n->places, v->ranks * sizeof(struct place), 0},
		{n->node_at, v->nodes * sizeof(struct node), 0},
		{n->members, v->ranks * sizeof(uint16_t), 0},
		{n->peers, v->links * sizeof(uint16_t), most_links(g) * sizeof(uint16_t)},
		{n->served, sizeof(uint16_t) * v->locals * v->turns,
		 sizeof(uint16_t) * n->most_locals * (most_links(g) + 1)},
	};
	uint64_t at[5], end = g->tables_at;

	for (int i = 0; i < 5; i++) {
		at[i] = carve(&end, MAX(tables[i].bytes, tables[i].room));
		if (image)
			memcpy(image + at[i], tables[i].from, tables[i].bytes);
	}
	if (image) {
		v->places = (struct place *)(window + at[0]);
		v->node_at = (struct node *)(window + at[1]);
		v->members = (uint16_t *)(window + at[2]);
		v->neighbours = v->members + n->node_at[v->node].first;
		v->peers = (uint16_t *)(window + at[3]);
		v->served = (uint16_t *)(window + at[4]);
	}
	return end;
}

/* All ranks size everything for the largest node and the most links, and so get one layout. */
int window_plan(struct ferry_group *g)
{
	struct view *v = &g->view;
	struct far_layout *far = &v->far_layout;
	uint64_t sharers = g->nodes.most_sharers, links = g->nodes.most_wires;
	uint64_t near_boxes = CHANNELS * sharers, far_boxes = links * CHANNELS * 2, end = 0;
	uint64_t budget = g->settings.number[SET_WINDOW_BYTES], far_end, fixed, least;

	while (UINT64_C(1) << far->ring_bits < links * CHANNELS * (MAX_SLOTS + 1))
		far->ring_bits++;
	far->rails = g->wire.rails;
	far->side_boxes = (uint32_t)links * CHANNELS;
	carve(&end, sizeof(struct mail) + v->ranks * sizeof(struct regard));
	far->flags_at = carve(&end, links * CHANNELS * sizeof(struct flags));
	far->ring_at = carve(&end, far->rails * sizeof(struct desc) << far->ring_bits);
	far->counts_at =
		carve(&end, 4 * (v->ranks + DIV_UP((uint64_t)FERRY_MAX_EXPERTS, v->ranks)));
	far_end = ROUND_UP(end, PAGE_BYTES);

	end = 0;
	carve(&end, sizeof(struct control));
	v->neighbours_at = carve(&end, near_boxes * sizeof(struct neighbour));
	v->ready_at = carve(&end, sizeof(struct flags) * v->ranks * CHANNELS);
	v->mirrors_at = carve(&end, sizeof(struct flags) * most_links(g) * CHANNELS);
	g->masks_at = carve(&end, sizeof(*v->masks) * g->opts.masks * (v->ranks + 1));
	g->tables_at = end;
	v->boxes_at = tables_place(g, NULL, NULL);

	g->boxes = (uint32_t)(near_boxes + far_boxes);
	/* A GPU rounds up to whole pages. Leave room for that, unless the budget is only a few. */
	fixed = far_end + v->boxes_at + 2 * (uint64_t)PAGE_BYTES;
	least = fixed + (near_boxes + far_boxes) * MIN_BOX_BYTES;
	if (budget < least)
		return error_set(ENOBUFS,
				 "a window of %" PRIu64 " bytes is too small for these nodes: set "
				 "FERRY_WINDOW_BYTES to %" PRIu64 " or more",
				 budget, least);
	if (budget - least > 4 * (uint64_t)GPU_PAGE_BYTES)
		fixed += GPU_PAGE_BYTES;
	far->box_bytes = (uint32_t)MIN((budget - fixed) / (near_boxes + far_boxes), MAX_BOX_BYTES) /
			 MIN_WRITE_BYTES * MIN_WRITE_BYTES;
	/* The links' boxes are registered, so they have whole pages of one window or the other. */
	end = ROUND_UP(v->boxes_at + near_boxes * far->box_bytes, PAGE_BYTES);
	g->boxes_bytes =
		links ? ROUND_UP(far_boxes * far->box_bytes + sizeof(uint32_t), PAGE_BYTES) : 0;
	g->boxes_at = g->wire.direct ? end : far_end;
	far->bytes = far_end + (g->wire.direct ? 0 : g->boxes_bytes);
	v->near_bytes = ROUND_UP(end + (g->wire.direct ? g->boxes_bytes : 0),
				 MAX(g->device->granule_bytes, PAGE_BYTES));
	return 0;
}

uint64_t window_budget_for(const struct ferry_group *g, uint64_t box_bytes)
{
	uint64_t more = ROUND_UP(box_bytes, MIN_WRITE_BYTES) - g->view.far_layout.box_bytes;

	if (box_bytes > MAX_BOX_BYTES)
		return 0;
	return g->settings.number[SET_WINDOW_BYTES] + more * g->boxes + GPU_PAGE_BYTES;
}

int ferry_window_bytes(uint32_t ranks, uint64_t *bytes)
{
	/* Every other rank may be a link. The rest grows with the ranks, and is rounded to pages.
	 */
	uint64_t useful = (4 * (uint64_t)ranks - 2) * MAX_BOX_BYTES + ranks * (uint64_t)PAGE_BYTES +
			  2 * (uint64_t)GPU_PAGE_BYTES;
	struct settings s;
	int err = settings_read(&s, NULL);

	if (!err && (!bytes || !ranks || ranks > FERRY_MAX_RANKS))
		err = error_set(EINVAL, "a window needs 1 to %d ranks, and a place for its size",
				FERRY_MAX_RANKS);
	if (!err)
		*bytes = ROUND_UP(MIN(useful, s.number[SET_WINDOW_BYTES]), GPU_PAGE_BYTES);
	return err;
}

int window_create(struct ferry_group *g, int fds[SHARE_FILES])
{
	struct view *v = &g->view;
	uint32_t sharers = g->nodes.sharers;
	int err = g->device->ops->create(g->device, v->near_bytes, sharers, &g->near, &fds[0]);

	if (!err)
		err = share_create(v->far_layout.bytes, sharers, &g->far, &fds[1]);
	if (err)
		error_text("no window of %" PRIu64 " bytes: %s",
			   v->near_bytes + v->far_layout.bytes, ferry_last_error());
	return err;
}

int window_attach(struct ferry_group *g, uint32_t sharer, const int fds[SHARE_FILES])
{
	const struct view *v = &g->view;
	int err;

	if (sharer >= g->nodes.sharers)
		return error_set(EPROTO, "got the window of rank %u in a node of %u", sharer,
				 g->nodes.sharers);
	err = g->device->ops->attach(g->device, g->near + sharer * v->near_bytes, fds[0]);
	if (!err)
		err = share_attach(g->far + sharer * v->far_layout.bytes, v->far_layout.bytes,
				   fds[1]);
	return err;
}

int window_finish(struct ferry_group *g)
{
	struct view *v = &g->view;
	char *window = g->near + v->sharer * v->near_bytes, *image = calloc(1, v->boxes_at);
	int err;

	if (!image)
		return error_memory();
	tables_place(g, window, image);
	err = g->device->ops->upload(g->device, window, image, v->boxes_at);
	free(image);
	if (!err)
		err = g->device->ops->pin(g->device, g->far, g->nodes.sharers * v->far_layout.bytes,
					  &v->far);
	if (err)
		return err;
	/* The steps count from the first window of their node. */
	v->near = window - v->local * v->near_bytes;
	v->far += (v->sharer - v->local) * v->far_layout.bytes;
	v->masks = g->opts.masks ? (uint64_t *)(window + g->masks_at) : NULL;
	v->link_boxes = (g->wire.direct ? v->near : v->far) + g->boxes_at;
	v->link_boxes_step = g->wire.direct ? v->near_bytes : v->far_layout.bytes;
	return 0;
}
