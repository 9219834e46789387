# shellcheck shell=bash
# What the scripts beside this one run on a provider, from the build folder. Each prints one line.
set -euo pipefail
launcher=()

# Usage: passes LABEL COMMAND...   Shows the command's output only if it fails.
passes() {
	local output

	if ! output=$("${@:2}" 2>&1); then
		printf '%s\nFAILED: %s: %s\n' "$output" "${FAKE_NIC:-${TEST_PROVIDER:-}}" "$1" >&2
		exit 1
	fi
	echo "  $TEST_PROVIDER${FAKE_NIC:+ on $FAKE_NIC}, $1: $(grep -aoP 'Passing: \K\d+' <<<"$output" ||
		grep -c ^PASS <<<"$output") passed"
}

suites() {
	passes "$1" ./ferry_test -j"${CRITERION_JOBS:-3}" --filter "$2"
}

# The arguments are ways of signalling. `launcher` may be a command that starts the self-test.
protocol() {
	local way selftest=("${launcher[@]}" ./ferry_info --selftest)

	[[ ${TEST_DEVICE:-cpu} == gpu ]] || selftest+=(--cpu)
	for way; do
		FERRY_SIGNAL=$way TEST_SEEDS=${TEST_SEEDS:-3} suites "the protocol by $way" \
			'@(puts/change*|soak/calls*|reuse/two_calls*|reuse/copied*|shapes/nodes_may*|shapes/ranks_without*)'
		FERRY_SIGNAL=$way FERRY_PROVIDER=$TEST_PROVIDER passes "the self-test by $way" "${selftest[@]}"
	done
}

faults() {
	suites 'faults and masks' '@(@(aborts|failures|faults|masks|put_faults)/*|soak/@(a_fault|with_masks)*)'
}

joins() {
	suites joins "@(joins${TEST_LONG:+|histories})/*"
}

# The argument is the provider's own suite.
hostile() {
	suites 'hostile NICs' "@(@($1|providers|hostile)/*|puts/@(a_free*|a_rank*|numbers*)|life/@(an_exit|ranks_may)*|soak/a_long*)"
	passes 'one endpoint' ./ferry_unit --filter 'fabric/*'
}

slow_calls() {
	suites 'more calls' '@(errors/*|reuse/*|shapes/!(sixty*|*power_of*))'
}

# Usage: on_fake 'MODEL FIELD...' COMMAND...   test/fake/plan.h has the models and fields.
on_fake() {
	FAKE_NIC=$1 TEST_PROVIDER=${TEST_PROVIDER:-${1:0:3}} \
		LD_PRELOAD=$PWD/.libs/libfake-${1:0:3}.so${LD_PRELOAD:+:$LD_PRELOAD} "${@:2}"
}

# Takes the libfabric in a folder from now on, if one is given. Sets `release` to 100 * major + minor.
libfabric_use() {
	local version

	[[ -z ${1:-} ]] || export LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
	version=$(FERRY_SOCKET_IFNAME=lo ./ferry_info -p tcp | sed -n 's/^libfabric: //p')
	release=$((${version%.*} * 100 + ${version#*.}))
	echo "libfabric $version"
	# Only this keeps an older efa from joining the ranks of one machine by shared memory.
	((release >= 119)) || export FI_EFA_ENABLE_SHM_TRANSFER=0
}
