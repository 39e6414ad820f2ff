"""Finds out whether a buffer that differs between ranks takes part in training."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ddp_watchdog.recorders.torch_distributed.training.checksums import is_plain

# In training these only write their running statistics.
_NORMS = ("batch_norm", "instance_norm")
# These read a tensor's form, and none of its values.
_FORMS = ("size", "dim", "numel", "__len__", "new_zeros", "new_ones", "zeros_like", "ones_like")


def stored_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that should be equal on all ranks, by name and shape.

    Those that are not persistent are caches, and a norm's statistics are each rank's own by design.
    """
    found = {}
    for prefix, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._NormBase):
            continue
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set and is_plain(buffer):
                full_name = f"{prefix}.{name}" if prefix else name
                found[f"{full_name} {list(buffer.shape)}"] = buffer
    return found


class Suspects:
    """The buffers that have differed, until one forward pass shows that training ignores them."""

    def __init__(self) -> None:
        self.untried: list[str] = []  # to be traced in the next forward pass
        self.unread: set[str] = set()  # traced, and found not to affect training

    @contextlib.contextmanager
    def tracing(self, module: nn.Module) -> Iterator[None]:
        """Trace the forward pass inside, and note which of the `untried` buffers it ignores.

        Compiled code cannot be traced, so there all remain suspects.
        """
        names, self.untried = self.untried, []
        if "torch._dynamo" in sys.modules and any(map(_is_compiled, module.modules())):
            yield
            return
        with _Trace({n: b for n, b in stored_buffers(module).items() if n in names}) as trace:
            yield
        self.unread |= set(names) - trace.read


def _is_compiled(layer: nn.Module) -> bool:
    return hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None


class _Trace(TorchFunctionMode):
    """Follows the buffers' values. Those that reach a tensor with a gradient have been read."""

    def __init__(self, buffers: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._sources = WeakTensorKeyDictionary({t: {name} for name, t in buffers.items()})

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in (*_NORMS, *_FORMS):
            given = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            sources = set[str]().union(*(self._sources.get(tensor, ()) for tensor in given))
            outputs = tree_leaves(result) if sources else []
            for tensor in outputs:
                if isinstance(tensor, torch.Tensor):
                    self._sources[tensor] = sources
                    if tensor.requires_grad:
                        self.read |= sources
        return result
