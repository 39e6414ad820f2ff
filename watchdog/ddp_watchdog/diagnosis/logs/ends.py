"""Tells the ranks that failed by themselves from those that a peer or the launcher took along."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ddp_watchdog.diagnosis.logs.snapshot import shows_a_victim
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.log_evidence import (
    Basis,
    Error,
    Event,
    Exit,
    Fact,
    LogEvidence,
    Reporter,
    Timeout,
)
from ddp_watchdog.model.verdict import Cause

_ASKED_TO_STOP = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_OWN_SIGNALS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)
_NAME_EVERY_END = (Reporter.SRUN, Reporter.MPICH)  # also the ends that they have brought about


@dataclass(frozen=True)
class Decision:
    """A cause, with the facts that show it."""

    cause: Cause
    basis: Basis
    facts: Sequence[Fact] = ()
    culprits: Sequence[int] = ()


def ranks_of(facts: Iterable[Fact]) -> list[int]:
    return sorted({fact.rank for fact in facts if fact.rank is not None})


def without_survived_errors(evidence: LogEvidence) -> LogEvidence:
    """A program may catch a timeout and go on. That makes it no victim of a later failure."""
    has_failed = bool(evidence.of(Exit))
    last_fatal = {error.rank: error for error in evidence.of(Error) if error.is_fatal}

    def was_survived(fact: Fact) -> bool:
        if not isinstance(fact, Error) or fact.is_fatal or not evidence.goes_on_after(fact):
            return False
        # Buffered lines about steps can also come out as a rank dies.
        later = last_fatal.get(fact.rank)
        return not has_failed or bool(later and fact.quote.precedes(later.quote))

    return replace(evidence, facts=[fact for fact in evidence.facts if not was_survived(fact)])


class Ends:
    """The errors and exits in a job's logs."""

    def __init__(self, evidence: LogEvidence) -> None:
        self._evidence = evidence
        self.victims = [fact for fact in evidence.facts if shows_a_victim(fact)]
        self._first_waits = {fact.rank: fact for fact in reversed(self.victims)}
        self.timeouts = [f for f in self.victims if isinstance(f, Timeout) or _timed_out(f)]
        self._stops = evidence.notices(Event.JOB_CANCELLED, Event.LAUNCHER_SIGNALLED)
        self._signalled = {(n.quote.file, n.pid): n for n in evidence.notices(Event.ENDS_PROCESS)}
        exits = evidence.of(Exit)
        listed = {each.pid for each in exits if each.reporter is Reporter.SUMMARY}
        exits = [e for e in exits if not (e.reporter is Reporter.TORCHRUN and e.pid in listed)]
        self.exits = [*map(self._with_rank, exits)]
        if any(each.reporter is not Reporter.SRUN for each in self.exits):
            # The task that srun names is then another launcher, which has said more.
            self.exits = [each for each in self.exits if each.reporter is not Reporter.SRUN]
        self.unasked = [each for each in self.exits if not self._was_told_to_stop(each)]

    def _with_rank(self, end: Exit) -> Exit:
        """The numbers of `torch.multiprocessing` are local, unless the job shows no other rank."""
        if end.reporter is not Reporter.SPAWN:
            return end
        ended = len(self._evidence.notices(Event.ENDS_PROCESS))
        is_one_host = max(self._evidence.heard, default=0) <= max(ended, end.local_rank or 0)
        return replace(end, rank=end.local_rank) if is_one_host else end

    def _was_told_to_stop(self, end: Exit) -> bool:
        by_launcher = (end.quote.file, end.pid) in self._signalled
        return end.code in _ASKED_TO_STOP or by_launcher or self._follows_a_stop(end)

    def _follows_a_stop(self, fact: Fact) -> bool:
        return any(stop.quote.precedes(fact.quote) for stop in self._stops[:100])

    def with_named_victims(self) -> LogEvidence:
        """Give ranks to untagged errors of victims, if just as many ranks have exited with one."""
        untagged = [f for f in self.victims if f.rank is None and isinstance(f, Error)]
        ranks = ranks_of(e for e in self.unasked if e.code == 1 and e.rank not in self._first_waits)
        has_own = any(e.kind == "exception" for e in self._evidence.of(Error))
        # Which error is whose stays unknown, so they must all come from one line.
        if has_own or len(untagged) != len(ranks) or len({e.stack for e in untagged}) != 1:
            return self._evidence
        named: dict[Fact, Fact] = {
            e: replace(e, rank=r) for e, r in zip(untagged, ranks, strict=True)
        }
        return replace(self._evidence, facts=[named.get(f, f) for f in self._evidence.facts])

    def out_of_memory(self) -> Decision | None:
        """SLURM may mark many tasks for one kill, so only a lone one names a rank."""
        notices = self._evidence.notices(Event.OUT_OF_MEMORY)
        went_on = not self.exits and all(map(self._evidence.goes_on_after, notices))
        if not notices or (went_on and not self.victims):
            return None
        killed = [each for each in self.unasked if each.code == -signal.SIGKILL]
        lone = [ranks for ranks in (ranks_of(killed), ranks_of(notices)) if len(ranks) == 1]
        facts = [*notices, *killed]
        return Decision(Cause.CRASHED, Basis.OUT_OF_MEMORY, facts, next(iter(lone), []))

    def killed(self) -> Decision | None:
        """Find ranks that got a SIGKILL which is not their launcher's."""
        killed = [
            each
            for each in self.unasked
            if each.code == -signal.SIGKILL and each.reporter not in _NAME_EVERY_END
            if each.rank is None or each.rank not in self._first_waits
        ]
        return Decision(Cause.CRASHED, Basis.EXIT, killed, ranks_of(killed)) if killed else None

    def own_error(self) -> Decision | None:
        """Find the first error of each log that is a rank's own, and those just like it.

        A later error of another kind may be a consequence that we do not know for one.
        """
        told = {e.rank: self._signalled.get((e.quote.file, e.pid)) for e in self.exits}
        errors = []
        for error in self._evidence.of(Error):
            earlier = [told.get(error.rank), self._first_waits.get(error.rank)]
            is_late = error.rank is not None and any(
                fact and fact.quote.precedes(error.quote) for fact in earlier
            )
            is_own = error.kind == "exception" and not (is_late or self._follows_a_stop(error))
            if is_own and self._has_ended_its_rank(error):
                errors.append(error)
        errors = [error for error in errors if error.is_fatal] or errors
        firsts = {error.quote.file: _essence(error) for error in reversed(errors)}
        if not (errors := [error for error in errors if _essence(error) in firsts.values()]):
            return None
        if culprits := ranks_of(errors):
            return Decision(Cause.CRASHED, Basis.ERROR, errors, culprits)
        # The traceback has no rank, so only the launcher can say whose it is.
        failed = [each for each in self.unasked if each.rank not in self._first_waits]
        is_sure = None not in self._first_waits and len(ranks_of(failed)) <= len(errors)
        facts = [*errors, *failed]
        return Decision(Cause.CRASHED, Basis.ERROR, facts, ranks_of(failed) if is_sure else [])

    def _has_ended_its_rank(self, error: Error) -> bool:
        """A program may print an error that it has caught, and go on."""
        if error.is_fatal:
            return True
        outermost = error.stack[-1].function if error.stack else "<module>"
        if outermost not in ("<module>", "_run_module_as_main", "_wrap"):
            return False
        if error.rank is None and self.timeouts:
            return False  # an error that ends a rank breaks its connections, long before a timeout
        failed = any(error.rank in (None, each.rank) for each in self.unasked)
        return failed or not self._evidence.goes_on_after(error)

    def failed_exit(self) -> Decision | None:
        """Find ranks that ended with a signal or a code, and are not known to be victims."""
        exits = [e for e in self.unasked if e.rank is None or e.rank not in self._first_waits]
        if crashed := [each for each in exits if each.code in _OWN_SIGNALS]:
            return Decision(Cause.CRASHED, Basis.EXIT, crashed, ranks_of(crashed))
        # A victim ends with an error too. So an exit has to come before anybody's timeout.
        if self.timeouts:
            exits = [
                e for e in exits if all(e.quote.precedes(t.quote) for t in self.timeouts[:100])
            ]
        if exits and exits[0].reporter in _NAME_EVERY_END:
            exits = [each for each in exits if each.quote == exits[0].quote]
        if not exits or self._is_hearsay(exits):
            return None
        first = exits[0]
        may_be_victims = None in self._first_waits and first.code in (1, -signal.SIGABRT, None)
        is_lone = len({(each.rank, each.pid, each.task) for each in exits}) == 1
        culprits = ranks_of(exits) if is_lone and not may_be_victims else []
        if not culprits and (first.rank is not None or may_be_victims):
            return None
        is_crash = (first.code or 0) < 0 or first.reporter is Reporter.ABORT
        facts = [*exits, *self._evidence.notices(Event.NATIVE_CRASH)[:1]]
        return Decision(Cause.CRASHED if is_crash else Cause.EXITED, Basis.EXIT, facts, culprits)

    def _is_hearsay(self, exits: list[Exit]) -> bool:
        """Whether the ranks' own output may be elsewhere, so that a victim would look the same."""
        first = exits[0]
        if first.reporter not in (Reporter.SUMMARY, Reporter.TORCHRUN):
            return False
        has_output = self.victims or self._evidence.notices(Event.NATIVE_CRASH)
        is_heard = has_output or first.rank in self._evidence.heard
        return first.code in (1, -signal.SIGABRT) and not is_heard

    def early_exit(self, size: int) -> Decision | None:
        """torchrun's summary lists each rank but those that have exited with code 0."""
        listed = ranks_of(each for each in self.exits if each.reporter is Reporter.SUMMARY)
        pids = {each.pid for each in self.exits}
        lists_all = all(pid in pids for _, pid in self._signalled)
        gone = sorted(set(range(size)) - {*listed, *ranks_of(self.victims)})
        if self.timeouts or not (self.victims and listed and lists_all) or len(gone) != 1:
            return None
        return Decision(Cause.EXITED, Basis.EXIT, self.victims, gone)

    def error_behind_a_wait(self) -> Decision | None:
        """A rank that makes a call while it handles its own error looks like a victim."""
        behind = [e.while_handling for e in self._evidence.of(Error) if e.while_handling]
        if not behind or len(behind) == len(self.victims):
            return None
        return Decision(Cause.CRASHED, Basis.ERROR, behind, ranks_of(behind))


def _timed_out(fact: Fact) -> bool:
    return isinstance(fact, Error) and fact.kind == "timeout"


def _essence(error: Error) -> object:
    return error.message.partition(":")[0], telling_frame(error.stack)
