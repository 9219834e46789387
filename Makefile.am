ACLOCAL_AMFLAGS = -I m4

INCLUDE_FLAGS = -I$(srcdir)/include -I$(srcdir)/src
AM_CPPFLAGS = -D_GNU_SOURCE -include config.h $(INCLUDE_FLAGS) $(FABRIC_CFLAGS) $(HWLOC_CFLAGS) \
	$(JSON_CFLAGS) -I$(srcdir)/src/nccl_ep/include $(NCCL_CFLAGS) \
	$(CUDA_CFLAGS) $(MPI_CFLAGS) $(CRITERION_CFLAGS)
# No fused multiply-add: CPU ranks, GPU ranks and the reference must round alike.
# Only loops are vectorised: wide loads of fields just stored cost the proxy a tenth of its time.
AM_CFLAGS = -std=gnu11 -pthread -ffp-contract=off -ftree-vectorize -fno-tree-slp-vectorize \
	-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes
AM_NVCCFLAGS = $(NVCC_ARCH) --threads 2
if WERROR
AM_CFLAGS += -Werror
AM_NVCCFLAGS += -Werror all-warnings
endif

# ---- The library ----

include_HEADERS = include/ferry.h include/ferry_device.cuh include/ferry_mpi.h include/ferry_nccl.h
pkgconfig_DATA = ferry.pc
lib_LTLIBRARIES = libferry.la

# The layers, from the lowest. CONTRIBUTING.md says what each is for.
UTIL_FILES = src/util/arith.h src/util/clock.h src/util/cpus.c src/util/cpus.h \
	src/util/environment.c src/util/environment.h \
	src/util/error.c src/util/error.h src/util/exit.c src/util/exit.h src/util/hash.h \
	src/util/interrupt.c src/util/interrupt.h src/util/json.c src/util/json.h src/util/log.c \
	src/util/log.h src/util/names.c src/util/names.h src/util/seal.c src/util/seal.h src/util/share.c src/util/share.h \
	src/util/thread.c src/util/thread.h src/util/version.c
CONFIG_FILES = src/config/config.h src/config/options.c src/config/settings.c src/config/settings.h
PROTO_FILES = src/proto/base.h src/proto/block.h src/proto/box.h src/proto/builds.h \
	src/proto/chunks.h src/proto/counters.h src/proto/dev_comm.h src/proto/device.h \
	src/proto/device_window.h src/proto/divisor.h src/proto/fault.h src/proto/format.h \
	src/proto/header.h src/proto/heartbeat.h src/proto/host_ctrl.h src/proto/host_info.h \
	src/proto/host_window.h src/proto/kernel_args.h src/proto/plan.h src/proto/puts.h src/proto/route.h \
	src/proto/signal.h src/proto/status.h src/proto/view.h
FABRIC_FILES = src/fabric/endpoint.c src/fabric/endpoint.h src/fabric/immediates.c \
	src/fabric/leases.c src/fabric/library.c src/fabric/library.h src/fabric/links.c \
	src/fabric/ops.h src/fabric/parting.c src/fabric/poll.c \
	src/fabric/post.c src/fabric/provider.c src/fabric/provider.h src/fabric/regions.c \
	src/fabric/rules.c src/fabric/rules.h src/fabric/send.c src/fabric/state.h
TOPO_FILES = src/topo/deal.c src/topo/deal.h src/topo/lease.c src/topo/lease.h src/topo/topo.c \
	src/topo/topo.h
PLAN_FILES = src/plan/chain.c src/plan/chain.h src/plan/formats.c src/plan/formats.h src/plan/items.h \
	src/plan/chunking.c src/plan/chunking.h src/plan/rank_map.c src/plan/rank_map.h \
	src/plan/route_layout.c src/plan/route_layout.h src/plan/schedule.c src/plan/schedule.h \
	src/plan/tables.c src/plan/tables.h \
	src/plan/unlisted.c src/plan/unlisted.h src/plan/window_plan.c src/plan/window_plan.h
