/* SPDX-License-Identifier: MIT */
/* The FERRY_ variables, and the log. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(settings, .timeout = 120, .init = settings_clear);

Test(settings, a_bad_value_is_an_error_that_says_what_is_expected)
{
	static const char *const cases[][3] = {
		{"FERRY_SIGNAL", "smoke", "auto, immediate or message"},
		{"FERRY_GDR", "2", "auto, on or off"},
		{"FERRY_GDR_FLUSH", "o n", "auto, on or off"},
		{"FERRY_P2P_DISABLE", "auto", "on or off"},
		{"FERRY_CHECK_POINTERS", "on,off", "on or off"},
		{"FERRY_WINDOW_BYTES", "1 2M", "K, M or G"},
		{"FERRY_WINDOW_BYTES", "2048G", "up to 1024G"},
		{"FERRY_WINDOW_BYTES", "64Mx", "K, M or G"},
		{"FERRY_NIC", "^", "names parted by commas"},
		{"FERRY_NIC", "=^cxi0", "names parted by commas"},
		{"FERRY_SOCKET_IFNAME", "eth0 eth1", "names parted by commas"},
		{"FERRY_PROXY_CPUS", "3-1", "as in 0-3,8"},
		{"FERRY_PROXY_CPUS", "0,", "as in 0-3,8"},
		{"FERRY_PROXY_CPUS", "5,3-1", "as in 0-3,8"},
		{"FERRY_PROXY_CPUS", "010", "as in 0-3,8"},
		{"FERRY_PROXY_CPUS", "3-", "as in 0-3,8"},
		{"FERRY_PROXY_CPUS", "0-4000000000", "as in 0-3,8"},
		{"FERRY_DEBUG", "loud", "warn, info or trace"},
		{"FERRY_DEBUG_SUBSYS", "init,nett", "net, topo or call"},
		{"FERRY_DEBUG_FILE", "log.%n", "h, p, r or %"},
		{"FERRY_DEBUG_FILE", "log.%", "h, p, r or %"},
		{"FERRY_DEBUG_FILE", "/nonesuch/log", "No such file"},
		{"FERRY_TOPO_FILE", "/dev/null", "lstopo"},
	};

	for (size_t i = 0; i < LENGTH(cases); i++) {
		setenv(cases[i][0], cases[i][1], 1);
		team_refused((struct team){0}, EINVAL, cases[i][0]);
		team_refused((struct team){0}, EINVAL, cases[i][2]);
		unsetenv(cases[i][0]);
	}
}

static void each_rank_is_a_node(struct rank *r)
{
	struct ferry_stats stats = rank_stats(r);

	CHECK(r, stats.nodes == 4 && stats.window_bytes <= 32 << 20, "nodes and window");
	CHECK(r, !strcmp(stats.signal, "message") && !strcmp(stats.nics, "lo"), stats.nics);
	round_trip_default(r);
}

Test(settings, values_ignore_case_and_stray_spaces)
{
	setenv("FERRY_P2P_DISABLE", " TRUE\r\n", 1);
	setenv("FERRY_WINDOW_BYTES", "\t32 MiB ", 1);
	setenv("FERRY_SIGNAL", "Message ", 1);
	setenv("FERRY_SOCKET_IFNAME", " = LO , nonesuch", 1);
	setenv("FERRY_GDR", "  ", 1);
	team_run((struct team){.provider = " Tcp", .per_node = 4}, each_rank_is_a_node);
}

Test(settings, a_misspelt_name_gets_one_warning_and_a_guess)
{
	setenv("FERRY_WINDOWS_BYTE", "1", 1);
	setenv("ferry_debug", "info", 1);
	setenv("FERRY_SOMETHING_ELSE_ENTIRELY", "1", 1);
	log_capture();
	team_run((struct team){.per_node = 4}, round_trip_default);
	cr_assert_eq(log_count("WARN FERRY_WINDOWS_BYTE is no setting"), 1);
	cr_assert_eq(log_count("did you mean FERRY_WINDOW_BYTES?"), 1);
	cr_assert_eq(log_count("did you mean FERRY_DEBUG?"), 1);
	cr_assert_eq(log_count("ENTIRELY is no setting, and is ignored: ferry_info --env"), 1);
	cr_assert_eq(log_count("INFO"), 0);
}

static void one_rank_differs(struct rank *r)
{
	const char *const *setting = r->team->arg;
	struct ferry_opts opts = rank_opts(r);

	/* Another spelling of the default is no difference. */
	if (r->id)
		setenv(setting[0], r->id == 2 ? setting[1] : setting[2], 1);
	REFUSED(r, ferry_group_create(&opts, &r->group), EINVAL, setting[3]);
}

