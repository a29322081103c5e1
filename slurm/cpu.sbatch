#!/bin/bash
# A Python program on CPU nodes, one rank to a core.
#
#   sbatch slurm/cpu.sbatch solver.py --its --arguments
#
# Options to sbatch override those below: sbatch --nodes=16 --ntasks-per-node=128 ...
# Submit from a shell with your MPI module loaded and your Python environment active.
#SBATCH --job-name=mpicoll
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00

set -euo pipefail
: "${1:?name the Python program after the script}"

# How ranks find each other: pmi2 for MPICH and Intel MPI, pmix for Open MPI, cray_shasta for Cray
# MPICH. `srun --mpi=list` shows what the cluster has.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}

# Otherwise each rank's BLAS may start a thread for every core of the node.
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# --kill-on-bad-exit ends the job when a rank is killed, as by the out-of-memory killer.
# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --cpu-bind=cores python "$@"
