#!/usr/bin/env bash
# From the build folder: searches all states of the models, and expects their mutants to fail.
# TEST_LONG=1 adds larger layouts, which take minutes and up to 4 GB.
set -euo pipefail

models=$(realpath "$(dirname "$0")") model=protocol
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
	*'assertion violated  !(stray)'*) echo 'stray access' ;;
	*'assertion violated  !(late_write)'*) echo 'late write' ;;
	*'pan:1: invalid end state'*) echo deadlock ;;
	*'Search not completed'*) echo 'another fault' ;;
	*'errors: 0'*) echo correct ;;
	*) echo 'no result' ;;
	esac
}

# The arguments are the expected verdict, and what is being searched.
expect() {
	local expected=$1 found
	shift
	nice ./pan -n -w22 >log 2>&1 || true
	found=$(verdict)
	if [[ $found != "$expected" ]]; then
		cat log
		echo "model.sh: with $*, expected '$expected' and found '$found'" >&2
		exit 1
	fi
	echo "  $found, $(awk '/states, stored/ { print $1 }' log) states: $*"
}

# The arguments are the model's parameters.
search() {
	spin "${@/#/-D}" -a "$models/$model.pml"
	cc "$optimise" -w -DSAFETY -DNOREDUCE -DVECTORSZ=2048 -DMEMLIM=3800 pan.c -o pan
	expect correct "$@"
}

# Repeats the last search with a mutant. The arguments are its name, and the expected verdict.
mutant() (
	export "$1=1"
	expect "$2" "the same, and $1"
)

search NODES=11 CALLS=overlapped LARGE=52 SMALL=10 SHORT=01
mutant ONE_CHANNEL deadlock
mutant TRUSTED_ORDER 'wrong chunk'
search NODES=11 CALLS=in_a_row LARGE=93 SMALL=10 ROUNDS=2 EACH=2 SHORT=10 FIXED=10
mutant NO_EMPTY_CHUNK deadlock
mutant NO_SOURCE_WAIT 'wrong chunk'
search NODES=21 CALLS=in_a_row LARGE=125 SMALL=101 SHORT=101 FIXED=100 IN_PLACE=110 SPLIT=010
mutant NO_CREDIT_WAIT overwrite
mutant KERNEL_CREDIT deadlock
mutant LOAN_IN_ROUNDS deadlock
search NODES=21 CALLS=decodes LARGE=1 SMALL=20 DIRECT=2 IN_PLACE=100 SPLIT=010
mutant NO_ASKING deadlock
search NODES=11 CALLS=in_a_row LARGE=62 SMALL=10 SHORT=10 RIDING=11
mutant EARLY_PLAN deadlock
# Only from 2+2 on does a credit speak for a local peer that has no link to the sender.
search NODES=22 CALLS=layer LARGE=3000 ROUNDS=2
# Ranks 0 and 1 offer fixed sections in the small dispatch, and make grants in the large one.
# Rank 2 expects one chunk in the small one, and rank 0 sends three.
search NODES=3 CALLS=in_a_row LARGE=526 SMALL=301 SHORT=101 FIXED=110 IN_PLACE=110
mutant NO_LOCAL_WAIT overwrite
mutant NO_OFFER_WAIT 'stray access'
mutant NO_GRANT_WAIT 'stray access'
mutant NO_PULL_WAIT 'stray access'
mutant LATE_GRANT deadlock
mutant NO_LATER_PULL overwrite
search NODES=3 CALLS=overlapped LARGE=526 SMALL=301 SHORT=011 FIXED=010 IN_PLACE=110
mutant NO_LOAN_WAIT 'stray access'
mutant NO_LOAN_RETURN deadlock
model=stamped search RANKS=2 CALLS=5
mutant NO_CREDIT_WAIT overwrite
mutant NO_SWEEP 'wrong chunk'
mutant NO_INTENT deadlock
model=stamped search RANKS=2 CALLS=3 LENDS=1
mutant NO_LOAN_WAIT 'stray access'
model=stamped search RANKS=2 CALLS=3 OFFERS=1
mutant NO_OFFER_WAIT 'stray access'
model=ring search THREADS=1 PUTS=3 CHUNKS=5
mutant NO_ROOM_WAIT overwrite
mutant NO_CELL_WAIT overwrite
mutant ONE_LAP 'wrong chunk'
mutant EARLY_RETIRE 'stray access'
mutant NO_PUT_CREDIT 'wrong chunk'
mutant TRUSTED_ORDER 'wrong chunk'
model=views search VICTIM=0
mutant NO_HEIR deadlock
mutant NO_SETTLING 'wrong chunk'
mutant NO_LOSS deadlock
mutant ONE_KEY 'wrong chunk'
model=views search VICTIM=1
model=views search VICTIM=2

if [[ ${TEST_LONG:-} == 1 ]]; then
	optimise=-O1
	model=stamped search RANKS=3 CALLS=1
	model=ring search THREADS=2 PUTS=2 CHUNKS=2
	search NODES=22 CALLS=layer LARGE=3000 ROUNDS=2 IN_PLACE=0110
	mutant LONE_CREDIT overwrite
	search NODES=11 CALLS=layer LARGE=62 EARLY_CREDITS
	search NODES=11 CALLS=in_a_row LARGE=93 SMALL=28 EACH=2 SHORT=01 FIXED=01
	search NODES=11 CALLS=overlapped LARGE=96 SMALL=25
	search NODES=11 CALLS=overlapped LARGE=97 SMALL=15 ROUNDS=2 EACH=2
	search NODES=21 CALLS=in_a_row LARGE=958 SMALL=120 SHORT=011 FIXED=001 IN_PLACE=100
	search NODES=21 CALLS=overlapped LARGE=303 SMALL=10 ROUNDS=2 IN_PLACE=110
	search NODES=21 CALLS=overlapped LARGE=5 SMALL=100 IN_PLACE=010
	search NODES=111 CALLS=in_a_row LARGE=413 SMALL=120 ROUNDS=2
	search NODES=22 CALLS=in_a_row LARGE=3013 SMALL=1200 ROUNDS=2 IN_PLACE=1011 SPLIT=0010
	search NODES=22 CALLS=layer LARGE=5001
	search NODES=22 CALLS=layer LARGE=1020 RIDING=1101 IN_PLACE=0110
	search NODES=31 CALLS=in_a_row LARGE=3013 SMALL=1201 ROUNDS=2
	search NODES=11 CALLS=decodes LARGE=53 SMALL=21 DIRECT=2
	search NODES=21 CALLS=decodes LARGE=103 SMALL=121 DIRECT=2 SHORT=100 FIXED=100
	search NODES=22 CALLS=decodes LARGE=2000 SMALL=101 DIRECT=1 ROUNDS=2
	search NODES=4 CALLS=decodes LARGE=5206 SMALL=1011 DIRECT=1 IN_PLACE=1101 SPLIT=0110
	search NODES=4 CALLS=in_a_row LARGE=5206 SMALL=3014 SHORT=0110 FIXED=1100 IN_PLACE=1111 SPLIT=0001
	search NODES=4 CALLS=overlapped LARGE=5206 SMALL=3014 SHORT=0110 FIXED=1100 IN_PLACE=1011
fi
echo "The models hold, and all their mutants were caught."
