"""Copies each rank's state into memory that outlives it, for `ddp run` to recover after a failure.

A rank writes to two slots in turn, and all ranks make a collective between any two copies. So
whenever one rank dies, there is a step of which every rank has a complete copy.
"""

import contextlib
import json
import mmap
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ddp.checkpoint.contents import Description, TrainingState
from ddp.checkpoint.snapshot import FileLayout, copy_all, form_of
from ddp.session import Session
from ddp_launch.helper.slots import HEADER, START
from ddp_watchdog.launch.settings import RUN_ID, backup_mode
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import call_helper
from ddp_watchdog.report.phrases import size_text
from ddp_watchdog.system.memory import free_bytes

_SHARE_OF_TIME = 0.015  # of the training time, the most that copies of a large state may take
_SMALL_BYTES = 8 << 20  # copied at every step, whatever share of a short step that takes
_SLACK_BYTES = 4096  # room for the header and the manifest to grow
_STEP_BYTES = 8  # the first field of `HEADER`


class _Slot:
    """One file in memory, as `ddp_launch.helper.slots` describes it."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("ddp-backup")
        self._layout: FileLayout | None = None
        self._views: list[torch.Tensor] = []
        self._memory: mmap.mmap | None = None

    def write(self, step: int, layout: FileLayout, header: bytes, state: Description) -> None:
        manifest = json.dumps(state.manifest).encode() if state.manifest else b""
        end = START + layout.size + len(manifest)
        if not self._memory or len(self._memory) < end:
            os.posix_fallocate(self.descriptor, 0, end + _SLACK_BYTES)
            self._memory = mmap.mmap(self.descriptor, end + _SLACK_BYTES)
            self._layout = None
            self._memory.madvise(mmap.MADV_DONTFORK)  # or a stray worker would keep it alive
        memory = self._memory
        if layout is not self._layout:
            self._layout = layout
            self._views = layout.views(state.tensors, memory, START)
        # The step stays 0 until the copy is complete, so that the helper never takes half a copy.
        HEADER.pack_into(memory, 0, 0, layout.size, len(manifest))
        memory[START : START + len(header)] = header
        memory[end - len(manifest) : end] = manifest
        copy_all(self._views, state.tensors)
        memory[:_STEP_BYTES] = step.to_bytes(_STEP_BYTES, "little")


class Backup:
    """This rank's backup in memory.

    The ranks decide together whether to copy after the next step: the caller reduces the results of
    `votes` over the ranks, and passes them to `agree`.
    """

    def __init__(
        self,
        session: Session,
        state: TrainingState,
        folder: Path,
        companions: Sequence[Path],
        may_skip_steps: bool,
    ) -> None:
        self._session = session
        self._state = state
        self._owner = str(folder), session.rank, session.size, [*map(str, companions)]
        self._mode = backup_mode() if RUN_ID in os.environ else "off"
        if self._mode == "auto" and not may_skip_steps:
            self._mode = "every-step"
        self._on = all(session.world.exchange(self._mode != "off", "backup"))
        self.due = self._on
        self._slots: deque[_Slot] = deque()
        self._layout: FileLayout | None = None
        self._problem = ""
        # The times of the latest copies. The shortest counts, since the first ones are slow.
        self._costs_s = deque([0.0], maxlen=4)
        self._copied_at = self._voted_at = time.perf_counter()

    def after_step(self, step: int) -> None:
        """Collective. Copy the state. Call it only when a copy is `due`."""
        session = self._session
        state = Description()
        started = time.perf_counter()
        with self._noting_problems():
            state = self._state.describe(step, session.rank, session.size)
        describing_s = time.perf_counter() - started  # the wait for other ranks is no cost of ours
        state = state.without_duplicates(session.world)
        if not self._slots:
            self._open(state)
        started = time.perf_counter()
        with self._noting_problems():
            if not self._problem:
                self._copy(step, state)
        self._copied_at = time.perf_counter()
        self._costs_s.append(describing_s + self._copied_at - started)

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        """Record any error for the next vote, since a failed backup must not end a healthy job."""
        try:
            yield
        except (ConnectionError, TimeoutError):
            self._problem = f"rank {self._session.rank} cannot reach the helper on its host"
        except Exception as error:
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._problem = text.partition("\n")[0].rstrip(".")

    def _open(self, state: Description) -> None:
        """Collective. Hand two slots to the host's helper, and check that every host has room."""
        session = self._session
        size = 0
        with self._noting_problems():
            self._slots += _Slot(), _Slot()
            size = len(self._slots) * sum(t.nbytes for t in state.tensors.values())
            call_helper("keep", *self._owner, descriptors=[s.descriptor for s in self._slots])
        sizes, free, problems = zip(
            *session.world.exchange([size, free_bytes(), self._problem], "backup"), strict=True
        )
        needs = [sum(sizes[rank] for rank in ranks) for ranks in session.world.hosts]
        self._problem = next(filter(None, problems), "")
        for host, ranks, needed in zip(session.hosts, session.world.hosts, needs, strict=True):
            least = min(free[rank] for rank in ranks)
            if 2 * needed > least:
                self._problem = (
                    f"it needs {size_text(needed)} on host {host}, "
                    f"which is over half of the {size_text(least)} that is free"
                )
        if session.rank == 0 and not self._problem:
            where = " on the fullest host" if len(needs) > 1 else ""
            print(f"ddp: the backup in memory takes {size_text(max(needs))}{where}.", flush=True)

    def _copy(self, step: int, state: Description) -> None:
        layout = self._layout
        header = layout.header(state.outline) if layout else b""
        if not layout or len(header) > layout.header_size or layout.form != form_of(state.tensors):
            old_size = layout.size if layout else 0
            layout = self._layout = FileLayout(state.tensors, state.outline, _SLACK_BYTES)
            header = layout.header(state.outline)
            if old_size and 2 * len(self._slots) * (layout.size - old_size) > free_bytes():
                raise OSError(f"it has grown to {size_text(layout.size)}, with too little free")
        self._slots.rotate()
        self._slots[0].write(step, layout, header, state)

    def votes(self) -> tuple[bool, bool]:
        """Return whether a copy after the next step would be too soon, and whether one failed."""
        now = time.perf_counter()
        step_s = now - self._voted_at
        self._voted_at = now
        gap_s = now - self._copied_at + step_s  # between the last copy and one after the next step
        is_large = self._layout is not None and self._layout.size > _SMALL_BYTES
        costs_too_much = min(self._costs_s) > _SHARE_OF_TIME * gap_s
        return self._mode == "auto" and is_large and costs_too_much, bool(self._problem)

    def agree(self, too_soon: bool, failed: bool) -> None:
        """Collective. Act on the votes, each of which is true if it was on any rank."""
        if failed:
            problem = next(filter(None, self._session.world.exchange(self._problem, "backup")))
            self._session.warn(
                f"no backup is kept in memory: {problem}. A failure will lose the steps since the "
                "last checkpoint. `ddp run --backup off` silences this."
            )
            self.close()
        self.due = self._on and not too_soon

    def close(self) -> None:
        """Free the memory. A job that is failing must not call this, since it needs its backup."""
        self._on = False
        self.due = False
        self._problem = ""
        if self._slots:
            with ignoring(OSError, ValueError):
                call_helper("keep", *self._owner)  # with no slots, so that it drops the old ones
        while self._slots:
            os.close(self._slots.pop().descriptor)
