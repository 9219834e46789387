/* SPDX-License-Identifier: MIT */
/*
 * The addresses of a node's registered arrays. Local rank i's lie from base + i * step, and all
 * ranks add and remove the same ones in the same order, so an array has one offset on all.
 */
#ifndef FERRY_SETUP_HEAP_H
#define FERRY_SETUP_HEAP_H

#include "plan/rank_map.h"
#include "proto/device.h"

extern const struct array_ops host_arrays;

struct heap {
	struct device *device;
	const struct array_ops *memory;
	uint32_t local_rank, local_ranks;
	uint64_t step;
	char *base; /* NULL until it is reserved */
	/* [step / ARRAY_PAGE_BYTES] the offset at which each page's array ends, or 0. */
	uint64_t *ends;
};

/* One array, on all the node's ranks. */
struct heap_array {
	uint64_t offset, bytes;
	struct rank_set mapped; /* the local ranks whose parts are */
};

/* Reserves nothing yet. With masks a rank shares no array, since its local peers come and go. */
void heap_init(struct heap *h, struct device *device, const struct rank_map *map, bool on_host);

/* The first array does this too. */
int heap_reserve(struct heap *h);

/* An array takes whole pages. */
uint64_t heap_mapped_bytes(const struct heap *h, uint64_t bytes);

/* Unmaps all arrays and gives the addresses back. The heap may be used again. Accepts zeros. */
void heap_release(struct heap *h);

/* The steps of adding an array, in this order. The caller closes the files. */
int heap_place(struct heap *h, uint64_t bytes, struct heap_array *array);
int heap_make_own(const struct heap *h, struct heap_array *array, int *fd);
int heap_map_peer(const struct heap *h, struct heap_array *array, uint32_t local_rank, int fd);
void heap_add(struct heap *h, const struct heap_array *array);

/* Finds the array of this rank that starts at `at`. */
int heap_find(const struct heap *h, const void *at, struct heap_array *array);

/* Also takes one that was never added, and unmaps as much as it has. */
void heap_remove(struct heap *h, const struct heap_array *array);

static inline char *heap_address(const struct heap *h, uint32_t local_rank, uint64_t offset)
{
	return h->base + local_rank * h->step + offset;
}

/* Where this rank's begin, or NULL. */
static inline char *heap_own(const struct heap *h)
{
	return h->base ? heap_address(h, h->local_rank, 0) : NULL;
}

/* Any thread may ask, beside a change, once the heap has had an array. */
static inline bool heap_holds(const struct heap *h, const void *at, uint64_t bytes)
{
	const uint64_t offset = (uintptr_t)at - (uintptr_t)heap_address(h, h->local_rank, 0);
	uint64_t end;

	if (offset >= h->step)
		return false;
	/* Relaxed, since whoever has an array's address is ordered after its allocation. */
	end = __atomic_load_n(&h->ends[offset / ARRAY_PAGE_BYTES], __ATOMIC_RELAXED);
	return offset < end && bytes <= end - offset;
}

#endif
