/* SPDX-License-Identifier: MIT */
#include "setup/windows.h"
#include "setup/reach.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
	DEVICE_FILE,
	HOST_FILE,
};

int windows_create(struct windows *w, const struct rank_map *map, struct device *device,
		   struct window_files *files)
{
	int err;

	w->count = map->p2p_ranks;
	w->own = map->p2p_rank;
	err = device->ops->create(device, w->plan.device.bytes, w->count, &w->device,
				  &files->own[DEVICE_FILE]);
	if (!err)
		err = share_create(w->plan.host.bytes, w->count, &w->host, &files->own[HOST_FILE]);
	if (err)
		error_text("no window of %" PRIu64 " bytes: %s", window_plan_bytes(&w->plan),
			   ferry_last_error());
	return err;
}

static int windows_attach(const struct windows *w, struct device *device, uint32_t p2p_rank,
			  const int fds[SHARE_FILES])
{
	int err = device->ops->attach(device, w->device + p2p_rank * w->plan.device.bytes,
				      fds[DEVICE_FILE]);

	if (err)
		return err;
	return share_attach(w->host + p2p_rank * w->plan.host.bytes, w->plan.host.bytes,
			    fds[HOST_FILE]);
}

/* A GPU's host window is pinned whole, so without a place it would lie near the first to pin it. */
static int own_attach(const struct windows *w, struct device *device, const int fds[SHARE_FILES])
{
	int err = windows_attach(w, device, w->own, fds);

	if (!err && device_is_gpu(device))
		share_place(own_host_window(w), w->plan.host.bytes, device->numa_node);
	return err;
}

static int peer_attach(const struct windows *w, struct device *device, uint32_t p2p_rank,
		       const int fds[SHARE_FILES], const struct peer_info *peer,
		       struct reach *reach)
{
	const enum peer_access access = device->ops->peer_access(device, peer->gpu);
	int err;

	if (access == PEER_DENIED)
		return reach_note(reach, peer->rank, REACH_NO_ACCESS);
	err = windows_attach(w, device, p2p_rank, fds);
	if (err && err != -ENOMEM && access == PEER_HIDDEN)
		return reach_note(reach, peer->rank, REACH_HIDDEN);
	return err;
}

static void files_close(int fds[SHARE_FILES])
{
	for (int i = 0; i < SHARE_FILES; i++)
		if (fds[i] >= 0)
			close(fds[i]);
}

/* One send for each receive keeps few files in flight. A failure to map leaves nobody waiting. */
int windows_share(struct windows *w, const struct rank_map *map, struct device *device,
		  const struct window_files *files, const struct peer_info *all,
		  struct reach *reach, uint32_t timeout_ms)
{
	int map_err = own_attach(w, device, files->own);

	for (uint32_t i = 1; i < w->count; i++) {
		const struct peer_info *to = &all[map->p2p_members[(w->own + i) % w->count]];
		int err = share_send(&to->share, w->own, files->own, SHARE_FILES, timeout_ms);
		int fds[SHARE_FILES] = {-1, -1};
		uint32_t from = 0;

		if (!err)
			err = share_receive(files->listener, &from, fds, SHARE_FILES, timeout_ms);
		if (err)
			return err;
		if (from >= w->count)
			map_err = error_set(EPROTO, "got the window of rank %u in a node of %u",
					    from, w->count);
		/* One try finds all the ranks that this one cannot reach. */
		if (!map_err || map_err == -EUNREACHED)
			err = peer_attach(w, device, from, fds, &all[map->p2p_members[from]],
					  reach);
		if (err)
			map_err = err;
		files_close(fds);
	}
	return map_err;
}

static void local_ranks_list(const struct rank_map *map, uint16_t *local_ranks)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		const struct rank_place place = map->places[rank];

		local_ranks[rank] = place.node == map->node ? place.local_rank : FERRY_NOT_LOCAL;
	}
}

/* Everything ahead of the buffers: the tables, and zeros for the rest. */
static int tables_upload(const struct windows *w, const struct rank_map *map, struct device *device)
{
	const struct window_plan *plan = &w->plan;
	char *image = calloc(1, plan->device.buffers_at);
	int err;

	if (!image)
		return error_memory();
	memcpy(image + plan->places_at, map->places, map->ranks * sizeof(*map->places));
	memcpy(image + plan->node_infos_at, map->node_infos, map->nodes * sizeof(*map->node_infos));
	memcpy(image + plan->members_at, map->members, map->ranks * sizeof(*map->members));
	rank_map_link_infos(map, (struct link_info *)(image + plan->link_infos_at));
	rank_map_sources(map, (uint16_t *)(image + plan->sources_at));
	if (plan->puts.signals)
		local_ranks_list(map, (uint16_t *)(image + plan->puts.local_ranks_at));
	err = device->ops->upload(device, own_device_window(w), image, plan->device.buffers_at);
	free(image);
	return err;
}

int windows_publish(const struct windows *w, const struct rank_map *map, struct device *device,
		    struct dev_comm *comm)
{
	const struct window_plan *plan = &w->plan;
	/* The kernels count from the first window of their node, which with masks is their own. */
	const uint32_t first = w->own - map->local_rank;
	char *own = own_device_window(w), *host;
	int err = tables_upload(w, map, device);

	if (!err)
		err = device->ops->pin(device, w->host, w->count * plan->host.bytes, &host);
	if (err)
		return err;
	rank_map_counts(map, comm);
	comm->device = plan->device;
	comm->host = plan->host;
	comm->device_windows = w->device + first * plan->device.bytes;
	comm->host_windows = host + first * plan->host.bytes;
	comm->net_pages = comm->device_pages = (int32_t)(plan->device.bytes / PAGE_BYTES);
	comm->net_buffers = own + plan->net_buffers_at;
	if (!plan->direct) {
		comm->net_pages = (int32_t)(plan->host.bytes / PAGE_BYTES);
		comm->net_buffers = host + w->own * plan->host.bytes + plan->net_buffers_at;
	}
	if (map->masks)
		comm->masks = (uint64_t *)(own + plan->masks_at);
	comm->places = (struct rank_place *)(own + plan->places_at);
	comm->node_infos = (struct node_info *)(own + plan->node_infos_at);
	comm->members = (uint16_t *)(own + plan->members_at);
	comm->local_members = comm->members + map->node_infos[map->node].first;
	comm->link_infos = (struct link_info *)(own + plan->link_infos_at);
	comm->sources = (uint16_t *)(own + plan->sources_at);
	return 0;
}

void window_files_close(struct window_files *files)
{
	files_close(files->own);
	if (files->listener >= 0)
		close(files->listener);
}

void windows_close(struct windows *w)
{
	if (w->host)
		munmap(w->host, w->count * w->plan.host.bytes);
}
