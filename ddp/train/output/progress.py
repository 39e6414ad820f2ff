"""What rank 0 shows while training: a bar on a terminal, plain lines in a log."""

import sys
import time

from tqdm import tqdm

from ddp_launch.terminal import terminal_width
from ddp_watchdog.journal.writer import Journal

_LINE_EVERY_S = 10.0
_EVALUATION_LINE_EVERY_S = 1.0
_BAR = "{percentage:3.0f}%|{bar}| {desc}"


class Progress:
    """Shows the step, the loss, the speed and the time left."""

    def __init__(self, first_step: int, total_steps: int, journal: Journal) -> None:
        self._journal = journal
        self._total = total_steps
        self._started = self._last_line = time.perf_counter()
        self._last_evaluation_line = -float("inf")
        self._waited_before = self._journal.waited_s
        self._step = self._resumed_at = first_step
        self._samples = 0
        self._training_s = 0.0
        self._loss = 0.0
        self._bar = None
        if width := terminal_width():
            # Both sizes are given, because the launcher's pseudo-terminal may have none.
            self._bar = tqdm(
                initial=first_step,
                total=total_steps,
                file=sys.stdout,
                ncols=width - 1,
                nrows=24,
                bar_format=_BAR,
            )

    def trained(self, step: int, loss: float, samples: int, seconds: float) -> None:
        self._step = step
        self._samples += samples
        self._training_s += seconds
        window = min(step - self._resumed_at, 10)
        self._loss += (loss - self._loss) / window  # a moving average
        if self._bar is not None:
            self._bar.set_description_str(self._status(), refresh=False)
            self._bar.update()
        elif time.perf_counter() - self._last_line >= _LINE_EVERY_S:
            self.say(self._status())

    def evaluated(self, epoch: int, result: str) -> None:
        now = time.perf_counter()
        if (
            self._step == self._total
            or now - self._last_evaluation_line >= _EVALUATION_LINE_EVERY_S
        ):
            self._last_evaluation_line = now
            parts = [f"epoch {epoch}", self._status() if self._bar is None else "", result]
            self.say("  ".join(filter(None, parts)))

    def say(self, line: str) -> None:
        self._last_line = time.perf_counter()
        tqdm.write(line, sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _status(self) -> str:
        if self._step == self._resumed_at:
            return f"step {self._step}/{self._total}"
        elapsed_s = time.perf_counter() - self._started
        waiting = (self._journal.waited_s - self._waited_before) / elapsed_s
        left_s = elapsed_s / (self._step - self._resumed_at) * (self._total - self._step)
        return (
            f"step {self._step}/{self._total}  loss {self._loss:.4g}  "
            f"{self._samples / self._training_s:,.0f} samples/s  waiting {waiting:.0%}  "
            f"{tqdm.format_interval(left_s)} left"
        )
