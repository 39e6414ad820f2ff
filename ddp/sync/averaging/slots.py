"""Where one parameter's gradient lies in a buffer."""

import torch
from torch import nn

from ddp.comm.paths.window import aligned
from ddp.sync import engine
from ddp.sync.averaging.buffers import Buffer

_LARGE_BYTES = 1 << 20  # below this, one plain copy is quicker than saving all or part of it


def gradient_type(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def padded_count(parameter: torch.Tensor) -> int:
    """Return the values that it takes up in a buffer, so that the next starts on a cache line."""
    return aligned(parameter.numel(), 32)


def shaped_like(flat: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """View `flat` in the parameter's own memory format, as autograd and fused optimizers expect."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return flat.as_strided(parameter.shape, strides)


class Slot:
    """The place of one parameter's gradient in a bucket's buffer."""

    def __init__(self, buffer: Buffer, parameter: nn.Parameter, start: int) -> None:
        self._buffer = buffer
        self.parameter = parameter
        self.start = start
        self.view = shaped_like(buffer.part(start, parameter.numel()), parameter)
        self._address = self.view.data_ptr()
        self.large = self.view.nbytes >= _LARGE_BYTES
        # The program sees the same memory through a storage of its own. By counting that storage's
        # users, we can tell whether the program has kept a gradient from an earlier step.
        self._shown = shaped_like(buffer.part(start, parameter.numel()), parameter)
        self.users = engine.counter_of_users(self._shown)
        self.idle_users = self.users()
        # Returns a tensor for `.grad`. It is a new one each time, so a kept one counts as a user.
        self.alias = self._shown.detach
        self.filled = False  # this rank had a dense gradient to put here
        self.placed = False  # `.grad` already points here
        self.graph: torch.Tensor | None = None  # this rank's gradient, under create_graph=True

    def holds(self, grad: torch.Tensor | None) -> bool:
        return grad is not None and not grad.is_sparse and grad.data_ptr() == self._address

    def is_kept(self) -> bool:
        """Whether the program still has an earlier gradient that lies here, or a view of it."""
        return self.users() > self.idle_users and not self.holds(self.parameter.grad)

    def take_gradient(self) -> None:
        """Move a dense gradient into the bucket, and leave `.grad` free for a late addition."""
        grad = self.parameter.grad
        self.graph = None
        self.placed = False
        self.filled = grad is not None and not grad.is_sparse
        if grad is None or not self.filled:
            self.view.zero_()
            return
        if grad.requires_grad:
            self.graph = grad
            grad = grad.detach()
        if not self.holds(grad):
            if self.large and grad.stride() == self.view.stride():
                self._buffer.put(self.start, grad.as_strided((grad.numel(),), (1,)))
            else:
                self.view.copy_(grad)
        self.parameter.grad = None
