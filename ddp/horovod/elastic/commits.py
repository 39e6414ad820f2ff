"""The last commit, in the form that checkpoints and the backup in memory store."""

from typing import Any

from torch import nn

from ddp.checkpoint.contents import Description, TrainingState, tensor_traits
from ddp.horovod.basics import rank, size
from ddp.horovod.elastic import snapshots
from ddp.horovod.elastic.snapshots import Snapshot
from ddp.horovod.elastic.state import State

_STATE_DICTS = "elastic state_dicts"  # the key of the names whose values are state dicts


class LastCommit(TrainingState):
    """The state as of its last commit.

    It is described at the commit and not when it is stored, since training goes on in between.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._values: dict[str, Any] = {}
        self._description = Description()
        self.is_current = True  # the live weights are still those of the commit
        traits = {name: tensor_traits(model.state_dict()) for name, model in self.models.items()}
        traits["job"] = {"the number of ranks": str(size())}
        super().__init__({"state": self._values}, traits)

    @property
    def models(self) -> dict[str, nn.Module]:
        attributes = self._state._attributes() if self.is_current else {}
        return {name: thing for name, thing in attributes.items() if isinstance(thing, nn.Module)}

    def take(self, step: int) -> None:
        """Record the state, right after its `save`. Raises if it holds what cannot be stored."""
        snapshot = self._state._snapshot()
        self._values.clear()
        self._values.update(snapshot.state_dicts | snapshot.values)
        self._values[_STATE_DICTS] = list(snapshot.state_dicts)
        self._description = super().describe(step, rank(), size())

    def describe(self, step: int, rank: int, ranks: int) -> Description:
        return self._description

    def _load(self, states: dict[str, Any]) -> None:
        values = dict(states["state"])
        state_dicts = {name: values.pop(name) for name in values.pop(_STATE_DICTS)}
        snapshots.put_back(self._state, Snapshot(state_dicts, values))
