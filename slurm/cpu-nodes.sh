#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A rank for each socket: sbatch cpu-nodes.sh [options of ddp.train]
# Set --ntasks-per-node to a node's sockets, and --cpus-per-task to a socket's cores.
set -e
trap '' USR1  # the warning of the time limit, which ddp run will take
# module load openmpi; source .venv/bin/activate

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
exec ddp run --requeue --max-restarts 2 --launcher "${LAUNCHER:-}" --bind socket -- \
    python -m ddp.train --resume "$@"