KERNEL_FILES = src/kernel/arch.h src/kernel/batch.h src/kernel/chunk.h src/kernel/coop.h \
	src/kernel/counters.h src/kernel/counts.h src/kernel/echo.h src/kernel/flow.h \
	src/kernel/floats.h src/kernel/fp8.h src/kernel/header.h src/kernel/kernel.h src/kernel/launch.h \
	src/kernel/lone.h src/kernel/loss.h src/kernel/mend.h src/kernel/puts.h src/kernel/arch/public.h \
	src/kernel/slices.h src/kernel/masks.h src/kernel/roster.h src/kernel/rows.h src/kernel/shmem.h \
	src/kernel/spoil.h src/kernel/stamped.h src/kernel/tile.h src/kernel/weights.h \
	src/kernel/arch/cpu.h src/kernel/arch/cpu_cells.h src/kernel/arch/cpu_coop.h \
	src/kernel/arch/cpu_move.h src/kernel/arch/cpu_sum.h src/kernel/arch/cuda_convert.cuh src/kernel/arch/cuda_values.cuh \
	src/kernel/arch/cuda_floats.cuh src/kernel/arch/cuda.cuh src/kernel/arch/cuda_cells.cuh \
	src/kernel/arch/cuda_move.cuh src/kernel/arch/cuda_pieces.cuh src/kernel/arch/cuda_sum.cuh \
	src/kernel/arch/cpu_weigh.h src/kernel/arch/cuda_weigh.cuh src/kernel/combine/weigh.h \
	src/kernel/combine/gate.h src/kernel/dispatch/ready.h \
	src/kernel/combine/combine.h src/kernel/combine/direct.h src/kernel/combine/direct_sum.h \
	src/kernel/combine/final.h src/kernel/combine/grads.h src/kernel/combine/headers.h src/kernel/combine/lend.h \
	src/kernel/combine/lone.h src/kernel/combine/lots.h src/kernel/combine/reduce.h src/kernel/combine/sparse.h src/kernel/combine/staging.h \
	src/kernel/combine/stamped.h src/kernel/combine/sum.h src/kernel/combine/tagged.h \
	src/kernel/combine/tagged_send.h src/kernel/combine/terms.h \
	src/kernel/combine/work.h src/kernel/dispatch/arrivals.h src/kernel/dispatch/count.h src/kernel/dispatch/deliver.h \
	src/kernel/dispatch/dispatch.h src/kernel/dispatch/lone.h \
	src/kernel/dispatch/microscale.h src/kernel/dispatch/offer.h \
	src/kernel/dispatch/outputs.h src/kernel/dispatch/pack.h src/kernel/dispatch/plan.h \
	src/kernel/dispatch/pull.h src/kernel/dispatch/report.h src/kernel/dispatch/row.h \
	src/kernel/dispatch/stamped.h src/kernel/dispatch/sums.h src/kernel/dispatch/tagged.h src/kernel/dispatch/tally.h \
	src/kernel/dispatch/work.h src/kernel/transport/buffers.h src/kernel/transport/credit.h \
	src/kernel/transport/fail.h src/kernel/transport/places.h src/kernel/transport/put.h \
	src/kernel/transport/signal.h src/kernel/transport/wait.h src/kernel/transport/windows.h
PROXY_FILES = src/proxy/credits.c src/proxy/ctrl_msg.c src/proxy/proxy.c src/proxy/proxy.h src/proxy/rail.c \
	src/proxy/rail.h src/proxy/rest.h src/proxy/arrays.c src/proxy/arrays.h src/proxy/desc.h \
	src/proxy/links.c src/proxy/puts.c
SETUP_FILES = src/setup/bootstrap.c src/setup/bootstrap.h src/setup/comm.c src/setup/comm.h \
	src/setup/host_info.c src/setup/host_info.h src/setup/mirror.c src/setup/mirror.h src/setup/net.c src/setup/net.h \
	src/setup/peer_info.c src/setup/peer_info.h src/setup/rails.c src/setup/rails.h \
	src/setup/echo.c src/setup/echo.h src/setup/reach.c src/setup/reach.h src/setup/windows.c \
	src/setup/windows.h src/setup/heap.c src/setup/heap.h src/setup/host_arrays.c \
	src/setup/charter.c src/setup/charter.h src/setup/records.c src/setup/records.h \
	src/setup/founding.c src/setup/joining.c src/setup/steps.h
HEALTH_FILES = src/health/blame.c src/health/blame.h src/health/describe.c \
	src/health/describe.h src/health/first_error.c src/health/health.h src/health/masking.c \
	src/health/observe.c src/health/presence.c src/health/presence.h \
	src/health/agreement.c src/health/membership.c src/health/news.c \
	src/health/status.c src/health/watchdog.c src/health/watchdog.h
PROFILE_FILES = src/profile/profile.c src/profile/profile.h src/profile/profile_file.c \
	src/profile/profile_file.h src/profile/ranges.c
