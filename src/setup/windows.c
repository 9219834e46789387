/* SPDX-License-Identifier: MIT */
/* A rank's two windows: the near one in its own memory, and the far one that its proxy reads. */
#include "api/group.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
	MIN_BUFFER_BYTES = 4 << 10,
	MAX_BUFFER_BYTES = 16 << 20, /* MAX_BUF_SLOTS chunks of the usual size */
	PAGE_BYTES = 64 << 10,	     /* the largest that aarch64 uses */
	GPU_PAGE_BYTES = 2 << 20,
};

static_assert(MAX_BUFFER_BYTES <= 1 << DESC_BITS, "a descriptor can name any part of a box");

static uint64_t most_links(const struct ferry_group *g)
{
	return g->opts.masks ? g->view.ranks - 1 : g->nodes.most_wires;
}

/* Places the view's tables from `at`, and copies them into `image` if there is one. */
static uint64_t tables_place(struct ferry_group *g, char *window, char *image)
{
	struct dev_comm *v = &g->view;
	const struct rank_map *n = &g->nodes;
	const struct {
		const void *from;
		size_t bytes, room;
	} tables[] = {
		{n->places, v->ranks * sizeof(struct place), 0},
		{n->node_at, v->nodes * sizeof(struct node), 0},
		{n->members, v->ranks * sizeof(uint16_t), 0},
		{n->peers, v->links * sizeof(uint16_t), most_links(g) * sizeof(uint16_t)},
		{n->sources, sizeof(uint16_t) * v->locals * v->turns,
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
		v->sources = (uint16_t *)(window + at[4]);
	}
	return end;
}

/* All ranks size everything for the largest node and the most links, and so get one layout. */
int window_plan(struct ferry_group *g)
{
	struct dev_comm *v = &g->view;
	struct host_layout *far = &v->host_layout;
	uint64_t p2p_ranks = g->nodes.most_p2p_ranks, links = g->nodes.most_wires;
	uint64_t near_buffers = CHANNELS * p2p_ranks, far_buffers = links * CHANNELS * 2, end = 0;
	uint64_t budget = g->settings.number[SET_WINDOW_BYTES], far_end, fixed, least;

	while (UINT64_C(1) << far->ring_bits < links * CHANNELS * (MAX_BUF_SLOTS + 1))
		far->ring_bits++;
	far->rails = g->wire.rails;
	far->side_buffers = (uint32_t)links * CHANNELS;
	carve(&end, sizeof(struct host_ctrl) + v->ranks * sizeof(struct peer_state));
	far->signals_at = carve(&end, links * CHANNELS * sizeof(struct signals));
	far->ring_at = carve(&end, far->rails * sizeof(struct desc) << far->ring_bits);
	far->counts_at =
		carve(&end, 4 * (v->ranks + DIV_UP((uint64_t)FERRY_MAX_EXPERTS, v->ranks)));
	far_end = ROUND_UP(end, PAGE_BYTES);

	end = 0;
	carve(&end, sizeof(struct control));
	v->neighbours_at = carve(&end, near_buffers * sizeof(struct neighbour));
	v->ready_at = carve(&end, sizeof(struct signals) * v->ranks * CHANNELS);
	v->mirrors_at = carve(&end, sizeof(struct signals) * most_links(g) * CHANNELS);
	g->masks_at = carve(&end, sizeof(*v->masks) * g->opts.masks * (v->ranks + 1));
	g->tables_at = end;
	v->buffers_at = tables_place(g, NULL, NULL);

	g->buffers = (uint32_t)(near_buffers + far_buffers);
	/* A GPU rounds up to whole pages. Leave room for that, unless the budget is only a few. */
	fixed = far_end + v->buffers_at + 2 * (uint64_t)PAGE_BYTES;
	least = fixed + (near_buffers + far_buffers) * MIN_BUFFER_BYTES;
	if (budget < least)
		return error_set(ENOBUFS,
				 "a window of %" PRIu64 " bytes is too small for these nodes: set "
				 "FERRY_WINDOW_BYTES to %" PRIu64 " or more",
				 budget, least);
	if (budget - least > 4 * (uint64_t)GPU_PAGE_BYTES)
		fixed += GPU_PAGE_BYTES;
	far->buffer_bytes =
		(uint32_t)MIN((budget - fixed) / (near_buffers + far_buffers), MAX_BUFFER_BYTES) /
		MIN_WRITE_BYTES * MIN_WRITE_BYTES;
	/* The links' buffers are registered, so they have whole pages of one window or the other.
	 */
	end = ROUND_UP(v->buffers_at + near_buffers * far->buffer_bytes, PAGE_BYTES);
	g->buffers_bytes =
		links ? ROUND_UP(far_buffers * far->buffer_bytes + sizeof(uint32_t), PAGE_BYTES)
		      : 0;
	g->buffers_at = g->wire.direct ? end : far_end;
	far->bytes = far_end + (g->wire.direct ? 0 : g->buffers_bytes);
	v->near_bytes = ROUND_UP(end + (g->wire.direct ? g->buffers_bytes : 0),
				 MAX(g->device->granule_bytes, PAGE_BYTES));
	return 0;
}

uint64_t window_budget_for(const struct ferry_group *g, uint64_t buffer_bytes)
{
	uint64_t more = ROUND_UP(buffer_bytes, MIN_WRITE_BYTES) - g->view.host_layout.buffer_bytes;

	if (buffer_bytes > MAX_BUFFER_BYTES)
		return 0;
	return g->settings.number[SET_WINDOW_BYTES] + more * g->buffers + GPU_PAGE_BYTES;
}

int ferry_window_bytes(uint32_t ranks, uint64_t *bytes)
{
	/* Every other rank may be a link. The rest grows with the ranks, and is rounded to pages.
	 */
	uint64_t useful = (4 * (uint64_t)ranks - 2) * MAX_BUFFER_BYTES +
			  ranks * (uint64_t)PAGE_BYTES + 2 * (uint64_t)GPU_PAGE_BYTES;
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
	struct dev_comm *v = &g->view;
	uint32_t p2p_ranks = g->nodes.p2p_ranks;
	int err = g->device->ops->create(g->device, v->near_bytes, p2p_ranks, &g->near, &fds[0]);

	if (!err)
		err = share_create(v->host_layout.bytes, p2p_ranks, &g->far, &fds[1]);
	if (err)
		error_text("no window of %" PRIu64 " bytes: %s",
			   v->near_bytes + v->host_layout.bytes, ferry_last_error());
	return err;
}

int window_attach(struct ferry_group *g, uint32_t p2p_rank, const int fds[SHARE_FILES])
{
	const struct dev_comm *v = &g->view;
	int err;

	if (p2p_rank >= g->nodes.p2p_ranks)
		return error_set(EPROTO, "got the window of rank %u in a node of %u", p2p_rank,
				 g->nodes.p2p_ranks);
	err = g->device->ops->attach(g->device, g->near + p2p_rank * v->near_bytes, fds[0]);
	if (!err)
		err = share_attach(g->far + p2p_rank * v->host_layout.bytes, v->host_layout.bytes,
				   fds[1]);
	return err;
}

int window_finish(struct ferry_group *g)
{
	struct dev_comm *v = &g->view;
	char *window = g->near + v->p2p_rank * v->near_bytes, *image = calloc(1, v->buffers_at);
	int err;

	if (!image)
		return error_memory();
	tables_place(g, window, image);
	err = g->device->ops->upload(g->device, window, image, v->buffers_at);
	free(image);
	if (!err)
		err = g->device->ops->pin(g->device, g->far,
					  g->nodes.p2p_ranks * v->host_layout.bytes, &v->far);
	if (err)
		return err;
	/* The kernels count from the first window of their node. */
	v->near = window - v->local * v->near_bytes;
	v->far += (v->p2p_rank - v->local) * v->host_layout.bytes;
	v->masks = g->opts.masks ? (uint64_t *)(window + g->masks_at) : NULL;
	v->link_buffers = (g->wire.direct ? v->near : v->far) + g->buffers_at;
	v->link_buffers_step = g->wire.direct ? v->near_bytes : v->host_layout.bytes;
	return 0;
}
