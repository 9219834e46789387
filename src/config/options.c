/* SPDX-License-Identifier: MIT */
/* The limits of a group's options. */
#include "config/config.h"
#include "util/error.h"
#include <string.h>

enum {
	LEAST_SECRET_BYTES = 16
};

static int room_check(const struct ferry_opts *o)
{
	if (o->capacity < o->ranks || o->capacity > FERRY_MAX_RANKS)
		return error_set(EINVAL, "capacity is %u: expected the %u ranks, or up to %d",
				 o->capacity, o->ranks, FERRY_MAX_RANKS);
	if (o->capacity > o->ranks && !o->secret)
		return error_set(EINVAL, "capacity is %u, but no rank could join without a secret",
				 o->capacity);
	if (o->secret && !o->masks)
		return error_set(EINVAL,
				 "a secret is given, but only a group with masks has joins");
	if (o->secret && strlen(o->secret) < LEAST_SECRET_BYTES)
		return error_set(EINVAL, "the secret has %zu bytes: give it %d or more, at random",
				 strlen(o->secret), LEAST_SECRET_BYTES);
	return 0;
}

int opts_check(const struct ferry_opts *o)
{
	if (o->device < FERRY_DEVICE_CPU)
		return error_set(EINVAL, "device is %d: use one of the FERRY_DEVICE_ values",
				 o->device);
	if (o->masks > 1 || o->profile > 1)
		return error_set(EINVAL, "masks is %u and profile is %u: expected 0 or 1", o->masks,
				 o->profile);
	if (o->traps > 1 || (o->traps && o->masks))
		return error_set(EINVAL, "traps is %u: expected 0, or 1 in a group without masks",
				 o->traps);
	if (o->signals > FERRY_MAX_SIGNALS)
		return error_set(EINVAL, "signals is %u: the limit is %d", o->signals,
				 FERRY_MAX_SIGNALS);
	if (o->signals && o->masks)
		return error_set(EINVAL, "signals is %u, but a group with masks cannot put",
				 o->signals);
	return room_check(o);
}
