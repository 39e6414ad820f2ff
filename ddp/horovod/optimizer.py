"""hvd.DistributedOptimizer."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ddp.comm.averaging import Reduction
from ddp.horovod.basics import Unsupported, global_process_set, negotiator
from ddp.horovod.compression import Compression
from ddp.horovod.gradients import Gradients, Named, OutOfOrder
from ddp.horovod.operations import Average, Sum, chosen_op
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines


class BadNames(UsageError, ValueError):
    """Horovod raises ValueError."""


class _Distributed(torch.optim.Optimizer):
    """Comes before the optimizer's own class among the bases of the one that we make."""

    _names: dict[int, str]
    _gradients: Gradients
    _skipping = _synchronized = False

    def _named(self) -> Named:
        """In the order in which the model made them, whose reverse is about that of backward."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        places = {key: place for place, key in enumerate(self._names)}
        named = {p: self._names.get(id(p), f"parameter {n}") for n, p in enumerate(parameters)}
        return [(named[p], p) for p in sorted(named, key=lambda p: places.get(id(p), len(places)))]

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._gradients.passes = self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        self._gradients.synchronize(self._named())
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        step: Callable[..., Any] = super().step

        def synchronized_closure() -> Any:
            loss = closure() if closure else None
            self.synchronize()
            return loss

        try:
            if closure:
                return step(closure if self._skipping else synchronized_closure, **options)
            if self._skipping and self._gradients.seen:
                raise OutOfOrder(
                    "step() ran under skip_synchronize(), on gradients that were never averaged.\n"
                    "Call optimizer.synchronize() first."
                )
            if self._synchronized and not (self._skipping or self._gradients.seen):
                message = "step() after synchronize() reduces twice: use skip_synchronize()."
                warnings.warn(message, stacklevel=2)
            if not self._skipping:
                self.synchronize()
            return step(**options)
        finally:
            self._synchronized = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._gradients.seen:
            raise OutOfOrder(
                "optimizer.zero_grad() was called after backward, while gradients were being "
                "averaged.\nCall optimizer.step() or optimizer.synchronize() before it."
            )
        self._synchronized = False
        self._gradients.check.begun += 1
        self._gradients.check.site = users_lines()
        super().zero_grad(set_to_none)


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, nn.Parameter]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: object = global_process_set,
) -> Any:
    """An optimizer of a subclass of the given one's class, which reduces gradients in backward.

    `gradient_predivide_factor`, `num_groups` and `groups` tune Horovod, and change no result.
    """
    negotiator(process_set)
    if chosen_op(None, op) not in (Average, Sum):
        raise Unsupported("an optimizer with Min, Max or Product", "Use hvd.Average or hvd.Sum.")
    if compression not in (Compression.none, Compression.fp16):
        raise Unsupported("an optimizer with a compressor of your own", "Use Compression.fp16.")
    if backward_passes_per_step < 1:
        raise UsageError(
            f"backward_passes_per_step is {backward_passes_per_step}.\nGive 1 or more."
        )
    kind = type(optimizer)
    made: _Distributed = object.__new__(type(kind.__name__, (_Distributed, kind), {}))
    # A scheduler replaces `step` on the instance, with one that would pass ours by.
    vars(made).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    made._names = {} if named_parameters is None else _names(optimizer, list(named_parameters))
    reduction = Reduction(op == Average, compression.wire)
    made._gradients = Gradients(made._named(), reduction, backward_passes_per_step, sparse_as_dense)
    made.backward_passes_per_step = backward_passes_per_step
    return made


def _names(optimizer: torch.optim.Optimizer, named: list[Any]) -> dict[int, str]:
    fix = "Give named_parameters=model.named_parameters(), or leave it out."
    if not all(isinstance(entry, tuple) and len(entry) == 2 for entry in named):
        raise BadNames(f"named_parameters must be pairs of a name and a parameter.\n{fix}")
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise BadNames(f"named_parameters has {twice[0]} twice.\nMake the names unique.")
    names = {id(parameter): name for name, parameter in named}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise BadNames(f"named_parameters lacks some of the optimizer's parameters.\n{fix}")
    return names
