/* SPDX-License-Identifier: MIT */
/*
 * Stands in for a NIC's reach into GPU memory: engine.cu writes straight into the peers' regions,
 * and the copy engines, which run beside any kernel, do a flush's read.
 */
#include "test/standin/engine.h"
#include "test/standin/standin.h"

#if HAVE_CUDA
#include <cuda.h>
#include <dlfcn.h>

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define QUOTE(symbol) #symbol
#define DRIVER(name, ...) ((__typeof__(name) *)dlsym(g->driver, QUOTE(name)))(__VA_ARGS__)
#define MUST(name, ...) succeeded(DRIVER(name, __VA_ARGS__), #name)

__asm__(".pushsection .rodata\n.balign 16\nengine_image: .incbin \"standin.fatbin\"\n.popsection");
extern const char engine_image[] __attribute__((visibility("hidden")));

enum {
	ENGINE_MB_PER_S = 25000, /* that one SM can copy while the card is busy */
	MOST_ENGINES = 4,
};

/* Copies take the engines in turn. */
struct engine {
	CUstream stream;
	struct engine_queue *queue;
	uint64_t posted;
};

struct gpu {
	void *driver, *staging;
	CUcontext context;
	CUstream stream;
	CUuuid uuid;
	CUmemAccessDesc access;
	const struct standin_plan *plan;
	CUmodule module;
	CUfunction kernel;
	struct engine engine[MOST_ENGINES];
	uint32_t engines;
	uint64_t posted;
	uint32_t mappings;
	struct {
		CUdeviceptr at;
		size_t bytes;
	} mapping[MAX_PEERS];
};

static void succeeded(CUresult result, const char *call)
{
	RULE(!result, "%s failed with CUDA error %d", call, result);
}

static void leave(struct gpu *g)
{
	CUcontext ours;

	MUST(cuCtxPopCurrent, &ours);
}

/* Loading the kernel at its first launch would wait for the kernels that wait for it. */
static void engine_open(struct gpu *g)
{
	int least, most;

	MUST(cuCtxGetStreamPriorityRange, &least, &most);
	MUST(cuCtxGetDevice, &g->access.location.id);
	MUST(cuDeviceGetUuid, &g->uuid, g->access.location.id);
	g->access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
	g->access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	MUST(cuModuleLoadData, &g->module, engine_image);
	MUST(cuModuleGetFunction, &g->kernel, g->module, "standin_engine");
	g->engines = MIN(DIV_UP(g->plan->mb_per_s, ENGINE_MB_PER_S), MOST_ENGINES);
	for (struct engine *e = g->engine; e < g->engine + g->engines; e++) {
		MUST(cuStreamCreateWithPriority, &e->stream, CU_STREAM_NON_BLOCKING, most);
		MUST(cuMemHostAlloc, (void **)&e->queue, sizeof(*e->queue),
		     CU_MEMHOSTALLOC_DEVICEMAP);
		memset(e->queue, 0, sizeof(*e->queue));
		e->queue->state = 1;
	}
}

/* The kernel leaves by itself. */
static void engine_close(struct gpu *g)
{
	for (struct engine *e = g->engine; e < g->engine + g->engines; e++) {
		MUST(cuStreamSynchronize, e->stream);
		MUST(cuStreamDestroy, e->stream);
		MUST(cuMemFreeHost, e->queue);
	}
	for (uint32_t i = 0; i < g->mappings; i++) {
		MUST(cuMemUnmap, g->mapping[i].at, g->mapping[i].bytes);
		MUST(cuMemAddressFree, g->mapping[i].at, g->mapping[i].bytes);
	}
	MUST(cuModuleUnload, g->module);
}

struct gpu *gpu_open(const void *at, const struct standin_plan *plan)
{
	struct gpu *g = zeroed(sizeof(*g));
	unsigned type = 0;

	g->driver = dlopen("libcuda.so.1", RTLD_NOW);
	RULE(g->driver && !DRIVER(cuCtxGetCurrent, &g->context) && g->context,
	     "GPU memory was registered with no current context");
	DRIVER(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)at);
	RULE(type == CU_MEMORYTYPE_DEVICE, "host memory was registered as a GPU's");
	MUST(cuStreamCreate, &g->stream, CU_STREAM_NON_BLOCKING);
	MUST(cuMemHostAlloc, &g->staging, sizeof(uint32_t), 0);
	g->plan = plan;
	engine_open(g);
	return g;
}

void gpu_close(struct gpu *g)
{
	if (!g)
		return;
	MUST(cuCtxPushCurrent, g->context);
	engine_close(g);
	MUST(cuStreamDestroy, g->stream);
	MUST(cuMemFreeHost, g->staging);
	leave(g);
	free(g);
}

