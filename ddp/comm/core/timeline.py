"""Where this rank's time in collectives goes."""

import threading
from collections import deque
from typing import NamedTuple


class Span(NamedTuple):
    """One stretch of time in a trace."""

    name: str
    started: float  # on the host's monotonic clock
    ended: float
    thread: str
    details: dict[str, object]


class Timeline:
    """Adds up this rank's waits for late ranks, and collects the spans of its trace."""

    def __init__(self) -> None:
        self.late_s = 0.0  # how long the program's own code has waited for other ranks to arrive
        self.spans: deque[Span] | None = None  # None unless a trace is being taken

    def record(self, name: str, started: float, ended: float, **details: object) -> None:
        if self.spans is not None:
            self.spans.append(Span(name, started, ended, threading.current_thread().name, details))


timeline = Timeline()
