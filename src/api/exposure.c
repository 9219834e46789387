/* SPDX-License-Identifier: MIT */
#include "api/exposure.h"
#include "proxy/arrays.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Sets the array's pages in the table by which kernels check their puts. */
static int ends_upload(const struct comm *c, const struct heap_array *array, uint64_t end)
{
	const size_t pages = DIV_UP(array->bytes, ARRAY_PAGE_BYTES);
	uint64_t *table =
		(uint64_t *)(own_device_window(&c->windows) + c->windows.plan.puts.ends_at);
	uint64_t *ends = calloc(pages, sizeof(*ends));
	int err;

	if (!ends)
		return error_memory();
	for (size_t i = 0; i < pages; i++)
		ends[i] = end;
	err = c->device->ops->upload(c->device, table + array->offset / ARRAY_PAGE_BYTES, ends,
				     pages * sizeof(*ends));
	free(ends);
	return err;
}

static int nics_expose(const struct ferry_group *g, const struct heap_array *array)
{
	const struct comm *c = g->comm;
	struct device *device = c->device;
	struct array_pages pages = {array->offset, heap_mapped_bytes(&c->heap, array->bytes), -1,
				    -1};
	int err;

	if (c->net.on_gpu) {
		pages.gpu = device->id - FERRY_DEVICE_GPU(0);
		pages.dmabuf =
			device->ops->dmabuf(device, heap_own(&c->heap) + pages.offset, pages.bytes);
	}
	device->ops->enter(device);
	err = proxy_array_expose(g->proxy, pages);
	device->ops->leave(device);
	if (pages.dmabuf >= 0)
		close(pages.dmabuf);
	return err;
}

static void nics_withdraw(const struct ferry_group *g, const struct heap_array *array)
{
	struct device *device = g->comm->device;

	device->ops->enter(device);
	proxy_array_withdraw(g->proxy, array->offset);
	device->ops->leave(device);
}

/* ---- A round. The host waits as a kernel would, so the watchdog knows whom to blame. ---- */

static struct ferry_watch watch_on_host(const struct ferry_group *g)
{
	return watch_of(g->health.ctrl, g->comm->dev.timeout_ns);
}

static struct ferry_waiting waiting_begin(enum fault_code code, uint32_t awaited)
{
	return (struct ferry_waiting){code, awaited, .began_ns = ferry_cpu_clock_ns()};
}

static bool wait_goes_on(const struct ferry_group *g, struct ferry_waiting *w)
{
	ferry_cpu_idle(++w->spins);
	return ferry_waiting_check(watch_on_host(g), w) != FAULT_ABORTED;
}

static bool note_await(const struct ferry_group *g, uint32_t link, struct array_note *note)
{
	struct ferry_waiting w = waiting_begin(FAULT_WAIT_ARRAY, g->comm->map.peers[link]);

	while (!proxy_note_take(g->proxy, link, note))
		if (!wait_goes_on(g, &w))
			return false;
	ferry_waiting_end(watch_on_host(g), &w);
	return true;
}

static bool own_note_await(const struct ferry_group *g)
{
	struct ferry_waiting w = waiting_begin(FAULT_WAIT_SELF, g->comm->map.rank);

	while (!proxy_note_has_left(g->proxy))
		if (!wait_goes_on(g, &w))
			return false;
	ferry_waiting_end(watch_on_host(g), &w);
	return true;
}

static const char *note_verb(struct array_note note)
{
	return note.frees ? "frees" : "allocates";
}

static int notes_compare(struct array_note own, uint32_t rank, struct array_note other,
			 uint32_t other_rank)
{
	if (other.error)
		return error_set(
			other.error,
			"the call has failed on the node of rank %u, whose error has the cause: %s",
			other_rank, strerror(other.error));
	if (other.frees != own.frees || other.bytes != own.bytes)
		return error_set(EINVAL,
				 "ranks differ: rank %u %s an array of %" PRIu64
				 " bytes, and rank %u %s one of %" PRIu64,
				 rank, note_verb(own), own.bytes, other_rank, note_verb(other),
				 other.bytes);
	if (own.frees && other.offset != own.offset)
		return error_set(EINVAL, "ranks %u and %u free different arrays", rank, other_rank);
	return 0;
}

/* A node's ranks have agreed already, so if any two differ, each sees a note unlike its own. */
static int round_run(struct ferry_group *g, const struct heap_array *array, bool frees, int err)
{
	const struct rank_map *map = &g->comm->map;
	const struct array_note own = {array->offset, array->bytes, frees, -err};

	if (!g->proxy)
		return err;
	if (health_check_failure(&g->health))
		return health_check_failure(&g->health);
	proxy_note_send(g->proxy, own);
	for (uint32_t link = 0; link < map->endpoint_links; link++) {
		struct array_note other;

		if (!note_await(g, link, &other))
			return health_check_failure(&g->health);
		if (!err)
			err = notes_compare(own, map->rank, other, map->peers[link]);
	}
	return own_note_await(g) ? err : health_check_failure(&g->health);
}

/* A provider's CUDA call could wait for a kernel, and that for a rail which is paused. */
int array_expose(struct ferry_group *g, const struct heap_array *array, int err)
{
	bool is_listed = false, is_exposed = false;

	if (!err) {
		err = group_drain(g);
		if (!err)
			err = ends_upload(g->comm, array, array->offset + array->bytes);
		is_listed = !err;
		if (!err && g->proxy)
			err = nics_expose(g, array);
		is_exposed = !err && g->proxy;
		err = meeting_attend(&g->meetings, err);
	}
	err = round_run(g, array, false, err);
	if (err && is_exposed)
		nics_withdraw(g, array);
	if (err && is_listed)
		ends_upload(g->comm, array, 0);
	return err;
}

int array_withdraw(struct ferry_group *g, const struct heap_array *array, int err)
{
	err = round_run(g, array, true, err);
	if (!err)
		err = ends_upload(g->comm, array, 0);
	if (!err && g->proxy)
		nics_withdraw(g, array);
	return err;
}
