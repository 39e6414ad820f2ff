"""hvd.DistributedOptimizer, which wraps an optimizer so that it averages its gradients."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ddp.horovod.compression import Compression, is_built_in, require_compressor
from ddp.horovod.errors import BadValue, OutOfOrder, Unsupported
from ddp.horovod.gradients import Gradients
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.process_sets import ProcessSet, global_process_set, negotiator_if_included
from ddp.horovod.reduction import Adasum, Average, Sum, chosen_op
from ddp.horovod.replicas import Named, Replicas
from ddp.horovod.tensorwise import AdasumUpdates, CompressedGradients
from ddp.sync.averaging.reduction import Reduction
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines


class _Distributed(torch.optim.Optimizer):
    """The methods that `DistributedOptimizer` adds. It subclasses this and the given class."""

    _names: dict[int, str]  # by the id of the parameter, in the model's order
    _replicas: Replicas
    _skipping = False  # inside `skip_synchronize`
    _synchronized = False  # since the last `step` or `zero_grad`

    def _named(self) -> Named:
        """List the parameters in the model's order, which is about the reverse of backward's."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        names = {p: self._names.get(id(p), f"parameter {n}") for n, p in enumerate(parameters)}
        places = {key: place for place, key in enumerate(self._names)}
        ordered = sorted(names, key=lambda p: places.get(id(p), len(places)))  # unnamed ones last
        return [(names[parameter], parameter) for parameter in ordered]

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._replicas.passes = self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Wait until the gradients are averaged, so that they can be clipped or unscaled."""
        self._replicas.synchronize(self._named())
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Keep `step` from averaging again, after the program has called `synchronize`."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        step = functools.partial(super().step, **options)

        def synchronized_closure() -> Any:
            loss = closure() if closure else None
            self.synchronize()
            return loss

        try:
            if closure:
                return self._update(step, closure if self._skipping else synchronized_closure)
            if self._skipping and self._replicas.seen:
                raise OutOfOrder(
                    "step() ran under skip_synchronize(), on gradients that were never averaged.\n"
                    "Call optimizer.synchronize() first."
                )
            reduces_twice = self._synchronized and not (self._skipping or self._replicas.seen)
            if reduces_twice and not isinstance(self._replicas, AdasumUpdates):
                message = "step() after synchronize() reduces twice: use skip_synchronize()."
                warnings.warn(message, stacklevel=2)
            if not self._skipping:
                self.synchronize()
            return self._update(step)
        finally:
            self._synchronized = False

    # Without this mark, loading a state would make torch wrap `step` in its hooks. They would then
    # run twice, since the inner step has them too.
    step.hooked = True  # type: ignore[attr-defined]

    def _update(self, step: Callable[..., Any], *closure: Callable[[], Any]) -> Any:
        if isinstance(self._replicas, AdasumUpdates):
            return self._replicas.update(self._named(), lambda: step(*closure))
        return step(*closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._replicas.seen:
            raise OutOfOrder(
                "optimizer.zero_grad() was called after backward, while gradients were being "
                "averaged.\nCall optimizer.step() or optimizer.synchronize() before it."
            )
        self._synchronized = False
        self._replicas.check.begun += 1
        self._replicas.check.site = users_lines()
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
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return an optimizer like the given one, which reduces the gradients during backward.

    Its class is a subclass of the given one's. `gradient_predivide_factor`, `num_groups` and
    `groups` only tune Horovod's speed, and are ignored.
    """
    negotiator = negotiator_if_included(process_set)
    op = chosen_op(None, op)
    if op not in (Average, Sum, Adasum):
        raise Unsupported("an optimizer with Min, Max or Product", "Use hvd.Average or hvd.Sum.")
    require_compressor(compression)
    if backward_passes_per_step < 1:
        raise UsageError(
            f"backward_passes_per_step is {backward_passes_per_step}.\nGive 1 or more."
        )
    kind = type(optimizer)
    subclass = type(kind.__name__, (_Distributed, kind), {})
    wrapped: _Distributed = object.__new__(subclass)
    # A scheduler sets a `step` on the instance, which would hide ours.
    vars(wrapped).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    wrapped._names = {} if named_parameters is None else _names(optimizer, list(named_parameters))
    wrapped._replicas = _choose_replicas(
        negotiator, backward_passes_per_step, op, compression, sparse_as_dense
    )
    wrapped._replicas.watch([(name, p) for name, p in wrapped._named() if p.requires_grad])
    wrapped.backward_passes_per_step = backward_passes_per_step
    return wrapped


def _choose_replicas(
    negotiator: Negotiator | None, passes: int, op: int, compression: Any, densify: bool
) -> Replicas:
    """Choose how the ranks combine their work. There is no negotiator outside the process set."""
    if not negotiator:
        return Replicas(None, passes, stay_equal=False)
    if op == Adasum and negotiator.group.size > 1:
        return AdasumUpdates(negotiator, passes, compression)
    if not is_built_in(compression):
        return CompressedGradients(negotiator, passes, op, compression, densify)
    wire_dtype = torch.float16 if compression is Compression.fp16 else None
    return Gradients(negotiator, passes, Reduction(op == Average, wire_dtype), densify)


def _names(optimizer: torch.optim.Optimizer, named: list[Any]) -> dict[int, str]:
    """Check `named_parameters`, and return each parameter's name by its id."""
    fix = "Give named_parameters=model.named_parameters(), or leave it out."
    if not all(isinstance(entry, tuple) and len(entry) == 2 for entry in named):
        raise BadValue(f"named_parameters must be pairs of a name and a parameter.\n{fix}")
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise BadValue(f"named_parameters has {twice[0]} twice.\nMake the names unique.")
    names = {id(parameter): name for name, parameter in named}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise BadValue(f"named_parameters lacks some of the optimizer's parameters.\n{fix}")
    return names
