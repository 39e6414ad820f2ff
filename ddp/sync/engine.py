"""The few things that we need from autograd's engine. All use of its private names is here."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


def inside_backward() -> bool:
    return current_backward() != -1


def accumulates_everywhere() -> bool:
    """Whether the running backward is neither `autograd.grad` nor `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def is_plain_backward() -> bool:
    """Whether the running backward only accumulates, building no graph and under no mode."""
    modes = torch._C._len_torch_dispatch_stack()
    return accumulates_everywhere() and not torch.is_grad_enabled() and not modes


def current_backward() -> int:
    """Return the running backward's number. A reentrant checkpoint's backward has its own."""
    return torch._C._current_graph_task_id()


def current_node() -> Any:
    return torch._C._current_autograd_node()


def recomputes_its_inputs(product: Any) -> bool:
    """Whether this node of a matrix product may run the program's code, as under a checkpoint."""
    saved = (getattr(product, f"_raw_saved_{name}", None) for name in ("self", "mat1", "mat2"))
    return any(getattr(each, "unpack_hook", True) for each in saved if each is not None)


def gradient_is_observed(parameter: torch.Tensor) -> bool:
    """Whether a hook other than ours sees this rank's own gradient, and might keep it."""
    return bool(parameter._backward_hooks) or len(parameter._post_accumulate_grad_hooks or ()) > 1


# Changes when a conversion swaps the tensor behind a parameter, which drops its hooks.
IDENTITY = "_cdata"
identity: Callable[[torch.Tensor], int] = attrgetter(IDENTITY)


def counter_of_users(tensor: torch.Tensor) -> Callable[[], int]:
    """Return a function that counts the references to the tensor's storage, and so its views.

    The caller must keep the tensor alive.
    """
    storage = tensor.untyped_storage()._cdata
    if count := getattr(torch._C, "_storage_Use_Count", None):
        return functools.partial(count, storage)
    # Older builds without CUDA lack that function. There the count follows the vtable's pointer.
    return functools.partial(getattr, ctypes.c_uint32.from_address(storage + 8), "value")


def hook_gradient(parameter: torch.Tensor, hook: Callable[[Any], None]) -> RemovableHandle:
    """Call `hook` after each accumulation, even if the parameter is only unfrozen later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    return handle


def run_last(handles: Iterable[tuple[dict[int, Any], int]]) -> None:
    """Move our hooks behind the program's, which may then see and change each gradient first."""
    for hooks, ours in handles:
        if len(hooks) > 1:
            hooks[ours] = hooks.pop(ours)


def place_of(handle: RemovableHandle) -> tuple[dict[int, Any], int]:
    """Return the dictionary that holds a hook, and its key there."""
    return handle.hooks_dict_ref() or {}, handle.id


class Interceptor:
    """Sees this thread's tensor operations between `start` and `stop`.

    It is a dispatch mode without the base class, which would import the compiler and leave its
    flags set after an error. The engine itself drops the modes of a node that raises.
    """

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]

    def stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def intercept(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(function, args, kwargs or {})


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
        node = current_node()
        if node is None:
            self._action()
            return

        # This backward ran inside a node of another, as a reentrant checkpoint's does.
        def move_outwards(*_: Any) -> None:
            handle.remove()
            self._queue()

        handle = node.register_hook(move_outwards)
