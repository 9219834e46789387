/* SPDX-License-Identifier: MIT */
/*
 * A decode's time follows the code and the arguments that it touches, so a GPU has three builds of
 * the kernels. A call takes the smallest that will do. CPU ranks and the host have the full one.
 */
#ifndef FERRY_PROTO_BUILDS_H
#define FERRY_PROTO_BUILDS_H

enum build {
	BUILD_PLAIN,
	BUILD_PROFILED,
	BUILD_FULL, /* masks, and whatever needs_full_build() names */
	BUILDS,
};

#ifndef BUILD
#define BUILD BUILD_FULL
#endif

/* A condition that can hold only in the full build. The others lose the code that it guards. */
#define IN_FULL(condition) (BUILD == BUILD_FULL && (condition))
#define PROFILED(comm) (BUILD == BUILD_PROFILED || IN_FULL((comm)->counters))

#endif
