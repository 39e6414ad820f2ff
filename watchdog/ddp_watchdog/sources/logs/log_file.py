"""Reads one log into the facts of its last attempt."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import BinaryIO

from ddp_watchdog.model.log_evidence import Error, Event, Fact, Notice, StallWarning
from ddp_watchdog.sources.logs import horovod, launchers, nccl, tracebacks
from ddp_watchdog.sources.logs.attempts import start_of_last_attempt
from ddp_watchdog.sources.logs.lines import Line, passages, split_lines
from ddp_watchdog.sources.logs.scanning import Scan

_WORDS = {**nccl.WORDS, **launchers.WORDS, **tracebacks.WORDS, **horovod.WORDS}
_FIRST_CHARACTERS, _LAST_CHARACTERS = 8_000_000, 24_000_000  # of the lines near errors
_MOST_FACTS = 50_000  # the latest are kept
_MOST_CAUGHT_ERRORS = 2_000
_OVERLAP_LINES = 100  # a message may lie across two blocks of the file


class LogFile:
    """What one log says."""

    def __init__(self, name: str, start: bytes, stream: BinaryIO) -> None:
        """Read it all. `start` is what has been taken from the stream already."""
        self.name = name
        self.job_id: str | None = None
        self.program: str | None = None
        self.tasks = {line.task for line in split_lines(1, start.decode(errors="replace"))}
        self._found: OrderedDict[Fact, None] = OrderedDict()
        self._caught: OrderedDict[Fact, None] = OrderedDict()  # so that they push out no others
        self._tracebacks = tracebacks.Tracebacks(name)
        self.skipped: range = range(0)  # the lines whose errors were not parsed
        self.scan = Scan(name, _WORDS)
        before: list[Line] = []
        for first, run in self._first_and_last(self.scan.runs(start, stream)):
            lines = split_lines(first, run)
            self._read_errors(lines)
            is_next = before and first - before[-1].number <= _OVERLAP_LINES
            before = [*before[-_OVERLAP_LINES:], *lines] if is_next else lines
            self._read_messages(before)
        facts = sorted(
            [*self._found, *self._caught], key=lambda f: (f.quote.line, not _is_start(f))
        )
        cut = start_of_last_attempt(facts, self.scan.last_progress)
        self.earlier = [fact for fact in facts[:cut] if not _is_start(fact)]
        warnings = [fact for fact in facts[cut:] if isinstance(fact, StallWarning)]
        self.facts = [fact for fact in facts[cut:] if not isinstance(fact, StallWarning)]
        self.facts += warnings[-1:]

    def _first_and_last(self, runs: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Parsing is slow, so leave out the middle of a log that is flooded with errors."""
        size = 0
        for run in runs:
            yield run
            if (size := size + len(run[1])) > _FIRST_CHARACTERS:
                break
        size = 0
        latest: deque[tuple[int, str]] = deque()
        for run in runs:
            latest.append(run)
            size += len(run[1])
            while size > _LAST_CHARACTERS and len(latest) > 1:
                first, text = latest.popleft()
                size -= len(text)
                self.skipped = range(self.skipped.start or first, latest[0][0])
        yield from latest

    def _read_errors(self, lines: list[Line]) -> None:
        for error, replaced in self._tracebacks.read(lines):
            if replaced:
                self._found.pop(replaced, None)
                self._caught.pop(replaced, None)
            if error.kind != "launcher":
                self._keep(error)

    def _read_messages(self, lines: list[Line]) -> None:
        for passage in passages(self.name, lines):
            for reader in (nccl.read, launchers.read, horovod.read):
                for fact in reader(passage):
                    self._keep(fact)
            self.job_id = [self.job_id, *launchers.JOB_ID.findall(passage.text)][-1]
            if "FAILED" in passage.text:
                self.program = [self.program, *launchers.PROGRAM.findall(passage.text)][-1]

    def _keep(self, fact: Fact) -> None:
        may_be_caught = isinstance(fact, Error) and not fact.is_fatal and fact.kind == "exception"
        kept = self._caught if may_be_caught else self._found
        kept[fact] = None
        if len(kept) > (_MOST_CAUGHT_ERRORS if may_be_caught else _MOST_FACTS):
            kept.popitem(last=False)


def _is_start(fact: Fact) -> bool:
    return isinstance(fact, Notice) and fact.event is Event.START
