#!/usr/bin/env bash
# From the build folder: the kernels, the ring, the proxy, the watchdog and the profile under
# ThreadSanitizer, with faults and masks. Its ranks are slow, so they are few and patient.
#
# Coops have several threads here, as on a GPU. A GPU also has two atomics that follow a coop's reads
# but not its writes, which ThreadSanitizer cannot be told of. So the calls run twice. With those two
# as releases there may be no race at all. With them relaxed, as they are on a GPU, there may be
# only a write that follows a read.
set -euo pipefail

# shellcheck source=test/support/sanitizer.sh
source "$(dirname "$0")/../support/sanitizer.sh"
tsan='-O1 -g -fsanitize=thread'
sanitizer_build races "ferry_alone libfake-efa.la ${TEST_LONG:+ferry_info}" --with-criterion \
	--disable-static CFLAGS="$tsan" CPPFLAGS="-iquote $top/test/builds/coops"

fake=$PWD/.libs/libfake-efa.so
export TSAN_OPTIONS='halt_on_error=1 die_after_fork=0' FI_EFA_ENABLE_SHM_TRANSFER=0 \
	FERRY_PROFILE=profile FERRY_GDR_FLUSH=on TEST_DEVICE=cpu TEST_RANKS=3 TEST_DEADLINE_MS=2000

# The arguments are a test of test/faults/soak.c, and its seeds.
soak() {
	for seed in "${@:2}"; do
		TEST_SEED=$seed TEST_SEEDS=1 sanitized ./ferry_alone "soak_$1"
	done
}

# These two run `paths`, or the walk of each seed that they are given.
calls_released() (
	export FAKE_NIC='efa-write nics=4' TEST_PROVIDER=efa
	for call; do
		if [[ $call == paths ]]; then
			LD_PRELOAD=$fake sanitized ./ferry_alone paths_are_exact
		else
			LD_PRELOAD=$fake soak calls_are_exact "$call"
		fi
	done
)

# The arguments are a command. Each process reports to its own file, or their lines would mix.
relaxed() {
	rm -rf reports && mkdir reports && touch reports/none
	TEST_RELAXED=1 TSAN_OPTIONS='exitcode=0 die_after_fork=0 log_path=reports/of' "$@"
	# An addition is a read too: its thread has had the old value. The words that coop_end()
	# resets get only additions, so there it does not matter if their stack is lost.
	awk -v RS='==================\n' -v excused="${excused:-^$}" '
		/WARNING: ThreadSanitizer/ && $0 !~ excused && !/Previous (atomic )?read/ &&
		!/Previous atomic write[^#]*#0 add_after_reads/ &&
		!(/Write of size[^#]*#0 coop_end / && /Previous atomic write/) { print; found = 1 }
		END { exit found }' reports/* || exit 1
}

calls_relaxed() {
	for call; do
		relaxed calls_released "$call"
	done
}

# The last run took each of these. coops/kernel/arch/cpu_coop.h says what they are.
paths_check() {
	for path in lone short long boxed tagged tagged-offer direct staged sparse offer loan; do
		if ! grep -qx "path: $path" log; then
			echo "races.sh: no call took the path '$path'" >&2
			exit 1
		fi
	done
}

# The arguments are one of those two, a header of src/kernel, and an edit for sed that makes a race.
mutant() {
	local flags objects libraries

	rm -rf mutant && mkdir -p "mutant/kernel/$(dirname "$2")"
	sed "$3" "$top/src/kernel/$2" >"mutant/kernel/$2"
	if cmp -s "$top/src/kernel/$2" "mutant/kernel/$2"; then
		echo "races.sh: '$3' changes nothing in $2" >&2
		exit 1
	fi
	read -ra flags <<<"$tsan $(make -s lint-flags)"
	read -ra libraries < <(pkg-config --libs hwloc json-c)
	mapfile -t objects < <(make -s inner-objects | grep -v '^src/cpu/.*-cpu.o$')
	cc -iquote mutant -iquote "$top/test/builds/coops" "${flags[@]}" -w -fPIC -shared \
		"$top/src/cpu/cpu.c" "${objects[@]}" "${libraries[@]}" \
		-Wl,--version-script="$top/src/libferry.map" -o mutant/libferry.so.0
	cp .libs/ferry_alone mutant/
	if (cd mutant && LD_LIBRARY_PATH=. "$1" paths) >mutant/out || ! grep -q 'data race' mutant/out; then
		echo "races.sh: $1 found no race after '$3' in $2" >&2
		exit 1
	fi
}

calls_released paths
paths_check
calls_released 0 2 3 ${TEST_LONG:+$(seq 4 40)}
calls_relaxed paths 0 2 ${TEST_LONG:+$(seq 3 40)}
for test in a_free_waits_for_those_under_way a_full_ring_pushes_back_also_on_dispatches_and_combines; do
	sanitized ./ferry_alone "puts_$test"
done
[[ -z ${TEST_LONG:-} ]] || sanitized ./ferry_alone overlap_the_results_have_the_same_bits_on_every_path
soak a_fault_is_blamed_on_its_rank_and_the_rest_make_a_new_group 2 4 ${TEST_LONG:+0 1 3 5 6 7}
for seed in 6 ${TEST_LONG:+0 1 2 3 4 5 7}; do
	soak with_masks_the_rest_stay_exact_and_readmit_it "$seed"
	# A lost node's late writes, and what it would be sent, share a buffer that nobody reads.
	excused='memcpy.*#3 endpoint_poll ' relaxed soak with_masks_the_rest_stay_exact_and_readmit_it "$seed"
done
if [[ -n ${TEST_LONG:-} ]]; then
	mutant calls_released combine/direct.h '/combine_headers_write(coop, span);/{n;d}'
	mutant calls_relaxed dispatch/report.h 's/store_release_gpu/store_after_reads_sys/'
	FERRY_WINDOW_BYTES=2M FAKE_NIC='efa-write nics=8' LD_PRELOAD=$fake sanitized ./ferry_info --selftest -p efa
	FERRY_WINDOW_BYTES=2M sanitized ./ferry_info --selftest -p tcp
fi
rm -rf profile mutant reports
echo "ThreadSanitizer found nothing${TEST_LONG:+, and caught both mutants}."
