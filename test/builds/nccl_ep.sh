#!/usr/bin/env bash
# From the build folder: installs libnccl_ep, checks its names, and builds the example against it,
# shared and static. With TEST_DEVICE=gpu, it also runs that.
set -euo pipefail

top=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
fail() {
	echo "nccl_ep.sh: $1" >&2
	exit 1
}

unset MAKEFLAGS
make -s install DESTDIR="$scratch" >"$scratch/log" 2>&1 || fail "$(cat "$scratch/log")"
libdir=$(dirname "$(find "$scratch" -name libferry.a)")
home=$libdir/ferry/nccl_ep
[[ -z $(find "$scratch" -name '*nccl_ep*.[hsa]*' -not -path "$home/*" -not -path '*/doc/*') ]] ||
	fail "a file lies outside the layer's own folder"
dynamic=$(readelf -d "$home/lib/libnccl_ep.so")
[[ $dynamic == *'soname: [libnccl_ep.so.0]'* ]] || fail "the soname is wrong"
[[ $dynamic != *libnccl.so* && $dynamic != *libcuda* ]] || fail "it links NCCL or CUDA"
diff <(nm -D --defined-only "$home/lib/libnccl_ep.so" | cut -d' ' -f3 | sort) <(printf 'ncclEp%s\n' \
	GetVersion TensorAlloc TensorDestroy CreateGroup GroupDestroy HandleMemSize InitHandle \
	ImportHandle UpdateHandle CreateHandle HandleDestroy Dispatch Combine Complete MaskQuery MaskUpdate \
	MaskClean GetAsyncError ErrorClear FerryMemAlloc FerryMemFree | sort) ||
	fail "it exports other names than NCCL EP's 19 and its own two"
! nm -g --defined-only "$home/lib/libnccl_ep.a" | grep ' [A-Z] ' | grep -Ev ' (ncclEp|ferry_)' ||
	fail "the archive defines names that a program may have"

read -ra others < <(make -s nccl-flags)
read -ra ours < <(PKG_CONFIG_PATH=$libdir/pkgconfig PKG_CONFIG_SYSROOT_DIR=$scratch \
	pkg-config --cflags --libs --static ferry-nccl-ep)
build() {
	cc -Wall -Werror "$top/examples/nccl_ep_layer.c" "${@:2}" "${others[@]}" -o "$scratch/$1"
	[[ ${TEST_DEVICE:-} != gpu ]] || LD_LIBRARY_PATH=$home/lib:$libdir:${LD_LIBRARY_PATH:-} \
		"$top/scripts/launch" 1 "$scratch/$1"
}
build shared "${ours[@]}"
ours=("${ours[@]/#-lnccl_ep/-l:libnccl_ep.a}")
build static "${ours[@]/#-lferry/-l:libferry.a}"
