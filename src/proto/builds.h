/* SPDX-License-Identifier: MIT */
/*
 * A decode's time follows the code and the arguments that it touches, so a GPU has three builds of
 * the kernels. A call takes the smallest that will do.
 */
#ifndef FERRY_PROTO_BUILDS_H
#define FERRY_PROTO_BUILDS_H

enum build {
	BUILD_PLAIN,
	BUILD_PROFILED,
	BUILD_FULL, /* masks, and a route's flags and extents */
	BUILDS,
};

#ifndef BUILD
#define BUILD BUILD_FULL
#endif
#define PROFILED(view) (BUILD == BUILD_PROFILED || IN_FULL((view)->counters))
#define IN_FULL(condition) (BUILD == BUILD_FULL && (condition))

#endif
