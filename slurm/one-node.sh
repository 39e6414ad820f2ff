#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Four ranks on one node: sbatch one-node.sh [options of ddp.train]
# ddp run restarts after a hang, requeues before the time limit, and passes on the exit code.
# LAUNCHER=srun or LAUNCHER=mpirun overrules its choice.
set -e
trap '' USR1  # the warning of the time limit, which ddp run will take
# module load openmpi; source .venv/bin/activate

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
exec ddp run --requeue --max-restarts 2 --launcher "${LAUNCHER:-}" -- \
    python -m ddp.train --resume "$@"
