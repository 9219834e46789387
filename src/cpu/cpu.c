/* SPDX-License-Identifier: MIT */
/* A CPU rank: the kernels, compiled for threads. The caller is one coop, and helpers are the rest.
 */
#include "kernel/arch/cpu_rows.h"

#include "kernel/combine/combine.h"
#include "kernel/dispatch/dispatch.h"
#include "kernel/dispatch/tally.h"
#include "proto/device.h"
#include "util/error.h"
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
	char *near;
	uint64_t window_bytes;
	uint32_t locals, helpers;
	const struct kernel_args *call;	 /* NULL tells the helpers to leave */
	struct counters *counter_copies; /* its own, and the copy */
	sem_t begin, end;
	pthread_t threads[MAX_THREADS];
};

static void coop_run(const struct kernel_args *call)
{
	struct shmem shmem;

	if (call->halves & HALF_SPOIL)
		failure_deliver(call);
	else if (call->shape[SHAPE_KIND] > CALL_TALLY)
		masks_run(call);
	else if (call->shape[SHAPE_KIND] == CALL_TALLY)
		tally_run(call, &shmem, 0);
	else if (call->shape[SHAPE_KIND] == CALL_COMBINE)
		combine_run(call, &shmem);
	else
		dispatch_run(call, &shmem);
}

static void *helper_run(void *arg)
{
	struct cpu *c = arg;

	while (!TEMP_FAILURE_RETRY(sem_wait(&c->begin)) && c->call) {
		coop_run(c->call);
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

static int cpu_launch(struct device *d, const struct kernel_args *call, void *stream)
{
	struct cpu *c = (struct cpu *)d;

	(void)stream;
	if (call->shape[SHAPE_KIND] == CALL_TALLY)
		memset(call->tallies, 0, sizeof(*call->tallies) * tally_bins(call));
	if (call->halves & HALF_BOTH) {
		counters_begin(call);
		host_heed(call);
	}
	if (call->coops > 1)
		c->call = call;
	for (uint32_t i = 1; i < call->coops; i++)
		sem_post(&c->begin);
	coop_run(call);
	for (uint32_t i = 1; i < call->coops; i++)
		helper_await(c);
	return 0;
}

static int cpu_create(struct device *d, uint64_t bytes, uint32_t locals, char **base, int *fd)
{
	struct cpu *c = (struct cpu *)d;
	int err = share_create(bytes, locals, &c->near, fd);

	c->window_bytes = bytes;
	c->locals = locals;
	*base = c->near;
	return err;
}

static int cpu_attach(struct device *d, char *at, int fd)
{
	return share_attach(at, ((struct cpu *)d)->window_bytes, fd);
}

static int cpu_pin(struct device *d, char *host, uint64_t bytes, char **seen)
{
	(void)d, (void)bytes;
	*seen = host;
	return 0;
}

static int cpu_upload(struct device *d, void *to, const void *from, size_t bytes)
{
	(void)d;
	memcpy(to, from, bytes);
	return 0;
}

/* A launch returns when its work is done, so there is never anything to wait for. */
static int cpu_wait(struct device *d, void *stream, const uint64_t *flag)
{
	(void)d, (void)stream, (void)flag;
	return 0;
}

static int cpu_counters(struct device *d, struct counters **own, struct counters **copy)
{
	struct cpu *c = (struct cpu *)d;

	*own = c->counter_copies = aligned_alloc(LINE_BYTES, 2 * sizeof(**own));
	if (!*own)
		return error_memory();
	*copy = (struct counters *)memset(*own, 0, 2 * sizeof(**own)) + 1;
	return 0;
}

static int cpu_fetch(struct device *d)
{
	uint64_t *words = (uint64_t *)((struct cpu *)d)->counter_copies;
	const size_t n = sizeof(struct counters) / sizeof(*words);

	for (size_t i = 0; i < n; i++)
		words[n + i] = load_relaxed_gpu(&words[i]);
	return 0;
}

static void cpu_nothing(struct device *d)
{
	(void)d;
}

static int cpu_lend(struct device *d, char *at, uint64_t bytes)
{
	(void)d, (void)at, (void)bytes;
	return -1;
}

/* The kernel reads the byte for us, and fails where we would fault: on a GPU's memory too. */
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

	c->call = NULL;
	for (uint32_t i = 0; i < c->helpers; i++)
		sem_post(&c->begin);
	for (uint32_t i = 0; i < c->helpers; i++)
		pthread_join(c->threads[i], NULL);
	sem_destroy(&c->begin);
	sem_destroy(&c->end);
	if (c->near)
		munmap(c->near, c->window_bytes * c->locals);
	free(c->counter_copies);
	free(c);
}

int cpu_open(uint32_t threads, struct device **out)
{
	static const struct device_ops ops = {
		cpu_create,  cpu_attach,  cpu_pin,    cpu_upload, cpu_lend,
		cpu_nothing, cpu_reaches, cpu_launch, cpu_wait,	  cpu_counters,
		cpu_fetch,   cpu_nothing, cpu_close,
	};
	struct cpu *c = calloc(1, sizeof(*c));

	if (!c)
		return error_memory();
	c->device = (struct device){.ops = &ops, .id = FERRY_DEVICE_CPU, .coops_per_sm = 1};
	c->device.cache_bytes = CACHE_BYTES;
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