void gpu_read_word(struct gpu *g, void *to, const void *from)
{
	MUST(cuCtxPushCurrent, g->context);
	MUST(cuMemcpyDtoHAsync, g->staging, (CUdeviceptr)from, sizeof(uint32_t), g->stream);
	MUST(cuStreamSynchronize, g->stream);
	memcpy(to, g->staging, sizeof(uint32_t));
	leave(g);
}

int gpu_export(struct gpu *g, void *at, struct allocation *a)
{
	CUmemGenericAllocationHandle memory;
	CUdeviceptr base;
	int fd;

	MUST(cuCtxPushCurrent, g->context);
	MUST(cuMemRetainAllocationHandle, &memory, at);
	MUST(cuMemExportToShareableHandle, &fd, memory, HANDLE_TYPE, 0);
	MUST(cuMemRelease, memory);
	MUST(cuMemGetAddressRange, &base, &a->bytes, (CUdeviceptr)at);
	leave(g);
	a->offset = (CUdeviceptr)at - base;
	memcpy(a->uuid, &g->uuid, sizeof(a->uuid));
	return fd;
}

uint64_t gpu_import(struct gpu *g, int fd, const struct allocation *a)
{
	void *file = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
	CUmemGenericAllocationHandle memory;
	CUdeviceptr at;

	RULE(!memcmp(a->uuid, &g->uuid, sizeof(a->uuid)), "paced ranks must share one GPU");
	MUST(cuCtxPushCurrent, g->context);
	MUST(cuMemImportFromShareableHandle, &memory, file, HANDLE_TYPE);
	MUST(cuMemAddressReserve, &at, a->bytes, 0, 0, 0);
	MUST(cuMemMap, at, a->bytes, 0, memory, 0);
	MUST(cuMemRelease, memory);
	MUST(cuMemSetAccess, at, a->bytes, &g->access, 1);
	leave(g);
	g->mapping[g->mappings].at = at;
	g->mapping[g->mappings++].bytes = a->bytes;
	return at + a->offset;
}

uint64_t gpu_post(struct gpu *g, uint64_t to, const void *from, uint64_t bytes)
{
	const uint64_t words[COPY_WORDS] = {
		[COPY_TO] = to, [COPY_FROM] = (uintptr_t)from, [COPY_BYTES] = bytes};
	struct engine *e = &g->engine[g->posted % g->engines];

	/* Relaxed: each word vouches for itself, and the source never left the GPU. */
	for (int i = 0; i < COPY_WORDS; i++)
		__atomic_store_n(&e->queue->copies[e->posted % ENGINE_COPIES][i],
				 words[i] | lap_of(e->posted), __ATOMIC_RELAXED);
	e->posted++;
	return ++g->posted;
}

/* A copy that was posted as the kernel left is not lost: the next one starts with it. */
static uint64_t engine_done(struct gpu *g, struct engine *e, uint64_t *launches)
{
	/* Pairs with the fence in copies_report(). */
	uint64_t state = __atomic_load_n(&e->queue->state, __ATOMIC_ACQUIRE), done = state / 2;
	uint64_t idle_ns;

	if (state % 2 && done != e->posted) {
		idle_ns = g->plan->idle_us * UINT64_C(1000);
		__atomic_store_n(&e->queue->state, 2 * done, __ATOMIC_SEQ_CST);
		MUST(cuCtxPushCurrent, g->context);
		MUST(cuLaunchKernel, g->kernel, 1, 1, 1, 32, ENGINE_LANES / 32, 1, 0, e->stream,
		     ((void *[]){&e->queue, &done, &idle_ns}), NULL);
		leave(g);
		++*launches;
	}
	return done;
}

uint64_t gpu_done(struct gpu *g, uint64_t *launches)
{
	uint64_t done = UINT64_MAX;

	for (uint32_t i = 0; i < g->engines; i++) {
		const uint64_t first_left =
			engine_done(g, &g->engine[i], launches) * g->engines + i;

		done = MIN(done, first_left);
	}
	return done;
}
#else
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define ABSENT(function)                                                                           \
	function                                                                                   \
	{                                                                                          \
		breach("GPU memory in a build without CUDA");                                      \
	}

void gpu_close(struct gpu *g)
{
}

ABSENT(struct gpu *gpu_open(const void *at, const struct standin_plan *plan))
ABSENT(void gpu_read_word(struct gpu *g, void *to, const void *from))
ABSENT(int gpu_export(struct gpu *g, void *at, struct allocation *a))
ABSENT(uint64_t gpu_import(struct gpu *g, int fd, const struct allocation *a))
ABSENT(uint64_t gpu_post(struct gpu *g, uint64_t to, const void *from, uint64_t bytes))
ABSENT(uint64_t gpu_done(struct gpu *g, uint64_t *launches))
#endif
