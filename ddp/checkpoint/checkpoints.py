"""Saving and resuming for a loop of your own."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from ddp.checkpoint import signals
from ddp.checkpoint.contents import TrainingState
from ddp.checkpoint.saver import Cadence, Saver
from ddp.session import current_session
from ddp_watchdog.model.errors import UsageError


class Checkpoints:
    """A context that resumes `objects` on entry, and saves them on a normal exit.

    `objects` names models, optimizers, schedulers, loaders, dicts, and anything else with
    `state_dict` and `load_state_dict`. Every rank must make the same calls.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_minutes: float = 10,
        keep: int = 3,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if keep < 1 or not every_minutes >= 0 or (every_steps is not None and every_steps < 1):
            raise UsageError(
                f"Checkpoints got every_steps={every_steps}, every_minutes={every_minutes} and "
                f"keep={keep}.\nGive at least 1 step, 0 minutes (never), and 1 to keep."
            )
        self._objects, self._folder = dict(objects), folder
        self._cadence = Cadence(every_steps, every_minutes, keep)
        self._open: Saver | None = None

    def __enter__(self) -> "Checkpoints":
        session = current_session()
        folder = Path(self._folder).absolute() if self._folder else session.run_dir / "checkpoints"
        saver = Saver(session, TrainingState(self._objects), folder, self._cadence)
        try:
            if saver.resume() and session.rank == 0:
                print(f"ddp: resuming after step {saver.step}, from {saver.latest}", flush=True)
            saver.begin()
        except BaseException:
            saver.release()
            raise
        self._open, self._resumed_at = saver, saver.step
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        saver = self._saver
        try:
            if error is None:  # otherwise the state may be half updated, and the ranks apart
                if saver.step > self._resumed_at:
                    saver.save()
                saver.settle()
                saver.backup.close()
        finally:
            saver.release()
            signals.stop_listening()

    @property
    def _saver(self) -> Saver:
        if self._open is None:
            raise UsageError("Checkpoints is not open.\nWrite: with ddp.Checkpoints(...) as saved:")
        return self._open

    @property
    def steps(self) -> int:
        """How often `step` has been called, counting the runs that this one resumes."""
        return self._saver.step

    def step(self) -> None:
        """Call it after each update. It saves when due; after a signal it saves and exits."""
        self._saver.after_step()

    def save(self) -> None:
        """Save now. It returns once the state is copied, and writes in the background."""
        self._saver.save()