API_FILES = src/api/args.c src/api/args.h src/api/budget.c src/api/budget.h src/api/calls.c \
	src/api/combine.c src/api/dispatch.c src/api/group.c src/api/group.h src/api/guard.c \
	src/api/local.c src/api/masks.c src/api/route.c src/api/sized.c src/api/sized.h \
	src/api/state.c src/api/arrays.c src/api/arrays.h src/api/meeting.c src/api/meeting.h \
	src/api/weigh.c src/api/exposure.c src/api/exposure.h src/api/puts.c \
	src/api/join.c src/api/pairing.c src/api/pairing.h

# All that nvcc may read, and what it makes of them. The slowest to compile comes first.
PUBLIC_INPUTS = include/ferry.h include/ferry_device.cuh Makefile
NVCC_INPUTS = $(KERNEL_FILES) $(PROTO_FILES) src/util/arith.h $(PUBLIC_INPUTS)
KERNELS = kernels-full.fatbin kernels-long.fatbin kernels-profiled.fatbin kernels-plain.fatbin \
	kernels-converting.fatbin kernels-masked.fatbin

# The tools reach inside, so the code is a library of its own first.
noinst_LTLIBRARIES = libinner.la
libinner_la_SOURCES = $(UTIL_FILES) $(CONFIG_FILES) $(PROTO_FILES) $(FABRIC_FILES) \
	$(TOPO_FILES) $(PLAN_FILES) $(KERNEL_FILES) src/cpu/cpu.c \
	$(PROXY_FILES) $(SETUP_FILES) $(HEALTH_FILES) $(PROFILE_FILES) $(API_FILES)
libinner_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
libinner_la_LIBADD = $(HWLOC_LIBS) $(JSON_LIBS) -ldl -lm

libferry_la_SOURCES =
libferry_la_LIBADD = libinner.la
libferry_la_LDFLAGS = -version-info $(FERRY_ABI) -Wl,--version-script=$(srcdir)/src/libferry.map
EXTRA_libferry_la_DEPENDENCIES = src/libferry.map

if HAVE_CUDA
libinner_la_SOURCES += src/gpu/driver.c src/gpu/driver.h src/gpu/gpu.c src/gpu/gpu.h \
	src/gpu/launch.c src/gpu/counters.c src/gpu/arrays.c
else
libinner_la_SOURCES += src/gpu/absent.c
endif

nvcc_verbose = $(nvcc_verbose_@AM_V@)
nvcc_verbose_ = $(nvcc_verbose_@AM_DEFAULT_V@)
nvcc_verbose_0 = @echo "  NVCC    " $@;
FATBIN = $(nvcc_verbose)$(NVCC) -fatbin -I$(srcdir) $(INCLUDE_FLAGS) $(AM_NVCCFLAGS) $(NVCCFLAGS) -o $@
# A caller's kernel, which links into a C program.
CUDA_OBJECT = $(nvcc_verbose)$(NVCC) -c -I$(srcdir) -I$(srcdir)/include $(AM_NVCCFLAGS) $(NVCCFLAGS) \
	-Xcompiler -fPIC,-fno-exceptions,-fno-threadsafe-statics -o $@

# launch.c embeds the compiled kernels, so the library needs neither CUDA's runtime nor C++'s.
KERNELS_USER = src/gpu/libinner_la-launch.lo
$(KERNELS_USER): $(KERNELS) kernels-common.fatbin
kernels-common.fatbin: src/gpu/common.cu $(NVCC_INPUTS)
	$(FATBIN) $(srcdir)/src/gpu/common.cu
# scripts/lint reads the spills from ptxas's report. All else that nvcc says is shown.
$(KERNELS): src/gpu/kernels.cu $(NVCC_INPUTS)
	$(FATBIN) -DBUILD=BUILD_$$(echo $@ | sed 's/.*-//; s/\..*//' | tr a-z A-Z) $(srcdir)/src/gpu/kernels.cu \
		-Xptxas -v 2>$(@:.fatbin=.ptxas); status=$$?; \
		grep -Ev '^ptxas info|bytes stack frame' $(@:.fatbin=.ptxas) >&2; exit $$status
CLEANFILES = $(KERNELS) $(KERNELS:.fatbin=.ptxas) kernels-common.fatbin ring.fatbin standin.fatbin

# An archive shows even hidden names to the program. As one object, it can make them local.
install-exec-hook:
	archive="$(DESTDIR)$(libdir)/libferry.a"; test ! -f "$$archive" || { \
		$(LD) -r --whole-archive "$$archive" -o "$$archive.o" && \
		$(OBJCOPY) --localize-hidden "$$archive.o" && rm "$$archive" && \
		$(AR) rcs "$$archive" "$$archive.o" && rm "$$archive.o"; }

