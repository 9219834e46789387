# shellcheck shell=bash
top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")

# Usage: sanitizer_build FOLDER 'TARGET...' [CONFIGURE_ARGUMENT...]. It stays in the folder,
# or with TEST_BUILD_ONLY ends the script.
sanitizer_build() {
	local targets

	read -ra targets <<<"$2"
	mkdir -p "$1" && cd "$1" || exit
	[[ -f Makefile ]] || "$top/configure" --quiet --without-cuda --without-mpi "${@:3}" >/dev/null
	make -s -j"$(nproc)" "${targets[@]}" >/dev/null
	[[ -z ${TEST_BUILD_ONLY:-} ]] || exit 0
}

# Runs a program that was built with a sanitizer, and shows its output, in `log`, only if it fails.
sanitized() {
	local fixed=()

	# A sanitizer needs addresses that a kernel with much randomness may have given away.
	! setarch -R true 2>/dev/null || fixed=(setarch -R)
	# hwloc's plugins leak when they are unloaded.
	HWLOC_PLUGINS_PATH=/nonexistent "${fixed[@]}" "$@" >log 2>&1 || { cat log && exit 1; }
}
