"""What a job needs from the SLURM allocation that it runs in."""

import os
import re
from pathlib import Path

from ddp_watchdog.launch.programs import output_of
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.files import write_text


def job_id() -> str:
    return os.environ.get("SLURM_JOB_ID", "")


def counts_by_node(variable: str) -> list[int]:
    """Expand a variable that has a count for each node, as in 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, ""))
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def allocated_nodes() -> dict[str, int]:
    """Return how many ranks each node has room for. It is empty outside an allocation."""
    if not (listed := job_id() and os.environ.get("SLURM_JOB_NODELIST")):
        return {}
    names = output_of(["scontrol", "show", "hostnames", listed]).split()
    each = int(os.environ.get("SLURM_CPUS_PER_TASK") or 1)
    cpus = counts_by_node("SLURM_JOB_CPUS_PER_NODE")
    return {name: max(count // each, 1) for name, count in zip(names, cpus, strict=False)}


def has_plugin(name: str) -> bool:
    """Whether srun has that MPI plugin."""
    # Some versions list them on stderr.
    return name in output_of(["sh", "-c", "srun --mpi=list 2>&1"]).split()


def is_running() -> bool:
    """Whether the job still runs: it has not been cancelled, timed out or requeued by SLURM."""
    return (
        output_of(["squeue", "--noheader", "--format=%T", "--jobs", job_id()]).strip() == "RUNNING"
    )


def requeue() -> str:
    """Ask SLURM to requeue the job. Return its error message, or ""."""
    return output_of(["sh", "-c", 'scontrol requeue "$1" 2>&1', "sh", job_id()]).strip()


def _note_path(job: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "mpi-ddp", "jobs", job)


def note_run_dir(run_dir: Path) -> None:
    """Store the job's run folder and nodes, for `ddp report --job` to find."""
    if job_id().isdecimal():
        with ignoring(OSError):
            _note_path(job_id()).parent.mkdir(parents=True, exist_ok=True)
            write_text(
                _note_path(job_id()), f"{os.environ.get('SLURM_JOB_NODELIST', '')}\n{run_dir}"
            )


def find_job(job: str) -> tuple[Path, str]:
    """Return a job's run folder, and its nodes if they are known."""
    with ignoring(OSError):
        if job.isdecimal():
            nodes, _, run_dir = _note_path(job).read_text().partition("\n")
            return Path(run_dir), nodes
    if (usual := Path("runs", f"job-{job}")).is_dir():
        return usual, ""
    raise UsageError(
        f"No run folder is on record for job {job}: it may not have started.\n"
        "Give the folder itself: ddp report RUN_DIR"
    )
