"""Decides with the other ranks when to save, and resumes. Every method is collective."""

import math
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ddp.checkpoint import reading, signals
from ddp.checkpoint.backup import Backup
from ddp.checkpoint.contents import State, TrainingState
from ddp.checkpoint.lock import Lock, lock_path, read_lock
from ddp.checkpoint.snapshot import take_snapshot
from ddp.checkpoint.writing import Commit, Write
from ddp.comm.core.agreement import together
from ddp.comm.ops.allreduce import allreduce
from ddp.session import Session, phase
from ddp.sync.drift.check import compare_before_saving
from ddp_launch.checkpoint_store import COPIES, Store, step_of
from ddp_launch.stopping import announce_listening
from ddp_watchdog.model.errors import SAVED_AND_STOPPED, UsageError
from ddp_watchdog.system.files import replacing

# A due checkpoint waits until the previous write is this old. If that goes on, it is postponed.
_WORTH_WAITING_S = 1.0
_SLOW_WRITE_S = 300.0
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
        """Take the folder's lock. `companions` are files that belong with the checkpoints."""
        self._session = session
        self._world = session.world
        self._state = state
        self._store = Store(folder)
        self._cadence = cadence
        self._companions = companions
        self._lock: Lock | None = None
        self._write: Write | None = None
        self._is_due = False
        # Called before each checkpoint or backup. It may raise, so that a bad state is not saved.
        self.before_copy: Callable[[], None] = lambda: None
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
        sees_folder = session.rank == 0 or read_lock(lock_path(folder)).get("token") == self._token
        seeing = self._world.exchange(sees_folder, "checkpoint folder")
        self._folder_is_shared = all(seeing)
        # The first rank of each host that does not see rank 0's folder. One of them keeps copies.
        self._unshared_ranks = [
            ranks[0] for ranks in session.ranks_by_host[1:] if not seeing[ranks[0]]
        ]
        self._copies = Store(folder / COPIES)
        self.backup = Backup(
            session,
            state,
            folder,
            companions=companions,
            folder_is_shared=self._folder_is_shared,
            may_skip_steps=cadence.backup_may_skip_steps,
        )

    def resume(self) -> bool:
        """Load the newest good checkpoint that any host has. Returns False if there is none."""
        world = self._world
        with phase("resume"):
            with together(world, "find checkpoint"):
                mine = self._newest_on_this_host()
            newest = world.exchange(mine and str(mine), "checkpoint step")
            found = {rank: Path(path) for rank, path in enumerate(newest) if path}
            if not found:
                return False
            root = max(found, key=lambda rank: step_of(found[rank]))
            checkpoint = found[root]
            saved = self._read_on(root, checkpoint)
            self._state.restore(*reading.distribute(world, saved, root))
            self.latest = checkpoint
            steps = world.exchange(saved and saved.step, "checkpoint step")
            self.step = self.saved_step = steps[root]
            # The folder is recognised by its name, since its path may differ between ranks.
            if root != 0 or checkpoint.parent.name == COPIES:
                self._fetch_companions(checkpoint, root)
        return True

    def _warn(self, message: str) -> None:
        self._session.warn(message, speaker=self._session.rank)

    def _newest_on_this_host(self) -> Path | None:
        """Look for a checkpoint, if this rank is the one that does so for its folder."""
        if self._session.rank not in (0, *self._unshared_ranks):
            return None
        found = (reading.newest_good(store, self._warn) for store in (self._store, self._copies))
        return max(filter(None, found), key=step_of, default=None)

    def _read_on(self, root: int, checkpoint: Path) -> reading.Saved | None:
        """Have `root` read the checkpoint and check that it fits. The other ranks get None."""
        world = self._world
        traits = self._state.traits()
        if root != 0:  # only rank 0 knows them all
            traits = world.broadcast_object(traits, 0, "checkpoint traits")
        differing = reading.objects_that_differ(world, self._state)
        saved = None
        with together(world, "read checkpoint"):
            if self._session.rank == root:
                reading.require_fit(checkpoint, traits)
                saved = reading.read(checkpoint)
                reading.require_portable(checkpoint, saved, world.size, self._state, differing)
                if differing and saved.format == 1:
                    names = ", ".join(differing)
                    self._warn(f"{checkpoint} has only rank 0's {names}, so all ranks get that.")
        return saved

    def _fetch_companions(self, checkpoint: Path, root: int) -> None:
        """Copy the companion files to rank 0, whose own are missing or older than these."""
        session = self._session
        contents = {}
        if session.rank == root:
            enclosed = (checkpoint / path.name for path in self._companions)
            contents = _contents(self._companions) | _contents(enclosed)
        contents = self._world.broadcast_object(contents, root, "checkpoint")
        if session.rank == 0:
            for path in (path for path in self._companions if path.name in contents):
                with replacing(path) as aside:
                    aside.write_bytes(contents[path.name])
        if root != 0:
            hosts = zip(session.hosts, session.ranks_by_host, strict=True)
            host = next(name for name, ranks in hosts if root in ranks)
            self.latest = Path(f"{host}:{checkpoint}")

    def begin(self) -> None:
        """Listen for signals, and clear away unfinished checkpoints. Call it before step 1."""
        signals.listen()
        if self._session.rank == 0:
            self._store.clear_partial()
        elif self._session.rank in self._unshared_ranks:
            self._copies.clear_partial()
        # After this, all ranks have loaded any weights that they share, and all are listening.
        self._world.barrier("checkpoints ready")
        if self._session.rank == 0:
            announce_listening(self._session.watchdog.identity)
        self._saved_at = time.monotonic()

    def after_step(self) -> None:
        """Save if that is due. After a signal, save and exit."""
        self.step += 1
        write = self._write
        cadence = self._cadence
        by_steps = bool(cadence.steps and self.step % cadence.steps == 0)
        by_time = 0 < cadence.minutes * 60 <= time.monotonic() - self._saved_at
        if write and by_steps:
            write.done.wait(max(write.started + _WORTH_WAITING_S - time.monotonic(), 0))
        busy = write is not None and not write.done.is_set()
        failed = write is not None and bool(write.problem)
        if self.backup.due:
            self.before_copy()
            self.backup.after_step(self.step)
        # Each rank sees its own clock, signals and write. The maximum makes them all act alike.
        flags = torch.tensor(
            [signals.received(), by_steps or by_time, busy, failed, *self.backup.votes()],
            device="cpu",
        )
        allreduce(self._world, flags, "max", "checkpoint due")
        signal_number, due, busy, failed, *votes = flags.tolist()
        self.backup.agree(*votes)
        self._is_due |= bool(due)
        if signal_number:
            self._stop(signal.Signals(signal_number))
        elif failed:
            self.wait_for_write()  # which raises the write's error on every rank
        elif self._is_due and not busy:
            self.save()

    def save(self) -> None:
        """Copy the state, and start to write it in the background, after any earlier write."""
        self.before_copy()
        self.wait_for_write()
        rank = self._session.rank
        with phase("checkpoint"):
            compare_before_saving(self._world, self._state.models)
            with together(self._world, "checkpoint"):
                state = self._state.describe(self.step, rank, self._session.size)
            first = self._world.broadcast_object(state.checksums, 0, "state of rank 0")
            state = state.without(state.equal_to(first) if rank else ())
            part = take_snapshot(state.tensors, state.outline)
        name = f".step-{self.step}-{self._token}.partial"
        commit = None
        if rank == 0:
            commit = Commit(
                self._store, state.manifest, keep=self._cadence.keep, companions=self._companions
            )
        if self._folder_is_shared:
            self._write = Write(self._store.folder / name, {rank: part}, commit)
        else:
            self._write = self._gather_and_write(name, part, state.manifest, commit)
        self._is_due = False
        self._saved_at = time.monotonic()
        self.saved_step = self.step

    def _gather_and_write(
        self, name: str, part: mmap.mmap, manifest: State, commit: Commit | None
    ) -> Write:
        """Without a shared folder, send all parts to rank 0, and to one rank on another host.

        That rank keeps the latest checkpoint too, in case rank 0's host is lost.
        """
        content = np.frombuffer(part, "u1")
        parts = self._world.gather_objects(content, "checkpoint")
        if self._unshared_ranks:
            keeper = self._unshared_ranks[0]
            companions = _contents(self._companions) if self._session.rank == 0 else {}
            mine = content, manifest, companions
            if gathered := self._world.gather_objects(mine, "checkpoint", keeper):
                _, manifest, companions = gathered[0]  # only rank 0 has these
                commit = Commit(self._copies, manifest, keep=1, companions=(), enclosed=companions)
                parts = [content for content, _, _ in gathered]
                return Write(self._copies.folder / name, dict(enumerate(parts)), commit)
        return Write(self._store.folder / name, dict(enumerate(parts)), commit)

    def wait_for_write(self) -> None:
        """Wait for the write under way, however long it takes. Raises if it failed."""
        write = self._write
        if not write:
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
        """Save, and then end this rank, because of a signal."""
        signals.cancel_kill()
        self.save()
        self.wait_for_write()
        self.backup.close()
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
        """Release the folder's lock. Unlike the other methods, this is not collective."""
        self.backup.give_up_transfers()
        lock = self._lock
        self._lock = None
        if lock:
            lock.release()
