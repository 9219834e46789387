/* SPDX-License-Identifier: MIT */
/* What create makes of machines with several GPUs, and of their drivers. */
#include "proto/device.h"
#include "test/driver/fake.h"
#include "test/support/team.h"
#include <errno.h>
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static void prepare(void)
{
	settings_clear();
	unsetenv("TEST_DEVICE");
	setenv("FERRY_SOCKET_IFNAME", "=lo", 1);
	log_capture();
}

TestSuite(reach, .init = prepare, .timeout = 120);
TestSuite(host_window, .init = prepare, .timeout = 120);
TestSuite(driver, .init = prepare, .timeout = 120);

/* Each text has a digit or a letter for each rank. */
struct launch {
	const char *gpus;
	bool sees_one; /* GPU: its own */
	const char *hosts;
	uint32_t per_node;
	bool masks;
	const char *nodes; /* that should come of it */
	int error;	   /* or else this */
};

static void create(struct rank *r)
{
	const struct launch *l = r->team->arg;
	const int gpu = l->gpus[r->id] - '0';
	struct ferry_opts opts = rank_opts(r);
	char host[2] = "";

	opts.device = FERRY_DEVICE_GPU(gpu);
	opts.ranks_per_node = l->per_node;
	if (l->sees_one) {
		fake_process = (struct fake_process){.first_gpu = gpu, .gpus = 1};
		opts.device = FERRY_DEVICE_GPU(0);
	}
	if (l->hosts) {
		host[0] = l->hosts[r->id];
		fake_process.host = host;
	}
	if (l->error) {
		REFUSED(r, ferry_group_create(&opts, &r->group), l->error, "map a GPU window");
	} else {
		OK(r, ferry_group_create(&opts, &r->group));
		CHECK(r, rank_stats(r).node == (uint32_t)l->nodes[r->id] - '0', l->nodes);
	}
	fake_process.host = NULL;
}

static void launch_run(struct launch l)
{
	const struct team team = {.ranks = (uint32_t)strlen(l.gpus),
				  .window_bytes = 4 << 20,
				  .masks = l.masks,
				  .no_group = true,
				  .arg = &l};

	team_run(team, create);
}

static int splits(void)
{
	return log_count("share a machine but not a node");
}

static void warned_once(const char *cause, const char *cure)
{
	cr_assert_eq(splits(), 1);
	cr_assert(strstr(log_find(cause), cure), "%s", log_find("share a machine"));
}

Test(reach, gpus_that_reach_each_other_are_one_node)
{
	launch_run((struct launch){"0123", .nodes = "0000"});
	cr_assert_eq(splits(), 0);
}

Test(reach, ranks_on_one_gpu_are_one_node)
{
	fake_machine.access = "abcd";
	launch_run((struct launch){"1111", .nodes = "0000"});
	cr_assert_eq(splits(), 0);
}

Test(reach, hidden_gpus_that_can_be_mapped_are_one_node)
{
	fake_machine.hidden_maps = true;
	launch_run((struct launch){"0123", .sees_one = true, .nodes = "0000"});
	cr_assert_eq(splits(), 0);
}

Test(reach, hidden_gpus_that_cannot_be_mapped_are_parted_and_named)
{
	launch_run((struct launch){"0011", .sees_one = true, .nodes = "0011"});
	warned_once("GPU is hidden", "not --gpus-per-task");
}

Test(reach, nodes_follow_peer_access)
{
	fake_machine.access = "abab";
	launch_run((struct launch){"0123", .nodes = "0101"});
	warned_once("no peer access", "nvidia-smi topo");
}

Test(reach, nodes_follow_peer_access_with_masks_too)
{
	fake_machine.access = "aabb";
	launch_run((struct launch){"0123", .masks = true, .nodes = "0011"});
	warned_once("no peer access", "nvidia-smi topo");
}

Test(reach, gpus_that_lose_a_word_are_parted_and_named)
{
	fake_machine.bus = "aaab";
	launch_run((struct launch){"0123", .nodes = "0001"});
	warned_once("a word did not pass", "ACS");
}

Test(reach, each_cause_is_named)
{
	fake_machine.access = "aabb";
	fake_machine.bus = "aaab";
	launch_run((struct launch){"0123", .nodes = "0012"});
	cr_assert_eq(log_count("no peer access"), 1);
	cr_assert_eq(log_count("a word did not pass"), 1);
}

Test(reach, a_pod_for_each_gpu_is_named)
{
	launch_run((struct launch){"01", .sees_one = true, .hosts = "ab", .nodes = "01"});
	warned_once("different host names", "not a pod for each GPU");
}

Test(reach, nodes_that_were_asked_for_bring_no_warning)
{
	fake_machine.access = "aabb";
	launch_run((struct launch){"0123", .per_node = 2, .nodes = "0011"});
	launch_run((struct launch){"0123", .hosts = "aabb", .per_node = 2, .nodes = "0011"});
	setenv("FERRY_P2P_DISABLE", "1", 1);
	launch_run((struct launch){"01", .sees_one = true, .hosts = "ab", .nodes = "01"});
	cr_assert_eq(splits(), 0);
}

