/* SPDX-License-Identifier: MIT */
#include <ferry.h>

const char *ferry_version(void)
{
	return PACKAGE_VERSION;
}
