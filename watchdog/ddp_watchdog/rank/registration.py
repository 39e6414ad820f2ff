"""Makes a process known as a rank. Every recorder and the library begin here."""

import os
import sys
from pathlib import Path

from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.launch.launcher import Launch
from ddp_watchdog.launch.settings import RUN_ID, WATCH, Settings
from ddp_watchdog.launch.slurm import note_run_dir
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.run_folder import (
    FINDINGS_NAME,
    REPORT_NAME,
    TESTIMONIES,
    TIMES,
    job_folder_for,
)
from ddp_watchdog.rank.delegating import delegate
from ddp_watchdog.rank.watchdog import is_interactive
from ddp_watchdog.system.host_facts import listed_variables, program_of
from ddp_watchdog.system.memory import KillCounter
from ddp_watchdog.system.processes import Process


def register_rank(
    launch: Launch, settings: Settings, *, compiled_pid: int = 0, begins_attempt: bool = True
) -> Identity:
    """Prepare the run folder if this is rank 0, and return what the monitor must know of the rank.

    The rank is this process, unless `compiled_pid` names a compiled one that has asked for this.
    """
    run_dir = settings.run_dir.absolute()
    if launch.rank == 0:
        note_run_dir(run_dir)
        if begins_attempt:
            begin_attempt(run_dir)
    if launch.spans_hosts:
        # When a rank dies, Open MPI aborts its peers on other hosts, and may name one of those.
        os.environ.setdefault("OMPI_MCA_opal_abort_delay", "10")
    process = Process.of(compiled_pid or os.getpid())
    return Identity(
        rank=launch.rank,
        size=launch.size,
        host=os.uname().nodename,
        pid=process.pid,
        start_ticks=process.start_ticks,
        run_dir=str(run_dir),
        hang_timeout_s=hang_timeout_for(settings),
        share_evidence=settings.share_evidence,
        program=program_of(process),
        variables=listed_variables(),
        attempt=launch.attempt,
        job_folder=str(job_folder_for(run_dir, launch.attempt, settings.run_dir_named)),
        route=Route(hosts=0 if launch.spans_hosts else 1),
        launcher=launch.own_daemon,
        launcher_kills_at_once=launch.launcher == "hydra",
        launcher_is_mpirun=launch.is_beside_mpirun,
        memory_kills=KillCounter.of_this_process(),
        parent=launch.parent if WATCH in os.environ else None,
        rank_variable=launch.rank_variable,
        start_timeout_s=settings.start_timeout_s,
        supervised=WATCH in os.environ or RUN_ID in os.environ,
        python_version="" if compiled_pid else sys.version.split()[0],
        import_path=() if compiled_pid else tuple(filter(os.path.isabs, map(str, sys.path))),
    )


def hang_timeout_for(settings: Settings) -> float:
    # Someone who is thinking at a prompt has not hung.
    return 0.0 if is_interactive() else settings.hang_timeout_s


def begin_attempt(run_dir: Path) -> None:
    """Move an earlier attempt's report out of the way. Only rank 0 calls this.

    A folder that the user named is also made now, so that `ddp status` can use it.
    """
    with ignoring(OSError):
        if os.environ.get("DDP_RUN_DIR"):
            run_dir.mkdir(parents=True, exist_ok=True)
        if _has_an_earlier_attempt(run_dir):
            delegate("shelve", run_dir)


def _has_an_earlier_attempt(run_dir: Path) -> bool:
    """Whether one has left evidence in the run folder, or the journal of a dead rank here."""
    if any((run_dir / name).exists() for name in (REPORT_NAME, TESTIMONIES, FINDINGS_NAME, TIMES)):
        return True
    ranks = (rank for folder in JournalFolder.on_this_host() for rank in folder.ranks())
    dead = (rank for rank in ranks if not rank.process.state())
    return any(Path(rank.run_dir).resolve() == run_dir.resolve() for rank in dead)
