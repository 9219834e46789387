/* SPDX-License-Identifier: MIT */
#ifndef FERRY_UTIL_ENVIRONMENT_H
#define FERRY_UTIL_ENVIRONMENT_H

/*
 * Sets a variable unless it is set. setenv() would free the list that the program's other threads
 * may be reading in getenv(), which takes no lock. One thread at a time may call it.
 */
void environment_add(const char *name, const char *value);

#endif
