"""Turns a host's spool and process table into snapshots."""

import time

from ddp_watchdog import last_words
from ddp_watchdog.evidence import JobSnapshot, RankSnapshot, Stack
from ddp_watchdog.journal import JournalContents, read_journal
from ddp_watchdog.processes import Process
from ddp_watchdog.spool import Identity, Spool


class Observer:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.identities: dict[int, Identity] = {}
        self._died_at: dict[int, float] = {}

    @property
    def settings(self) -> Identity:
        """The lowest rank speaks for the job."""
        return self.identities[min(self.identities)]

    def process(self, rank: int) -> Process:
        identity = self.identities[rank]
        return Process(identity.pid, identity.start_ticks)

    def look(self) -> JobSnapshot | None:
        """Return None when there is no job to see. A rank with a damaged journal is left out."""
        self.identities = {identity.rank: identity for identity in self.spool.identities()}
        if not self.identities:
            return None
        ranks = {}
        for rank, identity in self.identities.items():
            # State first: a rank that finishes and exits between the reads must not seem killed.
            state = self.process(rank).state()
            path = self.spool.files(identity.pid).journal
            if journal := read_journal(path) or read_journal(path):
                ranks[rank] = self._snapshot(identity, state, journal)
        return JobSnapshot(self.settings.size, ranks)

    def _snapshot(
        self, identity: Identity, state: str | None, journal: JournalContents
    ) -> RankSnapshot:
        files = self.spool.files(identity.pid)
        failure = last_words.read_exception(files)
        cancelled_by = ""
        last_stack: Stack = ()
        if failure and failure.kind == "interrupt":
            cancelled_by, last_stack, failure = "SIGINT", failure.stack, None
        if state is None:
            self._died_at.setdefault(identity.pid, time.monotonic())
            # A program may handle these signals and carry on, so they count only once it is dead.
            failure = failure or last_words.read_fatal_signal(files)
            if not journal.finalising and (dump := last_words.read_dump(files.sigterm_dump)):
                cancelled_by, last_stack = "SIGTERM", last_words.main_stack(dump)
        return RankSnapshot(
            rank=identity.rank,
            host=identity.host,
            pid=identity.pid,
            alive=state is not None,
            stopped=state == "T",
            debugged=state == "t",
            failure=failure,
            cancelled_by=cancelled_by,
            last_stack=last_stack,
            died_at=self._died_at.get(identity.pid),
            **vars(journal),
        )
