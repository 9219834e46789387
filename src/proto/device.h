/* SPDX-License-Identifier: MIT */
/* What runs a rank's kernels and holds its device window: a GPU, or threads on host memory. */
#ifndef FERRY_PROTO_DEVICE_H
#define FERRY_PROTO_DEVICE_H

#include "proto/kernel_args.h"
#include "proto/puts.h"

/* Whose running kernels are sure to see a NIC's writes to a device in order. */
enum write_order {
	ORDER_FOR_ALL,
	ORDER_FOR_OWNER,
	ORDER_FOR_NONE,
};

/* What a device's driver says about the memory of another. */
enum peer_access {
	PEER_ALLOWED,
	PEER_DENIED,
	PEER_HIDDEN, /* this process does not see that device, though it may still map its memory */
};

struct device {
	const struct device_ops *ops;
	int32_t id; /* FERRY_DEVICE_CPU or FERRY_DEVICE_GPU(n) */
	uint32_t sms, coops_per_sm, cache_bytes;
	struct in_place_bytes in_place;
	uint64_t granule_bytes; /* a device window is a multiple of this */
	char uuid[16];
	char bus_id[16]; /* as in 0000:c1:00.0; empty for CPUs */
	enum write_order order;
	bool coherent;	     /* it reaches the CPU by another link than PCIe */
	bool nics_on_switch; /* it shares a PCIe switch with its NICs, once create has chosen them
			      */
	uint32_t kin;	     /* the GPUs that this process sees; 0 for CPUs */
	int32_t numa_node;   /* the host's that is nearest to a GPU, or -1 */
};

/*
 * The memory of registered arrays. A call that fails leaves nothing behind. Making an array also
 * maps it, and the caller owns the files.
 */
struct array_ops {
	int (*reserve)(struct device *d, uint64_t bytes, char **base);
	void (*unreserve)(struct device *d, char *base, uint64_t bytes);
	int (*make)(struct device *d, char *at, uint64_t bytes, int *fd);
	int (*map)(struct device *d, char *at, uint64_t bytes, int fd);
	void (*unmap)(struct device *d, char *at, uint64_t bytes);
};

struct device_ops {
	/* Reserves addresses for `count` device windows, and makes this rank's as a file. */
	int (*create)(struct device *d, uint64_t bytes, uint32_t count, char **base, int *fd);
	enum peer_access (*peer_access)(struct device *d, const char uuid[16]);
	/* Maps a rank's device window into its place. The caller still owns the file. */
	int (*attach)(struct device *d, char *at, int fd);
	/* No kernel may touch that place until another is mapped there. */
	void (*detach)(struct device *d, char *at);
	/* Makes host memory reachable by the kernels, at the same address. */
	int (*pin)(struct device *d, char *at, uint64_t bytes);
	void (*unpin)(struct device *d, char *at);
	int (*upload)(struct device *d, void *to, const void *from, size_t bytes);
	int (*download)(struct device *d, void *to, const void *from, size_t bytes);
	/* Runs kernel/echo.h on so many device windows, of which one is `own`, and waits. */
	int (*echo)(struct device *d, uint32_t count, uint32_t own);
	/* libfabric calls CUDA to register memory. Between these two the context is current. */
	void (*enter)(struct device *d);
	void (*leave)(struct device *d);
	/* Returns part of the device window as a file for the caller to close, or -1. */
	int (*dmabuf)(struct device *d, char *at, uint64_t bytes);
	/* Whether the kernels can use this address. */
	bool (*reaches)(struct device *d, const void *at);
	int (*launch)(struct device *d, const struct kernel_args *args, void *stream);
	/* Runs kernel/puts.h on so many blocks. */
	int (*put)(struct device *d, const struct put_args *args, uint32_t blocks, void *stream);
	/* Fails if the host may not wait for a stream, as in a capture. */
	int (*may_wait)(struct device *d, void *stream);
	/* Waits until a stream sets a word in the host window, or ends. */
	int (*wait)(struct device *d, void *stream, const uint64_t *word);
	/* Makes the profile's zeroed counters, and the host's copy. Closing frees both. */
	int (*counters_create)(struct device *d, struct counters **own, struct counters **copy);
	/* Brings that copy up to date, beside whatever is running. One thread at a time. */
	int (*counters_fetch)(struct device *d);
	const struct array_ops *arrays; /* of its own memory, or NULL on CPUs */
	/* Waits for everything that was launched. */
	int (*drain)(struct device *d);
	void (*close)(struct device *d);
};

static inline bool device_is_gpu(const struct device *d)
{
	return d->id != FERRY_DEVICE_CPU;
}

/* ---- src/cpu and src/gpu each have one way in. ---- */

int cpu_open(uint32_t threads, struct device **out);

/*
 * `id` may be FERRY_DEVICE_AUTO, and `least` is the smallest build that suits the group. Returns
 * -ENODEV if there is no GPU at all.
 */
int gpu_open(int32_t id, enum build least, struct device **out);

#endif
