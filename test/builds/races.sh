#!/usr/bin/env bash
# From the build folder: the steps, the ring, the proxy, the watch and the profile under
# ThreadSanitizer, with faults and masks. Its ranks are slow, so they are few and patient.
set -euo pipefail

# shellcheck source=test/support/sanitizer.sh
source "$(dirname "$0")/../support/sanitizer.sh"
sanitizer_build races "ferry_alone libstandin-fi.la ${TEST_LONG:+ferry_info}" --with-criterion \
	--disable-static CFLAGS='-O1 -g -fsanitize=thread'

export TSAN_OPTIONS='halt_on_error=1 die_after_fork=0' FI_PROVIDER_PATH=$PWD/.libs \
	FERRY_PROFILE=profile FERRY_GDR_FLUSH=on TEST_DEVICE=cpu TEST_RANKS=3 TEST_DEADLINE_MS=2000

# The arguments are a test of test/faults/soak.c, and its seeds.
soak() {
	for seed in "${@:2}"; do
		TEST_SEED=$seed TEST_SEEDS=1 sanitized ./ferry_alone "soak_$1"
	done
}

STANDIN='cxi-2.5 nics=4' TEST_PROVIDER=cxi TEST_RANKS=2 soak calls_are_exact 0 3 ${TEST_LONG:+1 2 4 5 6 7}
soak a_fault_is_blamed_on_its_rank_and_the_rest_make_a_new_group 2 4 ${TEST_LONG:+0 1 3 5 6 7}
soak with_masks_the_rest_stay_exact_and_readmit_it 1 ${TEST_LONG:+0 2 3 4 5 6 7}
if [[ -n ${TEST_LONG:-} ]]; then
	FERRY_WINDOW_BYTES=2M STANDIN='cxi-1.22 nics=8' sanitized ./ferry_info --selftest -p cxi
	FERRY_WINDOW_BYTES=2M sanitized ./ferry_info --selftest -p tcp
fi
rm -r profile
echo "ThreadSanitizer found nothing."
