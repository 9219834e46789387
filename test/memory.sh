#!/usr/bin/env bash
# From the build folder: the tests under AddressSanitizer and UBSan. TEST_LONG adds the slow suites.
set -euo pipefail

top=$(realpath "$(dirname "$0")/..")
mkdir -p memory && cd memory
[[ -f Makefile ]] || "$top/configure" --quiet --without-cuda --without-mpi --with-criterion \
	--disable-static CFLAGS='-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all' >/dev/null
make -s -j"$(nproc)" ferry_test libstandin-fi.la >/dev/null

printf 'leak:%s\n' libcriterion fi_getparams >foreign
export LSAN_OPTIONS=suppressions=$PWD/foreign TEST_DEVICE=cpu
[[ -n ${TEST_LONG:-} ]] && suites='*' || suites='@(aborts|errors|life|limits|random|settings|weights)'
# shellcheck source=test/sanitizer.sh
source "$top/test/sanitizer.sh"
sanitized ./ferry_test --filter "$suites/*"
# A leak is found after Criterion has counted its test as passed.
! grep -q 'SUMMARY: .*Sanitizer' log || { cat log && exit 1; }
echo "AddressSanitizer and UBSan found nothing: $(grep -o 'Tested.*' log)"
