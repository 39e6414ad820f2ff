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


class Outcome:
    """What a deferred call returned or raised."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.done = threading.Event()
        self.value: Any = None
        self.error: BaseException | None = None

    def produce(self, job: Callable[[], Any]) -> None:
        try:
            self.value = job()
        except BaseException as error:
            self.error = error
        self.done.set()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done.set()

    def result(self, timeout_s: float | None = None) -> Any:
        if not self.done.is_set():
            wait_for_background(
                self._group, lambda: self.done.wait(timeout_s), timeout_s is not None
            )
        if not self.done.is_set():
            raise timed_out(timeout_s)
        if self.error:
            raise self.error
        return self.value


def timed_out(timeout_s: float | None) -> RuntimeError:
    return torch.distributed.DistBackendError(f"The wait timed out after {timeout_s:g} s.")


def portable(job: Callable[[], Any], tensor: torch.Tensor | None) -> Callable[[], Any]:
    """`job`, fit to run on another thread as it would here and now."""
    inference = torch.is_inference_mode_enabled()
    device = tensor.device if tensor is not None and tensor.is_cuda else None
    queued = gpus.mark(device) if device else None

    def run() -> Any:
        stream = torch.cuda.stream(_side_stream(device)) if device else contextlib.nullcontext()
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
    return torch.cuda.Stream(device)
