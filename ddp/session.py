"""This process's part in the job: the watchdog, MPI and the host, set up once."""

import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ddp.mpi_library import in_a_child, is_child_of_a_rank, load_mpi, start_mpi
from ddp_launch import cores
from ddp_launch.refusals import Refusal, launcher_mismatch
from ddp_launch.startup import Startup
from ddp_launch.transport.arrangement import unarranged
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import (
    FIRST_PLACEMENT,
    WATCH,
    Settings,
    data_path_named,
    resolve_settings,
)
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import START_UP_CHECK
from ddp_watchdog.rank.registration import begin_attempt
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.report.phrases import describe_disagreement
from ddp_watchdog.system.host_facts import mpi_name

if TYPE_CHECKING:
    from ddp.comm.communicator import Communicator


class Session:
    """A running MPI under the watchdog, with a tested transport and known hosts.

    Importing mpi4py.MPI would start MPI, so nothing that needs it is imported before `load_mpi`.
    """

    def __init__(self, settings: Settings) -> None:
        load_mpi()
        from mpi4py import MPI

        from ddp.comm.core import transport_check
        from ddp.comm.core.group import Group
        from ddp.comm.core.job_context import JobContext
        from ddp_watchdog.recorders.mpi.aborts import record_aborts

        startup = Startup.begin(settings, MPI.Is_initialized())
        self.watchdog = startup.watchdog
        self.journal = startup.watchdog.journal
        start_mpi(startup)
        self.rank = MPI.COMM_WORLD.Get_rank()
        self.size = MPI.COMM_WORLD.Get_size()
        if self.size == 1 and (launch := detect_launch()).size > 1:
            raise launcher_mismatch(launch, mpi_name(*MPI.get_vendor()))
        self.watchdog.note_mpi(mpi_name(*MPI.get_vendor()), self.rank, self.size)
        record_aborts(self.watchdog)
        self.route = self.watchdog.identity.route
        outer_phase = self.journal.phase
        if self.route.networked:
            self.journal.phase = START_UP_CHECK, transport_check.DEADLINE_S
        # Our own copy, so that our calls never meet the program's own use of COMM_WORLD.
        name = "ddp world" if self.watchdog.intercepts_mpi else "world"
        with self.journal.collective(self.watchdog.startup_channel, "comm_dup"):
            self.world = Group(MPI.COMM_WORLD.Dup(), name, JobContext(self.watchdog))
        self.warn = self.world.job.warn
        self.carriers = (
            transport_check.prove_transport(self.world, self.route) if self.size > 1 else []
        )
        self._exchange_facts(settings, transport_check.missed_rdma(self.route, self.carriers))
        if self.size > 1:
            with self.world.call("comm_dup", "last check"):
                self.world.job.late_checks.prepare_end(self.world.mpi.Dup())
            self.watchdog.at_finish = self.world.job.late_checks.finish
        self.journal.phase = outer_phase

    def _exchange_facts(self, settings: Settings, missed_rdma: bool) -> None:
        """Learn every rank's host and settings, and settle what the job does. Collective."""
        identity = self.watchdog.identity
        mine = {
            "host": socket.gethostname(),
            "cores": cores.usable_cores(),
            "folders": [identity.run_dir, identity.job_folder],
            "no_shm": settings.no_shm,
            "check_replicas": settings.check_replicas,
            "data_path": settings.data_path,
            "problem": self.watchdog.problem,
            "missed_rdma": missed_rdma,
            "tcp": self.route.transport == "tcp",
            "first_placement": os.environ.get(FIRST_PLACEMENT, ""),
        }
        peers = self.world.exchange(mine, "start-up")
        by_host: dict[str, list[int]] = {}
        for rank, peer in enumerate(peers):
            by_host.setdefault(peer["host"], []).append(rank)
        self.hosts = list(by_host)
        self.ranks_by_host = list(by_host.values())
        self.local_ranks = by_host[socket.gethostname()]
        self.local_rank = self.local_ranks.index(self.rank)
        self.world.job.may_share_memory = not any(peer["no_shm"] for peer in peers)
        self.world.job.checks_replicas = all(peer["check_replicas"] for peer in peers)
        self._arrange_sums(peers[0]["first_placement"], all(peer["tcp"] for peer in peers))
        self._agree_on_data_path([peer["data_path"] for peer in peers])
        # The number of threads can change the rounding too, so it stays as on the first hosts.
        neighbours = next(ranks for ranks in self.world.hosts if self.rank in ranks)
        on_host = [peers[rank]["cores"] for rank in neighbours]
        self._thread_share = cores.thread_share(
            peers[self.rank]["cores"], on_host, cores.cpu_quota()
        )
        run_dir, job_folder = peers[0]["folders"]
        self.run_dir = Path(run_dir)
        self.watchdog.correct(run_dir=run_dir, job_folder=job_folder)
        for peer in peers:
            if peer["problem"]:
                self.warn(f"the watchdog is off on {peer['host']}: {peer['problem']}.")
        if missed := [peer["host"] for peer in peers if peer["missed_rdma"]]:
            problem = (
                f"MPI did not use the RDMA port of host {missed[0]}, to judge by its counters."
            )
            fix = "It may lack UCX, or UCX may lack threads: try MPI4PY_RC_THREAD_LEVEL=serialized."
            if settings.choice.transport == "ib":
                raise Refusal(f"--transport ib: {problem}\n{fix}")
            self.warn(f"{problem} {fix}")

    def _arrange_sums(self, first_placement: str, on_tcp: bool) -> None:
        """Choose the hosts as collectives see them.

        The order of a sum, and so its rounding, depends on which ranks share a host. So after a
        restart on other hosts, the ranks are grouped as they were at first. Over RDMA that would
        not help, since MPI chooses the order.
        """
        world = self.world
        world.hosts = self.ranks_by_host
        world.job.host_of = {rank: n for n, ranks in enumerate(world.hosts) for rank in ranks}
        counts = [int(count) for count in first_placement.split(",") if count]
        if sum(counts) == self.size and (on_tcp or len(self.hosts) == 1):
            bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
            world.hosts = [list(range(*pair)) for pair in bounds]
            on_tcp = True
        world.job.spans_tcp = len(world.hosts) > 1 and on_tcp

    def _agree_on_data_path(self, wanted: list[str]) -> None:
        if len(set(wanted)) > 1:
            raise Refusal(
                f"The data paths differ: {describe_disagreement(dict(enumerate(wanted)), 'had')}.\n"
                "Give all ranks the same. Open MPI passes a variable on only with mpirun -x."
            )
        self.world.job.data_path = wanted[0]

    def change_data_path(self, name: str) -> None:
        """Choose another data path. It is collective, unless that is the one in force."""
        if name == self.world.job.data_path:
            return
        if self.watchdog.identity.route.library:
            raise UsageError(
                f"ddp.init got data_path={name!r}, but {self.world.job.data_path} is in use.\n"
                "Give it to the first call of ddp.init, before any model is wrapped."
            )
        self._agree_on_data_path(self.world.exchange(name, "data path"))

    def limit_threads(self) -> None:
        """Give torch this rank's share of the cores, unless OMP_NUM_THREADS is set."""
        import torch

        if not os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(self._thread_share)

    def begin_attempt(self) -> None:
        """Prepare the run folder for this attempt, and limit torch's threads.

        Every entry point calls this but the trainer, which must first check its run folder.
        """
        if self.rank == 0:
            begin_attempt(self.run_dir)
        self.limit_threads()


