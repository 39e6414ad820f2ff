"""The few things that we need from autograd's engine. All use of its private names is here."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def accumulates_everywhere() -> bool:
    """Inside a backward: is it a plain one, not `autograd.grad` or `backward(inputs=...)`?"""
    return bool(torch.autograd._is_checkpoint_valid())


def identity(parameter: torch.Tensor) -> int:
    """Changes when a conversion swaps the tensor behind a parameter, which drops its hooks."""
    return parameter._cdata


def hook_gradient(parameter: torch.Tensor, hook: Callable[[Any], None]) -> RemovableHandle:
    """Call `hook` after each accumulation, even if the parameter is only unfrozen later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle


def run_last(parameter: torch.Tensor, handle: RemovableHandle) -> None:
    """Let the program's own hooks see, and change, the gradient before it is taken away."""
    hooks = parameter._post_accumulate_grad_hooks
    if hooks and len(hooks) > 1:
        hooks[handle.id] = hooks.pop(handle.id)


class EndOfBackward:
    """Calls `action` when the outermost backward ends. Only autograd keeps it alive."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    @classmethod
    def schedule(cls, action: Callable[[], None]) -> "weakref.ref[EndOfBackward]":
        """The reference dies if backward raises, since the engine then drops its callbacks."""
        callback = cls(action)
        callback._queue()
        return weakref.ref(callback)

    def _queue(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        node = torch._C._current_autograd_node()
        if node is None:
            self._action()
            return

        # This backward ran inside a node of another, as a reentrant checkpoint's does.
        def move_outwards(*_: Any) -> None:
            handle.remove()
            self._queue()

        handle = node.register_hook(move_outwards)
