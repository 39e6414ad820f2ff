"""This process's part in the job: the watchdog, MPI and the host, set up once."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ddp.comm.startup import load_mpi, start_mpi
from ddp_launch import cores
from ddp_launch.settings import Settings, resolve_settings
from ddp_launch.watching import begin_attempt, start_watchdog
from ddp_watchdog.errors import UsageError
from ddp_watchdog.evidence import Kind
from ddp_watchdog.journal import describe
from ddp_watchdog.journal_layout import COMPLETED, ENTERED
from ddp_watchdog.watchdog import Watchdog

if TYPE_CHECKING:
    from ddp.comm.communicator import Communicator


class Session:
    def __init__(self, settings: Settings) -> None:
        load_mpi()
        from mpi4py import MPI

        from ddp.comm.group import Group

        # Under ddp.watch, "world" is the name of the program's own COMM_WORLD.
        name = "ddp world" if Watchdog.running else "world"
        self.watchdog = start_watchdog(settings)
        self.journal = self.watchdog.journal
        channel, lane = self.journal.open_channel("ddp.init"), self.journal.lane()
        channel.words[ENTERED] = 1
        lane.begin(describe(Kind.CHECKED, "init"), channel.index, 1)
        start_mpi()
        # Our own copy, so that our calls never meet the program's own use of COMM_WORLD.
        self.world = Group(MPI.COMM_WORLD.Dup(), name, self.watchdog)
        channel.words[COMPLETED] = 1
        lane.end()
        self.watchdog.note_mpi(*MPI.get_vendor(), self.world.rank, self.world.size)
        self.rank, self.size = self.world.rank, self.world.size
        self._warnings: set[str] = set()
        self._meet_peers(settings)

    def _meet_peers(self, settings: Settings) -> None:
        mine = {
            "host": socket.gethostname(),
            "cores": cores.usable_cores(),
            "run_dir": str(settings.run_dir.absolute()),
            "no_shm": settings.no_shm,
            "problem": self.watchdog.problem,
        }
        peers = self.world.exchange(mine, "start-up")
        self.hosts = list(dict.fromkeys(peer["host"] for peer in peers))
        self.local_ranks = [r for r, peer in enumerate(peers) if peer["host"] == mine["host"]]
        self.local_rank = self.local_ranks.index(self.rank)
        self.run_dir = Path(peers[0]["run_dir"])
        self.may_share_memory = len(self.hosts) == 1 and not any(p["no_shm"] for p in peers)
        on_host = [peers[rank]["cores"] for rank in self.local_ranks]
        self._thread_share = cores.thread_share(
            peers[self.rank]["cores"], on_host, cores.cpu_quota()
        )
        self.watchdog.correct(run_dir=str(self.run_dir))
        for peer in peers:
            if peer["problem"]:
                self.warn(f"the watchdog is off on {peer['host']}: {peer['problem']}.")

    def limit_threads(self) -> None:
        import torch

        if not os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(self._thread_share)

    def warn(self, message: str) -> None:
        """For what every rank knows: the job prints it once."""
        if self.rank == 0 and message not in self._warnings:
            self._warnings.add(message)
            print(f"ddp: warning: {message}", file=sys.stderr, flush=True)


_session: Session | None = None
_communicator: "Communicator | None" = None


def start_session(settings: Settings) -> Session:
    global _session
    _session = Session(settings)
    return _session


def current_session() -> Session:
    """The running session. The first call starts one from the DDP_* variables."""
    if _session:
        return _session
    try:
        settings, complaint = resolve_settings(), None
    except UsageError as error:
        settings, complaint = Settings(), error
    session = start_session(settings)
    if complaint:
        raise complaint  # only now, so that the watchdog reports it once for all ranks
    if session.rank == 0:
        begin_attempt(session.run_dir)
    session.limit_threads()
    return session


def init() -> "Communicator":
    """Start the watchdog and MPI, and return the communicator of all ranks.

    Every rank must call it. Later calls return the same object.
    """
    global _communicator
    if _communicator is None:
        session = current_session()
        from ddp.comm.communicator import Communicator

        _communicator = Communicator(session.world, session.local_rank)
    return _communicator


@contextlib.contextmanager
def phase(name: str, timeout_s: float | None = None) -> Iterator[None]:
    """Name a stretch of this rank's work, and give it its own hang timeout (0: no limit)."""
    if timeout_s is not None and not timeout_s >= 0:
        raise UsageError(f"ddp.phase got timeout_s={timeout_s}.\nGive seconds, or 0 for no limit.")
    journal = (Watchdog.running or current_session().watchdog).journal
    outer = journal.phase
    journal.phase = (name, outer[1] if timeout_s is None else timeout_s)
    try:
        yield
    finally:
        journal.phase = outer
