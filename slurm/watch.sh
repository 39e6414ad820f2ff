#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00

# An unedited mpi4py program under the watchdog: sbatch watch.sh solver.py [its options]
# A hang ends the job after DDP_HANG_TIMEOUT seconds, with the report in this job's output.
set -e
# module load openmpi; source .venv/bin/activate

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
exec ddp run --launcher "${LAUNCHER:-}" -- python -m ddp.watch "$@"
