/* SPDX-License-Identifier: MIT */
/* The calls on masks. A clear is a meeting of the watches, which agree on the call to go on from.
 */
#include "core/args.h"
#include "core/clock.h"
#include "core/error.h"
#include "core/watch.h"

enum {
	ABSENT_MS = 2000 /* a clear waits no longer for a masked rank that does not even answer */
};

static int masks_launch(struct ferry_group *g, const struct call *k, void *stream)
{
	int err;

	pthread_mutex_lock(&g->lock);
	err = fault_check(g);
	if (!err)
		err = g->device->ops->launch(g->device, k, stream);
	pthread_mutex_unlock(&g->lock);
	return err;
}

int ferry_mask_query(struct ferry_group *g, int32_t *masked, int32_t *live, void *stream)
{
	struct call k;
	int err = args_masks(g, CALL_MASK_QUERY, masked, live, &k);

	return err ? err : masks_launch(g, &k, stream);
}

int ferry_mask_peek(struct ferry_group *g, int32_t *masked)
{
	int err = args_masks(g, CALL_MASK_SET, NULL, NULL, &(struct call){0});

	if (!err && !masked)
		return error_set(EINVAL, "masked is NULL");
	for (uint32_t rank = 0; !err && rank < g->view.ranks; rank++)
		masked[rank] = watch_masks(g->watch, rank);
	return err;
}

int ferry_mask_set(struct ferry_group *g, uint32_t rank, void *stream)
{
	struct call k;
	int err = args_masks(g, CALL_MASK_SET, NULL, NULL, &k);

	if (!err && (rank >= g->view.ranks || g->view.ranks == 1))
		err = error_set(EINVAL, "cannot mask rank %u in a group of %u", rank,
				g->view.ranks);
	k.mask_value = rank;
	return err ? err : masks_launch(g, &k, stream);
}

/* It has come to the same call, or left it with this rank admitted, and no old write is under way.
 */
static bool has_joined(const struct watch *w, const struct contact *c)
{
	for (uint32_t i = 0; i < (c->mail ? 1 : w->group->wire.rails); i++) {
		struct pulse p = c->rails[i].pulse;

		if (!(p.beat & PULSE_SETTLED) ||
		    (p.joined == w->pulse.joining ? p.beat & PULSE_MASKED
						  : p.joining != w->pulse.joining))
			return false;
	}
	return true;
}

void join_tick(struct watch *w)
{
	uint64_t waited_ns = w->now_ns - w->join_ns;
	uint64_t absent_ns = MIN(w->timeout_ns / 2, ABSENT_MS * NS_PER_MS);
	bool whole = true;

	/* A rank that has left this clear with all others may be in the next one already. */
	for (const struct contact *c = w->contacts; c < w->contacts + w->n; c++)
		if (c->pulse.joining > c->pulse.joined &&
		    (c->pulse.joined != w->pulse.joining || c->pulse.beat & PULSE_MASKED))
			w->pulse.joining = MAX(w->pulse.joining, c->pulse.joining);
	for (const struct contact *c = w->contacts; c < w->contacts + w->n; c++)
		whole &= has_joined(w, c) || (watch_masks(w, c->rank) &&
					      MIN(waited_ns, contact_silence_ns(c)) >= absent_ns);
	if (!whole && waited_ns < w->timeout_ns && !fault_find(w->group))
		return;
	watch_mask(w, w->self.rank, false);
	for (struct contact *c = w->contacts; c < w->contacts + w->n; c++)
		watch_mask(w, c->rank, !has_joined(w, c));
	w->pulse.joined = w->pulse.joining;
	pthread_cond_broadcast(&w->changed);
}

/* Returns the call that all go on from, which is later than any that one of them has made. */
static uint64_t join(struct watch *w)
{
	const uint64_t *progress = group_mail(w->group)->progress;
	uint64_t call;

	pthread_mutex_lock(&w->lock);
	w->pulse.joining = MAX(MAX(progress[0], progress[1]) / CALL_STEP, w->pulse.joined) + 1;
	w->now_ns = w->join_ns = clock_ns();
	pthread_cond_broadcast(&w->changed);
	/* This needs no deadline of its own: the watch keeps one. */
	while (w->pulse.joining > w->pulse.joined)
		pthread_cond_wait(&w->changed, &w->lock);
	call = w->pulse.joined;
	pthread_mutex_unlock(&w->lock);
	return call;
}

static int masks_clear(struct ferry_group *g, struct call *k, void *stream)
{
	static const uint64_t never;
	struct device *d = g->device;
	int err = d->ops->wait(d, stream, NULL);

	if (!err && (g->open_id[0] || g->open_id[1]))
		err = error_set(EBUSY, "a call is open: complete it before clearing the masks");
	if (!err)
		err = d->ops->wait(d, stream, &never);
	if (!err)
		k->mask_value = join(g->watch) * CALL_STEP;
	if (!err)
		err = fault_check(g);
	for (k->channel = 0; !err && k->channel < CHANNELS; k->channel++)
		err = d->ops->launch(d, k, stream);
	return err ? err : d->ops->wait(d, stream, &never);
}

int ferry_mask_clear(struct ferry_group *g, void *stream)
{
	struct call k;
	int err = args_masks(g, CALL_MASK_CLEAR, NULL, NULL, &k);

	if (err)
		return err;
	pthread_mutex_lock(&g->lock);
	err = masks_clear(g, &k, stream);
	pthread_mutex_unlock(&g->lock);
	return err;
}
