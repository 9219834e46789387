/* SPDX-License-Identifier: MIT */
/*
 * What the fake Cassini defines without its header. The provider wants a network interface that is
 * up for each NIC, so these invent one. It also calls a few functions that only some releases have.
 */
#include "test/fake/common.h"
#include "test/fake/plan.h"
#include "util/arith.h"
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define INTERFACE "/sys/class/net/fakehsn"
#define LIBC(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

/* The file of an invented interface that a path names, or NULL. */
static const char *interface_file(const char *path, uint32_t *nic)
{
	char *file;

	if (strncmp(path, INTERFACE, strlen(INTERFACE)) != 0)
		return NULL;
	*nic = (uint32_t)strtoul(path + strlen(INTERFACE), &file, 10);
	return file;
}

EXPORTED int access(const char *path, int mode)
{
	return strcmp(path, "/sys/class/cxi") != 0 ? LIBC(access)(path, mode) : 0;
}

EXPORTED int glob(const char *pattern, int flags, int (*failed)(const char *, int), glob_t *found)
{
	if (strcmp(pattern, "/sys/class/net/*") != 0 || fake_plan()->no_netdev)
		return LIBC(glob)(pattern, flags, failed, found);
	*found = (glob_t){.gl_pathv = zeroed(sizeof(char * [FAKE_NICS + 1]))};
	for (; found->gl_pathc < fake_plan()->nics; found->gl_pathc++)
		if (asprintf(&found->gl_pathv[found->gl_pathc], INTERFACE "%zu", found->gl_pathc) <
		    0)
			return GLOB_NOSPACE;
	return 0;
}

EXPORTED ssize_t readlink(const char *path, char *target, size_t bytes)
{
	struct pci_address pci;
	uint32_t nic;

	if (!interface_file(path, &nic))
		return LIBC(readlink)(path, target, bytes);
	pci = nic_address(nic);
	return snprintf(target, bytes, "%04x:%02x:%02x.0", pci.domain, pci.bus, pci.device);
}

EXPORTED FILE *fopen(const char *path, const char *mode)
{
	static const struct {
		const char *file;
		char *text;
	} texts[] = {{"/operstate", "up"},
		     {"/speed", "200000"},
		     {"/addr_assign_type", "3"},
		     {"/address", "02:00:00:00:00:01"}};
	uint32_t nic;
	const char *file = interface_file(path, &nic);

	for (size_t i = 0; file && i < ARRAY_LENGTH(texts); i++) {
		char *text = i == 0 && fake_plan()->down >> nic & 1 ? "down" : texts[i].text;

		if (!strcmp(file, texts[i].file))
			return fmemopen(text, strlen(text), "r");
	}
	return LIBC(fopen)(path, mode);
}

static int absent(void)
{
	return -ENOSYS;
}

#define ABSENT(name) EXPORTED __attribute__((alias("absent"))) int name(void)

ABSENT(cxil_alloc_ct);
ABSENT(cxil_alloc_wait_obj);
ABSENT(cxil_modify_cp);
ABSENT(cxil_pte_transition_sm);
ABSENT(cxil_read_cntr);
ABSENT(cxil_svc_get_netns);
ABSENT(cxil_svc_get_vni_range);

/* Its types are declared only by newer headers. The profile's kind makes no difference here. */
int cxil_alloc_cp(void *lni, unsigned vni, unsigned class, unsigned type, void *out);
EXPORTED int cxil_alloc_trig_cp(void *lni, unsigned vni, unsigned class, unsigned type,
				unsigned kind, void *out);

int cxil_alloc_trig_cp(void *lni, unsigned vni, unsigned class, unsigned type, unsigned kind,
		       void *out)
{
	(void)kind;
	return cxil_alloc_cp(lni, vni, class, type, out);
}