# ---- NCCL's profiler plugin, which needs no NCCL to build ----

lib_LTLIBRARIES += libnccl-profiler-ferry.la
libnccl_profiler_ferry_la_SOURCES = src/profile/profile_file.c src/util/error.c \
	src/util/exit.c src/util/json.c src/util/log.c src/util/thread.c src/profile/nccl_calls.c \
	src/profile/nccl_calls.h src/profile/nccl_events.h src/profile/nccl_plugin.c \
	src/profile/nccl_profile.c src/profile/nccl_profile.h
libnccl_profiler_ferry_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden -ffunction-sections
libnccl_profiler_ferry_la_LIBADD = $(JSON_LIBS)
libnccl_profiler_ferry_la_LDFLAGS = -module -shared -avoid-version -Wl,-z,nodelete,--gc-sections \
	-export-symbols-regex '^ncclProfiler'

# ---- NCCL EP's interface ----

if HAVE_NCCL
# A folder of its own, so that it never shadows NVIDIA's by accident.
nccl_eplibdir = $(pkglibdir)/nccl_ep/lib
nccl_epincludedir = $(pkglibdir)/nccl_ep/include
nccl_epenumsdir = $(nccl_epincludedir)/nccl_ep
nccl_epinclude_HEADERS = src/nccl_ep/include/nccl_ep.h
nccl_epenums_HEADERS = src/nccl_ep/include/nccl_ep/ep_enums.h
pkgconfig_DATA += ferry-nccl-ep.pc

noinst_LTLIBRARIES += libep.la
libep_la_SOURCES = src/nccl_ep/check.c src/nccl_ep/comm.c src/nccl_ep/group.c \
	src/nccl_ep/handle.c src/nccl_ep/layer.h src/nccl_ep/memory.c src/nccl_ep/transfer.c
libep_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden

nccl_eplib_LTLIBRARIES = libnccl_ep.la
libnccl_ep_la_SOURCES =
libnccl_ep_la_LIBADD = libep.la libferry.la $(CUDART_LIBS)
libnccl_ep_la_LDFLAGS = -version-info 2:0:2 -export-symbols-regex '^ncclEp'
NCCL_EP_INSTALL = install-nccl_eplibLTLIBRARIES
$(NCCL_EP_INSTALL): install-libLTLIBRARIES
endif

# ---- The reference and the tools ----

noinst_LTLIBRARIES += libcheck.la
libcheck_la_SOURCES = check/exchange.c check/exchange.h check/expect.c check/job.c \
	check/job.h check/numbers.h check/reference.c check/reference.h check/rows.c check/rows.h \
	check/stream.c \
	check/stream.h
libcheck_la_LIBADD = $(CUDART_LIBS) -lm

noinst_LTLIBRARIES += libtrace.la
libtrace_la_SOURCES = perf/header.c perf/header.h perf/placement.c perf/placement.h perf/reader.h \
	perf/table.c perf/table.h perf/trace.c perf/trace.h perf/trace_json.c perf/trace_table.c \
	src/util/names.c
libtrace_la_LIBADD = $(JSON_LIBS) -lm

noinst_LTLIBRARIES += libtools.la
libtools_la_SOURCES = src/tools/burst.c src/tools/burst.h src/tools/print.c \
	src/tools/print.h
TOOL_LIBS = libtools.la libcheck.la libinner.la $(MPI_LIBS)

bin_PROGRAMS = ferry_info
ferry_info_SOURCES = src/tools/ranks.c src/tools/ranks.h src/tools/ferry_info.c \
	src/tools/info.h src/tools/check_raw.c src/tools/selftest.c src/tools/status.c \
	src/tools/check_calls.c src/tools/survey.c src/tools/check.h src/tools/bug_report.c \
	src/tools/facts.c src/tools/facts.h src/tools/forecast.c src/tools/forecast.h src/tools/launcher.c src/tools/launcher.h \
	src/tools/processes.c src/tools/processes.h src/tools/rendezvous.c src/tools/rendezvous.h \
	src/tools/results.c src/tools/results.h src/tools/tcp.c src/tools/tcp.h
ferry_info_LDADD = $(TOOL_LIBS)

