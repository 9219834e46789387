/* SPDX-License-Identifier: MIT */
/*
 * CPU ranks whose windows pass for a GPU's, on a real provider with FI_HMEM. A CUDA call on a proxy
 * could wait for a kernel that waits for that proxy. hmem.sh runs these.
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

static void rows_cross(struct rank *r)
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
}

static const char *proxy_call(void)
{
	setenv("FERRY_GDR", "on", 1);
	fakes_start(NULL, "nics=8");
	team_run((struct team){.window_bytes = 12 << 20}, rows_cross);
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
