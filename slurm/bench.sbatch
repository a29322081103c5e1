#!/bin/bash
# Measures mpicoll beside mpi4py on this cluster, and saves the figures as bench-JOB.json.
#
#   sbatch --nodes=4 --ntasks-per-node=64 slurm/bench.sbatch [options of `mpicoll bench`]
#
# Submit from a shell with your MPI module loaded and your Python environment active.
#SBATCH --job-name=mpicoll-bench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
# Another job on the nodes would disturb the figures.
#SBATCH --exclusive

set -euo pipefail

# pmi2 for MPICH and Intel MPI, pmix for Open MPI; see `srun --mpi=list`.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}
export OMP_NUM_THREADS=1

launch=(srun --kill-on-bad-exit --cpu-bind=cores)

# Puts the MPI library, placement and transports in the log beside the figures.
"${launch[@]}" python -m mpicoll doctor
"${launch[@]}" python -m mpicoll bench --json "bench-$SLURM_JOB_ID.json" "$@"
