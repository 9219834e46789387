/* SPDX-License-Identifier: MIT */
/* The calls on registered arrays. Whatever goes wrong on one rank is brought to a meeting. */
#include "api/exposure.h"
#include "util/error.h"
#include <inttypes.h>
#include <unistd.h>

/* An allocation under way. */
struct allocation {
	struct meetings *meetings;
	struct heap *heap;
	struct heap_array array;
	int listener, own_file;
	uint32_t timeout_ms;
};

static const char *const call_names[] = {[MEETING_ALLOC] = "allocates", [MEETING_FREE] = "frees"};

/* A call's first meeting, which also checks that all ranks have come for the same. */
static int ranks_agree(struct meetings *m, struct meeting_note note, int err)
{
	const struct meeting_note *first, *other;

	meetings_begin(m, note);
	err = meeting_attend(m, err);
	if (err)
		return err;
	first = meeting_note_of(m, 0);
	for (uint32_t i = 1; i < m->comm->heap.local_ranks; i++) {
		other = meeting_note_of(m, i);
		if (other->call != first->call || other->bytes != first->bytes)
			return error_set(EINVAL,
					 "ranks differ: rank %u %s an array of %" PRIu64
					 " bytes, and rank %u %s one of %" PRIu64,
					 meeting_rank_of(m, 0), call_names[first->call],
					 first->bytes, meeting_rank_of(m, i),
					 call_names[other->call], other->bytes);
		if (other->offset != first->offset)
			return error_set(EINVAL, "ranks %u and %u free different arrays",
					 meeting_rank_of(m, 0), meeting_rank_of(m, i));
	}
	return 0;
}

static int file_give(const struct allocation *a, uint32_t distance)
{
	const struct heap *h = a->heap;
	const uint32_t to = (h->local_rank + distance) % h->local_ranks;

	return share_send(&meeting_note_of(a->meetings, to)->address, h->local_rank, &a->own_file,
			  1, a->timeout_ms);
}

static int file_take(struct allocation *a, uint32_t distance)
{
	const struct heap *h = a->heap;
	const uint32_t expected = (h->local_rank + h->local_ranks - distance) % h->local_ranks;
	uint32_t from;
	int fd, err = share_receive(a->listener, &from, &fd, 1, a->timeout_ms);

	if (err)
		return err;
	if (from == expected)
		err = heap_map_peer(h, &a->array, from, fd);
	else
		err = error_set(EPROTO, "got the array of local rank %u, not of %u", from,
				expected);
	close(fd);
	return err;
}

/*
 * In each turn a rank gives its file to one other, which keeps few files in flight. The meeting
 * between giving and taking means that nobody waits on a socket for a rank that has failed.
 */
static int array_share(struct allocation *a)
{
	int err = heap_make_own(a->heap, &a->array, &a->own_file);

	for (uint32_t distance = 1; distance < a->heap->local_ranks; distance++) {
		if (!err)
			err = file_give(a, distance);
		err = meeting_attend(a->meetings, err);
		if (err)
			return err;
		err = file_take(a, distance);
	}
	return meeting_attend(a->meetings, err);
}

static void *array_keep(struct comm *c, const struct heap_array *array)
{
	heap_add(&c->heap, array);
	/* Pairs with the acquire in arrays_base(). */
	__atomic_store_n(&c->dev.arrays, c->heap.base, __ATOMIC_RELEASE);
	return heap_address(&c->heap, c->heap.local_rank, array->offset);
}

static bool has_puts(const struct comm *c)
{
	return c->config.opts.signals;
}

static void array_drop(struct comm *c, const struct heap_array *array)
{
	heap_remove(&c->heap, array);
	/* Otherwise graphs, kernels or other threads may know the addresses. */
	if (!c->dev.arrays && !has_puts(c))
		heap_release(&c->heap);
}

static int alloc_check(size_t bytes, void **array)
{
	if (!array)
		return error_set(EINVAL, "the array's address is NULL");
	if (!bytes)
		return error_set(EINVAL, "bytes is 0: an array needs at least one");
	return 0;
}

/* With the lock held. */
static int array_alloc(struct ferry_group *g, size_t bytes, void **array)
{
	struct meeting_note note = {.call = MEETING_ALLOC, .bytes = bytes};
	struct allocation a = {
		.meetings = &g->meetings,
		.heap = &g->comm->heap,
		.listener = -1,
		.own_file = -1,
		.timeout_ms = g->comm->config.opts.timeout_ms,
	};
	int err = alloc_check(bytes, array);

	if (!err)
		err = heap_place(a.heap, bytes, &a.array);
	/* Before the meetings, after which a local peer may lend its rows. */
	if (!err && !g->comm->dev.arrays)
		g->health.ctrl->arrays = a.heap->base;
	/* A socket for each call holds no file that an earlier one left. */
	if (!err && a.heap->local_ranks > 1)
		err = share_listen(&note.address, &a.listener);
	err = ranks_agree(a.meetings, note, err);
	if (!err)
		err = array_share(&a);
	if (a.listener >= 0)
		close(a.listener);
	if (a.own_file >= 0)
		close(a.own_file);
	if (has_puts(g->comm))
		err = array_expose(g, &a.array, err);
	if (err)
		array_drop(g->comm, &a.array);
	else
		*array = array_keep(g->comm, &a.array);
	return err;
}

/* With the lock held, so this rank launches nothing between its wait and the unmapping. */
static int array_free(struct ferry_group *g, void *at)
{
	struct meeting_note note = {.call = MEETING_FREE};
	struct heap_array array = {0};
	int err = heap_find(&g->comm->heap, at, &array);

	/* Whatever its own arrays are, the call's other half may touch a peer's. */
	if (!err && has_open_call(&g->open))
		err = error_set(EBUSY, "a call is open: complete it before freeing an array");
	note.bytes = array.bytes;
	note.offset = array.offset;
	err = ranks_agree(&g->meetings, note, err);
	if (!err)
		err = meeting_attend(&g->meetings, group_drain(g));
	if (has_puts(g->comm))
		err = array_withdraw(g, &array, err);
	if (!err)
		heap_remove(&g->comm->heap, &array);
	return err;
}

int ferry_array_alloc(struct ferry_group *g, size_t bytes, void **array)
{
	int err = group_check(g);

	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = array_alloc(g, bytes, array);
	group_leave(g);
	return err;
}

int ferry_array_free(struct ferry_group *g, void *array)
{
	int err = group_check(g);

	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = array_free(g, array);
	group_leave(g);
	return err;
}
