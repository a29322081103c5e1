#!/bin/bash
# A long run in short allocations. On SIGUSR1 all ranks stop at the same step and save a checkpoint;
# the job then goes back into the queue, and resumes from the checkpoint when it next runs.
#
#   sbatch slurm/preemptible.sbatch --size 8192 --steps 1000000 --output field.npy
#
# Submit from the repository's root, or set PROGRAM to the path of examples/heat.py. Any program
# will do that takes --checkpoints FOLDER, exits with 0 when stopped, and creates FOLDER/finished
# when it is done. To stop and requeue by hand: scancel --signal=USR1 JOB
#SBATCH --job-name=mpicoll-heat
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
#SBATCH --requeue
# Keep the log of earlier runs.
#SBATCH --open-mode=append
# Signal the ranks this many seconds before the time limit: allow for a step and a checkpoint.
# Preemption sends this signal only where the site has set Slurm's send_user_signal option.
# Elsewhere a preempted job resumes from its last periodic checkpoint.
#SBATCH --signal=USR1@180

set -euo pipefail

# pmi2 for MPICH and Intel MPI, pmix for Open MPI; see `srun --mpi=list`.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}
export OMP_NUM_THREADS=1

# A requeued job keeps its id, and so finds this folder again. All nodes must see it.
checkpoints=${CHECKPOINTS:-checkpoints-$SLURM_JOB_ID}

# A failure ends the script here, so a broken program is not requeued for ever.
srun --kill-on-bad-exit --cpu-bind=cores \
  python "${PROGRAM:-examples/heat.py}" --checkpoints "$checkpoints" "$@"

if [[ ! -e $checkpoints/finished ]]; then
  echo "requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
fi
