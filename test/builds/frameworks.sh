#!/usr/bin/env bash
# From the build folder: makes the manylinux wheel, installs it beside the frameworks and DeepEP, and
# runs their own dispatchers on it under ferry-run. WHEEL may name a wheel that has been made.
set -euo pipefail

top=$(realpath "$(dirname "$0")/../..")
tests=$top/python/tests/frameworks python=$PWD/frameworks/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset LD_LIBRARY_PATH PYTHONPATH PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_QUIET=1

[[ -x $python ]] || micromamba create -q -y -p "$PWD/frameworks" -c conda-forge python=3.12 pip >/dev/null
"$python" -m pip install --no-deps --no-compile -r "$tests/requirements.txt"
[[ -n ${WHEEL:-} ]] || "$top/scripts/wheel" "$scratch"
wheel=$(realpath "${WHEEL:-$(echo "$scratch"/*.whl)}")
rival=$(grep -i '^sgl.deep.ep==' "$tests/requirements.txt")
cd "$scratch"

# The arguments are installed in turn, into a new environment that sees the frameworks.
environment_make() {
	rm -rf venv
	"$python" -m venv --system-site-packages venv
	for package; do
		venv/bin/pip install --no-deps --ignore-installed "$package"
	done
	venv/bin/python -c 'import importlib.util as u; assert "ferry" not in u.find_spec("deep_ep").origin'
	venv/bin/ferry-run venv/bin/python -c 'import deep_ep; assert "ferry" in deep_ep.__version__'
	echo "  ferry-run gives ferry after installing ${*##*/}"
}
environment_make "$rival" "$wheel"
environment_make "$wheel" "$rival"

# vLLM and SGLang cannot share a process.
for file in "$tests"/test_*.py; do
	[[ ${TEST_DEVICE:-} != gpu || $file == *@(megatron|nccl_ep)* ]] || continue
	venv/bin/ferry-run venv/bin/python -m pytest -q -W ignore "$file"
done
