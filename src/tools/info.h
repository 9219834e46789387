/* SPDX-License-Identifier: MIT */
/* ferry_info's jobs. Each returns the exit status. */
#ifndef FERRY_TOOLS_INFO_H
#define FERRY_TOOLS_INFO_H

#include "config/settings.h"

int survey_variables(const struct settings *s);
int survey_machine(const struct settings *s, bool verbose);
int status_show(void);
int selftest(const struct settings *s, bool on_cpu, bool json);

#endif
