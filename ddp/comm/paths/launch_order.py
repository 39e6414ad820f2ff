"""Gives the calls of all NCCL communicators one order, which is the same on every rank.

A GPU may run only one of NCCL's kernels at a time. If two ranks launch the kernels of two
communicators in opposite orders, each GPU then waits for ever for the other. That can happen
whenever two threads make calls, as the bucket thread and `SyncBatchNorm` do in backward.

The ranks agree on the order by Skeen's algorithm. Each proposes a number above all that it has
seen, and the call gets the highest proposal. A call goes ahead once no other call of this rank has
a lower number, agreed or proposed. Ranks propose only after the argument check, when all have
arrived, so no call is held up by one that some rank has yet to make.
"""

import contextlib
import threading
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp_watchdog.recorders.torch_distributed import gpu


class LaunchOrder:
    """The calls of this process that are about to launch their kernels."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._highest = 0
        self._numbers: dict[Group, tuple[int, str]] = {}  # the group's name breaks a tie
        self._latest_end: Any = None  # an event

    @contextlib.contextmanager
    def turn(self, group: Group) -> Iterator[None]:
        """Wait for the turn of the call that we are inside, and keep it until the context ends."""
        try:
            self._wait_for_turn(group)
            yield
        finally:
            with self._changed:
                self._numbers.pop(group, None)
                self._changed.notify_all()

    def _wait_for_turn(self, group: Group) -> None:
        with self._changed:
            self._highest += 1
            number = array("q", [self._highest])
            self._numbers[group] = number[0], group.name
        group.mpi.Allreduce(MPI.IN_PLACE, [number, MPI.INT64_T], MPI.MAX)
        with self._changed:
            self._highest = max(self._highest, number[0])
            agreed = self._numbers[group] = number[0], group.name
            self._changed.notify_all()
            self._changed.wait_for(lambda: min(self._numbers.values()) == agreed)

    @contextlib.contextmanager
    def after_the_latest(self, device: torch.device) -> Iterator[None]:
        """Inside a turn, keep the order on the GPU too, where the calls have different streams."""
        if self._latest_end:
            self._latest_end.wait(gpu.current_stream(device))
        yield
        self._latest_end = gpu.mark(device)


launch_order = LaunchOrder()
