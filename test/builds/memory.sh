#!/usr/bin/env bash
# From the build folder: the tests under AddressSanitizer and UBSan. TEST_LONG adds the slow suites.
set -euo pipefail

# shellcheck source=test/support/sanitizer.sh
source "$(dirname "$0")/../support/sanitizer.sh"
sanitizer_build memory 'ferry_test ferry_info ferry_report libfake-efa.la libstandin-fi.la' --with-criterion --disable-static \
	CFLAGS='-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all'

printf 'leak:%s\n' libcriterion fi_getparams >foreign
export LSAN_OPTIONS=suppressions=$PWD/foreign TEST_DEVICE=cpu
[[ -n ${TEST_LONG:-} ]] && tests='*' ||
	tests='@(@(aborts|errors|limits|masks|plugin|settings|weights)/*|faults/a_killed*|soak/calls*)'
sanitized ./ferry_test --filter "$tests"
# A leak is found after Criterion has counted its test as passed.
! grep -q 'SUMMARY: .*Sanitizer' log || { cat log && exit 1; }
echo "AddressSanitizer and UBSan found nothing: $(grep -o 'Tested.*' log)"
