/* SPDX-License-Identifier: MIT */
/* Makes a rank's two windows, and maps those of the other ranks of its p2p domain beside them. */
#ifndef FERRY_SETUP_WINDOWS_H
#define FERRY_SETUP_WINDOWS_H

#include "plan/window_plan.h"
#include "setup/peer_info.h"

struct windows {
	struct window_plan plan;
	uint32_t count, own; /* the domain's, and this rank's place among them */
	char *device, *host; /* the first; the host windows at the host's addresses */
};

static inline char *own_device_window(const struct windows *w)
{
	return w->device + w->own * w->plan.device.bytes;
}

static inline char *own_host_window(const struct windows *w)
{
	return w->host + w->own * w->plan.host.bytes;
}

/* This rank's send and receive buffers, at the addresses that its endpoints are given. */
static inline char *own_net_buffers(const struct windows *w)
{
	char *window = w->plan.direct ? own_device_window(w) : own_host_window(w);

	return window + w->plan.net_buffers_at;
}

/* What passes between ranks while they share their windows. */
struct window_files {
	int listener, own[SHARE_FILES];
};

/* These three are stages of create, in this order. The plan must be filled in. */
int windows_create(struct windows *w, const struct rank_map *map, struct device *device,
		   struct window_files *files);
/* Notes the ranks whose windows this device cannot map, and then returns -EUNREACHED. */
int windows_share(struct windows *w, const struct rank_map *map, struct device *device,
		  const struct window_files *files, const struct peer_info *all,
		  struct reach *reach, uint32_t timeout_ms);
/* Uploads the tables, and fills in all that the kernels learn from the map and the windows. */
int windows_publish(const struct windows *w, const struct rank_map *map, struct device *device,
		    struct dev_comm *comm);

void window_files_close(struct window_files *files);

/* After the device has closed, which frees the device windows. Accepts a zeroed struct. */
void windows_close(struct windows *w);

#endif
