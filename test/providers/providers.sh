#!/usr/bin/env bash
# Usage: test/providers/providers.sh [FOLDER]
# From the build folder: efa on the fake device, and tcp, with the libfabric in FOLDER or else the
# system's. TEST_LONG adds the oldest device under a newer efa, faults, messages, more calls and shm.
# shellcheck source=test/providers/suites.sh
source "$(dirname "$0")/suites.sh"

libfabric_use "${1:-}"
if ((release < 118)) || [[ -n ${TEST_LONG:-} ]]; then
	on_fake 'efa-read seed=2' protocol immediate
fi
# Before 1.18 efa takes every device for the oldest, and make check has run the rest on it.
if ((release >= 118)); then
	on_fake 'efa-unsolicited nics=16' protocol immediate
	on_fake 'efa-write seed=3' protocol ${TEST_LONG:+message} immediate
	on_fake efa-unsolicited hostile efa
fi
if ((release >= 201)); then
	[[ -z ${TEST_LONG:-} ]] || on_fake efa-unsolicited faults
	on_fake efa-unsolicited joins
	TEST_PROVIDER=efa-rdm on_fake 'efa-write seed=4' protocol immediate
	[[ -z ${TEST_LONG:-} ]] || TEST_PROVIDER=efa-rdm on_fake efa-write joins
fi
if [[ -n ${TEST_LONG:-} ]]; then
	on_fake efa-read faults
	on_fake efa-read joins
	on_fake efa-unsolicited slow_calls
	TEST_PROVIDER=shm protocol immediate message
fi
launcher=("$(dirname "$0")/../../scripts/launch" 2)
TEST_PROVIDER=tcp protocol immediate ${TEST_LONG:+message}