_session: Session | None = None
_communicator: "Communicator | None" = None


def start_session(settings: Settings) -> Session:
    global _session
    _session = Session(settings)
    return _session


def current_session() -> Session:
    """Return the running session. The first call starts one from the DDP_* variables."""
    if _session:
        return _session
    if is_child_of_a_rank():
        load_mpi()
        raise in_a_child()
    with _settings_from_variables() as settings:
        session = start_session(settings)
    session.begin_attempt()
    return session


@contextlib.contextmanager
def _settings_from_variables() -> Iterator[Settings]:
    """Yield the settings, and have a UsageError in them or in the body reported only once."""
    settings = Settings()
    try:
        settings = resolve_settings()
        yield settings
    except UsageError:
        if not Startup.current:  # start a watchdog, which reports the error for all ranks
            Startup(settings, unarranged(settings))
        raise


def start_as_an_import_would() -> None:
    """Start MPI before one of our modules imports mpi4py.MPI, which would start it unprepared.

    This way the transport is chosen, and the watchdog runs, before MPI_Init.
    """
    import mpi4py

    if "mpi4py.MPI" in sys.modules or mpi4py.rc.initialize is False or Startup.current:
        return
    load_mpi()
    if is_child_of_a_rank():
        return None
    if detect_launch().size == 1:  # a lone process waits for nobody
        return start_mpi(None)
    with _settings_from_variables() as settings:
        startup = Startup.begin(settings)
        start_mpi(startup)
    startup.watchdog.correct(hang_timeout_s=0.0)  # until `init`, we would not see its progress


def may_have_joined() -> bool:
    """Whether the program has used MPI, through us or directly. Importing ours does not count."""
    is_the_programs = "mpi4py.MPI" in sys.modules and not Startup.current
    return bool(_session) or is_the_programs


def init(*, data_path: str | None = None) -> "Communicator":
    """Start the watchdog and MPI, and return the communicator of all ranks.

    Every rank must call it. Later calls return the same object. `data_path` is auto, mpi, nccl or
    gloo, and beats DDP_DATA_PATH.
    """
    global _communicator
    if _communicator is None and not _session and is_child_of_a_rank():
        load_mpi()
        from ddp.comm.communicator import ChildCommunicator

        launch = detect_launch()
        _communicator = ChildCommunicator(launch.rank, launch.size, launch.local_rank)
    elif _communicator is None:
        session = current_session()
        from ddp.comm.communicator import Communicator

        _communicator = Communicator(session.world, session.local_rank)
    if data_path is not None and _session:
        _session.change_data_path(data_path_named(data_path))
    return _communicator


@contextlib.contextmanager
def phase(name: str, timeout_s: float | None = None) -> Iterator[None]:
    """Name a stretch of this rank's work, and give it its own hang timeout (0: no limit)."""
    if timeout_s is not None and not timeout_s >= 0:
        raise UsageError(f"ddp.phase got timeout_s={timeout_s}.\nGive seconds, or 0 for no limit.")
    # Under `ddp watch`, a process with no MPI launcher may yet join torch.distributed.
    no_mpi = WATCH in os.environ and not detect_launch().launcher
    if not Watchdog.running and (no_mpi or is_child_of_a_rank()):
        yield
        return
    journal = (Watchdog.running or current_session().watchdog).journal
    outer = journal.phase
    journal.phase = (name, outer[1] if timeout_s is None else timeout_s)
    try:
        yield
    finally:
        journal.phase = outer
