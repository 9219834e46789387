#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS [TARGET...]]
# From the build folder: runs each libFuzzer target that long. An input that fails is kept in fuzz/,
# and the target repeats the failure when given that file.
set -euo pipefail

# shellcheck source=test/support/sanitizer.sh
source "$(dirname "$0")/../support/sanitizer.sh"
seconds=${1:-3}
targets=("${@:2}")
((${#targets[@]})) || targets=(settings routes bootstrap peers)
# The kernels add offsets to the NULL of an array that is absent, and never use the result.
printf '[pointer-overflow]\nsrc:*/src/kernel/*\n' >fuzz.ignored
sanitizer_build fuzz "${targets[*]/#/fuzz_}" --without-criterion --disable-shared CC=clang-14 \
	CFLAGS="-O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all \
	-fsanitize-ignorelist=$PWD/fuzz.ignored"

# Examples spare the fuzzer from guessing whole words.
mkdir -p corpus/{settings,routes,bootstrap,peers}
for text in '256 MiB' '^=cxi0, hsn' 0-3,8 '^init,net' writedata; do
	printf %s "$text" >"corpus/settings/$text"
done
printf '# title\nexpert0,expert1,weight0,weight1\n45,57,0.61,0.39\n6,-1,1,0\n' >corpus/routes/named
printf '"3";"4";0,5;0,5\r\n' >corpus/routes/bare
printf 'token,layer0_e1,2nd expert,num_experts,score\n0,1,2,64,0.5\n' >corpus/routes/others
printf '{"type": "meta"}\n{"topk_ids": [[3, 4]], "topk_weights": [[0.5, 1]]}\n{"topk_ids": [5, -1]}\n' \
	>corpus/routes/json

for target in "${targets[@]}"; do
	sanitized "./fuzz_$target" -max_total_time="$seconds" -timeout=20 "corpus/$target"
	echo "fuzz_$target: $(tail -1 log)"
done
