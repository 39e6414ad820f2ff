"""Ties one rank's process groups, operators and unfinished calls to its journal."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from types import FrameType
from typing import ClassVar

import torch

from ddp_watchdog.launch.settings import DEFAULT_HANG_TIMEOUT_S
from ddp_watchdog.model.evidence import BUSY_FACTOR, Kind, Place
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.torch_distributed import gloo_threads, gpu, groups, operators
from ddp_watchdog.recorders.torch_distributed.groups import Groups
from ddp_watchdog.recorders.torch_distributed.pending import pending_calls_of
from ddp_watchdog.recorders.torch_distributed.training.hooks import loop_of


class Recorder:
    """Records one rank's calls of torch.distributed.

    Our hooks cannot be removed from torch, so each looks up `current` to find the recorder in use.
    """

    current: ClassVar["Recorder | None"] = None
    _latest: ClassVar["Recorder | None"] = None

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.journal = watchdog.journal
        self.groups = Groups(self.journal, watchdog.identity.size, self._note_gpu)
        self.pending = pending_calls_of(watchdog)
        self.loop = loop_of(watchdog)
        self._joins = self.journal.open_channel("process groups")

    @classmethod
    def of(cls, watchdog: Watchdog) -> "Recorder":
        """Return the watchdog's recorder, and make it the current one.

        The first call adds hooks.
        """
        if cls._latest is None:
            groups.watch_creation(lambda: cls.current.groups if cls.current else None)
            gloo_threads.watch_reducers()
            operators.intercept(lambda: cls.current)
            os.register_at_fork(after_in_child=lambda: setattr(cls, "current", None))
        if cls._latest is None or cls._latest._watchdog is not watchdog:
            cls._latest = cls(watchdog)
        cls.current = cls._latest
        cls.current.loop.gives_reports_the_step = True
        return cls.current

    @classmethod
    def stand_aside(cls, watchdog: Watchdog) -> None:
        """Stop recording, for a group with another backend, or another rank than the launcher's."""
        if cls.current:
            cls.current.loop.gives_reports_the_step = False
        cls.current = None
        if watchdog.identity.is_without_mpi:  # or the unrecorded job would look hung
            watchdog.correct(hang_timeout_s=0.0)

    @contextlib.contextmanager
    def joining(
        self, place: Place, store: str, timeout: timedelta | None, caller: FrameType
    ) -> Iterator[None]:
        """Journal the `init_process_group` that runs inside this context."""
        # A program that allows hours for a call expects a rank to be busy for that long.
        if timeout and self._watchdog.identity.hang_timeout_s == DEFAULT_HANG_TIMEOUT_S:
            needed_s = timeout.total_seconds() / BUSY_FACTOR
            self._watchdog.correct(hang_timeout_s=max(DEFAULT_HANG_TIMEOUT_S, needed_s))
        identity = self._watchdog.identity
        if as_launched := place == (identity.rank, identity.size):
            channel = self._joins
            self.groups.begin_anew()
            self.pending.drop_failed()
            self.journal.mark_finalising(False)
        else:  # we cannot know which of the job's ranks will join it
            channel = self.journal.open_channel("another process group", [identity.rank])
        # The launcher's own store gets no label, since hosts may spell its address differently.
        label = "" if store == identity.route.store else store
        with self.journal.collective(
            channel, "init", Kind.CHECKED, arguments=str(place), label=label, caller=caller
        ):
            yield
        self._watchdog.note_start()
        if not as_launched:
            self.stand_aside(self._watchdog)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Mark the rank as leaving the job, while it destroys the default group."""
        self.pending.let_go()
        if self._watchdog.identity.is_without_mpi:  # a rank with MPI may go on making calls
            self._watchdog.note_leaving()
        with self.journal.tearing_down():
            yield

    def note_library(self, library: str) -> None:
        """Record that the rank's calls go through that library for GPUs, and not through Gloo."""
        route = self._watchdog.identity.route
        if route.library == "Gloo":
            self._watchdog.correct(route=replace(route, transport="", library=library))

    def _note_gpu(self, library: str, device: torch.device) -> None:
        self.note_library(library)
        gpu.note_kind(device)
