#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A rank for each GPU, over InfiniBand: sbatch gpu-infiniband.sh [options of ddp.train]
# If InfiniBand fails, the restart uses TCP. This script has not run on real hardware.
set -e
trap '' USR1  # the warning of the time limit, which ddp run will take
# module load openmpi; source .venv/bin/activate

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
# RDMA pins memory, and SLURM gives the ranks this shell's limits.
ulimit -l unlimited || echo "Locked memory is limited here: see ddp doctor." >&2
exec ddp run --requeue --max-restarts 2 --launcher "${LAUNCHER:-}" --transport ib -- \
    python -m ddp.train --device cuda --resume "$@"
