/* SPDX-License-Identifier: MIT */
#include "setup/heap.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdlib.h>

/* A CPU rank's is smaller, since ThreadSanitizer leaves a process about 1 TiB of addresses. */
#define CPU_STEP_BYTES (UINT64_C(8) << 30)

enum {
	FULL_STEP_RANKS = 8 /* a larger node shares the addresses of this many */
};

void heap_init(struct heap *h, struct device *device, const struct rank_map *map, bool on_host)
{
	*h = (struct heap){
		.device = device,
		.memory = on_host ? &host_arrays : device->ops->arrays,
		.local_rank = map->masks ? 0 : map->local_rank,
		.local_ranks = map->masks ? 1 : map->local_ranks,
		.step = device_is_gpu(device) ? MOST_ARRAYS_BYTES : CPU_STEP_BYTES,
	};
	/* By the largest node, so that all nodes refuse the same arrays. */
	for (uint32_t ranks = FULL_STEP_RANKS; !map->masks && ranks < map->most_local_ranks;
	     ranks *= 2)
		h->step /= 2;
}

uint64_t heap_mapped_bytes(const struct heap *h, uint64_t bytes)
{
	return ROUND_UP(bytes, MAX(h->device->granule_bytes, ARRAY_PAGE_BYTES));
}

static uint64_t end_at(const struct heap *h, uint64_t offset)
{
	return h->ends[offset / ARRAY_PAGE_BYTES];
}

static void ends_set(struct heap *h, const struct heap_array *array, uint64_t end)
{
	for (uint64_t at = 0; at < heap_mapped_bytes(h, array->bytes); at += ARRAY_PAGE_BYTES)
		__atomic_store_n(&h->ends[(array->offset + at) / ARRAY_PAGE_BYTES], end,
				 __ATOMIC_RELAXED);
}

/* The live array that starts there. */
static struct heap_array array_at(const struct heap *h, uint64_t offset)
{
	struct heap_array array = {.offset = offset, .bytes = end_at(h, offset) - offset};

	for (uint32_t i = 0; i < h->local_ranks; i++)
		rank_set_add(&array.mapped, i);
	return array;
}

int heap_reserve(struct heap *h)
{
	if (!h->ends)
		h->ends = calloc(h->step / ARRAY_PAGE_BYTES, sizeof(*h->ends));
	if (!h->ends)
		return error_memory();
	if (h->base)
		return 0;
	return h->memory->reserve(h->device, h->local_ranks * h->step, &h->base);
}

void heap_release(struct heap *h)
{
	for (uint64_t offset = 0; h->base && offset < h->step; offset += ARRAY_PAGE_BYTES) {
		if (end_at(h, offset)) {
			const struct heap_array array = array_at(h, offset);

			heap_remove(h, &array);
		}
	}
	if (h->base)
		h->memory->unreserve(h->device, h->base, h->local_ranks * h->step);
	free(h->ends);
	h->base = NULL;
	h->ends = NULL;
}

/* Takes the first gap that is large enough. */
int heap_place(struct heap *h, uint64_t bytes, struct heap_array *array)
{
	uint64_t gap_at = 0, used = 0;
	int err = heap_reserve(h);

	if (err)
		return err;
	for (uint64_t offset = 0; offset < h->step; offset += ARRAY_PAGE_BYTES) {
		if (end_at(h, offset)) {
			gap_at = offset + ARRAY_PAGE_BYTES;
			used += ARRAY_PAGE_BYTES;
		} else if (offset + ARRAY_PAGE_BYTES - gap_at >= bytes) {
			*array = (struct heap_array){.offset = gap_at, .bytes = bytes};
			return 0;
		}
	}
	return error_set(ENOMEM,
			 "no room for an array of %" PRIu64 " bytes: a rank's arrays have %" PRIu64
			 " bytes of addresses together, of which %" PRIu64 " are in use",
			 bytes, h->step, used);
}

int heap_make_own(const struct heap *h, struct heap_array *array, int *fd)
{
	int err = h->memory->make(h->device, heap_address(h, h->local_rank, array->offset),
				  heap_mapped_bytes(h, array->bytes), fd);

	if (!err)
		rank_set_add(&array->mapped, h->local_rank);
	return err;
}

int heap_map_peer(const struct heap *h, struct heap_array *array, uint32_t local_rank, int fd)
{
	int err = h->memory->map(h->device, heap_address(h, local_rank, array->offset),
				 heap_mapped_bytes(h, array->bytes), fd);

	if (!err)
		rank_set_add(&array->mapped, local_rank);
	return err;
}

void heap_add(struct heap *h, const struct heap_array *array)
{
	ends_set(h, array, array->offset + array->bytes);
}

int heap_find(const struct heap *h, const void *at, struct heap_array *array)
{
	if (h->base && heap_holds(h, at, 1)) {
		const uint64_t offset = (const char *)at - heap_address(h, h->local_rank, 0);
		const bool is_first = !offset || end_at(h, offset - 1) != end_at(h, offset);

		if (is_first) {
			*array = array_at(h, offset);
			return 0;
		}
	}
	return error_set(EINVAL, "%p is not the start of a live array of this group", at);
}

void heap_remove(struct heap *h, const struct heap_array *array)
{
	ends_set(h, array, 0);
	for (uint32_t i = 0; i < h->local_ranks; i++)
		if (rank_set_has(&array->mapped, i))
			h->memory->unmap(h->device, heap_address(h, i, array->offset),
					 heap_mapped_bytes(h, array->bytes));
}
