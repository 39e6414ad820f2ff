"""A flat buffer whose average is ordered by streams and events, while backward goes on."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ddp.comm.core.group import Group
from ddp.comm.paths import gpus
from ddp.comm.paths.choice import paths_of
from ddp.comm.paths.library_path import Span
from ddp.sync.averaging.host_buffer import HostBuffer
from ddp.sync.averaging.reduction import Reduction, average_over


class GpuBuffer:
    """With a `host` buffer the values pass through that, and otherwise through the group's path.

    Under Gloo or PowerSGD it may lie on the CPU, where streams and events do nothing.
    """

    def __init__(
        self,
        group: Group,
        flat: torch.Tensor,
        reduction: Reduction,
        host: HostBuffer | None,
        pin: gpus.Pin | None = None,
    ) -> None:
        self._group, self._reduction, self._host, self._pin = group, reduction, host, pin
        self.flat, self.shared = flat, bool(host and host.shared)
        self.owners: list[Span] = []  # if each rank needs only its own part of the average
        self.compressed_average: Callable[[str], None] | None = None  # is given the label
        self._backend = torch.get_device_module(flat.device)
        self._stream = gpus.side_stream(flat.device) if flat.is_cuda else None
        self._averaged: Any = None  # an event, until the program's streams wait for it
        self.seal()

    def part(self, start: int, count: int) -> torch.Tensor:
        """With a storage and a version counter of its own."""
        return from_dlpack(self.flat[start : start + count])

    def put(self, start: int, values: torch.Tensor) -> None:
        self.flat[start : start + len(values)] = values

    def forget(self) -> None:
        self.finish()  # the average of a step that failed may still be writing here

    def seal(self) -> None:
        self._filled = gpus.mark(self.flat.device)
        self._filler = self._backend.current_stream(self.flat.device)

    def start(self, label: str, arguments: str) -> None:
        group, flat = self._group, self.flat
        paths = paths_of(group)
        if flat.is_cuda and threading.current_thread() is not threading.main_thread():
            torch.cuda.set_device(flat.device)  # or this thread would make a context on GPU 0
        with self._backend.stream(self._stream):
            if paths.library or group.size == 1:
                self._filled.wait(self._stream)
            else:  # outside the call, so that a rank whose GPU is stuck has not arrived
                gpus.wait_for(self._filled)
            if self.compressed_average:
                self.compressed_average(label)
            elif self._host:
                self._host.flat.copy_(flat, non_blocking=True)
                gpus.settle(flat)
                self._host.start(label, arguments)
                flat.copy_(self._host.flat, non_blocking=True)
                gpus.settle(flat)  # before another rank writes to the window again
            else:
                with group.call("allreduce", label, arguments, flat.nbytes):
                    path = paths.library or paths.mpi
                    values = path.take(flat) if group.size > 1 else flat
                    if paths.library and self.owners and self._reduction == Reduction():
                        paths.library.reduce_scatter(values, self.owners)
                    else:
                        average_over(path, values, self._reduction)
                if values is not flat:
                    flat.copy_(values)
            self._averaged = gpus.mark(flat.device)

    def finish(self) -> None:
        """It may run on another thread or stream than the one that filled the buffer."""
        averaged, self._averaged = self._averaged, None
        if averaged:
            averaged.wait(self._filler)
            averaged.wait(self._backend.current_stream(self.flat.device))
