#!/usr/bin/env bash
# From the build folder: efa, and cxi if cxi.sh can run, with FI_HMEM and a stub of CUDA. It needs no GPU.
#   TEST_HMEM_LIBFABRIC  the folder of a libfabric.so.1 that was built with CUDA, as no packaged one is
# shellcheck source=test/providers/suites.sh
source "$(dirname "$0")/suites.sh"

if [[ -z ${TEST_HMEM_LIBFABRIC:-} ]]; then
	echo "SKIP FI_HMEM: TEST_HMEM_LIBFABRIC must name a libfabric that was built with CUDA"
	exit
fi
make -s ferry_hmem
stubs=$(mktemp -d)
trap 'rm -rf "$stubs"' EXIT
for name in libcuda.so libcuda.so.1 libcudart.so libnvidia-ml.so libnvidia-ml.so.1; do
	ln -s "$PWD/.libs/libfake-cuda.so" "$stubs/$name"
done
libfabric_use "$TEST_HMEM_LIBFABRIC"
export LD_LIBRARY_PATH=$stubs:$LD_LIBRARY_PATH TEST_DEVICE=cpu

if [[ $TEST_HMEM_LIBFABRIC == "${TEST_CXI_LIBFABRIC:-}" ]]; then
	make -s libfake-cxi.la
	FI_CXI_ENABLE_WRITEDATA=1 on_fake cxi passes FI_HMEM ./ferry_hmem
fi
if ! on_fake efa-read ./ferry_info -p efa >/dev/null; then
	echo "SKIP FI_HMEM on efa: this libfabric has no efa"
	exit
fi
for model in efa-read efa-write efa-unsolicited; do
	on_fake $model passes FI_HMEM ./ferry_hmem
done
TEST_PROVIDER=efa-rdm on_fake efa-unsolicited passes FI_HMEM ./ferry_hmem
