"""Puts a rank of torch.distributed under the watchdog. It needs neither torch nor MPI."""

import os
import uuid
from dataclasses import replace
from pathlib import Path

from ddp_launch.startup import begin_attempt, identify
from ddp_launch.transport.arrangement import unarranged
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.launcher import Launch, detect_launch, launch_of_store
from ddp_watchdog.launch.settings import WATCHED_PID, resolve_settings
from ddp_watchdog.launch.slurm import note_run_dir
from ddp_watchdog.model.route import Route
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.system.processes import Process


def enrol_if_torchrun_started_us() -> None:
    """As Python starts, so that a rank is also seen to fail before `init_process_group`."""
    parent = Process.of(os.getpid()).parent()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    by_torchrun = parent and "TORCHELASTIC_RUN_ID" not in parent.environment()
    if by_torchrun and rank.isdecimal() and size.isdecimal():
        enrol(int(rank), int(size), store_in_variables())


def store_in_variables() -> str:
    return f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"


def enrol(rank: int, size: int, store: str) -> Watchdog:
    """`store` is where the ranks meet: ADDRESS:PORT, or a file."""
    os.environ[WATCHED_PID] = str(os.getpid())
    settings, launch = resolve_settings(), detect_launch()
    by_launcher = (launch.rank, launch.size) == (rank, size) and not _under_torchrun()
    if not by_launcher:
        launch = launch_of_store(rank, size, store)
    # torchrun may start its ranks again, and a task may run one program after another.
    launch = replace(launch, job=JournalFolder.name_for(launch.job, rank))
    if rank == 0:
        note_run_dir(settings.run_dir.absolute())
        begin_attempt(settings.run_dir)
    identity = identify(Process.of(os.getpid()), launch, settings, unarranged(settings, launch))
    route = Route("tcp", hosts=_hosts(launch, by_launcher), library="Gloo", store=store)
    if not by_launcher:  # the name of its folder comes again with the next job at that store
        attempt = uuid.uuid4().hex[:16]
        folder = str(Path(identity.job_folder).with_name(attempt))
        identity = replace(identity, attempt=attempt, job_folder=folder, finds_peers=True)
    return Watchdog(launch.job, replace(identity, route=route))


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _hosts(launch: Launch, by_launcher: bool) -> int:
    """0 if it is unknown. Each torchrun counts as a host."""
    if by_launcher:
        return 0 if launch.spans_hosts else 1
    nodes = os.environ.get("GROUP_WORLD_SIZE", "")
    return int(nodes) if launch.launcher == "torchrun" and nodes.isdecimal() else 0