if HAVE_MPI
bin_PROGRAMS += ferry_perf
ferry_perf_SOURCES = perf/bench.h perf/collective.c perf/ferry_perf.c perf/measure.c \
	perf/nccl.c perf/options.c perf/options.h perf/report.c perf/routing.c perf/timing.c \
	perf/wire.c
ferry_perf_LDADD = libtrace.la $(TOOL_LIBS)
endif

REPORT = python/ferry_tools/__init__.py python/ferry_tools/gaps.py python/ferry_tools/page.py \
	python/ferry_tools/profiles.py python/ferry_tools/ranks.py python/ferry_tools/report.py \
	python/ferry_tools/words.py
if HAVE_PYTHON
bin_SCRIPTS = ferry_report
ferry_report: $(REPORT)
	$(AM_V_GEN)rm -rf $@.d && mkdir -p $@.d/ferry_tools && \
		(cd $(srcdir) && cp $(REPORT) $(abs_builddir)/$@.d/ferry_tools) && \
		$(PYTHON) -m zipapp $@.d -m ferry_tools.report:main -p '/usr/bin/env python3' -o $@ && \
		rm -rf $@.d
CLEANFILES += ferry_report
endif

noinst_PROGRAMS = ferry_ring
ferry_ring_SOURCES = perf/ring.c perf/ring.h perf/ring_echo.c perf/ring_post.c \
	perf/ring_poster.h
ferry_ring_LDADD = libtools.la libinner.la
ring.fatbin: perf/ring.cu perf/ring.h perf/ring_poster.h $(NVCC_INPUTS)
	$(FATBIN) $(srcdir)/perf/ring.cu

# Programs with kernels of their own.
if HAVE_MPI
if HAVE_CUDA
noinst_PROGRAMS += ferry_layer_perf ferry_put_perf
CUDA_EXAMPLES = device_alltoall overlapped_layer
endif
endif
MPI_CUDA_OBJECT = $(CUDA_OBJECT) -I$(srcdir)/src -DOMPI_SKIP_MPICXX \
	$$(for flag in $(MPI_CFLAGS); do echo -Xcompiler $$flag; done)
LAYER_FILES = examples/called_layer.cuh examples/expert_gemm.cuh examples/fused_boxes.cuh \
	examples/fused_layer.cuh examples/layer.cuh examples/must.cuh
ferry_layer_perf_SOURCES =
ferry_layer_perf_LDADD = perf-layer.o $(TOOL_LIBS)
perf-layer.o: perf/layer.cu perf/graphed.cuh $(LAYER_FILES) $(PUBLIC_INPUTS)
	$(MPI_CUDA_OBJECT) $(srcdir)/perf/layer.cu
ferry_put_perf_SOURCES =
ferry_put_perf_LDADD = perf-put.o $(TOOL_LIBS)
perf-put.o: perf/put.cu perf/graphed.cuh examples/must.cuh $(PUBLIC_INPUTS)
	$(MPI_CUDA_OBJECT) $(srcdir)/perf/put.cu
device_alltoall_SOURCES =
device_alltoall_LDADD = example-alltoall.o libferry.la $(CUDART_LIBS) $(MPI_LIBS)
example-alltoall.o: examples/device_alltoall.cu examples/must.cuh $(PUBLIC_INPUTS)
	$(MPI_CUDA_OBJECT) $(srcdir)/examples/device_alltoall.cu
overlapped_layer_SOURCES =
overlapped_layer_LDADD = example-layer.o libferry.la $(CUDART_LIBS) $(MPI_LIBS) -lm
example-layer.o: examples/overlapped_layer.cu $(LAYER_FILES) $(PUBLIC_INPUTS)
	$(MPI_CUDA_OBJECT) $(srcdir)/examples/overlapped_layer.cu

# ---- Tests ----

TESTS = test/tools/info.py test/tools/launchers.py test/tools/report.py ferry_ring ferry_released \
	test/builds/cxx.sh
EXTRA_PROGRAMS = device_alltoall overlapped_layer

check_PROGRAMS = ferry_released $(CUDA_EXAMPLES)
ferry_released_SOURCES = test/builds/released.c test/builds/released/ferry.h
ferry_released_LDADD = libferry.la

# The -rpath makes libtool build these shared.
TEST_MODULE = -module -shared -avoid-version -rpath $(libdir)
FAKE_FILES = test/fake/common.c test/fake/common.h \
	test/fake/plan.c test/fake/plan.h test/fake/wire.c test/fake/wire.h
check_LTLIBRARIES =

