/* SPDX-License-Identifier: MIT */
/* The parts of a bug report that ferry_info prints nowhere else. */
#ifndef FERRY_TOOLS_FACTS_H
#define FERRY_TOOLS_FACTS_H

#include "config/settings.h"

void facts_versions(void);
void facts_machine(void);
void facts_limits(void);
void facts_variables(void);
void facts_topology(const struct settings *s);

#endif
