#!/usr/bin/env bash
# Proves two Slingshot nodes of four GPUs, then times a decode. ferry's bin folder must be on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=10
set -euo pipefail

export FERRY_PROVIDER=cxi

# ferry would set these, but MPI or NCCL may start libfabric first.
export FI_CXI_ENABLE_WRITEDATA=1 FI_CXI_DISABLE_HOST_REGISTER=1 FI_CXI_RX_MATCH_MODE=hybrid
export FI_MR_CACHE_MAX_SIZE=-1 FI_MR_CACHE_MONITOR=userfaultfd CXI_FORK_SAFE=1 CXI_FORK_SAFE_HP=1

srun --nodes=1 --ntasks=1 --network=single_node_vni ferry_info
srun --ntasks=2 --ntasks-per-node=1 ferry_info --selftest
srun --cpus-per-task=16 ferry_perf --fp8 --tokens 128 --graph
