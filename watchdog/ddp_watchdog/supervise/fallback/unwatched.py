"""Tells the user, once, that the command's ranks keep no journal, or that none were found."""

import os
import socket
from collections.abc import Callable

from ddp_watchdog.journal.arrivals import Arrivals
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.commands import Command, is_mpirun
from ddp_watchdog.launch.launcher import LAUNCHERS
from ddp_watchdog.launch.settings import WATCH
from ddp_watchdog.sources.stacks.ranks import has_joined
from ddp_watchdog.supervise.fallback.observer import processes_of_the_command
from ddp_watchdog.supervise.fallback.reasons import UNKNOWN_REASON, journal_of, why_no_journal
from ddp_watchdog.system.processes import Process

_EARLIEST_NOTICE_S = 20.0
_REMOTE_STARTERS = {"srun", "salloc", "sbatch", "ssh", "rsh", "pdsh", "qsub", "bsub", "flux"}
_REMOTE_STARTERS |= {"aprun", "jsrun", "docker", "podman", "kubectl"}
_LIKELY_REASONS = (
    "A program of MPI needs mpirun or srun, a shared MPI library, and LD_PRELOAD left in place. "
    "Python needs PYTHONPATH left in place, and none of -I, -E and -S."
)


class Unwatched:
    """Inspects this host's processes. Make it before the command starts, and close it after."""

    def __init__(
        self, command: Command, has_other_hosts: bool, timeout_s: float, say: Callable[[str], None]
    ) -> None:
        self.is_watched = False  # a rank of this host has been seen with a journal
        self._variables = command.variables
        self._say = say
        self._host = socket.gethostname()
        self._notice_at_s = max(timeout_s, _EARLIEST_NOTICE_S)
        names = [os.path.basename(word) for word in command.arguments]
        # The user has then heard that the compiled recorder could not be built.
        self._knows_why = "LD_PRELOAD" not in self._variables and any(map(is_mpirun, names))
        self._reaches_other_hosts = has_other_hosts or not _REMOTE_STARTERS.isdisjoint(names)
        self._arrivals = Arrivals()
        self._unclaimed: set[str] = set()  # new journal folders that may be this job's
        self._has_said = False
        self._has_ranks = False
        self._has_ranks_in_containers = False
        self._reason = ""
        self._inspect_at_s = 0.0

    def look(self, age_s: float, ranks_are_followed: bool = False) -> None:
        """Call it often while the command runs. Ranks may be followed that have not joined yet."""
        joined = []
        # The processes come first, since a rank that is watched has its journal before it joins.
        if is_due := age_s >= self._inspect_at_s and not (self._has_said or self.is_watched):
            self._inspect_at_s = age_s * 1.3
            joined = [*filter(self._inspect, processes_of_the_command(self._variables))]
        if not self._may_be_unwatched():
            return
        if joined:
            self.say_no_journal(self._host, self._reason or UNKNOWN_REASON)
        elif (
            is_due and age_s >= self._notice_at_s and not ranks_are_followed and self._would_know()
        ):
            self._say_nobody_started(f"nothing is being watched on {self._host} so far")

    def say_no_journal(self, host: str, reason: str) -> None:
        self._warn(
            f"a rank on {host} keeps no journal, so the job is watched from outside, as by "
            f"`ddp attach`. That finds a hang, but tells less. {reason}"
        )

    def finish(self, failed: bool) -> None:
        """Call it at the end. A command that failed before it had ranks has said why itself."""
        if self._may_be_unwatched() and self._would_know() and (self._has_ranks or not failed):
            self._say_nobody_started(f"nothing was watched on {self._host}")

    def close(self) -> None:
        self._arrivals.close()

    def _say_nobody_started(self, opening: str) -> None:
        seen = "no process was seen to start MPI or torch.distributed"
        self._warn(f"{opening}: {seen}. {self._reason or _LIKELY_REASONS}")

    def _warn(self, text: str) -> None:
        if not self._has_said:
            self._say(f"ddp: warning: {text}")
        self._has_said = True

    def _may_be_unwatched(self) -> bool:
        """Read the host's journal folders, to see whether one belongs to this command."""
        if self.is_watched:
            self.close()
            return False
        self._unclaimed |= self._arrivals.names()
        for folder in JournalFolder.on_this_host():
            for rank in folder.ranks()[:1]:
                if variables := rank.process.environment():
                    self.is_watched |= variables.get(WATCH) == self._variables[WATCH]
                    self._unclaimed.discard(folder.path.name)
        return not (self.is_watched or self._has_said or self._knows_why)

    def _would_know(self) -> bool:
        """Whether the job's ranks are to be found here, and no journal can have escaped us."""
        in_doubt = self._unclaimed or not self._arrivals.complete or self._has_ranks_in_containers
        return not in_doubt and (self._has_ranks or not self._reaches_other_hosts)

    def _inspect(self, process: Process) -> bool:
        """Note what the process shows, and return whether it has joined a job."""
        joined = has_joined(process)
        self.is_watched |= bool(journal_of(process))
        self._reaches_other_hosts |= process.name in _REMOTE_STARTERS
        added = process.environment().keys() - os.environ.keys()
        is_a_rank = any(names.size in added for names in LAUNCHERS.values())
        if is_a_rank:
            self._has_ranks = True
            # Their folders may then be in a /dev/shm that we cannot see.
            mounts = process.namespace("mnt")
            self._has_ranks_in_containers |= mounts not in ("", os.readlink("/proc/self/ns/mnt"))
        if is_a_rank or joined:
            self._reason = why_no_journal(process, self._variables) or self._reason
        return joined
