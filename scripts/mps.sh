# shellcheck shell=bash
# Starts a private MPS server, until the script exits. Without one, processes that share a GPU take
# turns, at milliseconds a turn.
mps_start() {
	[[ -z ${CUDA_MPS_PIPE_DIRECTORY:-} ]] && command -v nvidia-cuda-mps-control >/dev/null || return 0
	mps=$(mktemp -d)
	export CUDA_MPS_PIPE_DIRECTORY=$mps CUDA_MPS_LOG_DIRECTORY=$mps
	trap 'echo quit | nvidia-cuda-mps-control >&2 || true; rm -rf "$mps"' EXIT
	nvidia-cuda-mps-control -d >&2 || echo "MPS did not start: ranks will take turns" >&2
}