Test(settings, ranks_that_differ_fail_create_and_name_the_setting)
{
	static const char *const cases[][4] = {
		{"FERRY_SIGNAL", "message", "AUTO",
		 "FERRY_SIGNAL is message on rank 2, but auto on"},
		{"FERRY_GDR", "0", "", "FERRY_GDR is off on rank 2, but auto on rank 0"},
		{"FERRY_P2P_DISABLE", "1", "no", "FERRY_P2P_DISABLE is on on rank 2, but off"},
		{"FERRY_WINDOW_BYTES", "1048576k", "", "is 1073741824 on rank 2, but unset on"},
		{"FERRY_DEBUG", "loud", "none", "rank 2: FERRY_DEBUG=loud"},
	};

	unsetenv("TEST_DEVICE"); /* twenty processes would each start CUDA, for nothing */
	for (size_t i = 0; i < LENGTH(cases); i++)
		team_run((struct team){.processes = true, .no_group = true, .arg = cases[i]},
			 one_rank_differs);
}

/* Every release starts its first gather with its version. */
static int gather_as_another_release(const void *mine, void *all, size_t bytes, void *r)
{
	rank_gather(r, mine, all, bytes);
	snprintf((char *)all + 3 * bytes, 16, "99.0.0");
	return 0;
}

static void versions_differ(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.allgather = gather_as_another_release;
	REFUSED(r, ferry_group_create(&opts, &r->group), EINVAL, "rank 3 runs ferry 99.0.0, but");
}

Test(settings, ranks_of_different_releases_fail_create)
{
	team_run((struct team){.no_group = true}, versions_differ);
}

Test(settings, the_log_has_levels_and_subjects)
{
	log_capture();
	setenv("FERRY_GDR", "off", 1);
	team_run((struct team){0}, round_trip_default);
	cr_assert_eq(log_count("FERRY"), 0);
	setenv("FERRY_DEBUG", "version", 1);
	team_run((struct team){0}, round_trip_default);
	cr_assert(log_count("FERRY") == 1 && log_count(ferry_version()) == 1);
	setenv("FERRY_DEBUG", "INFO", 1);
	setenv("FERRY_DEBUG_SUBSYS", "NET, env", 1);
	team_run((struct team){0}, round_trip_default);
	cr_assert(log_count("INFO provider tcp, signals by") == 4 &&
		  log_count("FERRY_GDR is off") == 4);
	cr_assert(!log_count("rail 0") && !log_count("TRACE"));
	setenv("FERRY_DEBUG", "trace", 1);
	setenv("FERRY_DEBUG_SUBSYS", "^net", 1);
	team_run((struct team){0}, round_trip_default);
	cr_assert(log_count("INFO provider") == 4 && log_count("rail 0 is lo") == 4);
	cr_assert_eq(log_count("[3] FERRY TRACE a combine: 8 tokens, hidden 256"), 2);
}

Test(settings, a_log_file_is_named_for_its_host_process_and_rank)
{
	char folder[] = "/tmp/ferry-XXXXXX", path[256], host[65] = "";

	cr_assert(mkdtemp(folder) && !gethostname(host, sizeof(host) - 1));
	snprintf(path, sizeof(path), "%s/My %%h.%%p.%%r.100%%%%", folder);
	setenv("FERRY_DEBUG_FILE", path, 1);
	team_run((struct team){.per_node = 4}, round_trip_default);
	for (int rank = 0; rank < 4; rank++) {
		snprintf(path, sizeof(path), "%s/My %s.%d.%d.100%%", folder, host, getpid(), rank);
		cr_expect(!unlink(path), "%s is missing", path);
	}
	cr_assert(!rmdir(folder));
}

static void pointers_are_checked(struct rank *r)
{
	/* A GPU cannot reach plain host memory, and no CPU can reach a page without access. */
	void *wild = mmap(NULL, 1 << 16, r->stream ? PROT_READ : PROT_NONE,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ferry_dispatch args;
	struct ferry_route route;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	args = t.x.dispatch, route = t.x.route;
	args.out = wild;
	REFUSED(r, ferry_dispatch(r->group, &route, &args, r->stream, NULL), EINVAL, "out is 0x");
	route.send_part = wild;
	REFUSED(r, ferry_combine(r->group, &route, &t.x.combine, r->stream, NULL), EINVAL,
		"send_part is 0x");
	round_trip_run(r, &t);
	round_trip_close(r, &t);
	munmap(wild, 1 << 16);
}

Test(settings, pointers_can_be_checked)
{
	setenv("FERRY_CHECK_POINTERS", "1", 1);
	team_run((struct team){0}, pointers_are_checked);
}

static void local_rank_is_ignored(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.device = r->stream ? FERRY_DEVICE_AUTO : opts.device;
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
}

Test(settings, a_launchers_local_rank_does_not_matter)
{
	const struct team team = {.processes = true, .no_group = true};

	unsetenv("LOCAL_RANK");
	team_run(team, local_rank_is_ignored);
	setenv("LOCAL_RANK", "0", 1);
	setenv("CUDA_VISIBLE_DEVICES", "0", 0);
	team_run(team, local_rank_is_ignored);
}

static void sms_check(struct rank *r)
{
	CHECK(r, rank_stats(r).sms == *(const uint32_t *)r->team->arg, "the SMs");
	round_trip_default(r);
}

Test(settings, a_variable_limits_the_sms_unless_the_option_does)
{
	setenv("FERRY_SMS", "3", 1);
	team_run((struct team){.arg = &(uint32_t){3}}, sms_check);
	team_run((struct team){.sms = 2, .arg = &(uint32_t){2}}, sms_check);
}
