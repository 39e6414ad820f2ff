"""Finds where the last attempt begins, in a log that may hold several.

The lines of several hosts in one log can look like several attempts. So a log is cut only where it
shows a new start, or says again what can happen only once in an attempt.
"""

from collections.abc import Hashable, Sequence

from ddp_watchdog.model.log_evidence import Error, Event, Exit, Fact, Notice, Reporter, Timeout

_ONE_MESSAGE_LINES = 20  # the entries of a launcher's closing message lie no further apart


def start_of_last_attempt(facts: Sequence[Fact], last_progress: int) -> int:
    """Return the index of its first fact. `last_progress` is the last line about a step."""
    listed: set[int] = set()  # the processes in torchrun's summaries, further down
    later: dict[Hashable, int] = {}  # the earliest index of each thing that happens once
    closing = len(facts)  # the index of the next fact in which a launcher tells of an end
    ran_on = False  # ranks have failed by themselves, further down
    for index in reversed(range(len(facts))):
        fact = facts[index]
        if isinstance(fact, Notice) and fact.event is Event.START:
            before, after = _hosts(facts[:index]), _hosts(facts[index:])
            if not (before and after and before.isdisjoint(after)):
                return index
        elif isinstance(fact, Notice) and fact.detail in ("PREEMPTION", "JOB REQUEUE") and ran_on:
            return index + 1
        elif isinstance(fact, Exit) and fact.reporter is Reporter.TORCHRUN:
            # When torchrun gives up, its summary has this process. If not, it has restarted.
            if (listed or last_progress > fact.quote.line) and fact.pid not in listed:
                return index + 1
        elif isinstance(fact, Exit) and fact.reporter is Reporter.SUMMARY:
            listed.add(fact.pid)
        if _closes(fact):
            closing = index
        key = _once(fact)
        if (again := later.get(key)) and not _repeats(facts[again], fact):
            if closing < again:
                return _end_of_message(facts, closing, again)
            if fact.quote.line < last_progress < facts[again].quote.line:
                return next(i for i, f in enumerate(facts) if f.quote.line > last_progress)
        if key:
            later[key] = index
        ran_on |= isinstance(fact, Timeout) or (
            isinstance(fact, Error) and fact.kind in ("exception", "timeout")
        )
    return 0


def _hosts(facts: Sequence[Fact]) -> set[str]:
    return {fact.host for fact in facts if isinstance(fact, Exit) and fact.host}


def _closes(fact: Fact) -> bool:
    if isinstance(fact, Notice):
        return fact.event in (Event.ROOT_CAUSE, Event.JOB_CANCELLED)
    return isinstance(fact, Exit) and fact.reporter is not Reporter.ABORT


def _once(fact: Fact) -> Hashable:
    """Identify what cannot happen twice in one attempt. It is None for anything else."""
    if isinstance(fact, Exit) and fact.reporter in (Reporter.OPEN_MPI, Reporter.SPAWN):
        return fact.reporter  # it names only the first process to fail
    if isinstance(fact, Exit) and fact.reporter in (Reporter.SUMMARY, Reporter.SRUN):
        return fact.reporter, fact.rank, fact.task
    if fact.rank is None:
        return None
    if isinstance(fact, Error) and fact.is_fatal and fact.stack and fact.kind != "interrupt":
        return Error, fact.rank
    return (Timeout, fact.rank) if isinstance(fact, Timeout) else None


def _repeats(fact: Fact, earlier: Fact) -> bool:
    """NCCL prints the same timeout again as the process ends."""
    both = isinstance(fact, Timeout) and isinstance(earlier, Timeout)
    return both and vars(fact) | {"quote": None} == vars(earlier) | {"quote": None}


def _end_of_message(facts: Sequence[Fact], closing: int, limit: int) -> int:
    """Return the index after the launcher's closing message, which begins at `closing`."""
    end = closing + 1
    while end < limit and _closes(facts[end]):
        if facts[end].quote.line - facts[end - 1].quote.line > _ONE_MESSAGE_LINES:
            break
        end += 1
    return end
