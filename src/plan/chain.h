/* SPDX-License-Identifier: MIT */
/* Chooses how a rank runs a call. Its peers need not choose the same. */
#ifndef FERRY_PLAN_CHAIN_H
#define FERRY_PLAN_CHAIN_H

#include "proto/kernel_args.h"

/* Both are for a call that has its chunks, and the halves of its first launch. */
enum chain chain_choose(const struct kernel_args *args);

/* Whether the rank offers its registered arrays to its node, or lends them. That adds a wait. */
bool chain_is_in_place(const struct kernel_args *args, struct in_place_bytes least);

/* Whether a rank that has the short chain tries a stamped call. */
bool chain_is_stamped(const struct kernel_args *args, bool in_place);

#endif
