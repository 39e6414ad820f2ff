"""How a job that can save and stop says so to `ddp run`."""

import os
from pathlib import Path

from ddp_launch.settings import RESTARTS, RUN_ID
from ddp_watchdog.job_folder import LIVE, JobFolder
from ddp_watchdog.spool import Identity

SAVED_AND_STOPPED = 75  # the exit code, which is EX_TEMPFAIL
_LISTENING = "listening"


def announce_listening(identity: Identity) -> None:
    """Until then, SIGUSR1 would kill the ranks."""
    if run := os.environ.get(RUN_ID):
        folder = JobFolder(Path(identity.job_folder), identity.share_evidence)
        folder.write(_LISTENING, f"{run}-{os.environ.get(RESTARTS)}", None)


def is_listening(run_dir: Path, run: str, restarts: int) -> bool:
    marks = run_dir.glob(f"{LIVE}/*/{_LISTENING}/*")
    return any(mark.name == f"{run}-{restarts}" for mark in marks)
