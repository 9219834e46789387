/* SPDX-License-Identifier: MIT */
#include "setup/net.h"
#include "fabric/library.h"
#include "setup/bootstrap.h"
#include "setup/mirror.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"
#include "util/names.h"
#include <stdlib.h>
#include <unistd.h>

#define CXI_CACHED_BYTES (UINT64_C(3) << 29)

enum {
	RXM_LINK_MB = 2, /* 128 buffers of 16 KiB */
	RXM_WARNING_MB = 128,
	LEAST_CONNECT_MS = 5000,
};

/* A deadline that suits a call is too short to bring up hundreds of links, or to resend a SYN. */
static uint32_t connect_timeout_ms(const struct config *config)
{
	return MAX(config->opts.timeout_ms, LEAST_CONNECT_MS);
}

static void large_window_warn(const struct config *config, const struct endpoint_opts *opts)
{
	bool old_cxi = opts->provider->rules->cassini && library.fi_version() < FI_VERSION(2, 3);

	if (old_cxi && opts->bytes > CXI_CACHED_BYTES && config->opts.rank == 0)
		log_warn(&config->log,
			 "before libfabric 2.3, cxi can be ten times slower with a window "
			 "over 1.5 GiB: lower FERRY_WINDOW_BYTES, or export "
			 "FI_MR_CACHE_MAX_SIZE=-1 before the program starts");
}

/* ferry cannot choose their size: it must match at every peer, and MPI shares it. */
static void rxm_buffers_warn(const struct config *config, const struct rails *rails, uint32_t links)
{
	const uint32_t pinned_mb = rails->count * links * RXM_LINK_MB;

	if (rails->provider.rules->rxm && pinned_mb > RXM_WARNING_MB && config->opts.rank == 0 &&
	    !getenv("FI_OFI_RXM_BUFFER_SIZE") && !getenv("FI_OFI_RXM_USE_SRX"))
		log_warn(&config->log,
			 "verbs pins %u MiB of host memory a rank for its connections: export "
			 "FI_OFI_RXM_BUFFER_SIZE=1024 on all ranks",
			 pinned_mb);
}

int net_open(struct net *net, const struct config *config, const struct rank_map *map,
	     const struct rails *rails, const struct windows *windows, struct device *device,
	     uint32_t life)
{
	const struct host_layout *layout = &windows->plan.host;
	struct endpoint_opts opts = {
		.provider = &rails->provider,
		.region = own_net_buffers(windows),
		.bytes = windows->plan.net_buffers_bytes,
		.recv_buffers_at = net_buffer_at(layout, 0, 0, RECV_BUFFER),
		.smallest_write = MIN_WRITE_BYTES,
		.largest_write = window_largest_write(&windows->plan),
		.links = map->most_endpoint_links,
		.gpu = -1,
		.dmabuf = -1,
		.flush = rails->flush,
		.immediates = config->settings.number[SET_SIGNAL] != SIGNAL_BY_MESSAGE,
		.timeout_ms = connect_timeout_ms(config),
		.life = life,
		.link_bytes = (uint64_t)CHANNELS * layout->buffer_bytes,
		.deadline_ms = config->opts.timeout_ms,
	};
	int err = 0;

	if (config->opts.signals)
		opts.largest_write = MAX(opts.largest_write, FERRY_PIECE_BYTES);
	net->rails = rails;
	net->device = device;
	net->on_gpu = rails->direct && device_is_gpu(device);
	large_window_warn(config, &opts);
	rxm_buffers_warn(config, rails, opts.links);
	if (net->on_gpu) {
		opts.gpu = device->id - FERRY_DEVICE_GPU(0);
		opts.dmabuf = device->ops->dmabuf(device, opts.region, opts.bytes);
	}
	device->ops->enter(device);
	for (uint32_t i = 0; !err && i < rails->count; i++) {
		opts.nic = rail_nic(rails, i);
		err = endpoint_open(&opts, &net->addresses[i], &net->endpoints[i]);
	}
	device->ops->leave(device);
	net->dmabuf = life ? opts.dmabuf : -1;
	if (!life && opts.dmabuf >= 0)
		close(opts.dmabuf);
	return err;
}

/* The least room for imm_data that any rail of any rank has. */
struct room {
	uint32_t messages, immediates;
	uint32_t poorest_rank; /* in immediates */
};

static struct room room_of(struct endpoint_address *const all[MAX_RAILS], uint32_t rails,
			   uint32_t ranks)
{
	struct room room = {UINT32_MAX, UINT32_MAX, 0};

	for (uint32_t rail = 0; rail < rails; rail++) {
		for (uint32_t rank = 0; rank < ranks; rank++) {
			const struct endpoint_address *address = &all[rail][rank];

			room.messages = MIN(room.messages, address->message_room);
			if (address->immediate_room < room.immediates) {
				room.immediates = address->immediate_room;
				room.poorest_rank = rank;
			}
		}
	}
	return room;
}

/* Immediates are used if every rail of every rank has them, and can hold two from each peer. */
static int signal_choose(struct net *net, const struct config *config, struct room room,
			 uint32_t most_links)
{
	const enum signal_way asked = config->settings.number[SET_SIGNAL];

	net->immediates = room.immediates >= 2 * most_links;
	net->room = net->immediates ? room.immediates : room.messages;
	if (net->immediates || asked == SIGNAL_BY_MESSAGE)
		return 0;
	if (room.immediates)
		error_text(
			"rank %u can hold only %u immediates from %u peers: raise FI_UNIVERSE_SIZE",
			room.poorest_rank, room.immediates, most_links);
	else
		error_text("rank %u has " NO_IMMEDIATES, room.poorest_rank);
	log_info(&config->log, LOG_NET, "%s", ferry_last_error());
	return asked == SIGNAL_BY_IMMEDIATE ? -ENOIMMEDIATES : 0;
}

