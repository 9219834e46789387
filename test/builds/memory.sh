#!/usr/bin/env bash
# From the build folder: the tests under AddressSanitizer and UBSan. TEST_LONG adds the slow suites.
set -euo pipefail

# shellcheck source=test/support/sanitizer.sh
source "$(dirname "$0")/../support/sanitizer.sh"
sanitizer_build memory 'ferry_test ferry_info ferry_report libfake-efa.la libstandin-fi.la' --with-criterion --disable-static \
	CFLAGS='-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all'

export LSAN_OPTIONS=suppressions=$PWD/foreign TEST_DEVICE=cpu

# The arguments are a filter, and then the functions and libraries whose leaks do not count.
finds_nothing() {
	printf 'leak:%s\n' libcriterion "${@:2}" >foreign
	sanitized ./ferry_test --filter "$1"
	# A leak is found after Criterion has counted its test as passed.
	! grep -q 'SUMMARY: .*Sanitizer' log || { cat log && exit 1; }
	echo "AddressSanitizer and UBSan found nothing: $(grep -o 'Tested.*' log)"
}

finds_nothing '@(@(aborts|errors|limits|masks|plugin|settings|weights)/*|faults/a_killed*|puts/change*|put_faults/the_hosts*|soak/calls*)' \
	fi_getparams
[[ -n ${TEST_LONG:-} ]] || exit 0
# efa 1.17 leaks at each query and endpoint, which would hide what ferry leaves in libfabric.
if [[ -n ${TEST_LIBFABRIC2:-} ]]; then
	LD_LIBRARY_PATH=$TEST_LIBFABRIC2 finds_nothing '*' fi_getparams xnet_ep_disable
else
	echo "SKIP the slow suites under AddressSanitizer: TEST_LIBFABRIC2 names no folder"
fi
