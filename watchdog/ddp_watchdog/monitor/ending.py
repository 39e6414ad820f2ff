"""Ends a job's processes on this host, and leaves nothing of it behind."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from ddp_watchdog.diagnosis.deaths import SAME_MOMENT_S
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.system.processes import Process, terminate

_GRACE_S = 1.0
_LAUNCHER_GRACE_S = 4.0


def end_job(source: JournalSource, culprits: Collection[int]) -> None:
    """End the ranks that keep their journals in that source, and remove their folder."""
    ranks = {rank: source.process(rank) for rank in source.identities}
    orphans: list[Process] = []
    if source.settings.size > 1:  # without a launcher, the group may be the user's pipeline
        orphans = [p for rank in ranks.values() if not rank.state() for p in rank.orphans()]
    # Ranks that have raised take the folder's removal as the sign to exit.
    end_ranks(ranks, culprits, also=orphans, tidy_up=source.folder.remove)


def end_ranks(
    ranks: Mapping[int, Process],
    culprits: Collection[int],
    also: Iterable[Process] = (),
    tidy_up: Callable[[], None] = lambda: None,
) -> None:
    """End those ranks, all their descendants, and the processes in `also`."""
    children = {*also, *(child for process in ranks.values() for child in process.descendants())}
    others = {rank: process for rank, process in ranks.items() if process.pid != os.getpid()}
    # Tidy up first: a scheduler may kill us the moment that a rank dies.
    for process in ranks.values():
        process.unlink_mpi_segments()
    tidy_up()
    time.sleep(SAME_MOMENT_S)
    # The launcher names the first rank to die, so let that be a culprit.
    terminate((others[rank] for rank in culprits if rank in others), _GRACE_S)
    if any(process.state() for process in others.values()):
        time.sleep(SAME_MOMENT_S)
    terminate([*others.values(), *children], _GRACE_S)
    if len(others) < len(ranks):  # the monitor runs in a rank's own thread
        os.kill(os.getpid(), signal.SIGKILL)


def end_launcher(source: JournalSource, spans_hosts: bool) -> None:
    """A launcher waits for ever to hear from a frozen host, and mpirun can hang as it exits."""
    if not (launcher := source.settings.launcher):
        return
    # It also waits for the output of the rank whose stderr we hold.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # mpirun goes before its daemons, or it could take their loss for a reason to exit with 0.
    first = spans_hosts and launcher.name.startswith(("mpi", "prterun", "orterun"))
    deadline = time.monotonic() + _LAUNCHER_GRACE_S * (1 if first else 2)
    while launcher.state() and time.monotonic() < deadline:
        time.sleep(0.05)
    descendants = launcher.descendants()
    if not spans_hosts and any(process.state() for process in descendants):
        return  # a script around the ranks goes on, and the launcher rightly waits for it
    launcher.send(signal.SIGKILL)
    terminate(descendants, _GRACE_S)
