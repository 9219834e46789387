/* SPDX-License-Identifier: MIT */
#include "cpu/arrays.h"
#include "util/error.h"
#include "util/share.h"
#include <sys/mman.h>
#include <unistd.h>

int cpu_reserve(struct device *d, uint64_t bytes, char **base)
{
	void *at = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	(void)d;
	if (at == MAP_FAILED)
		return error_system("reserve addresses for the node's arrays");
	*base = at;
	return 0;
}

void cpu_unreserve(struct device *d, char *base, uint64_t bytes)
{
	(void)d;
	munmap(base, bytes);
}

int cpu_array_make(struct device *d, char *at, uint64_t bytes, int *fd)
{
	int file = memfd_create("ferry-array", MFD_CLOEXEC), err;

	if (file < 0 || ftruncate(file, (off_t)bytes))
		err = error_system("allocate an array in shared memory");
	else
		err = cpu_array_map(d, at, bytes, file);
	if (!err)
		*fd = file;
	else if (file >= 0)
		close(file);
	return err;
}

int cpu_array_map(struct device *d, char *at, uint64_t bytes, int fd)
{
	(void)d;
	return share_attach(at, bytes, fd);
}

/* munmap() would leave a hole, which another mapping of the process could take. */
void cpu_array_unmap(struct device *d, char *at, uint64_t bytes)
{
	(void)d;
	(void)!mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}
