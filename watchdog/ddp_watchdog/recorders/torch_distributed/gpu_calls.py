"""Tells how far a call of NCCL or XCCL has come, without making the host wait.

Such a call returns once its kernel is queued. What then shows its end depends on the call:
- A blocking call has no work, and runs on the current stream, so an event of ours follows it.
- Any other has a work, which is complete when the call has ended well or badly. A work keeps the
  call's tensors alive, so we let go of it if its outcome, a future, can stand in for it.
- Only NCCL's watchdog thread marks an outcome as a success. Under TORCH_NCCL_BLOCKING_WAIT there is
  no such thread. So outcomes stand in only after one of the group's has been seen to come.
"""

from collections.abc import Callable
from typing import Any

import torch

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.torch_distributed import gpu

Check = Callable[[], bool]

# The values of torch's `WorkResult` and `ErrorType`, as kinds of `Failure`.
_FAILURES = {0: "", 1: "timeout", 2: "connection", 3: "connection"}


class GpuBackend:
    """What we know of one group's NCCL or XCCL. `find` returns torch's object for it."""

    def __init__(self, device: torch.device, find: Callable[[torch.device], Any]) -> None:
        self.device = device  # that of its latest call
        self.first_outcome: Any = None
        self._find = find

    def mark(self) -> Check:
        """Return a check for whether the current stream has finished the work queued so far."""
        # A barrier may name no GPU, and an event would then make a context on GPU 0.
        if self.device.index is not None:
            with ignoring(RuntimeError):  # the program gets a GPU's error from its own next call
                gpu.notice_captures(self.device)
                has_finished: Check = gpu.mark(self.device).query
                return has_finished
        return lambda: True

    def failure(self) -> str | None:
        """Return what NCCL's watchdog has found, or "". None means that it cannot be asked."""
        with ignoring(AttributeError, RuntimeError):  # XCCL and torch 2.6 have no such method
            return _FAILURES[int(self._find(self.device).get_error())]
        return None


class GpuCall:
    """One call, from just before it is made.

    A call that has failed never ends. NCCL aborts the process a minute later, and may release the
    kernel just before, but the rank is still one that waited in this call.
    """

    __slots__ = ("_backend", "_is_over", "_outcome", "failure", "holds_tensors", "is_reached")

    def __init__(self, backend: GpuBackend) -> None:
        self._backend = backend
        self._is_over: Check | None = None
        self._outcome: Any = None
        self.failure = ""  # "timeout" or "connection"
        self.holds_tensors = False
        # Until the GPU has come this far, the rank waits for its own kernels and not for peers.
        self.is_reached = backend.mark()

    @property
    def is_launched(self) -> bool:
        return self._is_over is not None

    def note_launch(self, work: Any) -> None:
        if work is None:
            self._is_over = self._backend.mark()
            return
        with ignoring(RuntimeError):  # XCCL's works have no outcome
            self._outcome = work.get_future_result()
        if self._backend.first_outcome is None:
            self._backend.first_outcome = self._outcome
        first = self._backend.first_outcome
        self.holds_tensors = not (first and first.done())
        self._is_over = work.is_completed if self.holds_tensors else self._outcome.done

    def has_ended(self) -> bool:
        """Whether it has ended well. This also finds out whether it has failed."""
        if self.failure:
            return False
        is_over = bool(self._is_over and self._is_over())
        if self._outcome is not None and self._outcome.done():
            self.failure = _FAILURES[int(self._outcome.value())]
        # After the first failure, NCCL's watchdog gives no later call an outcome.
        elif (failure := self._backend.failure()) and (failure == "timeout" or not is_over):
            self.failure = failure  # a connection may have been lost just after this call ended
        return is_over and not self.failure

    def has_raised(self) -> bool:
        """Whether a wait of the program's found the timeout, and so has raised it."""
        return self.failure == "timeout" and self._backend.failure() == ""
