#!/usr/bin/env bash
# Usage: test/providers/protocol.sh [LAUNCHER]...
# From the build folder: the protocol's tests and the self-test, over TEST_PROVIDER, with each way of
# signalling, or with TEST_SIGNAL's alone. The launcher, if any, starts the self-test.
set -euo pipefail

tests='@(soak/calls*|reuse/two_calls*|reuse/copied*|shapes/nodes_may*|shapes/ranks_without*)'
[[ ${TEST_DEVICE:-cpu} == gpu ]] || cpu=--cpu
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# cxi 1.22 has no immediates, so auto is a message too. Elsewhere a fall back to messages would fail.
[[ ${STANDIN:-} == cxi-1.22* ]] && ways=auto || ways=${TEST_SIGNAL:-immediate message}
for way in $ways; do
	export FERRY_SIGNAL=$way
	if ! {
		TEST_SEEDS=${TEST_SEEDS:-3} ./ferry_test -j"${CRITERION_JOBS:-2}" --filter "${TEST_FILTER:-$tests}" &&
			FERRY_PROVIDER=$TEST_PROVIDER "$@" ./ferry_info --selftest ${cpu:+"$cpu"}
	} >"$log" 2>&1; then
		cat "$log"
		echo "FAILED: ${STANDIN:-$TEST_PROVIDER}, signals by $way" >&2
		exit 1
	fi
	echo "  ${STANDIN:-$TEST_PROVIDER}, $way: $(grep -o 'Passing: [0-9]*' "$log" | cut -d' ' -f2) tests" \
		"and $(grep -c ^PASS "$log") self-test lines passed"
done
