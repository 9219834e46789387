/* SPDX-License-Identifier: MIT */
/* The local steps of connecting, in their order. Both founding.c and joining.c take them. */
#ifndef FERRY_SETUP_STEPS_H
#define FERRY_SETUP_STEPS_H

#include "setup/comm.h"

/* The secret itself is not kept. NULL if there is no memory. */
struct comm *comm_new(const struct ferry_opts *opts, const struct settings *settings);
int comm_device_open(struct comm *c);

/* Once it has its map. */
int comm_rails_survey(struct comm *c);

/* Once it has its rails. */
int comm_windows_plan(struct comm *c);

/* Once it has the windows of the ranks that are present: tells the kernels of them. */
int comm_publish(struct comm *c);

/* Once it has `hosts`. */
int comm_net_open(struct comm *c);

#endif
