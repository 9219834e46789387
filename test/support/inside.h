/* SPDX-License-Identifier: MIT */
/* What only a group's own memory shows, such as the path that a call took. */
#ifndef FERRY_TEST_SUPPORT_INSIDE_H
#define FERRY_TEST_SUPPORT_INSIDE_H

#include "proto/dev_comm.h"
#include "test/support/team.h"

/* Once the rank's stream is idle: where its kernels find a channel. */
struct transport inside_transport(struct rank *r, uint32_t channel);

uint64_t inside_word(struct rank *r, const uint64_t *at); /* of the device window */

/* Has the rank use its arrays in place from so many bytes, which keeps a test's calls small. */
void inside_set_in_place(struct rank *r, uint32_t bytes);

#endif
