"""What every kind of optimizer keeps of its parameters: backward passes, and the replica check."""

import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ddp.horovod.errors import OutOfOrder
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.process_sets import negotiator
from ddp.sync import engine
from ddp.sync.drift.check import ReplicaCheck
from ddp.sync.replicas import require_supported

Named = list[tuple[str, nn.Parameter]]

_hooks = WeakTensorKeyDictionary()  # a parameter reports to its latest optimizer
_living: "weakref.WeakSet[Replicas]" = weakref.WeakSet()


class Replicas:
    """On its own it reduces nothing, as on a rank outside the optimizer's process set."""

    def __init__(self, talks: Negotiator | None, passes: int, stay_equal: bool) -> None:
        """`stay_equal` says whether the ranks' weights must, which is then checked."""
        self._talks, self.passes, self._stay_equal = talks or negotiator(), passes, stay_equal
        self._name = f"optimizer {next(talks.optimizer_numbers)}" if talks else ""
        self._counts_passes = bool(talks and talks.group.size > 1)
        self.seen: Counter[int] = Counter()  # backward passes, by id of the parameter
        group = self._talks.group
        self.check = ReplicaCheck(group, f"{group.name} {self._name}", stay_equal)
        self.check.advice = (
            "Start every rank from the same weights: "
            f"hvd.broadcast_parameters(model.state_dict(), root_rank={group.members[0]}"
            f"{', process_set=...' * (self._talks is not negotiator())})."
        )
        weakref.finalize(self, self.check.close).atexit = False
        _living.add(self)

    def synchronize(self, named: Named) -> None:
        """Leave the reduced gradients in `.grad`."""

    def watch(self, named: Named) -> None:
        require_supported(named)
        self.check.cover(dict(named))
        for other in list(_living):
            alike = other._talks is self._talks and other._stay_equal and self._stay_equal
            if other is not self and not alike and other.check.ids & self.check.ids:
                other._stop_comparing()  # our updates may part ranks that it expects to agree
        for _, parameter in named:
            if earlier := _hooks.pop(parameter, None):
                earlier.remove()
            if self._counts_passes:
                _hooks[parameter] = engine.hook_gradient(parameter, weakly(self._on_gradient))

    def _stop_comparing(self) -> None:
        """The check goes on with a constant, since other ranks may still expect this one at it."""
        ids = self.check.ids
        self.check.cover({"nothing": torch.zeros(1, device="cpu")})
        self.check.ids = ids

    def _trained(self, named: Named) -> Named:
        """Those that need a gradient now, which may not be those of the step before."""
        named = [(name, p) for name, p in named if p.requires_grad]
        if {id(p) for _, p in named} != self.check.ids:
            self.watch(named)
        return named

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        self.seen[id(parameter)] += 1
        if self.seen[id(parameter)] > self.passes:
            raise OutOfOrder(
                "Gradients were computed more than backward_passes_per_step times before step().\n"
                "Raise backward_passes_per_step, or call step() or synchronize() in between."
            )

    def _check_if_due(self) -> None:
        """After a reduction."""
        if self.check.count_pass() and not self._talks.stood_in:
            self._talks.call(f"check of {self._name}", ["allgather", "", None], self.check.compare)
        elif self._talks.stood_in:  # ranks that had joined missed updates, as they do in Horovod
            self.check.enabled = False


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if alive := reference():
            alive(*arguments)

    return call
