"""Tells quickly whether a model is still as it was.

Walking `named_parameters()` at every step would cost more than averaging a small tensor does.
"""

import weakref
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, eq, methodcaller

import torch
from torch import nn

from ddp.sync import engine

_TABLES = attrgetter("_parameters", "_modules")
_VALUES = methodcaller("values")
_FIELDS = ("requires_grad", "dtype", "shape", "is_cpu", "grad_dtype", engine.IDENTITY)
_FORM = attrgetter(*(name for name in _FIELDS if hasattr(torch.Tensor, name)))


class ModelFingerprint:
    """A model's parameters and their forms at one moment."""

    def __init__(self, module: nn.Module) -> None:
        # Weak references, since a layer may refer to the model, which we must not keep alive.
        self._layers = [weakref.ref(layer) for layer in module.modules()]
        self._parameters = list(module.parameters())
        self._members = self._list_members()
        self._forms = list(self._read_forms())

    def is_current(self) -> bool:
        # Compare one form at a time: thousands of new tuples would trigger a garbage collection.
        return self._list_members() == self._members and all(
            map(eq, self._read_forms(), self._forms)
        )

    def _list_members(self) -> list[int] | None:
        """Return the ids of each layer's parameters and children, or None if a layer is gone."""
        layers = [layer() for layer in self._layers]
        if None in layers:
            return None
        tables = chain.from_iterable(map(_TABLES, layers))
        return list(map(id, chain.from_iterable(map(_VALUES, tables))))

    def _read_forms(self) -> Iterator[object]:
        return ((_FORM(parameter), parameter.stride()) for parameter in self._parameters)