if HAVE_VERBS
check_LTLIBRARIES += libfake-efa.la
libfake_efa_la_SOURCES = $(FAKE_FILES) test/fake/efa.h test/fake/efa_cq.c test/fake/efa_device.c \
	test/fake/efa_qp.c
libfake_efa_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
libfake_efa_la_LIBADD = -ldl
libfake_efa_la_LDFLAGS = $(TEST_MODULE)
endif

# test/providers/cxi.sh builds this one, where libcxi's headers are installed.
EXTRA_LTLIBRARIES = libfake-cxi.la
libfake_cxi_la_SOURCES = $(FAKE_FILES) test/fake/cxi.h test/fake/cxi_commands.c \
	test/fake/cxi_device.c test/fake/cxi_events.c test/fake/cxi_libc.c test/fake/cxi_portals.c
libfake_cxi_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden -idirafter $(TEST_CXI_HEADERS)
libfake_cxi_la_LIBADD = -ldl
libfake_cxi_la_LDFLAGS = $(TEST_MODULE)

EXTRA_LTLIBRARIES += libfake-cuda.la
libfake_cuda_la_SOURCES = test/fake/common.c test/fake/cuda.c test/fake/cuda.h
libfake_cuda_la_CFLAGS = $(AM_CFLAGS)
libfake_cuda_la_LDFLAGS = -shared -avoid-version -rpath $(libdir)
CLEANFILES += $(EXTRA_LTLIBRARIES)

# libfabric loads whatever is named lib*-fi.so.
check_LTLIBRARIES += libstandin-fi.la
libstandin_fi_la_SOURCES = src/util/error.c src/util/interrupt.c src/util/share.c \
	src/util/thread.c test/fake/common.c \
	test/standin/domain.c test/standin/endpoint.c test/standin/engine.h test/standin/gpu.c \
	test/standin/lane.c test/standin/lane.h test/standin/pace.c \
	test/standin/plan.h test/standin/post.c test/standin/provider.c test/standin/standin.h
libstandin_fi_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
libstandin_fi_la_LIBADD = $(FABRIC_LIBS) -ldl
libstandin_fi_la_LDFLAGS = $(TEST_MODULE)
standin.fatbin: test/standin/engine.cu test/standin/engine.h $(NVCC_INPUTS)
	$(FATBIN) $(srcdir)/test/standin/engine.cu

if HAVE_CUDA
POSTERS_USER = perf/ring_post.$(OBJEXT)
$(POSTERS_USER): ring.fatbin
ENGINE_USER = test/standin/libstandin_fi_la-gpu.lo
$(ENGINE_USER): standin.fatbin
endif

if HAVE_CRITERION
# The pure functions, which the library hides.
check_PROGRAMS += ferry_unit
TESTS += ferry_unit test/support/filters.sh
ferry_unit_SOURCES = test/support/main.c test/unit/blame.c test/unit/chain.c test/unit/cluster.c \
	test/unit/cluster.h test/unit/cores.c test/unit/divisors.c test/unit/fabric.c test/support/fakes.c \
	test/unit/floats.c test/unit/plan.c test/unit/scale.c test/unit/seal.c test/unit/work.c src/tools/forecast.c
ferry_unit_LDADD = $(TOOL_LIBS) $(CRITERION_LIBS) -ldl

if HAVE_CUDA
PROGRAM_KERNEL = test-program.o
endif
test-program.o: test/device/program.cu test/device/program.h $(PUBLIC_INPUTS)
	$(CUDA_OBJECT) $(srcdir)/test/device/program.cu

check_PROGRAMS += ferry_test
TESTS += ferry_test
TEAM_TESTS = test/support/inject.c test/support/inject.h test/support/fakes.c \
	test/support/fakes.h test/support/survivors.c test/support/survivors.h \
	test/support/team.c test/support/team.h test/support/round_trip.c test/support/round_trip.h \
	test/support/walk.c test/support/walk.h test/faults/abort.c test/faults/masks.c \
	test/faults/soak.c test/device/program.h test/device/script.c test/device/script.h \
	test/device/puts.c test/device/overlap.c
ferry_test_SOURCES = $(TEAM_TESTS) test/api/agreement.c test/api/counters.c test/api/crowding.c \
	test/api/errors.c test/faults/failures.c test/faults/faults.c test/providers/gpudirect.c \
	test/api/graphs.c test/api/groups.c test/providers/hostile.c test/api/huge.c \
	test/api/inputs.c test/faults/life.c test/api/limits.c test/api/numbers.c \
	test/providers/paced.c test/providers/choice.c test/providers/choice.h test/providers/cxi.c test/providers/efa.c test/providers/verbs.c \
	test/tools/plugin.c test/api/profile.c test/providers/providers.c \
	test/api/reuse.c test/api/settings.c test/api/shapes.c test/api/signals.c \
	test/faults/strangers.c test/api/threads.c test/api/weigh.c test/api/weights.c test/api/wire.c
