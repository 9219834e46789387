/* SPDX-License-Identifier: MIT */
/* Joins paced endpoints. A lane and a GPU region pass between them as ferry's own windows do. */
#include "test/standin/lane.h"
#include "util/share.h"
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
	SHARE_MS = 10000
};

static void shared(int err)
{
	RULE(!err, "a lane could not be shared: %s", strerror(-err));
}

int lanes_listen(char name[NAME_BYTES])
{
	struct share_address address;
	int listener;

	shared(share_listen(&address, &listener));
	memcpy(name, &address, sizeof(address));
	return listener;
}

/* Touches every page, so that none faults during a timing. */
static struct lane *lane_map(int fd)
{
	char *at = mmap(NULL, sizeof(struct lane), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	RULE(at != MAP_FAILED, "a lane could not be mapped: %s", strerror(errno));
	for (size_t i = 0; i < sizeof(struct lane); i += 4096)
		__atomic_fetch_or(at + i, 0, __ATOMIC_RELAXED);
	return (struct lane *)at;
}

void lane_offer(struct endpoint *e, struct peer *peer)
{
	int lane = memfd_create("standin", MFD_CLOEXEC), fds[SHARE_FILES] = {lane, lane};
	struct region *r = e->domain->on_gpu;
	struct share_address to;

	RULE(lane >= 0 && !ftruncate(lane, sizeof(struct lane)), "no lane: %s", strerror(errno));
	peer->in = lane_map(lane);
	memcpy(peer->in->name, e->name, NAME_BYTES);
	if (r && r->enabled && r->access & FI_REMOTE_WRITE) {
		peer->in->key = r->key;
		peer->in->address = personality.cxi ? 0 : (uintptr_t)r->at;
		peer->in->region_bytes = r->bytes;
		fds[1] = gpu_export(r->gpu, r->at, &peer->in->allocation);
	}
	memcpy(&to, peer->name, sizeof(to));
	shared(share_send(&to, 0, fds, SHARE_FILES, SHARE_MS));
	e->lanes_awaited += !peer->out;
	close(lane);
	if (fds[1] != lane)
		close(fds[1]);
}

void lanes_accept(struct endpoint *e)
{
	while (e->lanes_awaited && poll(&(struct pollfd){e->listener, POLLIN, 0}, 1, 0) > 0) {
		int fds[SHARE_FILES];
		struct lane *lane;
		struct peer *peer;
		uint32_t unused;

		shared(share_receive(e->listener, &unused, fds, SHARE_FILES, SHARE_MS));
		lane = lane_map(fds[0]);
		peer = &e->av->peer[av_find(e->av, lane->name)];
		peer->out = lane;
		e->lanes_awaited -= !!peer->in;
		if (lane->region_bytes && e->domain->on_gpu)
			peer->region =
				gpu_import(e->domain->on_gpu->gpu, fds[1], &lane->allocation);
		close(fds[0]);
		close(fds[1]);
	}
}

void lanes_close(struct endpoint *e)
{
	for (uint32_t i = 0; e->av && i < e->av->peers; i++) {
		if (e->av->peer[i].in)
			munmap(e->av->peer[i].in, sizeof(struct lane));
		if (e->av->peer[i].out)
			munmap(e->av->peer[i].out, sizeof(struct lane));
	}
	close(e->listener);
}

uint64_t lane_feed(struct lane *l, const char *from, uint64_t bytes)
{
	uint64_t room = LANE_BYTES - (l->fed - __atomic_load_n(&l->drained, __ATOMIC_ACQUIRE));
	uint64_t at = l->fed % LANE_BYTES, n = MIN(MIN(bytes, room), LANE_BYTES - at);

	memcpy(l->bytes + at, from, n);
	__atomic_store_n(&l->fed, l->fed + n, __ATOMIC_RELEASE);
	return n;
}

uint64_t lane_drain(struct lane *l, char *to, uint64_t bytes)
{
	uint64_t held = __atomic_load_n(&l->fed, __ATOMIC_ACQUIRE) - l->drained;
	uint64_t at = l->drained % LANE_BYTES, n = MIN(MIN(bytes, held), LANE_BYTES - at);

	memcpy(to, l->bytes + at, n);
	__atomic_store_n(&l->drained, l->drained + n, __ATOMIC_RELEASE);
	return n;
}
