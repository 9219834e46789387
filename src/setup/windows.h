/* SPDX-License-Identifier: MIT */
/* Makes a rank's two windows, and maps those of the other ranks of its node beside them. */
#ifndef FERRY_SETUP_WINDOWS_H
#define FERRY_SETUP_WINDOWS_H

#include "plan/tables.h"
#include "setup/peer_info.h"

struct windows {
	struct window_plan plan;
	uint32_t count, own; /* the node's, and this rank's place among them */
	uint32_t present;    /* the first so many, whose ranks take part in create */
	char *device, *host; /* the first */
	struct rank_set attached, pinned;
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

#define NO_WINDOW_FILES ((struct window_files){-1, {-1, -1}})

/* These three are stages of create, in this order. The plan must be filled in. */
int windows_create(struct windows *w, const struct rank_map *map, struct device *device,
		   struct window_files *files);
/* Notes the ranks whose windows this device cannot map, and then returns -EUNREACHED. */
int windows_share(struct windows *w, const struct rank_map *map, struct device *device,
		  const struct window_files *files, const struct peer_info *all,
		  struct reach *reach, uint32_t timeout_ms);

/* In its place, for a rank that has no peer yet. */
int windows_attach_own(struct windows *w, struct device *device, const int fds[SHARE_FILES]);

/* Pins the host windows, uploads the tables for the `live` ranks, and fills in all that the kernels
 * learn from the map and the windows. */
int windows_publish(struct windows *w, const struct rank_map *map, const struct rank_set *live,
		    struct device *device, struct dev_comm *comm);

/* For a local peer that joins, in a place that no kernel touches. `gpu` is that rank's. */
int windows_take(struct windows *w, struct device *device, uint32_t local_rank,
		 const int fds[SHARE_FILES], const char gpu[16]);
void windows_drop(struct windows *w, struct device *device, uint32_t local_rank);

void files_close(int fds[SHARE_FILES]);
void window_files_close(struct window_files *files);

/* Closes the device too, between unpinning and unmapping. Accepts a zeroed struct. */
void windows_close(struct windows *w, struct device *device);

#endif
