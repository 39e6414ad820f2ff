"""Decides with the other ranks when to save, and resumes. Every method is collective."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp.checkpoint import reading, signals
from ddp.checkpoint.contents import TrainingState
from ddp.checkpoint.lock import Lock, lock_path, read_lock
from ddp.checkpoint.writing import Commit, Write
from ddp.comm import collectives
from ddp.comm.agreement import together
from ddp.session import Session, phase
from ddp.sync.drift.check import compare_before_saving
from ddp_launch.checkpoint_store import Store
from ddp_launch.stopping import announce_listening
from ddp_watchdog.model.errors import SAVED_AND_STOPPED, UsageError

_WORTH_WAITING_S = 1.0  # for the write before; after that, a due checkpoint is put off instead
_SLOW_WRITE_S = 300.0
_LOCK_S = 300.0  # taking over a lock means watching it, however short the hang timeout


@dataclass(frozen=True)
class Cadence:
    """How often to save, and how many checkpoints to keep."""

    steps: int | None
    minutes: float  # 0 for never
    keep: int


class Saver:
    """Saves a training state to a folder of checkpoints, and resumes it from there."""

    def __init__(
        self,
        session: Session,
        state: TrainingState,
        folder: Path,
        cadence: Cadence,
        companions: Sequence[Path] = (),
    ) -> None:
        """Takes the folder's lock."""
        self._session, self._world, self._state = session, session.world, state
        self._store, self._cadence, self._companions = Store(folder), cadence, companions
        self._lock: Lock | None = None
        self._write: Write | None = None
        self._owed = False
        self._saved_at = time.monotonic()
        self.step = self.saved_step = 0
        self.latest: Path | None = None  # on rank 0
        with phase("checkpoint lock", _LOCK_S), together(self._world, "checkpoint lock"):
            if session.rank == 0:
                try:
                    self._lock = Lock(folder)
                except OSError as error:
                    raise self._unwritable(error.strerror) from None
        self._token = self._world.exchange(self._lock and self._lock.token, "checkpoint lock")[0]
        sees = session.rank == 0 or read_lock(lock_path(folder)).get("token") == self._token
        self._folder_is_shared = all(self._world.exchange(sees, "checkpoint folder"))

    def resume(self) -> bool:
        """Load the newest good checkpoint. False if there is none."""
        saved = None
        with phase("resume"):
            with together(self._world, "find checkpoint"):
                if self._session.rank == 0:
                    self.latest = reading.newest_good(self._store, self._session.warn)
                if self.latest:
                    reading.require_fit(self.latest, self._state.traits())
                    saved = reading.read(self.latest)
            step = self._world.exchange(saved and saved.step, "checkpoint step")[0]
            if step is not None:
                self._state.restore(*reading.hand_out(self._world, saved))
                self.step = self.saved_step = step
        return step is not None

    def begin(self) -> None:
        signals.listen()
        if self._session.rank == 0:
            self._store.clear_partial()
        self._world.barrier("checkpoints ready")  # shared weights are whole, and all ranks listen
        if self._session.rank == 0:
            announce_listening(self._session.watchdog.identity)
        self._saved_at = time.monotonic()

    def after_step(self) -> None:
        """Save if that is due. After a signal, save and exit."""
        self.step += 1
        write, cadence = self._write, self._cadence
        by_steps = bool(cadence.steps and self.step % cadence.steps == 0)
        by_time = 0 < cadence.minutes * 60 <= time.monotonic() - self._saved_at
        if write and by_steps:
            write.done.wait(max(write.started + _WORTH_WAITING_S - time.monotonic(), 0))
        busy, failed = (not write.done.is_set(), bool(write.problem)) if write else (False, False)
        flags = torch.tensor([signals.received(), by_steps or by_time, busy, failed])
        collectives.allreduce(self._world, flags, "max", "checkpoint due")
        number, due, busy, failed = flags.tolist()
        self._owed |= bool(due)
        if number:
            self._stop(signal.Signals(number))
        elif failed:
            self.settle()
        elif self._owed and not busy:
            self.save()

    def save(self) -> None:
        """Returns once the state is copied. A write that is still under way is waited for first."""
        self.settle()
        rank = self._session.rank
        with phase("checkpoint"):
            compare_before_saving(self._world, self._state.models)
            with together(self._world, "checkpoint"):
                manifest, part = self._state.capture(self.step, rank, self._session.size)
        parts: dict[int, Any] = {rank: part}
        if not self._folder_is_shared:
            gathered = self._world.gather_objects(np.frombuffer(parts[rank], "u1"), "checkpoint")
            parts = dict(enumerate(gathered))
        partial = self._store.folder / f".step-{self.step}-{self._token}.partial"
        commit = Commit(self._store, manifest, self._cadence.keep, self._companions)
        self._write = Write(partial, parts, commit if rank == 0 else None)
        self._owed, self._saved_at, self.saved_step = False, time.monotonic(), self.step

    def settle(self) -> None:
        """Wait for the write under way, however long it takes. Raises if it failed."""
        if not (write := self._write):
            return
        self._write = None
        with phase("write checkpoint", timeout_s=0):
            for stage in (write.own_part_done, write.done):
                self._wait(stage)
                problems = self._world.exchange(write.problem, "checkpoint written")
                if problem := next(filter(None, problems), ""):
                    write.abandon()
                    with together(self._world, "checkpoint failed"):
                        raise self._unwritable(problem)
        self.latest = write.place

    def _wait(self, event: threading.Event) -> None:
        started = time.monotonic()
        while not event.wait(_SLOW_WRITE_S):
            minutes = math.floor((time.monotonic() - started) / 60)
            print(
                f"ddp: warning: rank {self._session.rank} has waited {minutes} min for its "
                f"checkpoint to reach {self._store.folder}. Check that file system.",
                file=sys.stderr,
            )

    def _unwritable(self, reason: str | None) -> UsageError:
        return UsageError(
            f"Cannot write a checkpoint in {self._store.folder}: {reason}.\n"
            "Earlier checkpoints there are intact. Make room or mend the folder, then resume."
        )

    def _stop(self, number: signal.Signals) -> None:
        signals.take_up()
        self.save()
        self.settle()
        self.release()
        if self._session.rank == 0:
            print(
                f"ddp: stopped by {number.name} after step {self.step}. Saved {self.latest}",
                flush=True,
            )
        # srun answers the first rank's exit with SIGTERM, which would hide the others' exit code.
        signals.leave_sigterm_to(signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        self._world.barrier("stopped")
        if number == signal.SIGTERM:  # end as the sender expects
            os.kill(os.getpid(), signal.SIGTERM)
        raise SystemExit(SAVED_AND_STOPPED)

    def release(self) -> None:
        """Not collective."""
        lock, self._lock = self._lock, None
        if lock:
            lock.release()
