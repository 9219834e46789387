#!/usr/bin/env bash
# From the build folder: builds a C++ program on ferry.h, strictly and in C++11, and runs it.
set -euo pipefail

here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${CXX:-c++}" -std=c++11 -Wall -Wextra -Wpedantic -Werror -I"$here/../../include" "$here/cxx.cc" \
	-L.libs -lferry -o "$scratch/cxx"
LD_LIBRARY_PATH=.libs "$scratch/cxx"