ferry_test_SOURCES += test/support/main.c test/tools/trace.c test/api/allocation.c \
	test/api/formats.c test/api/arrays.c test/api/direct.c test/api/many.c test/api/stamped.c test/support/inside.c test/support/inside.h
ferry_test_SOURCES += test/device/put_faults.c test/support/crowd.c test/support/crowd.h \
	test/faults/histories.c test/faults/joins.c
ferry_test_LDADD = $(PROGRAM_KERNEL) libtrace.la libcheck.la libferry.la $(CRITERION_LIBS) -ldl
ferry_test_LDFLAGS = -Wl,--export-dynamic-symbol=InitializeInjectionNvtx2
ferry_test_SOURCES += test/tools/nccl_host.c test/tools/nccl_host.h
EXTRA_ferry_test_DEPENDENCIES = $(PROGRAM_KERNEL) libnccl-profiler-ferry.la

if HAVE_CUDA
# Create and registered arrays on machines with several GPUs, which a fake driver plays.
check_PROGRAMS += ferry_driver
TESTS += ferry_driver
ferry_driver_SOURCES = test/driver/arrays.c test/driver/create.c test/driver/fake.c test/driver/fake.h \
	test/support/main.c test/support/team.c
ferry_driver_LDADD = libcheck.la libinner.la $(CRITERION_LIBS)
ferry_driver_LDFLAGS = -Wl,--wrap=dlopen,--wrap=gethostname,--export-dynamic-symbol=cuGetProcAddress
endif

# test/providers/hmem.sh builds this one.
EXTRA_PROGRAMS += ferry_hmem
ferry_hmem_SOURCES = test/providers/hmem.c test/support/fakes.c test/support/main.c \
	test/support/round_trip.c test/support/team.c
ferry_hmem_LDADD = libcheck.la libinner.la libfake-cuda.la $(CRITERION_LIBS)
ferry_hmem_LDFLAGS = -Wl,--wrap=provider_choose,--wrap=endpoint_open,--wrap=endpoint_expose

# test/builds/races.sh builds this one.
EXTRA_PROGRAMS += ferry_alone
ferry_alone_SOURCES = $(TEAM_TESTS) test/builds/paths.c test/support/alone.c
ferry_alone_LDADD = $(PROGRAM_KERNEL) libcheck.la libferry.la $(CRITERION_LIBS) -ldl
ferry_alone_LDFLAGS = -export-dynamic

if HAVE_NCCL
# With CPU ranks, the tests stand in for the communicator.
ferry_test_SOURCES += check/ep.c check/ep.h test/support/ep_team.c test/support/ep_team.h \
	test/api/nccl_ep.c test/api/nccl_ep_errors.c test/api/nccl_ep_zero_copy.c
ferry_test_LDADD += libep.la
ferry_test_LDFLAGS += -Wl,--wrap=ferry_ep_join,--export-dynamic-symbol=ncclWinGetUserPtr
endif
endif

if HAVE_MPI
TESTS += test/tools/perf.sh
check_PROGRAMS += ferry_perf_spoilt
ferry_perf_spoilt_SOURCES = $(ferry_perf_SOURCES) test/tools/spoil.c
ferry_perf_spoilt_LDADD = libtrace.la $(TOOL_LIBS)
ferry_perf_spoilt_LDFLAGS = -Wl,--wrap=ferry_combine,--wrap=MPI_Alltoallv,--wrap=burst_check
endif

if HAVE_MPI
if HAVE_NCCL
noinst_PROGRAMS += ferry_ep_perf
ferry_ep_perf_SOURCES = check/ep.c check/ep.h perf/nccl_ep.c
ferry_ep_perf_LDADD = libcheck.la libnccl_ep.la libferry.la libtools.la libinner.la $(NCCL_LIBS) \
	$(MPI_LIBS)
TESTS += test/builds/nccl_ep.sh
endif
installcheck-local:
	$(srcdir)/test/builds/installed.sh $(libdir)
endif

