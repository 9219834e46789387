/* SPDX-License-Identifier: MIT */
/* The weights that a call brings for this rank's own tokens, in the order of the route's slots. */
#ifndef FERRY_KERNEL_WEIGHTS_H
#define FERRY_KERNEL_WEIGHTS_H

#include "kernel/coop.h"

enum {
	WEIGHTS_IN_FLIGHT = 3 /* a coop of 512 then takes 128 tokens at once */
};

DEV_INLINE float given_weight(const struct kernel_args *k, uint32_t token, uint32_t slot)
{
	const struct route *r = &k->route;

	return slot < r->own_topk ? k->weights[(size_t)token * r->own_topk + slot] : 0;
}

/* The id that a slot had when the route was made. */
DEV_INLINE int32_t routed_id(const struct route *r, uint32_t token, uint32_t slot)
{
	int32_t expert = (int32_t)(r->picks[(size_t)token * r->topk + slot].seat & SEAT_NONE);

	return expert == SEAT_NONE ? -1 : expert;
}

DEV_INLINE bool slot_has_changed(const struct kernel_args *k, uint32_t token, uint32_t slot)
{
	return route_id(&k->route, k->late_ids, token, slot) != routed_id(&k->route, token, slot);
}

/* Of the slots that a combine's ids have changed, the first that was routed to `id`; else topk. */
DEV_INLINE uint32_t slot_vacated(const struct kernel_args *k, uint32_t token, int64_t id)
{
	thread_for (slot, 0, k->route.topk)
		if (routed_id(&k->route, token, slot) == id && slot_has_changed(k, token, slot))
			return slot;
	return k->route.topk;
}

/* For a slot that has changed: the weights of those that name its expert now, if any do. */
DEV_NOINLINE float weight_moved(const struct kernel_args *k, uint32_t token, uint32_t slot)
{
	const struct route *r = &k->route;
	bool named = false;
	float weight = 0;

	thread_for (other, 0, r->own_topk) {
		int64_t id = route_id(r, k->late_ids, token, other);
		uint32_t routed;

		if (id == -1 || !slot_has_changed(k, token, other))
			continue;
		routed = slot_vacated(k, token, id);
		if (routed == r->topk)
			fail(&k->view, FAULT_LATE_ID, token, 0, id, 0);
		if (routed == slot) {
			named = true;
			weight += given_weight(k, token, other);
		}
	}
	return named ? weight : float_of(WEIGHT_DROPPED);
}

/* One thread. A bad id fails the group, and the launch's last coop sees to that. */
DEV_INLINE float own_weight(const struct kernel_args *k, uint32_t token, uint32_t slot)
{
	float weight = given_weight(k, token, slot);

	if (k->late_ids && slot_has_changed(k, token, slot))
		return weight_moved(k, token, slot);
	return weight;
}

/*
 * Copies the first n weights. Every rank waits for this, so each thread has several loads in
 * flight, and only then looks for slots that have changed.
 */
DEV_INLINE void weights_copy(const struct kernel_args *k, float *to, uint32_t n)
{
	const struct route *r = &k->route;

	ROLLED
	for (uint32_t first = tid(); first < n; first += WEIGHTS_IN_FLIGHT * COOP_THREADS) {
		float weights[WEIGHTS_IN_FLIGHT];
		uint32_t changed = 0;

		UNROLL
		for (uint32_t u = 0; u < WEIGHTS_IN_FLIGHT; u++) {
			struct split at = split(MIN(first + u * COOP_THREADS, n - 1), r->by_topk);

			weights[u] = given_weight(k, at.whole, at.rest);
			if (k->late_ids)
				changed |= (uint32_t)slot_has_changed(k, at.whole, at.rest) << u;
		}
		UNROLL
		for (uint32_t u = 0; u < WEIGHTS_IN_FLIGHT; u++)
			if (first + u * COOP_THREADS < n)
				to[first + u * COOP_THREADS] = weights[u];
		ROLLED
		for (; changed; changed &= changed - 1) {
			uint32_t p = first + lowest_bit(changed) * COOP_THREADS;
			struct split at = split(p, r->by_topk);

			if (p < n)
				to[p] = weight_moved(k, at.whole, at.rest);
		}
	}
}

#endif
