/* SPDX-License-Identifier: MIT */
/* The public structs, which start with their size so that they can grow. */
#ifndef FERRY_API_SIZED_H
#define FERRY_API_SIZED_H

enum sized_struct {
	SIZED_OPTS,
	SIZED_ROUTE,
	SIZED_COUNTS,
	SIZED_DISPATCH,
	SIZED_COMBINE,
	SIZED_WEIGH,
	SIZED_PROFILE,
	SIZED_STORE,
};

/*
 * Copies a caller's. A newer caller's extra fields must be zero, and those that an older one lacks
 * are.
 */
int sized_copy(void *to, const void *from, enum sized_struct which);

#endif
