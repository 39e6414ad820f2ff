"""An MPI communicator whose collectives are journalled and checked."""

import contextlib
import hashlib
import json
import os
import time
from array import array
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from mpi4py import MPI

from ddp.comm.hosts import HostLayout
from ddp.comm.roll_call import Signature, describe_mismatch
from ddp_watchdog.errors import MismatchError, UsageError
from ddp_watchdog.evidence import Kind
from ddp_watchdog.journal import describe
from ddp_watchdog.journal_layout import COMPLETED, ENTERED, HELPER_THREAD, ROLE
from ddp_watchdog.watchdog import Watchdog

_ANY_STEP = -(2**62)  # a rank outside a loader's loop agrees with every step
_SPIN_S = 0.002
_LONGEST_NAP_S = 0.01


class Group:
    def __init__(self, mpi: MPI.Intracomm, name: str, watchdog: Watchdog) -> None:
        self.mpi, self.name = mpi, name
        self.rank, self.size = mpi.Get_rank(), mpi.Get_size()
        self._watchdog, self.journal = watchdog, watchdog.journal
        self._channel = self.journal.open_channel(name)
        self._seq = 0
        self._layout: HostLayout | None = None
        # MPI does not keep the buffer of a non-blocking call alive.
        self._header = array("q", [0] * 4)

    def call(self, op: str, label: str = "", arguments: str = "", size: int = 0) -> "_Call":
        """A context for one collective. On entry, every rank is known to be making the same one.

        `arguments` spells out whatever else must agree; `size` is in bytes.
        """
        return _Call(self, Signature(op, label, arguments, self.journal.step, size))

    def _begin(self, signature: Signature) -> None:
        if self._watchdog.forked:
            raise UsageError(
                f"A forked process, such as a loader worker, called {signature.op}.\n"
                "Only the rank's own process can communicate."
            )
        self._seq += 1
        op, label, _, step, size = signature
        self._channel.words[ENTERED] = self._seq
        description = describe(Kind.CHECKED, op, size, label=label, step=step)
        self.journal.lane().begin(description, self._channel.index, self._seq)
        try:
            self._call_the_roll(signature)
        except BaseException as error:
            self._end(completed=isinstance(error, MismatchError))
            raise

    def _call_the_roll(self, signature: Signature) -> None:
        op, label, arguments, step, size = signature
        digest = hashlib.blake2b(repr((op, label, arguments, size)).encode(), digest_size=7)
        # The maximum of x and of -x gives the largest and the smallest x in one reduction.
        header = self._header
        header[0] = int.from_bytes(digest.digest(), "little")
        header[1] = -header[0]
        header[2], header[3] = (_ANY_STEP, _ANY_STEP) if step is None else (step, -step)
        _wait(self.mpi.Iallreduce(MPI.IN_PLACE, [header, MPI.INT64_T], MPI.MAX))
        if header[0] > -header[1] or header[2] > -header[3]:
            signatures = [Signature(*fields) for fields in self._allgather_json(signature)]
            raise describe_mismatch(signatures, self.name, self._seq)

    def _end(self, completed: bool) -> None:
        """A call that this rank left by an error is not completed: the others are still in it."""
        if completed:
            self._channel.words[COMPLETED] = self._seq
        lane = self.journal.lane()
        lane.end(counts_as_waiting=lane.words[ROLE] != HELPER_THREAD)

    def layout(self, hosts: Sequence[Sequence[int]]) -> HostLayout:
        """Collective the first time."""
        if self._layout is None:
            with self.call("comm_split", "hosts") if len(hosts) > 1 else contextlib.nullcontext():
                self._layout = HostLayout(self.mpi, hosts)
        return self._layout

    def meet(self) -> None:
        """A barrier of this host's ranks inside a call. It also orders accesses to shared memory.

        MPI's own hand-over of a message has the release and acquire fences that this takes.
        """
        _wait((self._layout.within if self._layout else self.mpi).Ibarrier())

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
        self.journal.close_channel(self._channel)
        if self._layout:
            self._layout.free()
        self.mpi.Free()


class _Call:
    __slots__ = ("_group", "_signature")

    def __init__(self, group: Group, signature: Signature) -> None:
        self._group, self._signature = group, signature

    def __enter__(self) -> None:
        self._group._begin(self._signature)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._group._end(completed=error is None)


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
