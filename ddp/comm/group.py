"""An MPI communicator whose collectives are journalled and checked."""

import contextlib
import hashlib
import json
import os
import threading
import time
from array import array
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from mpi4py import MPI

from ddp.comm.roll_call import Signature, describe_mismatch
from ddp_watchdog.errors import UsageError
from ddp_watchdog.watchdog import Watchdog

_ANY_STEP = -(2**62)  # a rank outside a loader's loop agrees with every step
_SPIN_S = 0.002
_LONGEST_NAP_S = 0.01


class WaitClock:
    """Adds up the time for which the program's own code has waited for other ranks."""

    seconds = 0.0


class Group:
    def __init__(self, mpi: MPI.Intracomm, name: str, watchdog: Watchdog) -> None:
        self.mpi, self.name = mpi, name
        self.rank, self.size = mpi.Get_rank(), mpi.Get_size()
        self.background_thread: int | None = None
        self._watchdog, self._journal = watchdog, watchdog.journal
        self._channel = self._journal.open_channel()
        self._seq = 0
        # MPI does not keep the buffer of a non-blocking call alive.
        self._header = array("q", [0] * 4)

    def call(self, op: str, label: str = "", arguments: str = "", size: int = 0) -> "_Call":
        """A context for one collective. On entry, every rank is known to be making the same one.

        `arguments` spells out whatever else must agree; `size` is in bytes.
        """
        return _Call(self, Signature(op, label, arguments, self._journal.step, size))

    def _begin(self, signature: Signature, background: bool) -> None:
        if self._watchdog.forked:
            raise UsageError(
                f"A forked process, such as a loader worker, called {signature.op}.\n"
                "Only the rank's own process can communicate."
            )
        self._seq += 1
        op, label, arguments, step, size = signature
        self._journal.begin(self._channel, self.name, self._seq, op, label, size, background)
        digest = hashlib.blake2b(repr((op, label, arguments, size)).encode(), digest_size=7)
        # The maximum of x and of -x gives the largest and the smallest x in one reduction.
        header = self._header
        header[0] = int.from_bytes(digest.digest(), "little")
        header[1] = -header[0]
        header[2], header[3] = (_ANY_STEP, _ANY_STEP) if step is None else (step, -step)
        _wait(self.mpi.Iallreduce(MPI.IN_PLACE, [header, MPI.INT64_T], MPI.MAX))
        if header[0] > -header[1] or header[2] > -header[3]:
            signatures = [Signature(*fields) for fields in self._allgather_json(signature)]
            self._end()
            raise describe_mismatch(signatures, self.name, self._seq)

    def _end(self) -> None:
        self._journal.end(self._channel, self._seq)

    def meet(self) -> None:
        """A barrier inside a call, which also orders this rank's accesses to shared memory.

        MPI's own hand-over of a message has the release and acquire fences that this takes.
        """
        _wait(self.mpi.Ibarrier())

    def barrier(self, label: str = "") -> None:
        with self.call("barrier", label):
            pass  # the roll call is a barrier

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Every rank's value, carried as JSON."""
        with self.call("allgather", label, "of a description"):
            return self._allgather_json(value)

    def _allgather_json(self, value: Any) -> list[Any]:
        mine = json.dumps(value).encode() + b"\n"
        sizes = array("q", [0] * self.size)
        self.mpi.Allgather([array("q", [len(mine)]), MPI.INT64_T], [sizes, MPI.INT64_T])
        lines = bytearray(sum(sizes))
        self.mpi.Allgatherv([mine, MPI.BYTE], [lines, list(sizes), MPI.BYTE])
        return [json.loads(line) for line in lines.splitlines()]

    def duplicate(self, name: str) -> "Group":
        with self.call("comm_dup", name):
            return Group(self.mpi.Dup(), name, self._watchdog)

    def free(self) -> None:
        self._journal.close_channel(self._channel)
        self.mpi.Free()

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """The program's own code waits here for the background thread's calls."""
        started = time.perf_counter()
        self._journal.mark_joining(True)
        try:
            yield
        finally:
            self._journal.mark_joining(False)
            WaitClock.seconds += time.perf_counter() - started


class _Call:
    __slots__ = ("_background", "_group", "_signature", "_started")

    def __init__(self, group: Group, signature: Signature) -> None:
        self._group, self._signature = group, signature
        self._background = threading.get_ident() == group.background_thread

    def __enter__(self) -> None:
        self._started = time.perf_counter()
        self._group._begin(self._signature, self._background)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # After an error the call stays open, for the other ranks are still in it.
        if error is None:
            self._group._end()
        if not self._background:
            WaitClock.seconds += time.perf_counter() - self._started


def _wait(request: MPI.Request) -> None:
    """Spin briefly, then sleep, so that waiting for a late rank leaves the core to others."""
    if request.Test():
        return
    started = time.perf_counter()
    while not request.Test():
        waited_s = time.perf_counter() - started
        if waited_s < _SPIN_S:
            os.sched_yield()
        else:
            time.sleep(min(waited_s / 100, _LONGEST_NAP_S))
