#!/usr/bin/env bash
# From the build folder, with torch at hand: installs the Python distribution, and uses it far from the
# checkout. By default that is a wheel made from a source archive; TEST_LONG adds the other two ways.
set -euo pipefail

top=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset LD_LIBRARY_PATH PYTHONPATH
[[ -n ${TEST_LONG:-} ]] || export CONFIGURE_FLAGS='--without-cuda CFLAGS=-O0'
cd "$scratch"

cat >use.py <<'END'
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import deep_ep
import ferry

assert Path(deep_ep.__file__).is_relative_to(sys.argv[1])
maps = Path("/proc/self/maps").read_text()
assert f"{sys.argv[1]}/ferry/lib/libferry.so.0" in maps
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.randn(3, 64).bfloat16()
got = ferry.dispatch(ferry.Group(device="cpu"), x, torch.tensor([[0, 1]] * 3), experts=2)
assert torch.equal(ferry.combine(got.x, got), 2 * x)
END

# pip builds in an environment of its own, which has no torch.
install_and_use() {
	local target=$scratch/site

	python3 -m pip install --quiet --disable-pip-version-check --no-deps --target "$target" "$1"
	[[ -z $(find "$target" -name 'libfabric*') ]]
	PYTHONPATH=$target FERRY_PROFILE=profile GLOO_SOCKET_IFNAME=lo python3 use.py "$target"
	PYTHONPATH=$target "$target/bin/ferry_info" -p shm | grep -x 'provider: shm' >/dev/null
	PYTHONPATH=$target "$target/bin/ferry_report" profile | grep dispatch >/dev/null
	PYTHONPATH=$target "$target/bin/ferry-metrics" | grep '^ferry_ranks' >/dev/null
	# As DeepEP's own would be installed afterwards.
	mkdir "$target/deep_ep"
	echo 'raise ImportError' >"$target/deep_ep/__init__.py"
	PYTHONPATH=$target GLOO_SOCKET_IFNAME=lo "$target/bin/ferry-run" python3 use.py "$target"
	[[ -f $target/ferry_tools/libnccl-profiler-ferry.so ]]
	rm -rf "$target"
	echo "  pip install ${1##*/} works"
}

python3 -m build --outdir . "$top" >log 2>&1 || { cat log && exit 1; }
install_and_use ./ferry_ep-*-py3-none-linux_*.whl
if [[ -n ${TEST_LONG:-} ]]; then
	install_and_use "$top"
	install_and_use "git+file://$top"
fi
