#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00

# Ranks inside a container: sbatch container.sh [options of ddp.train]
# Only the image needs mpi-ddp. It must see the host's /dev/shm, process ids and the run folder.
# For LAUNCHER=mpirun, the host needs the image's version of Open MPI.
read -ra inside <<< "${CONTAINER:-apptainer exec mpi-ddp.sif}"
launch=(srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
if [ "${LAUNCHER:-}" = mpirun ]; then
    launch=(mpirun --bind-to none -x DDP_RUN_DIR)
fi

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
"${launch[@]}" "${inside[@]}" python -m ddp.train --resume "$@"
status=$?

if [ "$status" -ne 0 ]; then
    # SLURM may have killed the watchdog too. Each node still has its ranks' journals.
    srun --overlap --mpi=none --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        "${inside[@]}" ddp report "$DDP_RUN_DIR" > /dev/null
    "${inside[@]}" ddp report "$DDP_RUN_DIR"
fi
exit "$status"
