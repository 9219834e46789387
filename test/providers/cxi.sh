#!/usr/bin/env bash
# From the build folder: libfabric's cxi provider on the fake libcxi. It needs no NIC, so a login node will do.
#   TEST_CXI_LIBFABRIC  the folder of a libfabric.so.1 that has cxi
#   TEST_CXI_HEADERS    the folder that has libcxi/libcxi.h and Cassini's headers
# shellcheck source=test/providers/suites.sh
source "$(dirname "$0")/suites.sh"

if [[ -z ${TEST_CXI_LIBFABRIC:-} || -z ${TEST_CXI_HEADERS:-} ]]; then
	echo "SKIP cxi: TEST_CXI_LIBFABRIC and TEST_CXI_HEADERS must name its libfabric and libcxi's headers"
	exit
fi
if [[ ! -f $TEST_CXI_HEADERS/libcxi/libcxi.h ]]; then
	echo "cxi.sh: TEST_CXI_HEADERS has no libcxi/libcxi.h: $TEST_CXI_HEADERS" >&2
	exit 1
fi
make -s libfake-cxi.la

# A site's service and settings are not the fake's.
unset "${!SLINGSHOT_@}" "${!FI_CXI_@}" "${!FI_MR_@}" "${!CXI_@}"
libfabric_use "$TEST_CXI_LIBFABRIC"
ways=(message)
if ((release >= 205)); then
	export FI_CXI_ENABLE_WRITEDATA=1
	ways+=(immediate)
fi
on_fake 'cxi nics=8' protocol "${ways[@]}"
on_fake cxi faults
on_fake cxi joins
on_fake cxi hostile cxi
[[ -z ${TEST_LONG:-} ]] || on_fake cxi slow_calls
