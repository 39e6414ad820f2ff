"""A flat buffer on a GPU, averaged on a side stream while backward goes on."""

import torch

from ddp.comm import gpus
from ddp.comm.averaging import AveragingBuffer, Reduction, average_without_window
from ddp.comm.group import Group


class GpuBuffer:
    """With a `host` buffer the values pass through that. Otherwise MPI reads the GPU's memory."""

    def __init__(
        self,
        group: Group,
        flat: torch.Tensor,
        reduction: Reduction,
        host: AveragingBuffer | None,
        pin: gpus.Pin | None = None,
    ) -> None:
        self._group, self._reduction, self._host, self._pin = group, reduction, host, pin
        self.flat, self.shared = flat, bool(host and host.shared)
        self._backend = torch.get_device_module(flat.device)
        self._stream = self._backend.Stream(flat.device) if flat.is_cuda else None
        self._filled = gpus.mark(flat.device)

    def part(self, start: int, count: int) -> torch.Tensor:
        return self.flat[start : start + count].data  # with a version counter of its own

    def put(self, start: int, values: torch.Tensor) -> None:
        self.flat[start : start + len(values)] = values

    def forget(self) -> None:
        pass

    def seal(self) -> None:
        self._filled = gpus.mark(self.flat.device)

    def average(self, label: str, arguments: str) -> None:
        """The GPU is waited for outside the call, so a rank whose GPU is stuck has not arrived."""
        with self._backend.stream(self._stream):
            gpus.wait_for(self._filled)
            if self._host:
                self._host.flat.copy_(self.flat, non_blocking=True)
                gpus.settle(self.flat)
                self._host.average(label, arguments)
                self.flat.copy_(self._host.flat, non_blocking=True)
            else:
                with self._group.call("allreduce", label, arguments, self.flat.nbytes):
                    average_without_window(self._group, self.flat, self._reduction)
            gpus.settle(self.flat)
