#!/usr/bin/env bash
# Proves two EFA instances of eight GPUs, then times a decode. ferry's bin folder must be on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --exclusive
#SBATCH --time=10
set -euo pipefail

export FERRY_PROVIDER=efa
export LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/efa/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# ferry would set this before Linux 5.13, but MPI or NCCL may start libfabric first.
export FI_EFA_FORK_SAFE=1

srun --nodes=1 --ntasks=1 ferry_info
srun --ntasks=2 --ntasks-per-node=1 --cpus-per-task=12 ferry_info --selftest
srun --mpi=pmix --cpus-per-task=12 ferry_perf --fp8 --tokens 128 --graph