Test(reach, other_failures_to_map_fail_create)
{
	fake_machine.import_result = CUDA_ERROR_OUT_OF_MEMORY;
	launch_run((struct launch){"01", .sees_one = true, .error = ENOMEM});
	fake_machine.import_result = CUDA_ERROR_UNKNOWN;
	launch_run((struct launch){"01", .error = EIO});
	cr_assert_eq(splits(), 0);
}

/* Of the node's host windows, as each rank is about to pin them. */
static uint32_t pages, preferred_pages, resident_pages;

static void pages_count(char *host, size_t bytes)
{
	for (char *at = host; at < host + bytes; at += getpagesize()) {
		unsigned long nodes[16] = {0};
		unsigned char resident = 0;
		int policy = MPOL_DEFAULT;

		syscall(SYS_get_mempolicy, &policy, nodes, 8 * sizeof(nodes), at,
			(long)MPOL_F_ADDR);
		mincore(at, 1, &resident);
		__atomic_add_fetch(&pages, 1, __ATOMIC_RELAXED);
		if (policy == MPOL_PREFERRED && nodes[0] == 1)
			__atomic_add_fetch(&preferred_pages, 1, __ATOMIC_RELAXED);
		if (resident & 1)
			__atomic_add_fetch(&resident_pages, 1, __ATOMIC_RELAXED);
	}
}

static void windows_survey(void)
{
	pages = preferred_pages = resident_pages = 0;
	fake_machine.on_pin = pages_count;
	launch_run((struct launch){"01", .nodes = "00"});
	cr_assert_gt(pages, 0);
}

Test(host_window, prefers_its_gpus_numa_node_in_every_ranks_mapping)
{
	char *page = team_shared(1);

	if (syscall(SYS_mbind, page, 1L, (long)MPOL_PREFERRED, &(unsigned long){1}, 2L, 0L))
		cr_skip_test("this process may not prefer NUMA node 0");
	windows_survey();
	cr_assert_eq(preferred_pages, pages);
	cr_assert_eq(resident_pages, 0);
}

Test(host_window, is_touched_by_its_owner_if_the_node_is_unknown_or_refused)
{
	fake_machine.numa_unknown = true;
	windows_survey();
	cr_assert(resident_pages == pages && !preferred_pages);
	fake_machine = (struct fake_machine){.numa_node = 1000};
	windows_survey();
	cr_assert(resident_pages == pages && !preferred_pages);
}

Test(driver, an_old_one_is_told_from_a_missing_architecture)
{
	static const struct {
		int version;
		CUresult result;
		int error;
		const char *words, *not_words;
	} cases[] = {
		{10020, CUDA_ERROR_INVALID_IMAGE, ENOSYS, "too old: it is for CUDA 10.2",
		 "cuda-arch"},
		{10020, CUDA_ERROR_NO_BINARY_FOR_GPU, ENOSYS, "a CUDA 10 toolkit", "cuda-arch"},
		{0, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, ENOSYS, "--with-cuda-arch=121", "toolkit"},
		{0, CUDA_ERROR_NO_BINARY_FOR_GPU, EIO, "sm_121: configure's --with-cuda-arch",
		 "old"},
		{0, CUDA_ERROR_OUT_OF_MEMORY, ENOMEM, "load the kernels", "cuda-arch"},
	};

	for (size_t i = 0; i < LENGTH(cases); i++) {
		struct device *d;

		fake_machine.version = cases[i].version;
		fake_machine.load_result = cases[i].result;
		cr_assert_eq(gpu_open(FERRY_DEVICE_GPU(0), BUILD_PLAIN, &d), -cases[i].error,
			     "case %zu", i);
		cr_assert(strstr(ferry_last_error(), cases[i].words), "%s", ferry_last_error());
		cr_assert(!strstr(ferry_last_error(), cases[i].not_words), "%s",
			  ferry_last_error());
	}
}

Test(driver, a_dmabuf_is_mapped_by_pcie_only_for_nics_that_can_use_it)
{
	static const struct {
		bool coherent, nics_on_switch, refuses_pcie;
		uint8_t flags;
	} cases[] = {
		{true, true, false, 1},
		{true, true, true, 0},
		{true, false, false, 0},
		{false, true, false, 0},
	};

	for (size_t i = 0; i < LENGTH(cases); i++) {
		struct device *d;

		fake_machine.coherent = cases[i].coherent;
		fake_machine.refuses_pcie = cases[i].refuses_pcie;
		cr_assert_eq(gpu_open(FERRY_DEVICE_GPU(0), BUILD_PLAIN, &d), 0);
		d->nics_on_switch = cases[i].nics_on_switch;
		cr_assert_eq(close(d->ops->dmabuf(d, NULL, 0)), 0, "case %zu", i);
		cr_assert_eq(fake_process.dmabuf_flags, cases[i].flags, "case %zu", i);
		d->ops->close(d);
	}
}
