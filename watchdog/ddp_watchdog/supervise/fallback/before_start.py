"""Watches ranks that have no journal yet, as before they start MPI or `torch.distributed`.

Only a rank of torchrun has one from its first line. The others are found in the process table.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.launch.settings import WATCH, Settings
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.monitor.announcing import announce, say
from ddp_watchdog.monitor.ending import end_job
from ddp_watchdog.monitor.hang_policy import HangPolicy
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.journal_source import (
    JournalSource,
    snapshot_without_journal,
    without_other_hosts,
)
from ddp_watchdog.sources.stacks.ranks import FoundJob, has_started, jobs_among
from ddp_watchdog.supervise.fallback.observer import processes_of_the_command
from ddp_watchdog.supervise.fallback.reasons import why_no_journal
from ddp_watchdog.system.host_facts import listed_variables, program_of
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import is_python

_FIRST_SEARCH_S = 3.0


class BeforeStart:
    """Warns of Python ranks that are all idle, and ends them if they are the whole job."""

    def __init__(self, settings: Settings, variables: Mapping[str, str]) -> None:
        self._settings = settings
        self._variables = variables
        self._source: _Processes | None = None
        self._search_at_s = _FIRST_SEARCH_S
        self._has_warned = False

    @property
    def has_ranks(self) -> bool:
        return self._source is not None

    def look(self, age_s: float) -> None:
        """Call it twice a second, for as long as no rank of this host has had a journal."""
        if not self._source and age_s >= self._search_at_s:
            self._search_at_s = age_s * 1.3
            self._search()
        # A rank's torch or mpi4py shows itself to be too old only once it has been loaded.
        ranks = self._source.living() if self._source else []
        if not (
            self._source and all(map(self._will_have_a_journal, ranks)) and self._collector.look()
        ):
            self._source = None
            return
        evidence = JobEvidence([self._collector.evidence()])
        if conclusion := self._policy.decide(evidence, self._collector.silence.unusual_after_s):
            try:
                announce(conclusion, self._source.settings, None, None)
            finally:
                end_job(self._source, conclusion.verdict.culprits)

    def _search(self) -> None:
        jobs = jobs_among(processes_of_the_command(self._variables))
        if len(jobs) == 1 and all(map(self._will_have_a_journal, jobs[0].ranks.values())):
            self._source = _Processes(jobs[0], self._settings, self._variables[WATCH])
            collector = self._collector = HostCollector(self._source)
            self._policy = HangPolicy(
                lambda asked: JobEvidence([collector.evidence(asked)]), self._warn
            )

    def _will_have_a_journal(self, rank: Process) -> bool:
        """Any other rank is left to the `Observer`."""
        return is_python(rank) and not why_no_journal(rank, self._variables)

    def _warn(self, _: object, text: str) -> None:
        if not self._has_warned:
            say(f"ddp: warning: {text}")
        self._has_warned = True


class _Processes(JournalSource):
    """The `EvidenceSource` for those ranks. It sees no job once one has started, or has gone."""

    def __init__(self, job: FoundJob, settings: Settings, run_dir: str) -> None:
        super().__init__(JournalFolder(Path(os.devnull, "none")))
        # The ranks of other hosts may be at work, so a part of a job gets only the warning.
        timeout_s = settings.hang_timeout_s if len(job.ranks) == job.size else 0.0
        for number, process in job.ranks.items():
            self.identities[number] = Identity(
                rank=number,
                size=job.size,
                host=os.uname().nodename,
                pid=process.pid,
                start_ticks=process.start_ticks,
                run_dir=run_dir,
                hang_timeout_s=timeout_s,
                share_evidence=settings.share_evidence,
                program=program_of(process),
                variables=listed_variables(process.environment()),
                start_timeout_s=settings.start_timeout_s,
                supervised=True,
            )

    def look(self) -> JobSnapshot | None:
        processes = {rank: self.process(rank) for rank in self.identities}
        if any(not process.state() or has_started(process) for process in processes.values()):
            return None
        self._ranks = {rank: snapshot_without_journal(self.identities[rank]) for rank in processes}
        return without_other_hosts(JobSnapshot(self.settings.size, self._ranks))
