#!/usr/bin/env bash
# From the build folder: compiles the host code for aarch64, and links the library. libfabric is found
# at run time and hwloc and json-c may be, so this machine's headers are all that it takes.
set -euo pipefail

top=$(realpath "$(dirname "$0")/../..")
mkdir -p aarch64/headers/hwloc && cd aarch64
cp -rL "$(pkg-config --variable=includedir libfabric)/rdma" "$(pkg-config --variable=includedir hwloc)"/hwloc{,.h} \
	"$(pkg-config --variable=includedir json-c)/json-c" headers
cp -rL "/usr/include/$(cc -print-multiarch)/hwloc" headers
[[ -f Makefile ]] || "$top/configure" --quiet --host=aarch64-linux-gnu --enable-werror --without-mpi \
	--without-criterion --disable-static CFLAGS=-O1 \
	FABRIC_CFLAGS="-isystem $PWD/headers" FABRIC_LIBS=-ldl HWLOC_CFLAGS=' ' \
	JSON_CFLAGS="-isystem $PWD/headers/json-c" JSON_LIBS=' ' \
	HWLOC_LIBS=-Wl,--unresolved-symbols=ignore-all >configure.log 2>&1 ||
	{ cat configure.log && exit 1; }
# The kernels are the same for any host.
kernels=()
for file in ../kernels-*.fatbin; do
	[[ ! -f $file ]] || { cp "$file" . && kernels+=(-o "${file#../}"); }
done
mapfile -t tools < <(cd "$top" && printf '%s\n' src/tools/*.c check/*.c | sed 's/\.c$/.o/')
make -s -j"$(nproc)" "${kernels[@]}" libferry.la "${tools[@]}" >/dev/null
readelf -h .libs/libferry.so | grep AArch64 >/dev/null
echo "The host code builds for aarch64."
