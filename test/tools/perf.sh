#!/usr/bin/env bash
# ferry_perf as users run it: ranks that are processes, its JSON, its table and its refusals.
set -euo pipefail

top=$(dirname "$0")/../..
launch=$top/scripts/launch
perf=(./ferry_perf --device "${TEST_DEVICE:-cpu}" --iters 2)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "perf.sh: line $LINENO failed" >&2' ERR
export FERRY_PROVIDER=tcp FERRY_RANKS_PER_NODE=2 FERRY_TIMEOUT_MS=20000

# Runs 4 ranks. The first argument is a Python condition on the JSON's fields, for each of `lines`.
holds() {
	"$launch" "${ranks:-4}" "${perf[@]}" --json "${@:2}" | python3 -c '
import json, sys
lines = [json.loads(line) for line in sys.stdin]
for fields in lines or sys.exit("no output"):
    if not eval(f"({sys.argv[1]})", {"lines": lines, **fields}):
        sys.exit(f"not true: {sys.argv[1]}, of {fields}")' "$1"
}

# The first arguments are the exit status, and words that the error must have. mpirun takes seconds
# to end a job that failed, so bad options go without it.
refuses() {
	local status=0 start=("$launch" 2)

	[[ $2 != --* ]] || start=()
	"${start[@]}" "${perf[@]}" "${@:3}" >"$scratch/out" 2>"$scratch/error" || status=$?
	if ((status != $1)) || ! grep -qF -- "$2" "$scratch/error" || [[ -s $scratch/out ]]; then
		echo "expected status $1 and '$2' from ${*:3}, got $status:" >&2
		cat "$scratch/out" "$scratch/error" >&2
		return 1
	fi
}

for provider in tcp shm; do
	FERRY_PROVIDER=$provider holds "correct and provider == '$provider' and nodes == 2
		and dispatch_us > 0 and combine_us > 0 and writes > 0 and window_bytes <= 256 << 20
		and least_wire_bytes <= wire_bytes <= 1.05 * least_wire_bytes
		and [line['mode'] for line in lines] == ['decode', 'prefill']
		and (route_us is None) == (mode == 'decode')
		and [(rival['name'], rival['correct']) for rival in against] == [('mpi', True), ('raw', True)]
		and wire_limit_from == 'raw' and combine_wire_limit_us == against[1]['combine_us'] > 0" \
		--tokens 128,700 --hidden 4096 --experts 32 --fp8 --against mpi,raw
done
FERRY_RANKS_PER_NODE=4 holds "correct and provider == 'none' and wire_bytes == 0
	and wire_limit_us is None and [rival['name'] for rival in against][-1] == 'mpi'" \
	--hidden 100 --against all 2>"$scratch/error"
grep -qF "skipping raw: one node has no wire" "$scratch/error"

# Nodes of 2 and 1: the lone rank lands both the others' tokens.
ranks=3 holds "correct and late_weights and [line['tokens'] for line in lines] == [0, 3, 6, 12, 20] * 3
	and [line['routing'] for line in lines[::5]] == ['uniform', 'node-limited', 'skewed']
	and (tokens < 20 or busiest_wire_bytes > 1.5 * least_wire_bytes)" \
	--tokens 0,3:20 --routing uniform,node-limited,skewed --late-weights --hidden 200 --against raw,mpi

holds "correct and combine == 'fp8' and combine_least_wire_bytes == dispatch_least_wire_bytes
	and combine_wire_bytes < 1.05 * combine_least_wire_bytes" --fp8 --combine fp8 --tokens 200 --hidden 1024

holds "correct and masks and nodes == 2 and dispatch_wire_bytes < 1.05 * dispatch_least_wire_bytes
	and combine_wire_bytes < 1.05 * combine_least_wire_bytes" --masks --tokens 128,300 --hidden 2048

holds "correct and in_place and [line['mode'] for line in lines] == ['decode', 'decode', 'prefill']" \
	--in-place --fp8 --tokens 0,8,300 --hidden 256
for place in '' --in-place; do
	holds "correct and mode == 'sections' and fp8 and route_us is None and in_place == bool('$place')
		and [(line['tokens'], line['max_tokens']) for line in lines] == [(1, 128), (200, 200)]
		and all(rival['correct'] for rival in against)" \
		--mode sections $place --tokens 1,200 --hidden 256 --against mpi,raw
done
"$launch" 2 "${perf[@]}" --hidden 64 --tokens 3 --mode sections --in-place >"$scratch/out"
grep -q 'in place yes$' "$scratch/out"
grep -q '^# sections, uniform' "$scratch/out"
grep -Eq '^ +3 ferry +round trip' "$scratch/out"

# One node stands for 64. A rank that is late with a credit sends that apart.
ranks=2 holds "correct and (ranks, nodes) == (128, 64) and [line['tokens'] for line in lines] == [1, 40, 300]
	and wire_bytes > least_wire_bytes > 0 and (tokens > 1 or 2 * 63 <= writes <= 4 * 63)" \
	--mirror 64 --tokens 1,40,300 --hidden 64

