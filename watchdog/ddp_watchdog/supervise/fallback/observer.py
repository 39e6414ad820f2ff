"""Reads the stacks of this host's ranks for as long as they run without a monitored journal.

`ddp watch` has an observer for its own host, and its helpers have one for each other host.
"""

import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.launch.settings import DEFAULT_HANG_TIMEOUT_S, WATCH, Settings
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.host_view import STILL_S, HostView
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import job_folder_for
from ddp_watchdog.monitor.ending import end_ranks
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.sources.stacks.ranks import FoundJob, has_joined, has_torch_threads, jobs_among
from ddp_watchdog.sources.stacks.watching import watch
from ddp_watchdog.supervise.fallback.reasons import is_monitored, journal_of, why_no_journal
from ddp_watchdog.system.processes import Process, all_pids

# The mailbox's topics. In both, a record has the name of the observer that it concerns.
OBSERVATIONS = "observations"
ENDINGS = "endings"
_FIRST_SEARCH_S = 2.0
_LONGEST_PAUSE_S = 30.0


@dataclass(frozen=True)
class Observation:
    """What an observer has seen of one job, up to the end of its latest round."""

    name: str  # it is random, and stays the same for as long as the ranks do
    round: int
    views: tuple[HostView, ...]
    why_no_journal: str = ""

    @property
    def job_size(self) -> int:
        return self.views[0].evidence.job.size

    @property
    def job_key(self) -> tuple[str, int]:
        """Return what the observations of one job have in common, on whichever host."""
        return self.views[0].job_name, self.job_size

    @property
    def is_whole(self) -> bool:
        return len(self.ranks) == self.job_size

    @property
    def ranks(self) -> set[int]:
        return {number for view in self.views for number in view.evidence.job.ranks}


def observers_mailbox(settings: Settings) -> Mailbox:
    run_dir = settings.run_dir.absolute()
    folder = job_folder_for(run_dir, f"stacks-{run_dir.name}", settings.run_dir_named)
    return open_mailbox(folder, settings.share_evidence)


def processes_of_the_command(given: Mapping[str, str]) -> list[Process]:
    """List our descendants, and others with the command's variables, such as the tasks of srun."""
    this = Process.of(os.getpid())
    found = set(this.descendants())
    for process in map(Process.of, all_pids()):
        has_variables = process.environment().get(WATCH) == given[WATCH]
        # One machine may hold several nodes, each with a network of its own.
        if has_variables and process.namespace("net") == this.namespace("net"):
            found.add(process)
    return sorted(found - {this}, key=lambda process: process.pid)


class Observer:
    """Searches for such jobs in one thread, and follows each that it finds in another."""

    def __init__(self, settings: Settings, given: Mapping[str, str], in_helper: bool) -> None:
        """`given` are the variables that `ddp watch` gave the command."""
        self.latest: dict[str, Observation] = {}
        self._settings = settings
        self._given = given
        self._always_publishes = in_helper  # which leaves even a whole job to `ddp watch` to judge
        self._mailbox = observers_mailbox(settings)
        self._jobs: dict[str, FoundJob] = {}
        self._stopping = threading.Event()
        # To read stacks costs CPU time, so a job that moves is left alone for this long.
        timeout_s = settings.hang_timeout_s or DEFAULT_HANG_TIMEOUT_S
        self._pause_s = min(max(timeout_s / 10, _FIRST_SEARCH_S), _LONGEST_PAUSE_S)

    def start(self) -> None:
        threading.Thread(target=self._search, name="ddp-observer", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def end(self, name: str, culprits: tuple[int, ...]) -> None:
        """End the ranks of that observation."""
        if job := self._jobs.get(name):
            # A monitor that has some of them would otherwise report that they were cancelled.
            for folder, _ in filter(None, map(journal_of, job.ranks.values())):
                folder.remove()
            end_ranks(job.ranks, culprits)

    def _search(self) -> None:
        gap_s = _FIRST_SEARCH_S
        while not self._stopping.wait(gap_s):
            gap_s = min(gap_s * 1.3, self._pause_s)
            with ignoring(Exception):
                followed = {rank for job in [*self._jobs.values()] for rank in job.ranks.values()}
                for job in self._jobs_to_follow():
                    if followed.isdisjoint(job.ranks.values()):
                        name = os.urandom(8).hex()
                        self._jobs[name] = job
                        threading.Thread(target=self._follow, args=[name], daemon=True).start()

    def _jobs_to_follow(self) -> list[FoundJob]:
        processes = processes_of_the_command(self._given)
        # To number the ranks may take py-spy, so the usual case of a monitored job ends here.
        if not self._needs_the_fallback(processes):
            return []
        jobs = jobs_among(processes)
        return [job for job in jobs if self._needs_the_fallback([*job.ranks.values()])]

    def _is_left_to_a_monitor(self, processes: list[Process]) -> bool:
        """Whether some are monitored, and all the ranks of torch.distributed among them."""
        others = [process for process in processes if not is_monitored(process)]
        return len(others) < len(processes) and not any(map(has_torch_threads, others))

    def _needs_the_fallback(self, processes: list[Process]) -> bool:
        """Whether one has joined a job without a monitor, or is sure to get none when it does."""
        # A rank is followed before it joins, so the journal must be looked at last.
        return not self._is_left_to_a_monitor(processes) and any(
            (has_joined(process) or why_no_journal(process, self._given))
            and not is_monitored(process)
            for process in processes
        )

    def _follow(self, name: str) -> None:
        """Follow a job until its ranks change. The search then finds what is left of it."""
        job = self._jobs[name]
        is_shared = self._always_publishes or len(job.ranks) < job.size
        rounds = 0
        with ignoring(Exception):
            while self._is_unchanged(job):
                for views in watch(job, math.inf, self._settings.hang_timeout_s):
                    if not self._is_unchanged(job):
                        break
                    rounds += 1
                    self.latest[name] = Observation(name, rounds, tuple(views), self._reason(job))
                    if is_shared:
                        self._exchange(name)
                    if _has_local_traffic(views):
                        break
                self._stopping.wait(self._pause_s if self._is_unchanged(job) else 0)
        self.latest.pop(name, None)
        if is_shared:
            self._mailbox.delete(OBSERVATIONS, name)
        del self._jobs[name]

    def _is_unchanged(self, job: FoundJob) -> bool:
        """Whether we would still find the job as it was, with no rank gone or newly started."""
        ranks = [*job.ranks.values()]
        if self._stopping.is_set() or not all(rank.state() for rank in ranks):
            return False
        return self._needs_the_fallback(ranks) and (
            job.communicates or not any(map(has_joined, ranks))
        )

    def _reason(self, job: FoundJob) -> str:
        ranks = sorted(job.ranks.values(), key=lambda rank: bool(journal_of(rank)))
        return next(filter(None, (why_no_journal(rank, self._given) for rank in ranks)), "")

    def _exchange(self, name: str) -> None:
        """Publish the observation for `ddp watch` on another host, and obey its order to end."""
        self._mailbox.write(OBSERVATIONS, name, self.latest[name])
        if name in self._mailbox.names(ENDINGS):
            self.end(name, self._mailbox.read(ENDINGS, name, tuple[int, ...]) or ())


def _has_local_traffic(views: list[HostView]) -> bool:
    """Whether ranks that are always seen at the same line have lately sent each other data."""
    idle_s = measure_flow(JobEvidence([view.evidence for view in views])).tcp_idle_s
    is_recent = idle_s is not None and idle_s < STILL_S / 2
    return is_recent and not any(view.always_talks for view in views)
