"""Counts a program's steps by its optimizers' updates, for the reports."""

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from ddp_watchdog.model.log import ignoring


class StepCounter:
    """Counts optimizer updates. With several optimizers, it follows the one with the most."""

    def __init__(self) -> None:
        self.updates = 0
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._leader: Callable[[], Optimizer | None] = lambda: None

    def updates_of(self, optimizer: Optimizer) -> int:
        """Return how many updates it has made, also before the run was resumed."""
        if optimizer not in self._updates:
            self._updates[optimizer] = _updates_in_state(optimizer)
        return self._updates[optimizer]

    def after_update(self, optimizer: Optimizer) -> bool:
        """Count an update, and return whether it has ended a step."""
        known = self._updates.get(optimizer)
        updates = max(_updates_in_state(optimizer), 1) if known is None else known + 1
        self._updates[optimizer] = updates
        leader = self._leader()
        if leader is None or updates >= self._updates[leader]:
            self._leader = weakref.ref(optimizer)
            before, self.updates = self.updates, updates
            return updates != before
        return False


def _updates_in_state(optimizer: Optimizer) -> int:
    """Read the count that optimizers such as Adam keep, so that a resumed run continues it."""
    with ignoring(Exception):  # an optimizer may keep any state, or none
        return int(next(iter(optimizer.state.values()))["step"])
    return 0
