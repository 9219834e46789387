#!/usr/bin/env bash
# From the build folder: takes a safeguard out of the library, and expects a test to notice.
set -euo pipefail

top=$(dirname "$0")/../..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
read -ra flags < <(make -s lint-flags)
read -ra libraries < <(pkg-config --libs hwloc json-c)
mapfile -t objects < <(make -s inner-objects | grep -v ^src/fabric/)
ulimit -c 0

# The arguments are a file of src/fabric, an edit for sed, a test, and words of its failure.
mutant() {
	local copy=$scratch/fabric
	rm -rf "$copy"
	cp -r "$top/src/fabric" "$copy"
	sed -i "$2" "$copy/$1"
	if cmp -s "$copy/$1" "$top/src/fabric/$1"; then
		echo "mutants.sh: '$2' no longer changes $1" >&2
		exit 1
	fi
	cc -I"$scratch" "${flags[@]}" -w -shared -fPIC -pthread "$copy"/*.c "${objects[@]}" \
		"${libraries[@]}" -ldl -Wl,--version-script="$top/src/libferry.map" -o "$scratch/libferry.so.0"
	if LD_PRELOAD=$scratch/libferry.so.0 ./ferry_test --filter "$3" >"$scratch/log" 2>&1 ||
		! grep -aEq "$4" "$scratch/log"; then
		cat "$scratch/log"
		echo "mutants.sh: after '$2', $3 did not fail with '$4'" >&2
		exit 1
	fi
	echo "  caught by $3: $(grep -aEom1 "$4" "$scratch/log")"
}

export TEST_DEVICE=cpu FERRY_TIMEOUT_MS=5000
mutant regions.c 's/fi_mr_enable(\*mr)/0/' 'paced/*between_processes' 'a region that was never enabled'
mutant post.c 's/ | FI_DELIVERY_COMPLETE//' 'paced/*by_message*' 'a plain completion says nothing'
mutant poll.c 's/msg->secret != seal_of(&ep->self, l)/false/' 'strangers/cannot*' 'no peer should send|aborted'
mutant state.h 's/sockets ? seal_of(receiver, sender) : 0/sockets * 0/' 'strangers/cannot*' 'routes from different calls'
mutant leases.c 's/return now_ns < l->lease.ends_ns/return true/' 'joins/*successor' 'routes from different calls'
if [[ -n ${TEST_LIBFABRIC2:-} ]]; then
	export LD_LIBRARY_PATH=$TEST_LIBFABRIC2${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
	mutant endpoint.c 's/result = events_open(ep)/result = 0/' 'efa/a_sender_that_dies*' 'status 0x6'
	mutant send.c 's/l->sent - l->acked >= ep->quota + l->lost/false/' 'hostile/unread*' \
		'more came than it has receives for'
	mutant poll.c 's/ && !ep->o.provider->rules->direct_fabric//' 'efa/a_receive_that*' 'hears nothing|not answer'
fi
echo "All mutants were caught."
