#!/usr/bin/env bash
# ferry_perf as users run it: ranks that are processes, its JSON, its table and its refusals.
set -euo pipefail

top=$(dirname "$0")/..
launch=$top/scripts/launch
perf=(./ferry_perf --device "${TEST_DEVICE:-cpu}" --iters 2)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "perf.sh: line $LINENO failed" >&2' ERR
export FERRY_PROVIDER=tcp FERRY_RANKS_PER_NODE=2 FERRY_TIMEOUT_MS=20000

# Runs 4 ranks. The first argument is a Python condition on the JSON's fields.
holds() {
	"$launch" 4 "${perf[@]}" --json "${@:2}" | python3 -c '
import json, sys
fields = json.load(sys.stdin)
sys.exit(0 if eval(f"({sys.argv[1]})", {}, fields) else f"not true: {sys.argv[1]}, of {fields}")' "$1"
}

# The first arguments are the exit status, and words that the error must have.
refuses() {
	local status=0

	"$launch" 2 "${perf[@]}" "${@:3}" >"$scratch/out" 2>"$scratch/error" || status=$?
	if ((status != $1)) || ! grep -qF -- "$2" "$scratch/error" || [[ -s $scratch/out ]]; then
		echo "expected status $1 and '$2' from ${*:3}, got $status:" >&2
		cat "$scratch/out" "$scratch/error" >&2
		return 1
	fi
}

for provider in tcp shm; do
	for tokens in 128 700; do
		FERRY_PROVIDER=$provider holds "correct and provider == '$provider' and nodes == 2
			and dispatch_us > 0 and combine_us > 0 and writes > 0 and window_bytes <= 256 << 20
			and least_wire_bytes <= wire_bytes <= 1.05 * least_wire_bytes" \
			--tokens $tokens --hidden 4096 --experts 32 --fp8
	done
done
FERRY_RANKS_PER_NODE=4 holds "correct and provider == 'none' and wire_bytes == 0" --hidden 100
holds "correct" --tokens 0

# Three tokens, dealt two to a rank. Ranks 0 and 1 get AB and CA, and only C crosses to experts 4-7.
# Ranks 2 and 3 get BC and AB, and all but C cross to experts 0-3. That is 4 rows for 4 ranks.
printf '\xef\xbb\xbfTitle\r\n\r\n0;1;0,5;0,5\r\n2;-1;1;0\r\n7;7;0,25;0,5\r\n' >"$scratch/a b.csv"
holds "correct and (experts, topk) == (8, 2) and dispatch_least_wire_bytes == 128" \
	--routes "$scratch/a b.csv" --tokens 2 --hidden 64

"$launch" 2 "${perf[@]}" --hidden 64 | grep -E '^# Wrong bytes +: 0 OK$' >/dev/null
./ferry_perf --help | grep -e --routes >/dev/null

if [[ -f .libs/libferry.so ]]; then
	cc -shared -fPIC -D_GNU_SOURCE -I"$top/include" "$top/test/spoil.c" -ldl -o "$scratch/spoil.so"
	status=0
	"$launch" 2 env LD_PRELOAD="$scratch/spoil.so" ./ferry_perf --device cpu --hidden 64 --json \
		>"$scratch/out" 2>"$scratch/error" || status=$?
	((status == 1))
	grep -qF '"correct": false' "$scratch/out"
	grep -qF "in byte 126 of row 127" "$scratch/error"
fi

refuses 2 "a b.csv, line 5: the id 7 is out of range" --routes "$scratch/a b.csv" --experts 4
refuses 2 "No such file" --routes "$scratch/none"
refuses 2 "--topk is '33'" --topk 33
refuses 2 "--tokens is '12x'" --tokens 12x
refuses 2 "exceed this machine's memory" --tokens 4000000 --hidden 1000000
refuses 2 "needs a GPU" --device cpu --graph
FERRY_RANKS_PER_NODE=1 FERRY_PROVIDER=nonesuch refuses 1 "no usable provider 'nonesuch'"
echo "ferry_perf passed."
