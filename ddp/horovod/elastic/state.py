"""The states that a program commits."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ddp.horovod import objects
from ddp.horovod.basics import rank
from ddp.horovod.elastic import snapshots
from ddp.horovod.elastic.snapshots import Snapshot
from ddp_watchdog.model.errors import UsageError

# The attributes of these classes themselves, which are no part of a commit.
_OUR_OWN = {"_bcast_object", "_rank", "_reset_callbacks", "_after_commit", "_names", "_committed"}


class State:
    """The base of all states. A subclass defines `save`, `restore` and `sync`.

    A restart brings back all its attributes.
    """

    _after_commit: Callable[[], None] | None = None  # set while `run` keeps the commits

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = objects.broadcast_object,
        get_rank: Callable[[], int] = rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add functions to call after a restart, once the last commit has been loaded."""
        if callable(callbacks):
            raise UsageError("register_reset_callbacks got a function.\nGive a list of them.")
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Save the state, so that a restart goes back to here. Every rank must call this."""
        self.save()
        if self._after_commit:
            self._after_commit()

    def check_host_updates(self) -> None:
        """Do nothing: the job's size is fixed, so its hosts never change."""

    def reset(self) -> None:
        """Do nothing. A subclass can override this to act on a restart."""

    def save(self) -> None:
        raise self._lacks("save")

    def restore(self) -> None:
        raise self._lacks("restore")

    def sync(self) -> None:
        raise self._lacks("sync")

    def _lacks(self, method: str) -> UsageError:
        return UsageError(
            f"{type(self).__name__} does not define {method}().\n"
            "Define save, restore and sync, or use hvd.elastic.TorchState."
        )

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes that a restart must bring back."""
        return {name: value for name, value in vars(self).items() if name not in _OUR_OWN}

    def _snapshot(self) -> Snapshot:
        """Return copies of those attributes. Call it right after `save`."""
        return snapshots.take(self._attributes())


class ObjectState(State):
    """Each keyword becomes an attribute, which is committed, restored and synchronized."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = objects.broadcast_object,
        get_rank: Callable[[], int] = rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(ObjectState, name) or name in _OUR_OWN]:
            raise UsageError(f"A state has its own {taken[0]}.\nGive that keyword another name.")
        self._names = list(kwargs)
        vars(self).update(kwargs)
        self._committed = snapshots.take(kwargs)

    def _declared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def save(self) -> None:
        self._committed = snapshots.take(self._declared())

    def restore(self) -> None:
        """Undo what this rank has changed since the last commit."""
        snapshots.put_back(self, copy.deepcopy(self._committed))

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        rest = {}
        for name, thing in self._declared().items():
            if isinstance(thing, torch.optim.Optimizer):
                objects.broadcast_optimizer_state(thing, 0)
            elif isinstance(thing, nn.Module) and _only_tensors(weights := thing.state_dict()):
                objects.broadcast_parameters(weights, 0)
            else:
                rest[name] = thing
        snapshot = self._bcast_object(snapshots.take(rest))
        if self._rank():
            snapshots.put_back(self, snapshot)
        ObjectState.save(self)

    @property
    def _saves_more(self) -> bool:
        """Whether a subclass has its own `save`, which may cover more than the keywords."""
        return type(self).save is not ObjectState.save

    def _attributes(self) -> dict[str, Any]:
        return super()._attributes() if self._saves_more else self._declared()

    def _snapshot(self) -> Snapshot:
        return super()._snapshot() if self._saves_more else self._committed


class TorchState(ObjectState):
    """The state of a model and its optimizer.

    Further models, optimizers, schedulers, samplers and plain values are given by keyword.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **kwargs)


def _only_tensors(state_dict: dict[str, Any]) -> bool:
    return all(map(torch.is_tensor, state_dict.values()))
