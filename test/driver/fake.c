/* SPDX-License-Identifier: MIT */
#include "test/driver/fake.h"
#include "kernel/echo.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct fake_machine fake_machine;
_Thread_local struct fake_process fake_process = {.gpus = FAKE_GPUS};

static _Thread_local int own_gpu;

static void *pointer_of(CUdeviceptr address)
{
	return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static bool letters_agree(const char *letters, int gpu, int other)
{
	return !letters || letters[gpu] == letters[other];
}

static CUresult succeed(void)
{
	return CUDA_SUCCESS;
}

static CUresult version_get(int *version)
{
	*version = OR_DEFAULT(fake_machine.version, CUDA_VERSION);
	return CUDA_SUCCESS;
}

static CUresult device_get(CUdevice *device, int ordinal)
{
	*device = fake_process.first_gpu + ordinal;
	return ordinal < fake_process.gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult attribute_get(int *value, int attribute, CUdevice device)
{
	enum {
		HOST_NUMA_ID = 134
	};
	const int values[256] = {
		[CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 16,
		[CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 12,
		[CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = 1,
		[CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] = 1,
		[CU_DEVICE_ATTRIBUTE_PCI_BUS_ID] = 0xf0 + device,
		[CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED] = fake_machine.coherent,
		[HOST_NUMA_ID] = fake_machine.numa_node,
	};

	if (attribute == HOST_NUMA_ID && fake_machine.numa_unknown)
		return CUDA_ERROR_INVALID_VALUE;
	*value = values[attribute];
	return CUDA_SUCCESS;
}

static CUresult uuid_get(CUuuid *uuid, CUdevice device)
{
	*uuid = (CUuuid){.bytes[15] = (char)(1 + device)};
	return CUDA_SUCCESS;
}

static CUresult peer_access_get(int *allowed, CUdevice device, CUdevice peer)
{
	*allowed = device != peer && letters_agree(fake_machine.access, device, peer);
	return CUDA_SUCCESS;
}

static CUresult context_retain(CUcontext *context, CUdevice device)
{
	*context = NULL;
	own_gpu = device;
	return CUDA_SUCCESS;
}

static CUresult module_load(void)
{
	return fake_machine.load_result;
}

static CUresult capture_mode_exchange(CUstreamCaptureMode *mode)
{
	const CUstreamCaptureMode old = fake_process.capture_mode;

	fake_process.capture_mode = *mode;
	*mode = old;
	return CUDA_SUCCESS;
}

static CUresult context_wait(void)
{
	return fake_process.captures ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

/* Every call that gets memory or addresses starts with this. */
static CUresult memory_refusal(void)
{
	if (fake_process.captures && fake_process.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (fake_process.failing_call && !--fake_process.failing_call)
		return CUDA_ERROR_OUT_OF_MEMORY;
	return CUDA_SUCCESS;
}

static CUresult address_reserve(CUdeviceptr *at, size_t bytes)
{
	const CUresult refusal = memory_refusal();

	if (refusal)
		return refusal;
	fake_process.reservations++;
	*at = (CUdeviceptr)mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return CUDA_SUCCESS;
}

static CUresult address_free(CUdeviceptr at, size_t bytes)
{
	fake_process.reservations--;
	munmap(pointer_of(at), bytes);
	return CUDA_SUCCESS;
}

/* A handle is a file, which ends with the number of its GPU. */
static CUresult memory_create(CUmemGenericAllocationHandle *handle, size_t bytes)
{
	const CUresult refusal = memory_refusal();

	if (refusal)
		return refusal;
	*handle = memfd_create("gpu", MFD_CLOEXEC);
	if (pwrite((int)*handle, &own_gpu, sizeof(own_gpu), (off_t)bytes) < 0)
		return CUDA_ERROR_OUT_OF_MEMORY;
	return CUDA_SUCCESS;
}

static int gpu_of(int fd)
{
	int gpu = 0;

	(void)!pread(fd, &gpu, sizeof(gpu), lseek(fd, 0, SEEK_END) - (off_t)sizeof(gpu));
	return gpu;
}

static CUresult memory_export(int *fd, CUmemGenericAllocationHandle handle)
{
	const CUresult refusal = memory_refusal();

	if (refusal)
		return refusal;
	*fd = dup((int)handle);
	return CUDA_SUCCESS;
}

static CUresult memory_import(CUmemGenericAllocationHandle *handle, void *file)
{
	const int fd = (int)(intptr_t)file, ordinal = gpu_of(fd) - fake_process.first_gpu;
	const bool hidden = ordinal < 0 || ordinal >= fake_process.gpus;
	const CUresult refusal = memory_refusal();

	if (refusal)
		return refusal;
	if (fake_machine.import_result)
		return fake_machine.import_result;
	if (hidden && !fake_machine.hidden_maps)
		return CUDA_ERROR_INVALID_DEVICE;
	*handle = dup(fd);
	return CUDA_SUCCESS;
}

static CUresult memory_release(CUmemGenericAllocationHandle handle)
{
	close((int)handle);
	return CUDA_SUCCESS;
}

/* Across a broken bus, reads work and writes are lost. */
static CUresult memory_map(CUdeviceptr at, size_t bytes, size_t offset,
			   CUmemGenericAllocationHandle handle)
{
	const int fd = (int)handle, gpu = gpu_of(fd);
	const int sharing =
		letters_agree(fake_machine.bus, own_gpu, gpu) ? MAP_SHARED : MAP_PRIVATE;
	const CUresult refusal = memory_refusal();

	if (refusal)
		return refusal;
	if (!letters_agree(fake_machine.access, own_gpu, gpu))
		return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	if (mmap(pointer_of(at), bytes, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, fd,
		 (off_t)offset) == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	fake_process.mappings++;
	return CUDA_SUCCESS;
}

static CUresult memory_unmap(CUdeviceptr at, size_t bytes)
{
	fake_process.mappings--;
	if (mmap(pointer_of(at), bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
		 0) == MAP_FAILED)
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

static CUresult copy(void *to, const void *from, size_t bytes)
{
	memcpy(to, from, bytes);
	return CUDA_SUCCESS;
}

static CUresult host_register(void *host, size_t bytes)
{
	if (fake_machine.on_pin)
		fake_machine.on_pin(host, bytes);
	return CUDA_SUCCESS;
}

static CUresult launch(CUfunction kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
		       unsigned x, unsigned y, unsigned z, unsigned shared_bytes, CUstream stream,
		       void **parameters)
{
	(void)kernel, (void)shared_bytes, (void)stream;
	if (blocks_x * blocks_y * blocks_z * x * y * z != 1)
		return CUDA_ERROR_NOT_SUPPORTED;
	echo_run(pointer_of(*(CUdeviceptr *)parameters[0]), *(uint64_t *)parameters[1],
		 *(uint32_t *)parameters[2], *(uint32_t *)parameters[3]);
	return CUDA_SUCCESS;
}

static CUresult dmabuf_get(int *fd, CUdeviceptr at, size_t bytes, int type,
			   unsigned long long flags)
{
	(void)at, (void)bytes, (void)type;
	if (flags && fake_machine.refuses_pcie)
		return CUDA_ERROR_INVALID_VALUE;
	fake_process.dmabuf_flags = flags;
	*fd = memfd_create("dmabuf", MFD_CLOEXEC);
	return CUDA_SUCCESS;
}

/* Each takes only the first arguments, as far as it needs them. Other calls do nothing. */
static const struct {
	const char *name;
	void *function;
} calls[] = {
	{"cuDriverGetVersion", version_get},
	{"cuDeviceGet", device_get},
	{"cuDeviceGetAttribute", attribute_get},
	{"cuDeviceGetUuid", uuid_get},
	{"cuDeviceCanAccessPeer", peer_access_get},
	{"cuDevicePrimaryCtxRetain", context_retain},
	{"cuModuleLoadData", module_load},
	{"cuMemAddressReserve", address_reserve},
	{"cuMemAddressFree", address_free},
	{"cuMemCreate", memory_create},
	{"cuMemExportToShareableHandle", memory_export},
	{"cuMemImportFromShareableHandle", memory_import},
	{"cuMemRelease", memory_release},
	{"cuMemMap", memory_map},
	{"cuMemUnmap", memory_unmap},
	{"cuMemSetAccess", memory_refusal},
	{"cuThreadExchangeStreamCaptureMode", capture_mode_exchange},
	{"cuCtxSynchronize", context_wait},
	{"cuMemcpyHtoD", copy},
	{"cuMemcpyDtoH", copy},
	{"cuMemHostRegister", host_register},
	{"cuLaunchKernel", launch},
	{"cuMemGetHandleForAddressRange", dmabuf_get},
};

/* The names that the linker puts in the place of the C library's, and the driver's first. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_dlopen(const char *name, int flags), *__wrap_dlopen(const char *name, int flags);
int __real_gethostname(char *name, size_t bytes), __wrap_gethostname(char *name, size_t bytes);
CUresult call_find(const char *name, void **function) __asm__("cuGetProcAddress");

void *__wrap_dlopen(const char *name, int flags)
{
	if (name && !strcmp(name, "libcuda.so.1"))
		name = NULL;
	return __real_dlopen(name, flags);
}

int __wrap_gethostname(char *name, size_t bytes)
{
	if (!fake_process.host)
		return __real_gethostname(name, bytes);
	snprintf(name, bytes, "%s", fake_process.host);
	return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

CUresult call_find(const char *name, void **function)
{
	*function = succeed;
	for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
		if (!strcmp(name, calls[i].name))
			*function = calls[i].function;
	return CUDA_SUCCESS;
}
