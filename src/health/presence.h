/* SPDX-License-Identifier: MIT */
/*
 * Tells at once that a rank whose window is mapped has ended. Each watchdog's thread holds a robust
 * mutex in its host window, which Linux marks when the holder dies. Unlike a pidfd or a socket, it
 * needs no file and no common process namespace, and is not kept alive by a child.
 */
#ifndef FERRY_HEALTH_PRESENCE_H
#define FERRY_HEALTH_PRESENCE_H

#include "proto/host_ctrl.h"

void presence_init(struct host_ctrl *own);
void presence_hold(struct host_ctrl *own);
void presence_release(struct host_ctrl *own);

/* For a peer that has had a heartbeat, and so has taken its mutex. */
bool presence_has_ended(const struct host_ctrl *peer);

#endif
