"""The base of every kind of optimizer: it counts backward passes, and compares the replicas."""

import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ddp.horovod.errors import OutOfOrder
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.process_sets import negotiator_of
from ddp.horovod.terms import Terms
from ddp.sync import engine
from ddp.sync.drift.check import ReplicaCheck
from ddp.sync.replicas import require_supported

Named = list[tuple[str, nn.Parameter]]

_hooks = WeakTensorKeyDictionary()  # one for each parameter: that of its latest optimizer
_instances: "weakref.WeakSet[Replicas]" = weakref.WeakSet()


class Replicas:
    """Follows one optimizer's parameters. Subclasses reduce their gradients or updates.

    This class reduces nothing, which suits a rank outside the optimizer's process set.
    """

    def __init__(self, negotiator: Negotiator | None, passes: int, stay_equal: bool) -> None:
        """`stay_equal` says that the ranks' weights must stay equal, which is then checked."""
        self._negotiator = negotiator or negotiator_of()
        self.passes = passes
        self._stay_equal = stay_equal
        self._name = f"optimizer {next(negotiator.optimizer_numbers)}" if negotiator else ""
        self._counts_passes = bool(negotiator and negotiator.group.size > 1)
        self.seen: Counter[int] = Counter()  # backward passes, by id of the parameter
        group = self._negotiator.group
        self.check = ReplicaCheck(group, f"{group.name} {self._name}", stay_equal)
        set_argument = "" if self._negotiator is negotiator_of() else ", process_set=..."
        self.check.advice = (
            "Start every rank from the same weights: "
            f"hvd.broadcast_parameters(model.state_dict(), root_rank={group.members[0]}"
            f"{set_argument})."
        )
        weakref.finalize(self, self.check.close).atexit = False
        _instances.add(self)

    def synchronize(self, named: Named) -> None:
        """Leave the reduced gradients in `.grad`."""

    def watch(self, named: Named) -> None:
        """Count these parameters' backward passes, and compare their values between the ranks."""
        require_supported(named)
        self.check.cover(dict(named))
        for other in list(_instances):
            compatible = (
                other._negotiator is self._negotiator and other._stay_equal and self._stay_equal
            )
            if other is not self and not compatible and other.check.ids & self.check.ids:
                # Our updates may make weights differ that the other optimizer expects to be equal.
                other._stop_comparing()
        for _, parameter in named:
            if earlier := _hooks.pop(parameter, None):
                earlier.remove()
            if self._counts_passes:
                _hooks[parameter] = engine.hook_gradient(parameter, weakly(self._on_gradient))

    def _stop_comparing(self) -> None:
        """Compare a constant in place of the weights: other ranks may still make the check."""
        ids = self.check.ids
        self.check.cover({"nothing": torch.zeros(1, device="cpu")})
        self.check.ids = ids

    def _trained(self, named: Named) -> Named:
        """Return the parameters that need a gradient now, and watch them if they have changed."""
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
        """Compare the ranks' weights if that is due. Call it after each reduction."""
        is_due = self.check.count_pass()
        if self._negotiator.has_missed_updates:
            self.check.enabled = False  # ranks that had joined now differ, as they do in Horovod
        elif is_due:
            self._negotiator.call(f"check of {self._name}", Terms("allgather"), self.check.compare)


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method so that it does not keep its object alive, and does nothing without it."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if alive := reference():
            alive(*arguments)

    return call
