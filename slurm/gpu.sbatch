#!/bin/bash
# A Python program on GPU nodes, one rank to a GPU. The program calls comm.select_device().
#
#   sbatch --partition=gpu slurm/gpu.sbatch train.py --its --arguments
#
# Keep --ntasks-per-node equal to --gpus-per-node. With --gpus-per-task instead, each rank sees only
# its own GPU, which can stop NCCL from using the direct links between them.
# Submit from a shell with your MPI and CUDA modules loaded and your Python environment active.
#SBATCH --job-name=mpicoll-gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00

set -euo pipefail
: "${1:?name the Python program after the script}"

# pmi2 for MPICH and Intel MPI, pmix for Open MPI; see `srun --mpi=list`.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# NCCL gives the cause of a failure only in its log.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

# On nodes with several networks, name the fast one for MPI and NCCL:
# export MPICOLL_IFACE=ib0

launch=(srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --cpu-bind=cores)

# Stops here if a node's GPUs or NCCL do not work.
"${launch[@]}" python -m mpicoll doctor
"${launch[@]}" python "$@"
