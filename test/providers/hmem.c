/* SPDX-License-Identifier: MIT */
/*
 * CPU ranks whose windows and arrays pass for a GPU's, on a real provider with FI_HMEM. A CUDA call
 * on a proxy could wait for a kernel that waits for that proxy. hmem.sh runs these.
 */
#include "fabric/endpoint.h"
#include "test/fake/cuda.h"
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(hmem, .timeout = 120);

/* The linker sends create's calls to the second of each pair. */
__typeof__(provider_choose) real_choose __asm__("__real_provider_choose");
__typeof__(provider_choose) gpu_choose __asm__("__wrap_provider_choose");
__typeof__(endpoint_open) real_open __asm__("__real_endpoint_open");
__typeof__(endpoint_open) gpu_endpoint_open __asm__("__wrap_endpoint_open");
__typeof__(endpoint_expose) real_expose __asm__("__real_endpoint_expose");
__typeof__(endpoint_expose) gpu_expose __asm__("__wrap_endpoint_expose");

int gpu_choose(struct provider *p, const struct settings *s, bool loopback)
{
	int err = real_choose(p, s, loopback);

	return err ? err : provider_reach_gpu(p, s);
}

int gpu_endpoint_open(const struct endpoint_opts *opts, struct endpoint_address *address,
		      struct endpoint **out)
{
	struct endpoint_opts on_gpu = *opts;
	int err;

	fake_cuda_pretend(opts->region, opts->bytes);
	on_gpu.gpu = 0;
	on_gpu.dmabuf = memfd_create("dmabuf", MFD_CLOEXEC);
	err = real_open(&on_gpu, address, out);
	close(on_gpu.dmabuf);
	return err;
}

int gpu_expose(struct endpoint *ep, struct exposure what, struct exposed **out,
	       struct remote_place *start)
{
	int err;

	if (!what.is_target)
		return real_expose(ep, what, out, start);
	fake_cuda_pretend(what.at, what.bytes);
	what.gpu = 0;
	what.dmabuf = memfd_create("dmabuf", MFD_CLOEXEC);
	err = real_expose(ep, what, out, start);
	close(what.dmabuf);
	return err;
}

/* Providers copy the smallest writes through the CPU. */
static void puts_cross(struct rank *r)
{
	enum {
		HALF = 1 << 17
	};
	static const uint32_t sizes[] = {0, 1, 8, 190, 255, 256, 257, 5000, HALF - 1};
	char *array, *want = host_alloc(HALF);

	OK(r, ferry_array_alloc(r->group, 2 * (size_t)HALF, (void **)&array));
	for (size_t i = 0; i < LENGTH(sizes); i++) {
		random_fill(array, HALF, i * r->ranks + r->id);
		OK(r, ferry_put(r->group, r->id ^ 3, array, HALF, array, 1, sizes[i], 0, NULL));
		OK(r, ferry_wait(r->group, r->id ^ 3, 0, 1, NULL));
		random_fill(want, HALF, i * r->ranks + (r->id ^ 3));
		CHECK(r, !memcmp(array + HALF, want + 1, sizes[i]), "wrong bytes");
		rank_meet(r);
	}
	OK(r, ferry_array_free(r->group, array));
	free(want);
}

static void rows_and_puts_cross(struct rank *r)
{
	const char *allowed = getenv("FI_HMEM_CUDA_USE_DMABUF");
	const bool by_dmabuf = !fakes_are("cxi") && (!allowed || *allowed == '1');

	/* efa tries a small one of its own as it starts. */
	CHECK(r, (fakes_plan()->dmabuf_bytes > 1 << 20) == by_dmabuf,
	      "the bytes that came by dmabuf");
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode,
				(struct shape){.tokens = mode ? 1024 : 16, .hidden = 2048});
		round_trip_open(r, &t);
		for (int step = 0; step < (mode ? 2 : 200); step++)
			round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
	puts_cross(r);
}

static const char *proxy_call(void)
{
	setenv("FERRY_GDR", "on", 1);
	fakes_start(NULL, "nics=8");
	team_run((struct team){.window_bytes = 12 << 20, .signals = 1}, rows_and_puts_cross);
	return fake_cuda_proxy_call();
}

static void expect_no_call(void)
{
	const char *call = proxy_call();

	cr_assert_null(call, "a proxy called %s", call);
}

Test(hmem, no_proxy_calls_cuda)
{
	expect_no_call();
}

Test(hmem, nor_with_messages_and_a_flush)
{
	setenv("FERRY_SIGNAL", "message", 1);
	setenv("FERRY_GDR_FLUSH", "on", 1);
	expect_no_call();
}

Test(hmem, nor_without_dmabuf)
{
	setenv("FI_HMEM_CUDA_USE_DMABUF", "0", 1);
	expect_no_call();
}

Test(hmem, cxis_fork_variable_would_make_them)
{
	if (!fakes_are("cxi"))
		cr_skip_test("it is cxi's");
	setenv("CXI_FORK_SAFE", "1", 1);
	cr_assert_not_null(proxy_call());
}
