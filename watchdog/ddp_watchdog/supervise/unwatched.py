"""Tells the user, once, when `ddp watch` has no rank to watch. It speaks only of its own host."""

import os
import re
import socket
from collections.abc import Callable

import psutil

from ddp_launch.run.command import Command, is_mpirun
from ddp_watchdog.journal.arrivals import Arrivals
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.launcher import PLACE_VARIABLES
from ddp_watchdog.launch.settings import WATCH
from ddp_watchdog.sources.stacks.ranks import has_torch_threads
from ddp_watchdog.system.processes import Process

_SHORTEST_PATIENCE_S = 20.0
_SIZE_VARIABLES = ("WORLD_SIZE", *(variables[1] for variables in PLACE_VARIABLES.values()))
_REMOTE_STARTERS = {"srun", "salloc", "sbatch", "ssh", "rsh", "pdsh", "qsub", "bsub", "flux"}
_REMOTE_STARTERS |= {"aprun", "jsrun", "docker", "podman", "kubectl"}
_JOURNAL = re.compile(r"/\d+\.journal\b")
_MPI_SEGMENT = re.compile(r"/((sm|vader)_segment\.|mpich_sh)")
_ISOLATED_PYTHON = re.compile(r"\S*python[\d.]*( -[XW] \S+| -(?![cm]\b)\S+)* -[bBOqPsuv]*[IES]")
_REPLACED_PATH = (
    "the command has replaced PYTHONPATH, so its Python ranks are not watched.\n"
    'Add to it instead: export PYTHONPATH="FOLDER:$PYTHONPATH"'
)
_LIKELY_CAUSES = (
    "A program of MPI needs mpirun or srun, a shared MPI library, and LD_PRELOAD left in place. "
    "Python needs PYTHONPATH left in place, and none of -I, -E and -S."
)
_OTHER_CAUSES = (
    "It uses MPI sessions, loads MPI by hand, or has another MPI or Python than mpi-ddp has. "
    "If it hangs, use `ddp attach`."
)


class Unwatched:
    """Make it before the command starts, and close it afterwards."""

    def __init__(
        self, command: Command, has_other_hosts: bool, timeout_s: float, say: Callable[[str], None]
    ) -> None:
        self._variables, self._say, self._host = command.variables, say, socket.gethostname()
        self._patience_s = max(timeout_s, _SHORTEST_PATIENCE_S)
        names = [os.path.basename(word) for word in command.arguments]
        # The user has then heard that the compiled recorder could not be built.
        self._knows_why = "LD_PRELOAD" not in self._variables and any(map(is_mpirun, names))
        self._reaches_out = has_other_hosts or not _REMOTE_STARTERS.isdisjoint(names)
        self._arrivals = Arrivals()
        self._unclaimed: set[str] = set()  # new journal folders that may be this job's
        self._has_said = self._is_watched = self._has_ranks = self._has_contained_ranks = False
        self._cause, self._inspect_at_s = "", 0.0

    def look(self, age_s: float, ranks_are_starting: bool = False) -> None:
        """Call it often while the command runs. `BeforeStart` watches ranks that are starting."""
        joined = []
        # The processes come first, since a rank that is watched has its journal before it joins.
        if is_due := age_s >= self._inspect_at_s and not self._has_said:
            self._inspect_at_s = age_s * 1.3
            joined = [process for process in self._processes() if self._inspect(process)]
        if not self._may_be_unwatched():
            return
        if joined:
            self._warn(
                f"nothing is being watched on {self._host}, although {joined[0].name} has joined "
                f"a job. {self._cause or _OTHER_CAUSES}"
            )
        elif is_due and age_s >= self._patience_s and not ranks_are_starting and self._would_know():
            self._warn(self._nobody_started(f"nothing is being watched on {self._host} so far"))

    @property
    def is_watched(self) -> bool:
        """Whether a rank of this host has been seen with a journal."""
        return self._is_watched

    def finish(self, failed: bool) -> None:
        """A command that failed before it had ranks has a better message of its own."""
        if self._may_be_unwatched() and self._would_know() and (self._has_ranks or not failed):
            self._warn(self._nobody_started(f"nothing was watched on {self._host}"))

    def close(self) -> None:
        self._arrivals.close()

    def _nobody_started(self, opening: str) -> str:
        seen = "no process was seen to start MPI or torch.distributed"
        return f"{opening}: {seen}. {self._cause or _LIKELY_CAUSES}"

    def _warn(self, text: str) -> None:
        if not self._has_said:
            self._say(f"ddp: warning: {text}")
        self._has_said = True

    def _may_be_unwatched(self) -> bool:
        """First it reads the journal folders, to see whose they are."""
        if self._is_watched:
            self.close()
            return False
        self._unclaimed |= self._arrivals.names()
        for folder in JournalFolder.on_this_host():
            for rank in folder.identities()[:1]:
                if variables := Process(rank.pid, rank.start_ticks).environment():
                    self._is_watched |= variables.get(WATCH) == self._variables[WATCH]
                    self._unclaimed.discard(folder.path.name)
        return not (self._is_watched or self._has_said or self._knows_why)

    def _would_know(self) -> bool:
        """Whether the job's ranks are to be found here, and no journal can have escaped us."""
        in_doubt = self._unclaimed or not self._arrivals.complete or self._has_contained_ranks
        return not in_doubt and (self._has_ranks or not self._reaches_out)

    def _processes(self) -> list[Process]:
        """Those of the command. The ranks that srun starts are not our descendants."""
        found, ours = Process.of(os.getpid()).descendants(), self._variables[WATCH]
        if self._reaches_out and not self._is_watched:
            everyone = map(Process.of, psutil.pids())
            found += [process for process in everyone if process.environment().get(WATCH) == ours]
        return found

    def _inspect(self, process: Process) -> bool:
        """Notes what it shows, and returns whether it has joined a job."""
        variables, maps = process.environment(), process.read("maps")
        in_python = "/libtorch_python" in maps or "/mpi4py/" in maps
        hooks = self._variables["PYTHONPATH"].partition(os.pathsep)[0]
        if in_python and WATCH in variables and hooks not in variables.get("PYTHONPATH", ""):
            self._warn(_REPLACED_PATH)
        self._is_watched |= bool(_JOURNAL.search(maps))
        self._reaches_out |= process.name in _REMOTE_STARTERS
        if any(name in variables and name not in os.environ for name in _SIZE_VARIABLES):
            self._has_ranks = True
            # Their folders may then be in a /dev/shm that we cannot see.
            mounts = process.namespace("mnt")
            self._has_contained_ranks |= mounts not in ("", os.readlink("/proc/self/ns/mnt"))
        in_mpi = bool(_MPI_SEGMENT.search(maps))
        if in_python and _ISOLATED_PYTHON.match(" ".join(process.command())):
            self._cause = "Python was started with -I, -E or -S. Leave that option out."
        elif in_mpi and not in_python:
            self._cause = self._cause_in_compiled_code(maps)
        return in_mpi or (in_python and has_torch_threads(process))

    def _cause_in_compiled_code(self, maps: str) -> str:
        if "/libmpi" not in maps:
            return "Its MPI is linked statically. Link the shared one, or use `ddp attach`."
        if "LD_PRELOAD" not in self._variables:
            return "The recorder for compiled code could not be built. Set MPICC to its mpicc."
        if self._variables["LD_PRELOAD"].partition(":")[0] not in maps:
            return 'LD_PRELOAD was replaced. Add to it instead: LD_PRELOAD="$LD_PRELOAD:LIBRARY"'
        return ""
