"""Decides with the other ranks when to save, and resumes. Every method is collective."""

import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp.checkpoint import reading, signals
from ddp.checkpoint.backup import Backup
from ddp.checkpoint.contents import TrainingState
from ddp.checkpoint.lock import Lock, lock_path, read_lock
from ddp.checkpoint.snapshot import take_snapshot
from ddp.checkpoint.writing import Commit, Write
from ddp.comm.core.agreement import together
from ddp.comm.ops.allreduce import allreduce
from ddp.session import Session, phase
from ddp.sync.drift.check import compare_before_saving
from ddp_launch.checkpoint_store import Store, step_of
from ddp_launch.stopping import announce_listening
from ddp_watchdog.model.errors import SAVED_AND_STOPPED, UsageError

_WORTH_WAITING_S = 1.0  # for the write before; after that, a due checkpoint is put off instead
_SLOW_WRITE_S = 300.0
_COPIES = "copies"
_LOCK_S = 300.0  # taking over a lock means watching it, however short the hang timeout


@dataclass(frozen=True)
class Cadence:
    """How often to save, and how many checkpoints to keep."""

    steps: int | None
    minutes: float  # 0 for never
    keep: int
    backup_may_skip_steps: bool = True  # to hold down its cost


def _contents(paths: Iterable[Path]) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in paths if path.exists()}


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
        self.before_copy: Callable[[], None] = lambda: None  # may raise, to keep a bad state out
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
        seeing = self._world.exchange(sees, "checkpoint folder")
        self._folder_is_shared = all(seeing)
        # The first rank of each other host that has a folder of its own. One keeps copies there.
        self._apart = [ranks[0] for ranks in self._world.hosts[1:] if not seeing[ranks[0]]]
        self._copies = Store(folder / _COPIES)
        mine = companions if session.rank == 0 else ()
        self.backup = Backup(session, state, folder, mine, cadence.backup_may_skip_steps)

    def resume(self) -> bool:
        """Load the newest good checkpoint that any host has. False if there is none."""
        session, world, saved = self._session, self._world, None
        with phase("resume"):
            with together(world, "find checkpoint"):
                warn = functools.partial(session.warn, speaker=session.rank)
                stores = (self._store, self._copies) if session.rank in (0, *self._apart) else ()
                found = filter(None, (reading.newest_good(store, warn) for store in stores))
                mine = max(found, key=step_of, default=None)
            newest = world.exchange(mine and str(mine), "checkpoint step")
            if not any(newest):
                return False
            root = max(
                range(world.size), key=lambda r: step_of(Path(newest[r])) if newest[r] else -1
            )
            traits = self._state.traits()
            if root:  # only rank 0 knows them all
                traits = world.broadcast_object(traits, 0, "checkpoint traits")
            unlike = reading.unlike_now(world, self._state)
            with together(world, "read checkpoint"):
                if mine and session.rank == root:
                    reading.require_fit(mine, traits)
                    saved = reading.read(mine)
                    reading.require_portable(mine, saved, world.size, self._state, unlike)
                    if unlike and saved.format == 1:
                        warn(
                            f"{mine} has only rank 0's {', '.join(unlike)}, so all ranks get that."
                        )
            self._state.restore(*reading.hand_out(world, saved, root))
            self.latest = place = Path(newest[root])
            self.step = self.saved_step = world.exchange(saved and saved.step, "checkpoint step")[
                root
            ]
            if root or place.parent.name == _COPIES:  # by name, since ranks' folders may differ
                self._fetch_companions(place, root)
        return True

    def _fetch_companions(self, checkpoint: Path, root: int) -> None:
        """Those of rank 0's host are missing, or older than the checkpoint."""
        session, contents = self._session, {}
        if session.rank == root:
            contents = _contents(self._companions) | _contents(
                checkpoint / path.name for path in self._companions
            )
        contents = self._world.broadcast_object(contents, root, "checkpoint")
        for path in self._companions if session.rank == 0 else ():
            path.write_bytes(contents.get(path.name, b""))
        if root:
            host = next(
                h
                for h, ranks in zip(session.hosts, self._world.hosts, strict=True)
                if root in ranks
            )
            self.latest = Path(f"{host}:{checkpoint}")

    def begin(self) -> None:
        signals.listen()
        if self._session.rank == 0:
            self._store.clear_partial()
        elif self._session.rank in self._apart:
            self._copies.clear_partial()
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
        if self.backup.due:
            self.before_copy()
            self.backup.after_step(self.step)
        flags = torch.tensor(
            [signals.received(), by_steps or by_time, busy, failed, *self.backup.votes()],
            device="cpu",
        )
        allreduce(self._world, flags, "max", "checkpoint due")
        number, due, busy, failed, *votes = flags.tolist()
        self.backup.agree(*votes)
        self._owed |= bool(due)
        if number:
            self._stop(signal.Signals(number))
        elif failed:
            self.settle()
        elif self._owed and not busy:
            self.save()

    def save(self) -> None:
        """Returns once the state is copied. A write that is still under way is waited for first."""
        self.before_copy()
        self.settle()
        rank = self._session.rank
        with phase("checkpoint"):
            compare_before_saving(self._world, self._state.models)
            with together(self._world, "checkpoint"):
                state = self._state.describe(self.step, rank, self._session.size)
            state = state.without_duplicates(self._world)
            manifest, part = state.manifest, take_snapshot(state.tensors, state.outline)
        name, keep = f".step-{self.step}-{self._token}.partial", self._cadence.keep
        parts: dict[int, Any] = {rank: part}
        store = self._store
        commit = Commit(store, manifest, keep, self._companions) if rank == 0 else None
        if not self._folder_is_shared:
            content = np.frombuffer(part, "u1")
            parts = dict(enumerate(self._world.gather_objects(content, "checkpoint")))
            for second in self._apart[:1]:  # so that the loss of rank 0's host is not that of all
                mine = content, manifest, _contents(self._companions) if rank == 0 else {}
                if gathered := self._world.gather_objects(mine, "checkpoint", second):
                    store, parts = self._copies, {r: each[0] for r, each in enumerate(gathered)}
                    commit = Commit(store, gathered[0][1], 1, (), gathered[0][2])
        self._write = Write(store.folder / name, parts, commit)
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
