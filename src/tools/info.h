/* SPDX-License-Identifier: MIT */
/* ferry_info's jobs. */
#ifndef FERRY_TOOLS_INFO_H
#define FERRY_TOOLS_INFO_H

#include "config/settings.h"
#include <stdio.h>

/* Each returns the exit status. The self-test's lines also go to `copy`, unless that is NULL. */
int survey_variables(const struct settings *s);
int survey_machine(const struct settings *s, bool verbose);
int status_show(void);
int selftest(const struct settings *s, bool on_cpu, bool json, FILE *copy);

/* All but the self-test's lines. Returns 0 or a negative errno. */
int bug_report_write(FILE *file, const struct settings *s);

#endif
