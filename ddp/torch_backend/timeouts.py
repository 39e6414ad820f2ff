"""Raises in a wait that has outlasted its group's timeout, once the watchdog has its evidence."""

import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from mpi4py import MPI

from ddp.comm.core import waiting
from ddp.comm.core.group import Group

_NOTICE_TAG = 32767  # the largest that every MPI has. Collectives send their data under 0
_TO_SEND_S = 0.2  # how long a rank tries to send its notices
# A rank looks for notices before a call only after a pause this long. Nobody gives up on it sooner.
_LONG_PAUSE_S = 0.25
_abandoned: list[object] = []  # MPI may yet write to their buffers


class Timeout:
    """Enforces one group's timeout.

    MPI cannot cancel a collective. So a rank that gives up sends the others a notice, and from
    then on every call on the group raises, on every member.
    """

    def __init__(self, group: Group, seconds: float | None) -> None:
        self._group = group
        self._used_at = time.monotonic()
        self._refusal: Callable[[], Exception] | None = None  # makes the error, once given up
        self.on_giving_up: Callable[[], None] = lambda: None
        self.set(seconds)

    def set(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._group.channel.set_timeout(seconds)

    def run(self, job: Callable[[], Any], seconds: float | None = None) -> Any:
        """Run a collective under the group's timeout, or under `seconds` if that is given."""
        self.require_usable()
        usual_seconds = self.seconds
        outer_check = waiting.timeout_check.current
        waiting.timeout_check.current = self.check
        if seconds:
            self.set(seconds)
        try:
            return job()
        finally:
            waiting.timeout_check.current = outer_check
            if seconds:
                self.set(usual_seconds)

    def require_usable(self) -> None:
        """Raise if this rank has given up on the group, or has heard that another has."""
        now = time.monotonic()
        if now - self._used_at > _LONG_PAUSE_S:
            self.has_run_out()
        self._used_at = now
        if self._refusal:
            raise self._refusal()

    def has_run_out(self) -> bool:
        """Whether any member has given up on the group. It looks for the others' notices."""
        if not self._refusal and (rank := self._who_gave_up()) is not None:
            # A RuntimeError, since for a timeout's error a report would count this rank as waiting.
            words = f"Rank {rank} gave up waiting on communicator {self._group.name}"
            self._give_up(lambda: RuntimeError(f"{words}, which is now closed.\nMake a new group."))
        return bool(self._refusal)

    def check(self, waited_s: float) -> None:
        """Raise if the wait has timed out, here or on another rank. A wait calls it repeatedly."""
        if not self._refusal:
            due = self.seconds is not None and waited_s >= self.seconds
            if due and self._group.job.watchdog.lets_wait_time_out(waited_s):
                self._tell_the_others()
            elif self._who_gave_up() is None:
                return
            words = (
                f"Timed out after {waited_s:.1f} s of waiting for other ranks: the timeout of "
                f"communicator {self._group.name} ran out.\nTo go on, make a new group."
            )
            self._give_up(lambda: dist.DistBackendError(words))
        assert self._refusal
        raise self._refusal()

    def _give_up(self, refusal: Callable[[], Exception]) -> None:
        self._refusal = refusal
        _abandoned.append(self)
        self.on_giving_up()

    def _tell_the_others(self) -> None:
        group = self._group
        deadline = time.monotonic() + _TO_SEND_S
        others = (rank for rank in range(group.size) if rank != group.rank)
        notices = [group.mpi.Isend(b"", rank, _NOTICE_TAG) for rank in others]
        while not MPI.Request.Testall(notices) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _who_gave_up(self) -> int | None:
        status = MPI.Status()
        # A probe that finds nothing may be what fetches the message.
        for _ in range(3):
            if self._group.mpi.Iprobe(MPI.ANY_SOURCE, _NOTICE_TAG, status):
                return self._group.members[status.Get_source()]
        return None
