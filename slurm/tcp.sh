#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# TCP, whatever else the nodes have: sbatch tcp.sh [options of ddp.train]
# It takes a network that all nodes share. To name one, set DDP_IFACE=eth0 or 10.1.0.0/16.
set -e
trap '' USR1  # the warning of the time limit, which ddp run will take
# module load openmpi; source .venv/bin/activate

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
exec ddp run --requeue --max-restarts 2 --launcher "${LAUNCHER:-}" --transport tcp -- \
    python -m ddp.train --resume "$@"
