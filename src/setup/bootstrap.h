/* SPDX-License-Identifier: MIT */
/* The caller's all-gather, which is the only way between ranks until create has ended. */
#ifndef FERRY_SETUP_BOOTSTRAP_H
#define FERRY_SETUP_BOOTSTRAP_H

#include <ferry.h>

/* Allocates *all, even if it fails. It then returns -ECOMM: the other ranks cannot be told. */
int bootstrap_gather(const struct ferry_opts *opts, const void *mine, size_t bytes, void **all);

/* Ends a stage of create: gives every rank the same error and its text, if any rank has one. */
int bootstrap_agree(const struct ferry_opts *opts, int err);

#endif
