"""Tells quickly whether a model is still as it was.

Walking `named_parameters()` at every step would cost more than averaging a small tensor does.
"""

import weakref
from itertools import chain
from operator import attrgetter, methodcaller

import torch
from torch import nn

from ddp.sync import engine

_TABLES = attrgetter("_parameters", "_modules")
_VALUES = methodcaller("values")
_FIELDS = ("requires_grad", "dtype", "shape", "is_cpu", "grad_dtype", engine.IDENTITY)
_FORM = attrgetter(*(name for name in _FIELDS if hasattr(torch.Tensor, name)))


class Roster:
    def __init__(self, module: nn.Module) -> None:
        # Weakly, since a layer may refer to the model, whose death we wait for.
        self._layers = [weakref.ref(layer) for layer in module.modules()]
        self._parameters = list(module.parameters())
        self._traits = self._look()

    def is_current(self) -> bool:
        return self._look() == self._traits

    def _look(self) -> list[list[object]] | None:
        layers = [layer() for layer in self._layers]
        if None in layers:
            return None
        members = chain.from_iterable(map(_VALUES, chain.from_iterable(map(_TABLES, layers))))
        return [list(map(id, members)), [(_FORM(p), p.stride()) for p in self._parameters]]
