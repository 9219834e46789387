/* SPDX-License-Identifier: MIT */
/*
 * A group's first error: that of its kernels, its proxy, its watchdog, its caller or another rank.
 */
#include "health/describe.h"
#include "util/error.h"

static struct fault fault_here(const struct health *h, enum fault_code code)
{
	const uint16_t rank = (uint16_t)h->o.map->rank;

	return (struct fault){.culprit = rank, .witness = rank, .code = code};
}

static struct fault user_fault(const struct health *h)
{
	const struct ferry_fault *told = &h->ctrl->user_fault;
	struct fault fault = fault_here(h, (enum fault_code)told->code);

	fault.culprit = (uint16_t)told->culprit;
	fault.detail.put.value = told->value;
	fault.detail.put.bytes = told->bytes;
	return fault;
}

/* What the kernels or the proxy have met. Its code is FAULT_NONE if they are well. */
static struct fault own_fault(const struct health *h)
{
	/* Pairs with the release in fail_with(). */
	if (__atomic_load_n(&h->ctrl->faulted, __ATOMIC_ACQUIRE) &&
	    h->ctrl->fault.code != FAULT_ABORTED)
		return h->ctrl->fault;
	/* And with that in ferry_fail(). */
	if (__atomic_load_n(&h->ctrl->user_fault.is_set, __ATOMIC_ACQUIRE))
		return user_fault(h);
	for (uint32_t rail = 0; rail < h->o.rails; rail++) {
		struct fault fault = fault_here(h, FAULT_NIC);

		fault.rail = (uint8_t)rail;
		fault.detail.net.error = proxy_rail_error(h->o.proxy, rail);
		if (fault.detail.net.error)
			return fault;
	}
	return fault_here(h, FAULT_NONE);
}

void health_fail(struct health *h, struct fault fault)
{
	const struct fault own = own_fault(h);

	if (own.code != FAULT_NONE)
		fault = own;
	pthread_mutex_lock(&h->error_lock);
	if (!h->ctrl->has_error) {
		h->ctrl->first_error = fault;
		fault_describe(&h->o, &fault);
		/* A trap says nothing of its cause, so no setting may hide this line then. */
		log_error(h->o.log, h->o.traps, ferry_last_error());
		__atomic_store_n(&h->ctrl->has_error, 1, __ATOMIC_RELEASE);
	}
	pthread_mutex_unlock(&h->error_lock);
	/* Pairs with wait_check(): whoever sees a kernel fail on this also sees the first error. */
	__atomic_store_n(&h->ctrl->abort, 1, __ATOMIC_RELEASE);
}

void health_abort(struct health *h)
{
	health_fail(h, fault_here(h, FAULT_CANCELED));
}

const struct fault *health_first_error(struct health *h)
{
	const struct fault own = own_fault(h);

	if (own.code != FAULT_NONE)
		health_fail(h, own);
	if (!__atomic_load_n(&h->ctrl->has_error, __ATOMIC_ACQUIRE))
		return NULL;
	return &h->ctrl->first_error;
}

int health_check_failure(struct health *h)
{
	const struct fault *error = health_first_error(h);

	if (error)
		return fault_describe(&h->o, error);
	if (h->o.proxy && proxy_exited(h->o.proxy))
		return error_set(ESHUTDOWN, "rank %u's process is exiting", h->o.map->rank);
	return 0;
}

int health_check_exclusion(const struct health *h)
{
	if (!__atomic_load_n(&h->ctrl->excluded, __ATOMIC_ACQUIRE))
		return 0;
	return exclusion_describe(&h->o, has_masked(h->ctrl, h->o.map->rank),
				  __atomic_load_n(&h->excluders, __ATOMIC_RELAXED));
}

int health_check(struct health *h)
{
	int err = health_check_failure(h);

	return err ? err : health_check_exclusion(h);
}

int32_t health_culprit(struct health *h)
{
	const struct fault *error = health_first_error(h);

	if (error)
		return error->culprit;
	return health_check_exclusion(h) ? (int32_t)h->o.map->rank : -1;
}
