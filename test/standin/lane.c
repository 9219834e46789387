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

/* A message has the lane. Unless its number is 0, it is for the target before that number. */
static void files_send(const struct peer *peer, uint32_t number, int second)
{
	const int fds[SHARE_FILES] = {peer->lane_file, second};
	struct share_address to;

	memcpy(&to, peer->name, sizeof(to));
	shared(share_send(&to, number, fds, SHARE_FILES, SHARE_MS));
}

static void target_send(struct peer *peer, const struct region *r)
{
	struct lane *l = peer->in;
	struct target *target = &l->targets[l->offered];
	int fd;

	if (!r || !r->gpu || !r->enabled || !(r->access & FI_REMOTE_WRITE))
		return;
	RULE(l->offered < MAX_TARGETS, "too many regions on the GPU");
	*target =
		(struct target){r->key, personality.cxi ? 0 : (uintptr_t)r->at, .bytes = r->bytes};
	fd = gpu_export(r->gpu, r->at, &target->allocation);
	files_send(peer, l->offered + 1, fd);
	close(fd);
	__atomic_store_n(&l->offered, l->offered + 1, __ATOMIC_RELEASE);
}

void target_offer(struct endpoint *e, const struct region *r)
{
	for (uint32_t i = 0; e && e->av && i < e->av->peers; i++)
		if (e->av->peer[i].in && memcmp(e->av->peer[i].name, e->name, NAME_BYTES) != 0)
			target_send(&e->av->peer[i], r);
}

void lane_offer(struct endpoint *e, struct peer *peer)
{
	peer->lane_file = memfd_create("standin", MFD_CLOEXEC);
	RULE(peer->lane_file >= 0 && !ftruncate(peer->lane_file, sizeof(struct lane)),
	     "no lane: %s", strerror(errno));
	peer->in = lane_map(peer->lane_file);
	memcpy(peer->in->name, e->name, NAME_BYTES);
	files_send(peer, 0, peer->lane_file);
	for (int i = 0; i < MAX_REGIONS; i++)
		target_send(peer, e->domain->regions[i]);
	e->lanes_awaited += !peer->out;
}

static void files_accept(struct endpoint *e)
{
	char name[NAME_BYTES];
	int fds[SHARE_FILES];
	struct peer *peer;
	uint32_t number;

	shared(share_receive(e->listener, &number, fds, SHARE_FILES, SHARE_MS));
	RULE(pread(fds[0], name, NAME_BYTES, offsetof(struct lane, name)) == NAME_BYTES,
	     "a lane has no name");
	peer = &e->av->peer[av_find(e->av, name)];
	if (!number) {
		peer->out = lane_map(fds[0]);
		e->lanes_awaited -= !!peer->in;
	} else {
		RULE(e->domain->gpu, "a paced link joins a GPU and a host");
		peer->targets[peer->imported++] = gpu_import(
			e->domain->gpu, fds[1], &peer->out->targets[number - 1].allocation);
	}
	close(fds[0]);
	close(fds[1]);
}

void lanes_accept(struct endpoint *e)
{
	while (e->lanes_awaited && poll(&(struct pollfd){e->listener, POLLIN, 0}, 1, 0) > 0)
		files_accept(e);
}

void targets_accept(struct endpoint *e, struct peer *peer)
{
	while (peer->out && peer->imported < __atomic_load_n(&peer->out->offered, __ATOMIC_ACQUIRE))
		files_accept(e);
}

void lanes_close(struct endpoint *e)
{
	for (uint32_t i = 0; e->av && i < e->av->peers; i++) {
		if (e->av->peer[i].in) {
			munmap(e->av->peer[i].in, sizeof(struct lane));
			close(e->av->peer[i].lane_file);
		}
		if (e->av->peer[i].out)
			munmap(e->av->peer[i].out, sizeof(struct lane));
	}
	close(e->listener);
	e->domain->endpoint = NULL;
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
