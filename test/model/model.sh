#!/usr/bin/env bash
# From the build folder: searches all states of protocol.pml, and expects its mutants to fail.
# TEST_LONG=1 adds larger layouts, which take minutes and up to 4 GB.
set -euo pipefail

model=$(realpath "$(dirname "$0")/protocol.pml")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# A small search takes less time than optimising it would.
optimise=-O0

# The order matters: a search that was cut short also reports no errors.
verdict() {
	case $(<log) in
	*'depth too small'* | *'out of memory'* | *'MEMLIM bound'*) echo 'cut short' ;;
	*'assertion violated  !(overwrite)'*) echo overwrite ;;
	*'assertion violated  !(wrong_chunk)'*) echo 'wrong chunk' ;;
	*'pan:1: invalid end state'*) echo deadlock ;;
	*'Search not completed'*) echo 'another fault' ;;
	*'errors: 0'*) echo correct ;;
	*) echo 'no result' ;;
	esac
}

# The arguments are the expected verdict, and the model's parameters.
search() {
	local expected=$1 found
	shift
	spin "${@/#/-D}" -a "$model"
	cc "$optimise" -w -DSAFETY -DNOREDUCE -DVECTORSZ=2048 -DMEMLIM=3800 pan.c -o pan
	nice ./pan -n -w22 >log 2>&1 || true
	found=$(verdict)
	if [[ $found != "$expected" ]]; then
		cat log
		echo "model.sh: with $*, expected '$expected' and found '$found'" >&2
		exit 1
	fi
	echo "  $found, $(awk '/states, stored/ { print $1 }' log) states: $*"
}

search correct NODES=11 CALLS=overlapped LARGE=52 SMALL=10
search correct NODES=11 CALLS=in_a_row LARGE=93 SMALL=10 ROUNDS=2 EACH=2
search correct NODES=21 CALLS=in_a_row LARGE=125 SMALL=101
# Only from 2+2 on does a credit speak for a local peer that has no link to the sender.
search correct NODES=22 CALLS=layer LARGE=3000 ROUNDS=2
search overwrite NO_CREDIT_WAIT NODES=21 CALLS=in_a_row LARGE=125 SMALL=101
search deadlock KERNEL_CREDIT NODES=21 CALLS=in_a_row LARGE=125 SMALL=101
search deadlock ONE_CHANNEL NODES=11 CALLS=overlapped LARGE=52 SMALL=10

if [[ ${TEST_LONG:-} == 1 ]]; then
	optimise=-O1
	search overwrite NO_LOCAL_WAIT NODES=21 CALLS=in_a_row LARGE=125 SMALL=101
	search overwrite LONE_CREDIT NODES=22 CALLS=layer LARGE=3000 ROUNDS=2
	search 'wrong chunk' TRUSTED_ORDER NODES=11 CALLS=overlapped LARGE=52 SMALL=10
	search correct NODES=11 CALLS=layer LARGE=62 EARLY_CREDITS
	search correct NODES=11 CALLS=in_a_row LARGE=93 SMALL=28 EACH=2
	search correct NODES=11 CALLS=overlapped LARGE=96 SMALL=25
	search correct NODES=11 CALLS=overlapped LARGE=97 SMALL=15 ROUNDS=2 EACH=2
	search correct NODES=21 CALLS=in_a_row LARGE=958 SMALL=120
	search correct NODES=21 CALLS=overlapped LARGE=303 SMALL=10 ROUNDS=2
	search correct NODES=21 CALLS=overlapped LARGE=5 SMALL=100
	search correct NODES=111 CALLS=in_a_row LARGE=413 SMALL=120 ROUNDS=2
	search correct NODES=22 CALLS=in_a_row LARGE=3013 SMALL=1200 ROUNDS=2
	search correct NODES=22 CALLS=layer LARGE=5001
	search correct NODES=31 CALLS=in_a_row LARGE=3013 SMALL=1201 ROUNDS=2
fi
echo "The model holds, and all its mutants were caught."
