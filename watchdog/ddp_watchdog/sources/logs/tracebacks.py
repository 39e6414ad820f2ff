"""Puts Python's tracebacks together from interleaved lines, and tells whose fault each error is."""

import re
from collections import deque
from dataclasses import dataclass, field, replace

from ddp_watchdog.model.evidence import GAVE_UP, Frame
from ddp_watchdog.model.gave_up import how_it_gave_up
from ddp_watchdog.model.log_evidence import Error
from ddp_watchdog.model.quote import Quote
from ddp_watchdog.sources.logs.lines import Line, shortened

WORDS = {b'", line ': 1000}

_MOST_LINES = 200
_MOST_FOREIGN_LINES = 20  # other output can fall between the lines of a traceback
_MESSAGE_LINES = 6  # a message may be wrapped, or have several lines
_MOST_WRITERS = 20_000
_HEADER = "Traceback (most recent call last):"
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_EXCEPTION = re.compile(r"(?P<name>[A-Za-z_][\w.<>]{0,200})(?::|$)")
_SURELY_AN_EXCEPTION = re.compile(r"(Error|Exception|Interrupt|Exit)$")
_LIKE_A_CLASS = re.compile(r"\w\.\w|[a-z][A-Z]")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
_OF_A_LAUNCHER = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|Rendezvous\w+Error|Horovod detected that"
    r"|CalledProcessError.*(torchrun|torch\.distributed|mpirun|mpiexec|srun)"
)
_LAUNCHERS_FILE = re.compile(r"torch/distributed/(run|launch)\.py|accelerate/commands/")
_TOLD_TO_STOP = re.compile(r"KeyboardInterrupt|SignalException|by signal: (Terminated|Interrupt)")
_DISAGREEMENT = re.compile(r"Detected mismatch between collectives|DDP expects same model")
_FROM_TORCH = re.compile(r"torch\.distributed\.|RuntimeError.*(NCCL|[Ss]tore|Socket Timeout)")
# These are for text without its spaces. Each is what a rank gets when a peer has gone.
_PEER_HAS_GONE = re.compile(
    r"gloo/transport|Connection(closed|reset)bypeer.*gloo|MPI_ERR_(OTHER|INTERN|UNKNOWN|PROC_)"
    r"|Horovodhasbeenshutdown|HorovodInternalError|ncclRemoteError|ncclSystemError"
    r"|DistNetworkError(?!.*(inuse|EADDRINUSE))|DistStoreError|NCCLerror.*unhandledsystemerror"
)


@dataclass
class _Open:
    """A traceback whose last line has yet to come."""

    prefix: re.Pattern[str]  # what a collector has put before each of its lines
    is_uncaught: bool
    follows: Error | None  # the error that it is chained to
    is_from_a_worker: bool = False
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MOST_LINES))
    lines: deque[str] = field(default_factory=lambda: deque([_HEADER], maxlen=_MOST_LINES))
    foreign_lines: int = 0


