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

	w->count = map->local_ranks;
	w->own = map->local_rank;
	err = device->ops->create(device, w->plan.device.bytes, w->count, &w->device,
				  &files->own[DEVICE_FILE]);
	if (!err)
		err = share_create(w->plan.host.bytes, w->count, &w->host, &files->own[HOST_FILE]);
	if (err)
		error_text("no window of %" PRIu64 " bytes: %s", window_plan_bytes(&w->plan),
			   ferry_last_error());
	return err;
}

static int windows_attach(struct windows *w, struct device *device, uint32_t local_rank,
			  const int fds[SHARE_FILES])
{
	int err = device->ops->attach(device, w->device + local_rank * w->plan.device.bytes,
				      fds[DEVICE_FILE]);

	if (err)
		return err;
	rank_set_add(&w->attached, local_rank);
	return share_attach(w->host + local_rank * w->plan.host.bytes, w->plan.host.bytes,
			    fds[HOST_FILE]);
}

/* A GPU's host window is pinned whole, so without a place it would lie near the first to pin it. */
int windows_attach_own(struct windows *w, struct device *device, const int fds[SHARE_FILES])
{
	int err = windows_attach(w, device, w->own, fds);

	if (!err && device_is_gpu(device))
		share_place(own_host_window(w), w->plan.host.bytes, device->numa_node);
	return err;
}

static int peer_attach(struct windows *w, struct device *device, uint32_t local_rank,
		       const int fds[SHARE_FILES], const struct peer_info *peer,
		       struct reach *reach)
{
	const enum peer_access access = device->ops->peer_access(device, peer->gpu);
	int err;

	if (access == PEER_DENIED)
		return reach_note(reach, peer->rank, REACH_NO_ACCESS);
	err = windows_attach(w, device, local_rank, fds);
	if (err && err != -ENOMEM && access == PEER_HIDDEN)
		return reach_note(reach, peer->rank, REACH_HIDDEN);
	return err;
}

void files_close(int fds[SHARE_FILES])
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
	int map_err = windows_attach_own(w, device, files->own);

	for (uint32_t i = 1; i < w->present; i++) {
		const struct peer_info *to = &all[local_members_of(map)[(w->own + i) % w->present]];
		int err = share_send(&to->share, w->own, files->own, SHARE_FILES, timeout_ms);
		int fds[SHARE_FILES] = {-1, -1};
		uint32_t from = 0;

		if (!err)
			err = share_receive(files->listener, &from, fds, SHARE_FILES, timeout_ms);
		if (err)
			return err;
		if (from >= w->present)
			map_err = error_set(EPROTO, "got the window of rank %u in a node of %u",
					    from, w->count);
		/* One try finds all the ranks that this one cannot reach. */
		if (!map_err || map_err == -EUNREACHED)
			err = peer_attach(w, device, from, fds, &all[local_members_of(map)[from]],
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
static int tables_upload(const struct windows *w, const struct rank_map *map,
			 const struct rank_set *live, struct device *device)
{
	const struct window_plan *plan = &w->plan;
	char *image = calloc(1, plan->device.buffers_at);
	int err;

	if (!image)
		return error_memory();
	tables_fill(map, live, tables_at(map, plan, image + plan->tables_at));
	if (plan->puts.signals)
		local_ranks_list(map, (uint16_t *)(image + plan->puts.local_ranks_at));
	err = device->ops->upload(device, own_device_window(w), image, plan->device.buffers_at);
	free(image);
	return err;
}

static int host_pin(struct windows *w, struct device *device, uint32_t local_rank)
{
	const uint64_t bytes = w->plan.host.bytes;
	int err = device->ops->pin(device, w->host + local_rank * bytes, bytes);

	if (!err)
		rank_set_add(&w->pinned, local_rank);
	return err;
}

int windows_publish(struct windows *w, const struct rank_map *map, const struct rank_set *live,
		    struct device *device, struct dev_comm *comm)
{
	const struct window_plan *plan = &w->plan;
	const struct tables tables = tables_at(map, plan, own_device_window(w) + plan->tables_at);
	int err = tables_upload(w, map, live, device);

	for (uint32_t i = 0; !err && i < w->count; i++)
		if (rank_set_has(&w->attached, i))
			err = host_pin(w, device, i);
	rank_map_counts(map, comm);
	comm->device = plan->device;
	comm->host = plan->host;
	comm->device_windows = w->device;
	comm->host_windows = w->host;
	comm->net_pages = comm->device_pages = (int32_t)(plan->device.bytes / PAGE_BYTES);
	if (!plan->direct)
		comm->net_pages = (int32_t)(plan->host.bytes / PAGE_BYTES);
	comm->net_buffers = own_net_buffers(w);
	comm->view = tables.view;
	comm->view_words = (uint32_t)(plan->tables_bytes / sizeof(uint64_t));
	comm->places = tables.places;
	comm->node_infos = tables.node_infos;
	comm->members = tables.members;
	comm->local_members = comm->members + map->node_infos[map->node].first;
	comm->link_infos = tables.link_infos;
	comm->sources = tables.sources;
	return err;
}

int windows_take(struct windows *w, struct device *device, uint32_t local_rank,
		 const int fds[SHARE_FILES], const char gpu[16])
{
	int err;

	if (device->ops->peer_access(device, gpu) == PEER_DENIED)
		return error_set(EXDEV, "CUDA has no peer access between their GPUs");
	err = windows_attach(w, device, local_rank, fds);
	return err ? err : host_pin(w, device, local_rank);
}

void windows_drop(struct windows *w, struct device *device, uint32_t local_rank)
{
	if (rank_set_has(&w->pinned, local_rank))
		device->ops->unpin(device, w->host + local_rank * w->plan.host.bytes);
	if (rank_set_has(&w->attached, local_rank))
		device->ops->detach(device, w->device + local_rank * w->plan.device.bytes);
	rank_set_drop(&w->pinned, local_rank);
	rank_set_drop(&w->attached, local_rank);
}

void window_files_close(struct window_files *files)
{
	files_close(files->own);
	if (files->listener >= 0)
		close(files->listener);
	*files = NO_WINDOW_FILES;
}

void windows_close(struct windows *w, struct device *device)
{
	for (uint32_t i = 0; i < w->count; i++)
		windows_drop(w, device, i);
	if (device)
		device->ops->close(device);
	if (w->host)
		munmap(w->host, w->count * w->plan.host.bytes);
}
