"""Puts a rank of torch.distributed under the watchdog. It imports neither torch nor MPI."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.launcher import (
    STORE_VARIABLES,
    TORCHRUN_MARK,
    Launch,
    detect_launch,
    launch_of_store,
)
from ddp_watchdog.launch.settings import WATCHED_PID, resolve_settings
from ddp_watchdog.launch.support import why_too_old
from ddp_watchdog.model.route import Route
from ddp_watchdog.rank.registration import register_rank
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.system.processes import Process


def register_if_torchrun_started_us() -> None:
    """Run this as Python starts, so that a failure before `init_process_group` is seen too."""
    parent = Process.of(os.getpid()).parent()
    by_torchrun = parent and TORCHRUN_MARK not in parent.environment()
    rank = os.environ.get("RANK", "")
    size = os.environ.get("WORLD_SIZE", "")
    if by_torchrun and rank.isdecimal() and size.isdecimal() and not has_too_old_a_torch():
        start_watchdog(int(rank), int(size), store_in_variables())


def has_too_old_a_torch() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and why_too_old(Path(spec.origin).parent))


def store_in_variables() -> str:
    return ":".join(os.environ.get(name, "") for name in STORE_VARIABLES)


def start_watchdog(rank: int, size: int, store: str) -> Watchdog:
    """Make this process that rank. `store` is where the ranks meet: ADDRESS:PORT, or a file."""
    os.environ[WATCHED_PID] = str(os.getpid())
    launch = detect_launch()
    by_launcher = (launch.rank, launch.size) == (rank, size) and TORCHRUN_MARK not in os.environ
    if not by_launcher:
        launch = launch_of_store(rank, size, store)
    # torchrun may start its ranks again, and a task may run one program after another.
    launch = replace(launch, job=JournalFolder.name_for(launch.job, rank))
    route = Route("tcp", hosts=_count_hosts(launch, by_launcher), library="Gloo", store=store)
    identity = replace(register_rank(launch, resolve_settings()), route=route)
    if not by_launcher:
        # The next job at the same store would get the same id, so this one takes a random one.
        attempt = os.urandom(8).hex()
        folder = str(Path(identity.job_folder).with_name(attempt))
        identity = replace(identity, attempt=attempt, job_folder=folder, finds_peers=True)
    return Watchdog(launch.job, identity)


def _count_hosts(launch: Launch, by_launcher: bool) -> int:
    """Return 0 if their number is unknown. Each torchrun counts as a host."""
    if by_launcher:
        return 0 if launch.spans_hosts else 1
    nodes = os.environ.get("GROUP_WORLD_SIZE", "")
    return int(nodes) if launch.launcher == "torchrun" and nodes.isdecimal() else 0
