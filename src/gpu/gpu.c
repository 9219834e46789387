/* SPDX-License-Identifier: MIT */
/* A GPU rank: its life, and windows that a node shares by reference-counted handles. */
#include "gpu/gpu.h"
#include "proto/block.h"
#include "util/error.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int gpu_create(struct device *d, uint64_t bytes, uint32_t count, char **base, int *fd)
{
	struct gpu *g = context_enter(d);
	CUresult r = driver.cuMemAddressReserve(&g->windows, bytes * count, 0, 0, 0);

	g->window_bytes = bytes;
	g->window_count = count;
	*base = pointer_of(g->windows);
	if (!r)
		r = driver.cuMemCreate(&g->own, bytes, &g->memory, 0);
	if (!r)
		r = driver.cuMemExportToShareableHandle(fd, g->own, HANDLE_TYPE, 0);
	g->own_fd = *fd;
	return context_leave(r, "allocate GPU memory to share");
}

static bool gpu_find(const char uuid[16], CUdevice *handle)
{
	CUuuid found;

	for (int ordinal = 0; !driver.cuDeviceGet(handle, ordinal); ordinal++)
		if (!driver.cuDeviceGetUuid(&found, *handle) &&
		    memcmp(found.bytes, uuid, sizeof(found.bytes)) == 0)
			return true;
	return false;
}

static enum peer_access gpu_peer_access(struct device *d, const char uuid[16])
{
	CUdevice peer;
	int allowed = 0;

	/* CUDA does not count a GPU as its own peer. */
	if (memcmp(uuid, d->uuid, sizeof(d->uuid)) == 0)
		return PEER_ALLOWED;
	if (!gpu_find(uuid, &peer))
		return PEER_HIDDEN;
	/* If the driver cannot tell, the mapping will. */
	if (driver.cuDeviceCanAccessPeer(&allowed, ((struct gpu *)d)->handle, peer) || allowed)
		return PEER_ALLOWED;
	return PEER_DENIED;
}

static int gpu_attach(struct device *d, char *at, int fd)
{
	struct gpu *g = context_enter(d);
	const CUmemAccessDesc access = {g->memory.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUmemGenericAllocationHandle memory = g->own;
	CUresult r = CUDA_SUCCESS;

	if (fd == g->own_fd)
		g->own = 0;
	else
		r = driver.cuMemImportFromShareableHandle(&memory, pointer_of((CUdeviceptr)fd),
							  HANDLE_TYPE);
	if (!r) {
		r = driver.cuMemMap((CUdeviceptr)at, g->window_bytes, 0, memory, 0);
		driver.cuMemRelease(memory);
	}
	if (!r && (r = driver.cuMemSetAccess((CUdeviceptr)at, g->window_bytes, &access, 1)))
		driver.cuMemUnmap((CUdeviceptr)at, g->window_bytes);
	return context_leave(
		r, "map a GPU window of this node (FERRY_RANKS_PER_NODE makes nodes smaller)");
}

static void gpu_detach(struct device *d, char *at)
{
	const struct gpu *g = context_enter(d);

	driver.cuMemUnmap((CUdeviceptr)at, g->window_bytes);
	context_leave(CUDA_SUCCESS, NULL);
}

static int gpu_pin(struct device *d, char *at, uint64_t bytes)
{
	if (!attribute_of((struct gpu *)d,
			  CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM))
		return error_set(ENOTSUP,
				 "this GPU cannot use the host's addresses for its memory");
	context_enter(d);
	return context_leave(driver.cuMemHostRegister(at, bytes, CU_MEMHOSTREGISTER_DEVICEMAP),
			     "pin host memory");
}

static void gpu_unpin(struct device *d, char *at)
{
	context_enter(d);
	driver.cuMemHostUnregister(at);
	context_leave(CUDA_SUCCESS, NULL);
}

static int gpu_upload(struct device *d, void *to, const void *from, size_t bytes)
{
	CUresult r;

	context_enter(d);
	r = driver.cuMemcpyHtoD((CUdeviceptr)to, from, bytes);
	if (!r)
		r = driver.cuStreamSynchronize(NULL);
	return context_leave(r, "fill the GPU window");
}

static int gpu_download(struct device *d, void *to, const void *from, size_t bytes)
{
	context_enter(d);
	return context_leave(driver.cuMemcpyDtoH(to, (CUdeviceptr)from, bytes),
			     "read the GPU window");
}

static void gpu_enter(struct device *d)
{
	context_enter(d);
}

static void gpu_leave(struct device *d)
{
	(void)d;
	context_leave(CUDA_SUCCESS, NULL);
}

static int dmabuf_export(char *at, uint64_t bytes, unsigned long long flags)
{
	int fd = -1;

	if (!driver.cuMemGetHandleForAddressRange ||
	    driver.cuMemGetHandleForAddressRange(&fd, (CUdeviceptr)at, bytes,
						 CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, flags))
		return -1;
	return fd;
}

/*
 * A coherent GPU's dmabuf leads through the CPU unless it is mapped by PCIe. The driver exports
 * such a one for any NIC, but only a NIC on the GPU's switch can register it. Its writes can then
 * be overtaken by the signals, so rails_need_flush() has the same condition.
 */
static int gpu_dmabuf(struct device *d, char *at, uint64_t bytes)
{
	int fd = -1;

	context_enter(d);
	if (d->coherent && d->nics_on_switch)
		fd = dmabuf_export(at, bytes, DMABUF_MAPPED_BY_PCIE);
	if (fd < 0)
		fd = dmabuf_export(at, bytes, 0);
	gpu_leave(d);
	return fd;
}

static bool gpu_reaches(struct device *d, const void *at)
{
	CUdeviceptr seen = 0;

	context_enter(d);
	driver.cuPointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (CUdeviceptr)at);
	context_leave(CUDA_SUCCESS, NULL);
	return seen == (CUdeviceptr)at;
}

