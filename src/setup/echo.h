/* SPDX-License-Identifier: MIT */
/*
 * Proves that a word passes both ways between each pair of a p2p domain, since a mapping can
 * succeed where the bus then loses every access. Until the tables are uploaded, a device window
 * starts with a word for each rank of the domain. The owner sets its own. Each other rank's kernel
 * reads that, and writes it back to that rank's word.
 */
#ifndef FERRY_SETUP_ECHO_H
#define FERRY_SETUP_ECHO_H

#include "setup/windows.h"

/* These come before and after the device's echo(). All ranks must end each before the next. */
int echo_offer(const struct windows *w, struct device *device);
/* Notes the ranks whose echo is missing, and then returns -EUNREACHED. */
int echo_check(const struct windows *w, const struct rank_map *map, struct device *device,
	       struct reach *reach);

#endif
