"""Collectives that another thread makes while the program goes on."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ddp.comm.core.background import wait_for_background
from ddp.comm.core.group import Group
from ddp.comm.paths import gpus
from ddp_watchdog.recorders.torch_distributed import gpu


class Outcome:
    """What a deferred call returned or raised."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.done = threading.Event()
        self.value: Any = None
        self.error: BaseException | None = None

    def produce(self, job: Callable[[], Any]) -> None:
        """Run `job`, and keep its result or its error for `result`."""
        try:
            self.value = job()
        except BaseException as error:
            self.error = error
        self.done.set()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done.set()

    def result(self, timeout_s: float | None = None) -> Any:
        """Wait for the call, and then return its value or raise its error."""
        if not self.done.is_set():
            wait = functools.partial(self.done.wait, timeout_s)
            wait_for_background(self._group, wait, may_give_up=timeout_s is not None)
        if not self.done.is_set():
            raise timed_out(timeout_s)
        if self.error:
            raise self.error
        return self.value


def timed_out(timeout_s: float | None) -> RuntimeError:
    return torch.distributed.DistBackendError(f"The wait timed out after {timeout_s:g} s.")


def portable(job: Callable[[], Any], tensor: torch.Tensor | None) -> Callable[[], Any]:
    """Wrap `job` so that it does on another thread what it would do on this one now.

    It keeps this thread's inference mode. If `tensor` is on a GPU, the job starts after the work
    that is queued there now, and ends only when its own work is done.
    """
    inference = torch.is_inference_mode_enabled()
    device = tensor.device if tensor is not None and gpu.holds(tensor) else None
    queued = gpu.mark(device) if device else None

    def run() -> Any:
        stream = gpu.on_stream(device, _side_stream(device)) if device else contextlib.nullcontext()
        with torch.inference_mode(inference), torch.no_grad(), stream:
            if device:
                gpus.wait_for(queued)
            value = job()
            if tensor is not None:
                gpus.settle(tensor)
            return value

    return run


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return gpu.new_stream(device)
