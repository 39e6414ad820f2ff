"""Times a rank's waits for other ranks and for its input, on the host or on its GPU.

A host runs ahead of its GPU, so its own waits say little. There, an event before a wait and one
after it give the time for which the stream of the training stood still. A thread reads the events
once the GPU has passed them, so the program never waits for that.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import torch

from ddp_watchdog.journal.training_log import TrainingLog
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.torch_distributed import gpu

_LOOK_EVERY_S = 0.05
_MOST_QUEUED = 4096


class Start(NamedTuple):
    """The moment at which a wait began."""

    at: float
    event: Any = None


class Stopwatch:
    """Adds to the times in one rank's journal."""

    def __init__(self, log: TrainingLog) -> None:
        self._log = log
        self.device: torch.device | None = None
        self.stream: Any = None
        # Each action runs once the GPU has passed its event, and after the actions before it.
        self._queue: deque[tuple[Any, Callable[[], None]]] = deque(maxlen=_MOST_QUEUED)
        self._latest_end: Any = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="ddp-stopwatch", daemon=True)

    def use(self, device: torch.device) -> None:
        """From now on, time the waits of that GPU's current stream. The first GPU stays."""
        if self.device is None:
            gpu.notice_captures(device)
            self.device = device
            self.stream = gpu.current_stream(device)
            self._thread.start()
        elif not self.is_capturing():
            self.stream = gpu.current_stream(self.device)

    def is_capturing(self) -> bool:
        """Whether work for the GPU may now go into a graph, which must get none of ours."""
        return self.device is not None and (gpu.is_any_capturing() or gpu.is_capturing(self.device))

    def mark_gpu(self) -> Any:
        """Return an event for the present moment, or None where there can be none."""
        if self.device is not None:
            with ignoring(RuntimeError):  # the program gets a GPU's error from its own next call
                return None if self.is_capturing() else gpu.mark_time(self.device, self.stream)
        return None

    def start(self) -> Start:
        return Start(monotonic(), self.mark_gpu())

    def add_wait(self, start: Start) -> None:
        """End a wait for other ranks that has no record of a call."""
        self._log.add_wait(start.at)
        self.add_gpu_wait(start.event)

    def add_gpu_wait(self, start: Any) -> None:
        """End a wait that began at a `mark_gpu`. The host's part in it is counted by its record."""
        if start is not None and (end := self.mark_gpu()) is not None:
            self._queue.append((end, functools.partial(self._count_gpu_wait, start, end)))

    def _count_gpu_wait(self, start: Any, end: Any) -> None:
        previous = start if self._latest_end is None else self._latest_end
        self._latest_end = end
        since_s = max(previous.elapsed_time(end) / 1000, 1e-9)
        # One wait may lie inside another, and must not count twice.
        self._log.add_gpu_wait(min(start.elapsed_time(end) / 1000, since_s), since_s)

    def add_input(self, start: Start) -> None:
        """End a wait for a batch. On a GPU, only the time for which that stood idle is lost."""
        if self.device is None:
            self._log.add_input(monotonic() - start.at)
        elif start.event is not None and (end := self.mark_gpu()) is not None:
            self._queue.append(
                (end, lambda: self._log.add_input(start.event.elapsed_time(end) / 1000))
            )

    def in_turn(self, action: Callable[[], None]) -> None:
        """Run `action` once all the waits so far have been counted."""
        if self.device is None:
            action()
        else:
            self._queue.append((None, action))

    def fetch(self, values: list[Any], then: Callable[[list[Any]], None]) -> None:
        """Give `then` these numbers, of which some may be single values on our GPU."""
        on_gpu = [value for value in values if isinstance(value, torch.Tensor)]
        if not on_gpu:
            self.in_turn(lambda: then(values))
            return
        copied = torch.stack(on_gpu).to("cpu", non_blocking=True)
        known = [None if isinstance(value, torch.Tensor) else value for value in values]

        def deliver() -> None:
            fetched = iter(copied.tolist())
            then([next(fetched) if value is None else value for value in known])

        self._queue.append((gpu.mark(on_gpu[0].device), deliver))

    def _follow(self) -> None:
        assert self.device is not None
        gpu.prepare_to_query(self.device)
        looked_at = monotonic()
        while not self._closing.wait(_LOOK_EVERY_S):
            with ignoring(Exception), gpu.captures_held_back:
                before, looked_at = looked_at, monotonic()
                # Another library may capture our stream, which a query would then spoil.
                with gpu.on_stream(self.device, self.stream):
                    if self.is_capturing():
                        continue
                if self.stream.query():
                    self._log.add_gpu_idle(looked_at - before)
                self._run_what_is_due()

    def _run_what_is_due(self) -> None:
        while self._queue and (self._queue[0][0] is None or self._queue[0][0].query()):
            with ignoring(Exception):
                self._queue.popleft()[1]()

    def close(self) -> None:
        """Stop the thread, since Python aborts if one returns from C++ while it shuts down."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(1.0)
            with ignoring(Exception):
                self._run_what_is_due()
