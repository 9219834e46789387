# shellcheck shell=bash
# Runs a program that was built with a sanitizer, and shows its output, in `log`, only if it fails.
sanitized() {
	local fixed=()

	# A sanitizer needs addresses that a kernel with much randomness may have given away.
	! setarch -R true 2>/dev/null || fixed=(setarch -R)
	# hwloc's plugins leak when they are unloaded.
	HWLOC_PLUGINS_PATH=/nonexistent "${fixed[@]}" "$@" >log 2>&1 || { cat log && exit 1; }
}