class Tracebacks:
    """Give it a log's lines in order. A writer is a rank's tag with a launcher's label."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._open: dict[object, _Open] = {}
        self._latest: dict[object, Error] = {}
        self._chained: set[object] = set()

    def read(self, lines: list[Line]) -> list[tuple[Error, Error | None]]:
        """Return each error that has been completed, with any earlier one that it replaces."""
        if len(self._open) + len(self._latest) > _MOST_WRITERS:
            for state in (self._open, self._latest, self._chained):
                state.clear()
        errors = []
        for index, line in enumerate(lines):
            writer = line.rank, line.label
            if _HEADER in line.body:
                self._begin(writer, line)
            elif any(chain in line.body for chain in _CHAINS):
                self._chained.add(writer)
            elif writer in self._open or _FRAME.search(line.body):
                if writer not in self._open:
                    self._begin(writer, line)
                traceback = self._open[writer]
                if text := _add(traceback, line):
                    later = lines[index + 1 : index + _MESSAGE_LINES]
                    error = self._error(self._open.pop(writer), line, text, _rest_of(line, later))
                    self._latest[writer] = error
                    errors.append((error, traceback.follows))
                elif traceback.foreign_lines > _MOST_FOREIGN_LINES:
                    del self._open[writer]
        return errors

    def _begin(self, writer: object, line: Line) -> None:
        """A traceback may also begin with a frame, as in the tail of a log."""
        before, header, _ = line.body.partition(_HEADER)
        if not header:
            before = line.body.partition('  File "')[0]
        is_from_a_worker = before.endswith("Original ")  # torch adds it to the loader's own error
        follows = self._latest.get(writer) if is_from_a_worker or writer in self._chained else None
        self._chained.discard(writer)
        before = before.removesuffix("Original ")[:200]
        prefix = re.compile(re.sub(r"\d+", r"\\d+", re.escape(before)))
        # Only torch's hook for uncaught errors puts a tag and a space before each line.
        is_uncaught = line.rank is not None and before == " " and "]:" in line.text[:14]
        self._open[writer] = _Open(prefix, is_uncaught, follows, is_from_a_worker)

    def _error(self, traceback: _Open, line: Line, text: str, rest: str) -> Error:
        stack = tuple(reversed(traceback.frames))
        kind = _kind(f"{text}{rest}", stack)
        error = Error(
            Quote(self._file, line.number, shortened(line.text.strip())),
            line.rank,
            line.task,
            kind=kind,
            message=shortened(text),
            stack=stack,
            traceback="\n".join([*traceback.lines, shortened(text)]) if kind == "exception" else "",
            is_fatal=traceback.is_uncaught,
        )
        if not (earlier := traceback.follows):
            return error
        if traceback.is_from_a_worker:
            message = f"{error.message} (in a loader worker)"
            return replace(error, message=message, stack=stack + earlier.stack)
        if earlier.kind != "exception" and kind in ("exception", *GAVE_UP):
            return replace(error, kind=earlier.kind, while_handling=earlier.while_handling)
        return replace(error, while_handling=earlier) if kind in GAVE_UP else error


def _add(traceback: _Open, line: Line) -> str:
    """Add a line to a traceback. If it is the exception itself, return its text instead."""
    prefix = traceback.prefix.match(line.body)
    text = line.body[prefix.end() :] if prefix else line.body
    if frame := _FRAME.search(text):
        traceback.frames.append(Frame(frame[1], int(frame[2]), frame[3]))
    elif not text.startswith(" "):
        if found := _EXCEPTION.match(text):
            name, is_next = found["name"], traceback.frames and not traceback.foreign_lines
            is_likely = is_next and (traceback.is_uncaught or _LIKE_A_CLASS.search(name))
            if is_likely or _SURELY_AN_EXCEPTION.search(name):
                return text
        traceback.foreign_lines += 1
        return ""
    traceback.foreign_lines = 0
    traceback.lines.append(shortened(text))
    return ""


def _rest_of(line: Line, later: list[Line]) -> str:
    """Return what the next lines add to an exception's message. A wrapped line has no tag."""
    rest = ""
    for other in later:
        is_its_own = other.label in ("", line.label) and other.rank in (None, line.rank)
        if not is_its_own or _HEADER in other.body or _FRAME.search(other.body):
            break
        rest += other.body[:1000]
    return rest


def _kind(message: str, stack: tuple[Frame, ...]) -> str:
    """Return the error's `kind`, or "launcher" for one that only reports its ranks' failure."""
    if _TOLD_TO_STOP.search(message[:300]):
        return "interrupt"
    if _OF_A_LAUNCHER.search(message[:1000]) or any(_LAUNCHERS_FILE.search(f.file) for f in stack):
        return "launcher"
    if _DISAGREEMENT.search(message[:300]):
        return "mismatch"
    name, _, words = message[:3000].partition(": ")
    if not (name.endswith("RuntimeError") or name.startswith(("torch.dist", "mpi4py", "horovod"))):
        return "exception"
    in_c10d = any("torch/distributed/" in frame.file for frame in stack[:1])
    if kind := how_it_gave_up(words, in_c10d or bool(_FROM_TORCH.match(message[:300]))):
        return kind
    squeezed = message[:3000].replace(" ", "")
    if _PEER_HAS_GONE.search(squeezed):
        return "timeout" if "Timedout" in squeezed else "connection"
    return "exception"