static void net_report(const struct net *net, const struct log *log)
{
	const struct provider *provider = &net->rails->provider;
	char text[512] = "";

	text_add(text, sizeof(text), "provider %s", provider->name);
	if (*provider->passed_over)
		text_add(text, sizeof(text), " (%s)", provider->passed_over);
	text_add(text, sizeof(text), ", signals by %s, buffers in %s memory",
		 net->immediates ? "immediate" : "message", net->on_gpu ? "GPU" : "host");
	if (net->rails->flush)
		text_add(text, sizeof(text), " with a flush");
	log_info(log, LOG_NET, "%s, from %s", text, library.path);
}

static int endpoints_connect(struct net *net, const struct config *config,
			     const struct rank_map *map,
			     struct endpoint_address *const all[MAX_RAILS], uint32_t present)
{
	struct endpoint_peers peers = {
		.present = present,
		.rank = map->rank,
		.links = map->endpoint_links,
		.peers = map->peers,
		.back_links = map->back_links,
		.most_links = map->most_endpoint_links,
		.immediates = net->immediates,
		.room = net->room,
	};
	int err = 0;

	net->device->ops->enter(net->device);
	for (uint32_t i = 0; !err && i < net->rails->count; i++) {
		peers.all = all[i];
		err = endpoint_connect(net->endpoints[i], &peers);
	}
	net->device->ops->leave(net->device);
	if (!err)
		net_report(net, &config->log);
	return err;
}

int net_connect(struct net *net, const struct config *config, const struct rank_map *map)
{
	const uint32_t rails = net->rails->count;
	const uint32_t present = config->settings.mirrored_nodes ? map->ranks : config->opts.ranks;
	struct endpoint_address *all[MAX_RAILS] = {0};
	int err = 0;

	for (uint32_t i = 0; !err && i < rails; i++)
		err = bootstrap_gather(&config->opts, &net->addresses[i], sizeof(**all),
				       (void **)&all[i]);
	for (uint32_t i = 0; !err && i < rails; i++)
		err = mirror_gathered(map, config->opts.ranks, sizeof(**all), (void **)&all[i]);
	if (!err)
		err = signal_choose(net, config, room_of(all, rails, present),
				    map->most_endpoint_links);
	if (!err)
		err = endpoints_connect(net, config, map, all, present);
	for (uint32_t i = 0; i < rails; i++)
		free(all[i]);
	return err;
}

int net_connect_later(struct net *net, const struct config *config, const struct rank_map *map,
		      bool immediates, uint32_t room)
{
	struct endpoint_address *own[MAX_RAILS];
	struct room has;

	for (uint32_t i = 0; i < MAX_RAILS; i++)
		own[i] = &net->addresses[i];
	has = room_of(own, net->rails->count, 1);
	net->immediates = immediates;
	net->room = room;
	if ((immediates ? has.immediates : has.messages) < room)
		return error_set(
			ENOTSUP,
			"the group's ranks can hold %u %s each, and this one fewer: give it "
			"their libfabric and its variables",
			room, immediates ? "immediates" : "messages");
	return endpoints_connect(net, config, map, own, 0);
}

static int handshake_timeout(const struct net *net, uint32_t rail, uint32_t timeout_ms)
{
	const struct provider *provider = &net->rails->provider;

	return error_set(ETIMEDOUT,
			 "heard nothing from rank %d on %s (provider %s) in %u ms: "
			 "%s chooses another way to it",
			 endpoint_awaited(net->endpoints[rail]), rail_nic(net->rails, rail)->name,
			 provider->name, timeout_ms,
			 provider->rules->sockets ? "FERRY_SOCKET_IFNAME" : "FERRY_NIC");
}

static int handshakes_await(const struct net *net, uint32_t timeout_ms)
{
	const uint32_t rails = net->rails->count;
	const uint64_t deadline_ns = clock_ns() + timeout_ms * NS_PER_MS;

	for (uint64_t polls = 1;; clock_idle(polls++)) {
		uint32_t waiting = 0, imm_data[ENDPOINT_BATCH], n;

		for (uint32_t i = 0; i < rails; i++) {
			int done = endpoint_poll(net->endpoints[i], imm_data, &n);

			if (done < 0)
				return done;
		}
		while (waiting < rails && endpoint_awaited(net->endpoints[waiting]) < 0)
			waiting++;
		if (waiting == rails)
			return 0;
		if (interrupt_poll())
			return error_set(ECOMM, "create was interrupted");
		if (clock_ns() > deadline_ns)
			return handshake_timeout(net, waiting, timeout_ms);
	}
}

/* Connections take tens of milliseconds, may call CUDA, or never come up: all belong in create. */
int net_handshake(const struct net *net, const struct config *config)
{
	int err;

	net->device->ops->enter(net->device);
	err = handshakes_await(net, connect_timeout_ms(config));
	net->device->ops->leave(net->device);
	return err;
}

void net_close(struct net *net, struct device *device)
{
	if (!net->rails)
		return;
	device->ops->enter(device);
	for (uint32_t i = 0; i < net->rails->count; i++)
		endpoint_close(net->endpoints[i]);
	device->ops->leave(device);
	if (net->dmabuf >= 0)
		close(net->dmabuf);
}
