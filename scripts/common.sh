# shellcheck shell=bash
# What the other scripts share. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
top=$PWD

# Installs those of these Debian packages that are missing.
install_missing() {
	local package missing=() as_root=()

	if ! command -v dpkg-query >/dev/null; then
		echo "This is not Debian or Ubuntu: make sure that you have the likes of $*" >&2
		return
	fi
	for package; do
		[[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	((EUID == 0)) || as_root=(sudo)
	echo "Installing ${missing[*]}" >&2
	"${as_root[@]}" apt-get -qq update
	"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs these from PyPI into build/venv, and puts its programs on the path.
pip_install() {
	if [[ ! -x $top/build/venv/bin/pip ]]; then
		python3 -c 'import ensurepip' 2>/dev/null || install_missing python3-venv
		python3 -m venv --system-site-packages "$top/build/venv"
	fi
	"$top/build/venv/bin/pip" install --quiet --no-compile --disable-pip-version-check "$@"
	PATH=$top/build/venv/bin:$PATH
}

# What the Python tests and mypy need. A torch that is installed already is used as it is.
python_install() {
	local torch=torch==2.11.0

	python3 -c 'import torch' 2>/dev/null && torch=torch
	# Only what is imported gets compiled, and then once.
	unset PYTHONDONTWRITEBYTECODE
	pip_install "$torch" numpy matplotlib mpi4py pytest prometheus-client build mypy==2.5.0 types-setuptools
}

has_gpu() {
	[[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]
}

builds_for_gpus() {
	grep -q 'define HAVE_CUDA 1' "$top/build/config.h"
}

# Builds in build/, configured with these arguments. Does only what is out of date.
build() {
	install_missing gcc libc6-dev make autoconf automake libtool pkg-config libfabric-dev \
		libhwloc-dev libjson-c-dev libopenmpi-dev openmpi-bin
	if has_gpu && ! PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v nvcc >/dev/null; then
		install_missing nvidia-cuda-toolkit ||
			echo "There is a GPU but no CUDA toolkit: building for CPU ranks alone" >&2
	fi
	[[ -x configure ]] || autoreconf --install
	mkdir -p build
	if [[ ! -f build/Makefile || $(cat build/arguments 2>/dev/null) != "$*" ]]; then
		(cd build && ../configure --quiet "$@" && echo "$*" >arguments)
	fi
	make -s -C build -j"$(nproc)"
}

# The build of the tests and the linters. Each architecture takes nvcc about a minute, so where no GPU
# would run them only a long run compiles all.
build_to_check() {
	local archs=()

	[[ -n ${TEST_LONG:-} ]] || has_gpu || archs=(--with-cuda-arch=90)
	build --with-mpi --with-criterion --enable-werror "${archs[@]}"
}
