/* SPDX-License-Identifier: MIT */
/*
 * A CPU rank: the kernels, compiled for threads. The caller is one coop, and helpers are the rest.
 */
#include "kernel/echo.h"
#include "kernel/kernel.h"
#include "kernel/puts.h"
#include "proto/device.h"
#include "util/error.h"
#include "util/interrupt.h"
#include "util/share.h"
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
	MAX_THREADS = 256,
	CACHE_BYTES = 16 << 20, /* a guess, which only cuts the work */
};

struct cpu {
	struct device device;
	char *windows;
	uint64_t window_bytes;
	uint32_t window_count, helpers;
	uint32_t begun;			/* helpers, in this launch */
	const struct kernel_args *args; /* NULL tells the helpers to leave */
	struct counters *counters;	/* its own, and then the copy */
	sem_t begin, end;
	pthread_t threads[MAX_THREADS];
};

struct cpu_coop {
	const struct kernel_args *args;
	struct coop_place place;
	struct shmem shmem;
};

static void thread_run(void *arg)
{
	struct cpu_coop *coop = arg;
	const enum kernel kernel = kernel_of(coop->args);

	switch (kernel) {
	case KERNEL_DISPATCH:
	case KERNEL_STAMPED_DISPATCH:
		dispatch_run(coop->args, &coop->shmem, coop->place, kernel != KERNEL_DISPATCH);
		break;
	case KERNEL_COMBINE:
	case KERNEL_STAMPED_COMBINE:
		combine_run(coop->args, &coop->shmem, coop->place, kernel != KERNEL_COMBINE);
		break;
	case KERNEL_LONE_DISPATCH:
	case KERNEL_LONE_COMBINE:
		lone_run(coop->args, &coop->shmem, coop->place,
			 kind_of(coop->args) == CALL_COMBINE);
		break;
	default:
		local_run(coop->args, &coop->shmem, 0);
		break;
	}
}

/* The caller's coop comes last, and has the duties of the first too. */
static void coop_run(const struct kernel_args *args, uint32_t index)
{
	const bool is_caller = index == args->schedule.coops - 1;
	struct cpu_coop coop;

	coop.args = args;
	coop.place = (struct coop_place){index, is_caller, is_caller};
	coop_start(thread_run, &coop);
}

static void *helper_run(void *arg)
{
	struct cpu *c = arg;

	while (!TEMP_FAILURE_RETRY(sem_wait(&c->begin)) && c->args) {
		coop_run(c->args, __atomic_fetch_add(&c->begun, 1, __ATOMIC_RELAXED));
		sem_post(&c->end);
	}
	return NULL;
}

/* This needs no deadline of its own: each of a helper's waits has one. */
static void helper_await(struct cpu *c)
{
	for (;; interrupt_poll()) {
		struct timespec until = interrupt_due();

		if (!sem_timedwait(&c->end, &until))
			return;
	}
}

static int cpu_launch(struct device *d, const struct kernel_args *args, void *stream)
{
	struct cpu *c = (struct cpu *)d;
	const uint32_t helpers = args->schedule.coops - 1;

	(void)stream;
	if (kind_of(args) == CALL_TALLY)
		memset(args->tally.counts, 0, sizeof(*args->tally.counts) * tally_bins(args));
	/* A local call has none, and may run beside a collective one. */
	if (helpers) {
		c->args = args;
		c->begun = 0;
	}
	for (uint32_t i = 0; i < helpers; i++)
		sem_post(&c->begin);
	coop_run(args, helpers);
	for (uint32_t i = 0; i < helpers; i++)
		helper_await(c);
	return 0;
}

static int cpu_put(struct device *d, const struct put_args *args, uint32_t blocks, void *stream)
{
	(void)d, (void)stream;
	for (uint32_t block = 0; block < blocks; block++)
		put_run(args, block, blocks);
	return 0;
}

uint64_t ferry_cpu_clock_ns(void)
{
	return clock_ns();
}

void ferry_cpu_idle(uint32_t spins)
{
	interrupt_poll();
	clock_idle(spins);
}

static int cpu_create(struct device *d, uint64_t bytes, uint32_t count, char **base, int *fd)
{
	struct cpu *c = (struct cpu *)d;
	int err = share_create(bytes, count, &c->windows, fd);

	c->window_bytes = bytes;
	c->window_count = count;
	*base = c->windows;
	return err;
}

static enum peer_access cpu_peer_access(struct device *d, const char uuid[16])
{
	(void)d, (void)uuid;
	return PEER_ALLOWED;
}

static int cpu_attach(struct device *d, char *at, int fd)
{
	return share_attach(at, ((struct cpu *)d)->window_bytes, fd);
}

