#!/usr/bin/env bash
# Proves two Slingshot nodes of four GPUs, then times a decode. ferry's bin folder must be on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=10
set -euo pipefail

export FERRY_PROVIDER=cxi

# ferry would set this for GPUDirect, but MPI or NCCL may start libfabric first.
export FI_CXI_DISABLE_HOST_REGISTER=1
# These make ferry faster, and MPI and NCCL feel them too: see docs/variables.md.
export FI_CXI_ENABLE_WRITEDATA=1 FI_CXI_RX_MATCH_MODE=hybrid FI_MR_CACHE_MONITOR=userfaultfd

srun --nodes=1 --ntasks=1 --network=single_node_vni ferry_info
srun --ntasks=2 --ntasks-per-node=1 --cpus-per-task=16 ferry_info --selftest
srun --cpus-per-task=16 ferry_perf --fp8 --tokens 128 --graph
