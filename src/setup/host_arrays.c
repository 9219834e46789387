/* SPDX-License-Identifier: MIT */
/* Registered arrays in host memory: a CPU rank's, and a GPU's if NICs that cannot reach it must. */
#include "setup/heap.h"
#include "util/error.h"
#include "util/share.h"
#include <sys/mman.h>
#include <unistd.h>

static int host_reserve(struct device *d, uint64_t bytes, char **base)
{
	void *at = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	(void)d;
	if (at == MAP_FAILED)
		return error_system("reserve addresses for the node's arrays");
	*base = at;
	return 0;
}

static void host_unreserve(struct device *d, char *base, uint64_t bytes)
{
	(void)d;
	munmap(base, bytes);
}

/* munmap() would leave a hole, which another mapping of the process could take. */
static void pages_drop(char *at, uint64_t bytes)
{
	(void)!mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static int pages_attach(struct device *d, char *at, uint64_t bytes, int fd, bool is_own)
{
	int err = share_attach(at, bytes, fd);

	if (err || !device_is_gpu(d))
		return err;
	if (is_own)
		share_place(at, bytes, d->numa_node);
	err = d->ops->pin(d, at, bytes);
	if (err)
		pages_drop(at, bytes);
	return err;
}

static int host_make(struct device *d, char *at, uint64_t bytes, int *fd)
{
	int file = memfd_create("ferry-array", MFD_CLOEXEC), err;

	if (file < 0 || ftruncate(file, (off_t)bytes))
		err = error_system("allocate an array in shared memory");
	else
		err = pages_attach(d, at, bytes, file, true);
	if (!err)
		*fd = file;
	else if (file >= 0)
		close(file);
	return err;
}

static int host_map(struct device *d, char *at, uint64_t bytes, int fd)
{
	return pages_attach(d, at, bytes, fd, false);
}

static void host_unmap(struct device *d, char *at, uint64_t bytes)
{
	if (device_is_gpu(d))
		d->ops->unpin(d, at);
	pages_drop(at, bytes);
}

const struct array_ops host_arrays = {
	.reserve = host_reserve,
	.unreserve = host_unreserve,
	.make = host_make,
	.map = host_map,
	.unmap = host_unmap,
};