# A token's 32 experts fill 4 of the 6 nodes, its own or not.
ranks=6 FERRY_RANKS_PER_NODE=1 holds "correct and 3 <= dispatch_least_wire_bytes / (50 * 128) <= 4" \
	--routing node-limited --tokens 50 --hidden 64 --experts 48 --topk 32

# Three tokens, dealt two to a rank. Ranks 0 and 1 get AB and CA, and only C crosses to experts 4-7.
# Ranks 2 and 3 get BC and AB, and all but C cross to experts 0-3. That is 4 rows for 4 ranks.
printf '\xef\xbb\xbfTitle\r\n\r\n0;1;0,5;0,5\r\n2;-1;1;0\r\n7;7;0,25;0,5\r\n' >"$scratch/a b.csv"
# Rank 3 sends two of them, and rank 1 lands those.
holds "correct and (experts, topk) == (8, 2) and dispatch_least_wire_bytes == 128
	and dispatch_busiest_wire_bytes == 256 and routing == 'replayed' and link_latency_us == 5
	and (dispatch_wire_limit_us, dispatch_mean_wire_limit_us) == (25.6, 12.8)" \
	--routes "$scratch/a b.csv" --tokens 2 --hidden 64 --link-gb-per-s 0.01 --link-latency-us 5

printf 'token,layer,expert0,expert1\n0,0,40,41\n1,0,42,47\n' >"$scratch/named.csv"
holds "correct and (experts, topk) == (48, 2)" --routes "$scratch/named.csv" --topk 2 --hidden 64
printf '{"top_k": 3}\n{"topk_ids": [4, 11, 0], "topk_weights": [0.5, 0.25, 0.25]}\n' >"$scratch/a.jsonl"
holds "correct and (experts, topk) == (12, 3)" --routes "$scratch/a.jsonl" --hidden 64

"$launch" 2 "${perf[@]}" --hidden 64 | grep -E '^# Wrong bytes +: 0 OK$' >/dev/null
for option in --routes --in-place sections; do
	./ferry_perf --help | grep -e $option >/dev/null
done

# make check builds this one.
for spoilt in "ferry: the combine's out has .* in byte 126 of row 127" "mpi: byte 5 of row 0" \
	"raw: byte 7 of a write"; do
	status=0
	SPOIL=${spoilt%%:*} FERRY_RANKS_PER_NODE=1 "$launch" 2 ./ferry_perf_spoilt --device cpu \
		--hidden 64 --iters 2 --against mpi,raw --json >"$scratch/out" 2>"$scratch/error" || status=$?
	((status == 1))
	grep -q '^{ "correct": false' "$scratch/out"
	grep -q "wrong result from $spoilt" "$scratch/error"
done

refuses 2 "a b.csv, line 5: the id 7 is out of range" --routes "$scratch/a b.csv" --experts 4
refuses 2 "No such file" --routes "$scratch/none"
refuses 2 "--topk is '33'" --topk 33
refuses 2 "--tokens is '12x'" --tokens 12x
refuses 2 "--tokens is '8:4'" --tokens 8:4
refuses 2 "--mode is 'section'" --mode section
refuses 2 "expected bf16 or fp8" --combine fp4
refuses 2 "--late-weights needs --mode decode" --late-weights --mode sections
refuses 2 "--routing has 'even'" --routing skewed,even
refuses 2 "--routing replayed needs --routes" --routing replayed
refuses 2 "--against needs real nodes" --mirror 4 --against mpi
refuses 2 "--link-gb-per-s is 'nan'" --link-gb-per-s nan
refuses 2 "--late-weights needs --mode decode" --late-weights --tokens 129
refuses 2 "cannot time nccl-alltoall: NCCL needs GPUs" --device cpu --against nccl-alltoall
refuses 2 "exceed this machine's memory" --tokens 4000000 --hidden 1000000
refuses 2 "needs a GPU" --device cpu --graph
FERRY_RANKS_PER_NODE=1 FERRY_PROVIDER=nonesuch refuses 1 "no usable provider 'nonesuch'"

# The benchmarks' script, its plots and its table. Here tcp stands in for the emulated link.
"$top/scripts/bench" -t -b . -o "$scratch" sweep rivals >/dev/null 2>"$scratch/error" ||
	{ cat "$scratch/error" >&2 && false; }
"$launch" 4 "${perf[@]}" --json --tokens 8,200 --hidden 256 --link-gb-per-s 1 >"$scratch/paced.jsonl"
cp "$scratch/paced.jsonl" "$scratch/cluster.jsonl"
python=$(PATH=venv/bin:$PATH command -v python3)
if "$python" -c 'import matplotlib' 2>/dev/null; then
	"$python" -B "$top/perf/plots.py" "$scratch" >"$scratch/out"
	grep -qF '10 tokens take' "$scratch/out"
	grep -Eq '^\| 2 nodes of 2, 1 GB/s \| [0-9,]+ \([0-9]+\) \| [0-9.]+% \|$' "$scratch/out"
	for plot in sweep rivals paced; do
		grep -qF '</svg>' "$scratch/$plot.svg"
	done
else
	echo "SKIP the plots: there is no matplotlib"
fi
echo "ferry_perf passed."
