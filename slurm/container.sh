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
    launch=(mpirun --bind-to none -x DDP_RUN_DIR -x MASTER_ADDR -x MASTER_PORT)
fi

export DDP_RUN_DIR="${DDP_RUN_DIR:-runs/job-$SLURM_JOB_ID}"
MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)}"
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 9000))}"
# Each rank gets torchrun's variables, as under ddp run. This needs --ntasks-per-node.
# shellcheck disable=SC2016
as_rank=(bash -c '
    export RANK=${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}
    export WORLD_SIZE=${OMPI_COMM_WORLD_SIZE:-$SLURM_STEP_NUM_TASKS}
    export LOCAL_RANK=${OMPI_COMM_WORLD_LOCAL_RANK:-$SLURM_LOCALID}
    export LOCAL_WORLD_SIZE=${OMPI_COMM_WORLD_LOCAL_SIZE:-$SLURM_NTASKS_PER_NODE}
    export GROUP_RANK=$((RANK / LOCAL_WORLD_SIZE))
    exec "$@"' ddp-rank)
"${launch[@]}" "${as_rank[@]}" "${inside[@]}" python -m ddp.train --resume "$@"
status=$?

if [ "$status" -ne 0 ]; then
    # SLURM may have killed the watchdog too. Each node still has its ranks' journals.
    srun --overlap --mpi=none --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        "${inside[@]}" ddp report "$DDP_RUN_DIR" > /dev/null
    "${inside[@]}" ddp report "$DDP_RUN_DIR"
fi
exit "$status"
