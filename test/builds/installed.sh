#!/usr/bin/env bash
# Usage: installed.sh LIBDIR
# Builds the example away from the checkout, with only what pkg-config says of an installed ferry.
set -euo pipefail

top=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$top/examples/moe_layer.c" "$scratch"
cd "$scratch"
export PKG_CONFIG_PATH=$1/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH} FERRY_RANKS_PER_NODE=2

read -ra shared < <(pkg-config --cflags --libs ferry ompi-c)
cc moe_layer.c "${shared[@]}" -o shared
LD_LIBRARY_PATH=$1 "$top/scripts/launch" 4 ./shared

read -ra static < <(pkg-config --cflags --libs --static ferry)
read -ra mpi < <(pkg-config --cflags --libs ompi-c)
cc moe_layer.c "${static[@]/#-lferry/-l:libferry.a}" "${mpi[@]}" -o static
"$top/scripts/launch" 3 ./static

# A program's own names must not meet the library's, in either form.
if { nm -D --defined-only "$1/libferry.so.0" && nm -g --defined-only "$1/libferry.a"; } |
	grep ' [A-Z] ' | grep -iv ' ferry_'; then
	echo "libferry defines names outside ferry_" >&2
	exit 1
fi