# test/fuzz/fuzz.sh builds these, with clang.
EXTRA_PROGRAMS += fuzz_bootstrap fuzz_peers fuzz_routes fuzz_settings
LDADD = libcheck.la libinner.la
fuzz_bootstrap_SOURCES = test/fuzz/bootstrap.c test/fuzz/fuzz.h
fuzz_bootstrap_LDFLAGS = -fsanitize=fuzzer
fuzz_peers_SOURCES = test/fuzz/peers.c test/fuzz/fuzz.h
fuzz_peers_LDFLAGS = -fsanitize=fuzzer
fuzz_routes_SOURCES = test/fuzz/routes.c test/fuzz/fuzz.h
fuzz_routes_LDADD = libtrace.la
fuzz_routes_LDFLAGS = -fsanitize=fuzzer
fuzz_settings_SOURCES = test/fuzz/settings.c test/fuzz/fuzz.h
fuzz_settings_LDFLAGS = -fsanitize=fuzzer

AM_DISTCHECK_CONFIGURE_FLAGS = --without-cuda --enable-werror

.PHONY: inner-objects lint-cuda-headers lint-flags nccl-flags
lint-cuda-headers:
	for header in $(srcdir)/src/kernel/arch/*.cuh; do \
		$(NVCC) -ptx -arch=sm_80 $(INCLUDE_FLAGS) -w -x cu -include $$header /dev/null -o /dev/null || exit; \
	done
nccl-flags:
	@echo $(NCCL_CFLAGS) $(CUDA_CFLAGS) $(MPI_CFLAGS) $(NCCL_LIBS) $(CUDART_LIBS) $(MPI_LIBS)
inner-objects:
	@printf '%s\n' $(libinner_la_OBJECTS) | sed 's|\([^/]*\)\.lo$$|.libs/\1.o|'

lint-flags:
	@echo $(DEFS) $(DEFAULT_INCLUDES) $(AM_CPPFLAGS) $(AM_CFLAGS)

dist_doc_DATA = LICENSE README.md docs/design.md docs/efa.md docs/faults.md docs/formats.md docs/install.md \
	docs/nccl_ep.md docs/profile.md examples/nccl_ep_layer.c docs/performance.md \
	docs/providers.md docs/python.md docs/slingshot.md docs/troubleshooting.md docs/usage.md \
	docs/variables.md docs/verbs.md examples/efa.sbatch examples/moe_layer.c examples/slingshot.sbatch \
	examples/pretrained_moe.py examples/train_moe.py docs/frameworks.md docs/megatron.md docs/sglang.md \
	docs/torchtitan.md docs/vllm.md examples/train_slingshot.sbatch examples/vllm_efa.yaml \
	docs/device.md examples/device_alltoall.cu examples/overlapped_layer.cu $(LAYER_FILES)
plotsdir = $(docdir)/plots
dist_plots_DATA = docs/plots/paced.svg docs/plots/rivals.svg docs/plots/scaling.svg \
	docs/plots/sweep.svg docs/plots/wire.svg docs/plots/report.png
EXTRA_DIST = src/gpu/common.cu src/gpu/kernels.cu CONTRIBUTING.md test/builds/coops test/builds/cxx.cc \
	test/builds/cxx.sh test/support/filters.sh .clang-format .clang-tidy CHANGELOG.md \
	MANIFEST.in README perf/churn.py perf/frameworks perf/measuring.py perf/overlap.py perf/plots.py \
	perf/profile_check.py perf/step_time.py \
	perf/graphed.cuh perf/layer.cu perf/put.cu \
	perf/ring.cu pyproject.toml python scripts setup.py src/libferry.map test/builds/aarch64.sh \
	test/fuzz/fuzz.sh test/providers/hosts.sh test/tools/info.py test/builds/installed.sh \
	test/tools/machines.py test/builds/memory.sh test/model/model.sh test/providers/mutants.sh \
	test/builds/nccl_ep.sh test/tools/perf.sh test/model/protocol.pml test/providers/suites.sh test/providers/cxi.sh test/providers/hmem.sh \
	test/providers/providers.sh test/builds/races.sh test/tools/report.py test/providers/roce.sh \
	test/support/sanitizer.sh test/standin/engine.cu test/device/program.cu test/builds/wheel.sh test/builds/frameworks.sh test/tools/manual.py \
	test/tools/launchers.py test/model/calls.pml test/model/ring.pml test/model/stamped.pml test/model/views.pml \
	test/model/work.pml

dist-hook:
	cd $(distdir)/python && rm -rf *.egg-info */*.so ferry/lib ferry/include ferry_tools/ferry_info \
		$$(find . -name __pycache__)
