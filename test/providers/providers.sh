#!/usr/bin/env bash
# Usage: test/providers/providers.sh [FOLDER]
# From the build folder: efa on the fake device, and tcp, with the libfabric in FOLDER or else the
# system's. TEST_LONG adds shm, and runs everything on every generation of the device.
# shellcheck source=test/providers/suites.sh
source "$(dirname "$0")/suites.sh"

libfabric_use "${1:-}"
if [[ -n ${TEST_LONG:-} ]]; then
	for model in efa-read 'efa-write nics=8' efa-unsolicited; do
		on_fake "$model" protocol immediate message
		on_fake "$model" faults
		on_fake "${model% *}" hostile efa
	done
	on_fake efa-unsolicited slow_calls
	TEST_PROVIDER=efa-rdm on_fake efa-unsolicited protocol immediate message
	TEST_PROVIDER=shm protocol immediate message
elif ((release < 201)); then
	# make check has run the hostile suites on this one.
	on_fake efa-read protocol message
	on_fake efa-read faults
else
	on_fake 'efa-unsolicited nics=16' protocol immediate
	on_fake efa-unsolicited faults
	on_fake efa-unsolicited hostile efa
	on_fake 'efa-write seed=2' protocol message immediate
	TEST_PROVIDER=efa-rdm on_fake 'efa-write seed=3' protocol immediate
	on_fake 'efa-read seed=4' protocol immediate
	on_fake efa-read faults
fi
launcher=("$(dirname "$0")/../../scripts/launch" 2)
TEST_PROVIDER=tcp protocol immediate ${TEST_LONG:+message}
