/* SPDX-License-Identifier: MIT */
/*
 * A call's time follows the code that it touches, so a GPU has six builds of the kernels. A call
 * takes the smallest that will do. CPU ranks and the host have the last.
 */
#ifndef FERRY_PROTO_BUILDS_H
#define FERRY_PROTO_BUILDS_H

enum build {
	BUILD_PLAIN,	  /* the lone and short chains */
	BUILD_PROFILED,	  /* those, for a group with a profile */
	BUILD_MASKED,	  /* the short chain, for a group with masks */
	BUILD_LONG,	  /* the long chain */
	BUILD_FULL,	  /* all those, and whatever needs_full_build() names */
	BUILD_CONVERTING, /* the same for combines whose rows are not all aligned BF16 */
	BUILDS,
};

#ifndef BUILD
#define BUILD BUILD_CONVERTING
#endif

/* For sm_100 the compiler keeps more in registers, so some loops have fewer loads in flight. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define IS_SHORT_OF_REGISTERS true
#else
#define IS_SHORT_OF_REGISTERS false
#endif

/* A condition that can hold only in some builds. The others lose the code that it guards. */
#define HAS_LONG_CHAIN (BUILD >= BUILD_LONG)
#define IN_LONG(condition) (HAS_LONG_CHAIN && (condition))
#define IN_MASKED(condition) ((BUILD == BUILD_MASKED || BUILD >= BUILD_FULL) && (condition))
#define IN_FULL(condition) (BUILD >= BUILD_FULL && (condition))
#define IN_CONVERTING(condition) (BUILD == BUILD_CONVERTING && (condition))
#define PROFILED(comm) (BUILD == BUILD_PROFILED || IN_LONG(RARELY((comm)->counters)))

/* Keeps what it guards out of the way, since every jump that is taken costs time. */
#define RARELY(condition) __builtin_expect(!!(condition), 0)

#endif
