#!/usr/bin/env bash
# Usage: test/providers/providers.sh [FOLDER]
# From the build folder: the protocol on each personality of the stand-in, with the system's libfabric and
# with the 2.x release in FOLDER. TEST_LONG tries every pairing with both ways of signalling, and more
# suites once on each personality.
set -euo pipefail

protocol=$(dirname "$0")/protocol.sh
personalities=(cxi-1.22 'cxi-2.5 nics=8' efa 'efa-direct nics=16')
export FI_PROVIDER_PATH=$PWD/.libs

# The arguments are a personality's number, 1 to carry it by shm, and the library's number.
personality_run() {
	export STANDIN="${personalities[$1]} shm=$2 seed=$((1 + $1 + 4 * $2))" TEST_PROVIDER=${personalities[$1]:0:3}
	"$protocol"
	if [[ -n ${TEST_LONG:-} ]] && (($2 == $3)) && (($1 % 2 == $3)); then
		TEST_FILTER='@(hostile/*|errors/*|reuse/*|shapes/!(sixty*|*power_of*))' "$protocol"
	fi
	unset STANDIN
}

# The argument is the library's number, 0 or 1, and picks half the personalities and a way of signalling.
library_run() {
	local ways=(message immediate)

	[[ -n ${TEST_LONG:-} ]] || local -x TEST_SIGNAL=${ways[$1]}
	FERRY_SOCKET_IFNAME=lo ./ferry_info -p tcp | grep ^libfabric:
	for i in "${!personalities[@]}"; do
		if [[ -n ${TEST_LONG:-} ]]; then
			personality_run "$i" 0 "$1"
			personality_run "$i" 1 "$1"
		elif ((i % 2 == $1)); then
			personality_run "$i" $((i / 2)) "$1"
		fi
	done
	TEST_PROVIDER=tcp "$protocol" "$(dirname "$0")/../../scripts/launch" 2
	[[ -z ${TEST_LONG:-} ]] || TEST_PROVIDER=shm "$protocol"
}

library_run 0
if [[ -n ${1:-} ]]; then
	export LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
	FERRY_SOCKET_IFNAME=lo ./ferry_info -p tcp | grep '^libfabric: 2\.' >/dev/null
	[[ -z ${TEST_LONG:-} ]] || ./ferry_test --filter 'providers/*'
else
	echo "SKIP libfabric 2.x: there is no micromamba, and TEST_LIBFABRIC2 names no folder"
fi
library_run 1
