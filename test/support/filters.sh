#!/usr/bin/env bash
# From the build folder: a filter that selects no test is an error, in any of its alternatives.
set -euo pipefail

./ferry_unit --filter '@(divisors|@(rank_map|blame))/*' 2>/dev/null
for filter in 'nothing/*' '@(divisors/*|nothing/*)' '@(divisors|@(blame|nothing))/*'; do
	if output=$(./ferry_unit --filter "$filter" 2>&1); then
		echo "filters.sh: $filter passed" >&2
		exit 1
	fi
	[[ $output == 'No test matches nothing/*' ]]
done
