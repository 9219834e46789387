#!/usr/bin/env bash
# Proves a job on two Slingshot nodes of four GPUs, and then trains on it. Submit it from ferry's
# checkout, with the Python that has ferry on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --time=20
set -euo pipefail

export FERRY_PROVIDER=${FERRY_PROVIDER:-cxi}
# These make ferry faster, and NCCL's plugin feels them too: see docs/variables.md.
export FI_CXI_ENABLE_WRITEDATA=1 FI_CXI_RX_MATCH_MODE=hybrid FI_MR_CACHE_MONITOR=userfaultfd

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# All ranks are in one step, which has one VNI, and each torchrun sees all of its node's GPUs.
launch() {
	# shellcheck disable=SC2016
	srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit ferry-run \
		sh -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
		--nnodes="${#hosts[@]}" --nproc-per-node="${SLURM_GPUS_PER_NODE##*:}" \
		--master-addr="${hosts[0]}" --master-port=$((29000 + SLURM_JOB_ID % 1000)) "$@"
}

launch -m ferry selftest
launch examples/train_moe.py "$@"