static int gpu_drain(struct device *d)
{
	context_enter(d);
	return context_leave(driver.cuCtxSynchronize(), "wait for the GPU");
}

static void gpu_close(struct device *d)
{
	struct gpu *g = context_enter(d);

	if (g->own)
		driver.cuMemRelease(g->own);
	if (g->fetches)
		driver.cuStreamDestroy(g->fetches);
	if (g->counters)
		driver.cuMemFree(g->counters);
	if (g->counters_copy)
		driver.cuMemFreeHost(g->counters_copy);
	if (g->windows)
		driver.cuMemAddressFree(g->windows, g->window_bytes * g->window_count);
	for (enum build build = 0; build < BUILDS; build++)
		if (g->builds[build].module)
			driver.cuModuleUnload(g->builds[build].module);
	if (g->common)
		driver.cuModuleUnload(g->common);
	context_leave(CUDA_SUCCESS, NULL);
	driver.cuDevicePrimaryCtxRelease(g->handle);
	free(g);
}

/* No call tells whether a thread is capturing, but an allocation is refused if it is. */
static int capture_check(struct gpu *g)
{
	CUdeviceptr probe;
	CUresult r;

	context_enter(&g->device);
	r = driver.cuMemAlloc(&probe, 1);
	if (!r)
		r = driver.cuMemFree(probe);
	return context_leave(r, r == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
					? "create a group inside a stream capture"
					: "allocate GPU memory");
}

static enum write_order write_order_of(const struct gpu *g)
{
	int promised = attribute_of(g, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);

	if (attribute_of(g, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9 ||
	    promised < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER)
		return ORDER_FOR_NONE;
	if (promised < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES)
		return ORDER_FOR_OWNER;
	return ORDER_FOR_ALL;
}

static void gpu_describe_bus(struct gpu *g)
{
	struct device *d = &g->device;

	snprintf(d->bus_id, sizeof(d->bus_id), "%04x:%02x:%02x.0",
		 attribute_of(g, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) & 0xffff,
		 attribute_of(g, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) & 0xff,
		 attribute_of(g, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID) & 0xff);
	if (driver.cuDeviceGetAttribute(&d->numa_node, ATTRIBUTE_HOST_NUMA_ID, g->handle))
		d->numa_node = -1;
	d->order = write_order_of(g);
	d->coherent = attribute_of(g, CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED);
	g->memory.allocFlags.gpuDirectRDMACapable =
		attribute_of(g, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
}

static int gpu_describe(struct gpu *g, int ordinal)
{
	size_t granule = 0;
	CUuuid uuid = {{0}};
	int sms = 0;
	CUresult r = driver.cuDeviceGet(&g->handle, ordinal);

	if (r == CUDA_ERROR_INVALID_DEVICE)
		return error_set(EINVAL, "there is no GPU %d", ordinal);
	g->memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
	g->memory.requestedHandleTypes = HANDLE_TYPE;
	g->memory.location = (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
	if (!r)
		gpu_describe_bus(g);
	if (!r)
		r = driver.cuDeviceGetUuid(&uuid, g->handle);
	if (!r)
		r = driver.cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
						g->handle);
	if (!r)
		r = driver.cuMemGetAllocationGranularity(&granule, &g->memory,
							 CU_MEM_ALLOC_GRANULARITY_MINIMUM);
	if (!r)
		r = driver.cuDevicePrimaryCtxRetain(&g->context, g->handle);
	for (CUdevice other; !driver.cuDeviceGet(&other, (int)g->device.kin);)
		g->device.kin++;
	g->device.id = FERRY_DEVICE_GPU(ordinal);
	g->device.sms = (uint32_t)sms;
	g->device.coops_per_sm = COOPS_PER_SM;
	g->device.cache_bytes = (uint32_t)attribute_of(g, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
	g->device.in_place = (struct in_place_bytes){.offer = 1 << 20, .loan = 256 << 10};
	g->device.granule_bytes = granule;
	memcpy(g->device.uuid, uuid.bytes, sizeof(uuid.bytes));
	return driver_check(r, "open the GPU");
}

int gpu_open(int32_t id, enum build least, struct device **out)
{
	static const struct device_ops ops = {
		.create = gpu_create,
		.peer_access = gpu_peer_access,
		.attach = gpu_attach,
		.detach = gpu_detach,
		.pin = gpu_pin,
		.unpin = gpu_unpin,
		.upload = gpu_upload,
		.download = gpu_download,
		.echo = gpu_echo,
		.enter = gpu_enter,
		.leave = gpu_leave,
		.dmabuf = gpu_dmabuf,
		.reaches = gpu_reaches,
		.launch = gpu_launch,
		.put = gpu_put,
		.may_wait = gpu_may_wait,
		.wait = gpu_wait,
		.counters_create = gpu_counters_create,
		.counters_fetch = gpu_counters_fetch,
		.arrays = &gpu_arrays,
		.drain = gpu_drain,
		.close = gpu_close,
	};
	int err = driver_load(), ordinal = id - FERRY_DEVICE_GPU(0);
	struct gpu *g;

	if (err)
		return err;
	if (id == FERRY_DEVICE_AUTO && driver.cuCtxGetDevice(&ordinal))
		ordinal = 0;
	g = calloc(1, sizeof(*g));
	if (!g)
		return error_memory();
	g->device.ops = &ops;
	err = gpu_describe(g, ordinal);
	if (err) {
		free(g);
		return err;
	}
	err = capture_check(g);
	if (!err)
		err = kernels_load(g, least);
	if (err)
		gpu_close(&g->device);
	else
		*out = &g->device;
	return err;
}