static int cpu_pin(struct device *d, char *at, uint64_t bytes)
{
	(void)d, (void)at, (void)bytes;
	return 0;
}

/* Another mapping takes its place in one step. */
static void cpu_let_be(struct device *d, char *at)
{
	(void)d, (void)at;
}

static int cpu_copy(struct device *d, void *to, const void *from, size_t bytes)
{
	(void)d;
	memcpy(to, from, bytes);
	return 0;
}

static int cpu_echo(struct device *d, uint32_t count, uint32_t own)
{
	struct cpu *c = (struct cpu *)d;

	echo_run(c->windows, c->window_bytes, count, own);
	return 0;
}

/* A launch returns when its work is done, so there is never anything to wait for. */
static int cpu_wait(struct device *d, void *stream, const uint64_t *word)
{
	(void)d, (void)stream, (void)word;
	return 0;
}

static int cpu_drain(struct device *d)
{
	(void)d;
	return 0;
}

static int cpu_may_wait(struct device *d, void *stream)
{
	(void)d, (void)stream;
	return 0;
}

static int cpu_counters_create(struct device *d, struct counters **own, struct counters **copy)
{
	struct cpu *c = (struct cpu *)d;

	*own = c->counters = aligned_alloc(LINE_BYTES, 2 * sizeof(**own));
	if (!*own)
		return error_memory();
	*copy = (struct counters *)memset(*own, 0, 2 * sizeof(**own)) + 1;
	return 0;
}

static int cpu_counters_fetch(struct device *d)
{
	uint64_t *words = (uint64_t *)((struct cpu *)d)->counters;
	const size_t n = sizeof(struct counters) / sizeof(*words);

	for (size_t i = 0; i < n; i++)
		words[n + i] = load_relaxed_gpu(&words[i]);
	return 0;
}

static void cpu_nothing(struct device *d)
{
	(void)d;
}

static int cpu_dmabuf(struct device *d, char *at, uint64_t bytes)
{
	(void)d, (void)at, (void)bytes;
	return -1;
}

/* Linux reads the byte for us, and fails where we would fault: on a GPU's memory too. */
static bool cpu_reaches(struct device *d, const void *at)
{
	char byte;
	const struct iovec to = {&byte, 1}, from = {(void *)at, 1};

	(void)d;
	return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

static void cpu_close(struct device *d)
{
	struct cpu *c = (struct cpu *)d;

	c->args = NULL;
	for (uint32_t i = 0; i < c->helpers; i++)
		sem_post(&c->begin);
	for (uint32_t i = 0; i < c->helpers; i++)
		pthread_join(c->threads[i], NULL);
	sem_destroy(&c->begin);
	sem_destroy(&c->end);
	if (c->windows)
		munmap(c->windows, c->window_bytes * c->window_count);
	free(c->counters);
	free(c);
}

int cpu_open(uint32_t threads, struct device **out)
{
	static const struct device_ops ops = {
		.create = cpu_create,
		.peer_access = cpu_peer_access,
		.attach = cpu_attach,
		.detach = cpu_let_be,
		.pin = cpu_pin,
		.unpin = cpu_let_be,
		.upload = cpu_copy,
		.download = cpu_copy,
		.echo = cpu_echo,
		.enter = cpu_nothing,
		.leave = cpu_nothing,
		.dmabuf = cpu_dmabuf,
		.reaches = cpu_reaches,
		.launch = cpu_launch,
		.put = cpu_put,
		.may_wait = cpu_may_wait,
		.wait = cpu_wait,
		.counters_create = cpu_counters_create,
		.counters_fetch = cpu_counters_fetch,
		.drain = cpu_drain,
		.close = cpu_close,
	};
	struct cpu *c = calloc(1, sizeof(*c));

	if (!c)
		return error_memory();
	c->device = (struct device){.ops = &ops, .id = FERRY_DEVICE_CPU, .coops_per_sm = 1};
	c->device.numa_node = -1;
	c->device.cache_bytes = CACHE_BYTES;
	c->device.in_place = (struct in_place_bytes){4 << 10, 4 << 10};
	c->device.sms = MIN(MAX(threads, 1), MAX_THREADS);
	sem_init(&c->begin, 0, 0);
	sem_init(&c->end, 0, 0);
	for (; c->helpers + 1 < c->device.sms; c->helpers++) {
		int err = pthread_create(&c->threads[c->helpers], NULL, helper_run, c);

		if (err) {
			cpu_close(&c->device);
			return error_set(err, "cannot start %u threads: %s", threads,
					 strerror(err));
		}
	}
	*out = &c->device;
	return 0;
}
