/* SPDX-License-Identifier: MIT */
/*
 * Takes the place of CUDA's driver, with as much as create and arrays need. Its GPUs are host
 * memory, and it runs no kernel but the echo. Ranks are threads, and each can see other GPUs and
 * have its own host.
 */
#ifndef FERRY_TEST_DRIVER_FAKE_H
#define FERRY_TEST_DRIVER_FAKE_H

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

enum {
	FAKE_GPUS = 4
};

/* Zero gives GPUs that all reach each other, and a driver as new as the toolkit. */
struct fake_machine {
	/* A letter for each GPU: only those with the same have peer access, or pass words. */
	const char *access, *bus;
	bool hidden_maps; /* the memory of a GPU that a rank cannot see can be imported */
	CUresult import_result, load_result;
	int version;
	int numa_node;
	bool numa_unknown, coherent, refuses_pcie;
	void (*on_pin)(char *host, size_t bytes);
};

extern struct fake_machine fake_machine;

/* The calling thread's. */
struct fake_process {
	int first_gpu, gpus;		 /* those that it sees */
	const char *host;		 /* NULL for the real name */
	unsigned long long dmabuf_flags; /* of the last that was exported */
	int reservations, mappings;	 /* that it has */
	int failing_call; /* n: the n-th call from now that gets memory or addresses finds none */
	bool captures;	  /* a stream, which only the relaxed mode lets those calls ignore */
	CUstreamCaptureMode capture_mode;
};

extern _Thread_local struct fake_process fake_process;

#endif
