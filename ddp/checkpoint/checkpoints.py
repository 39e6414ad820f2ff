"""Saving and resuming for a loop of your own."""

import hashlib
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from ddp.checkpoint import signals
from ddp.checkpoint.contents import TrainingState
from ddp.checkpoint.saver import Cadence, Saver
from ddp.session import Session, current_session
from ddp_watchdog.launch.settings import is_run_dir_chosen
from ddp_watchdog.model.errors import UsageError


def _default_folder(session: Session) -> Path:
    """Collective. Choose a folder that the same command finds again, and no other command uses."""
    folder = session.run_dir
    if not is_run_dir_chosen():
        program = "python" if sys.argv[0] == "-c" else os.path.realpath(sys.argv[0])
        arguments = sys.orig_argv[1:] if sys.argv[0] == "-c" else sys.argv[1:]
        # The tasks of a job array run one command, and tell themselves apart by this variable.
        command = os.path.relpath(program), arguments, os.environ.get("SLURM_ARRAY_TASK_ID")
        digest = hashlib.sha256(ascii(command).encode()).hexdigest()[:8]
        folder = folder.with_name(f"{Path(program).stem}-{digest}")
    return Path(session.world.exchange(str(folder), "checkpoint folder")[0], "checkpoints")


class Checkpoints:
    """A context that resumes `objects` on entry, and saves them on a normal exit.

    `objects` names models, optimizers, schedulers, loaders, dicts, and anything else with
    `state_dict` and `load_state_dict`. Every rank must make the same calls, and gets its own
    state back. State that differs between ranks is refused at another number of ranks, unless
    `from_rank_0` names its object.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_minutes: float = 10,
        keep: int = 3,
        folder: str | os.PathLike[str] | None = None,
        from_rank_0: Collection[str] = (),
    ) -> None:
        if keep < 1 or not every_minutes >= 0 or (every_steps is not None and every_steps < 1):
            raise UsageError(
                f"Checkpoints got every_steps={every_steps}, every_minutes={every_minutes} and "
                f"keep={keep}.\nGive at least 1 step, 0 minutes (never), and 1 to keep."
            )
        self._objects = dict(objects)
        self._folder = folder
        self._from_rank_0 = [from_rank_0] if isinstance(from_rank_0, str) else list(from_rank_0)
        self._cadence = Cadence(every_steps, every_minutes, keep)
        self._open: Saver | None = None

    def __enter__(self) -> "Checkpoints":
        session = current_session()
        folder = Path(self._folder).absolute() if self._folder else _default_folder(session)
        state = TrainingState(self._objects, from_rank_0=self._from_rank_0)
        saver = Saver(session, state, folder, self._cadence)
        try:
            if saver.resume():
                start = f"resuming after step {saver.step}, from {saver.latest}"
            else:
                start = f"starting from step 0, as there is no checkpoint in {folder}"
            if session.rank == 0:
                print(f"ddp: {start}", flush=True)
            saver.begin()
        except BaseException:
            saver.release()
            raise
        self._open = saver
        self._resumed_at = saver.step
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        saver = self._saver
        try:
            # After an error the state may be half updated, and the ranks at different steps.
            if error is None:
                if saver.step > self._resumed_at:
                    saver.save()
                saver.wait_for_write()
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
