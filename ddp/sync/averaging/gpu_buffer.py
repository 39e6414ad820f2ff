"""A flat buffer whose average is ordered by streams and events, while backward goes on."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ddp.comm.core.group import Group
from ddp.comm.paths import gpus
from ddp.comm.paths.choice import path_for_call, paths_of
from ddp.comm.paths.library_path import LibraryPath, Span
from ddp.sync.averaging.host_buffer import HostBuffer
from ddp.sync.averaging.reduction import Reduction, average_over
from ddp_watchdog.recorders.torch_distributed import gpu


class GpuBuffer:
    """Has the methods of `HostBuffer`, for a flat tensor on a GPU.

    Under Gloo or PowerSGD the tensor may lie on the CPU, where streams and events do nothing.
    """

    def __init__(
        self,
        group: Group,
        flat: torch.Tensor,
        reduction: Reduction,
        host: HostBuffer | None,
        pin: gpus.Pin | None = None,
    ) -> None:
        """The values are averaged in `host` if there is one, and else by the group's data path."""
        self._group = group
        self._reduction = reduction
        self._host = host
        self._pin = pin  # keeps the memory of `host` pinned for as long as we live
        self.flat = flat
        self.shared = bool(host and host.shared)
        self.owners: list[Span] = []  # set if each rank needs only its own part of the average
        # PowerSGD sets this to its own way to average, which is given the label.
        self.compressed_average: Callable[[str], None] | None = None
        self._stream = None if flat.is_cpu else gpus.side_stream(flat.device)
        self._averaged: Any = None  # an event, until the program's streams wait for it
        self.seal()

    def part(self, start: int, count: int) -> torch.Tensor:
        """View `count` values, as a tensor with a storage and a version counter of its own."""
        return from_dlpack(self.flat[start : start + count])

    def put(self, start: int, values: torch.Tensor) -> None:
        self.flat[start : start + len(values)] = values

    def forget(self) -> None:
        self.finish()  # the average of a step that failed may still be writing here

    def seal(self) -> None:
        """Note that the work queued on the current stream supplies all the values."""
        self._filled = gpu.mark(self.flat.device)
        self._filler = gpu.current_stream(self.flat.device)

    def start(self, label: str, arguments: str) -> None:
        """Begin the average on the side stream. It is collective."""
        flat = self.flat
        if not flat.is_cpu and threading.current_thread() is not threading.main_thread():
            gpu.use(flat.device)
        with gpu.on_stream(flat.device, self._stream):
            if paths_of(self._group).library or self._group.size == 1:
                self._filled.wait(self._stream)
            else:
                # Wait before the call, so that a rank whose GPU is stuck is seen not to arrive.
                gpus.wait_for(self._filled)
            if self.compressed_average:
                self.compressed_average(label)
            elif self._host:
                self._average_on_host(self._host, label, arguments)
            else:
                self._average_by_path(label, arguments)
            self._averaged = gpu.mark(flat.device)

    def _average_on_host(self, host: HostBuffer, label: str, arguments: str) -> None:
        host.flat.copy_(self.flat, non_blocking=True)
        gpus.settle(self.flat)
        host.start(label, arguments)
        self.flat.copy_(host.flat, non_blocking=True)
        gpus.settle(self.flat)  # before another rank writes to the window again

    def _average_by_path(self, label: str, arguments: str) -> None:
        group = self._group
        has_library = bool(paths_of(group).library)
        call = group.call("allreduce", label, arguments, self.flat.nbytes)
        with call, path_for_call(group, has_library, self.flat.device) as path:
            values = path.take(self.flat) if group.size > 1 else self.flat
            is_exact_mean = self._reduction == Reduction()
            if isinstance(path, LibraryPath) and self.owners and is_exact_mean:
                path.reduce_scatter(values, self.owners)
            else:
                average_over(path, values, self._reduction)
        if values is not self.flat:
            self.flat.copy_(values)

    def finish(self) -> None:
        """Make the program's later kernels wait for the average.

        This may run on another thread or stream than the one that filled the buffer, so both wait.
        """
        averaged, self._averaged = self._averaged, None
        if averaged:
            averaged.wait(self._filler)
            averaged.wait(gpu.current_stream(self.flat.device))
