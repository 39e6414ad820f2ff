"""The last commit, in the form that checkpoints and the backup in memory store."""

import json
from dataclasses import replace
from typing import Any

from torch import nn

from ddp.checkpoint import trees
from ddp.checkpoint.contents import Description, TrainingState, tensor_traits
from ddp.horovod.basics import rank, size
from ddp.horovod.elastic import snapshots
from ddp.horovod.elastic.snapshots import Snapshot
from ddp.horovod.elastic.state import State
from ddp.horovod.optimizer import alike_on_all_ranks

_OWN = "elastic"


class LastCommit(TrainingState):
    """Rank 0 stores its whole state, and any other rank what is not known to be the same."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._first_ranks: dict[str, Any] = {}
        self._description: Description | None = None
        self.is_current = True  # the live weights are still those of the commit
        traits = {name: tensor_traits(model.state_dict()) for name, model in self.models.items()}
        traits["job"] = {"the number of ranks": str(size())}
        super().__init__({"state": self._first_ranks}, traits)

    @property
    def models(self) -> dict[str, nn.Module]:
        attributes = self._state._attributes() if self.is_current else {}
        return {name: thing for name, thing in attributes.items() if isinstance(thing, nn.Module)}

    def take(self, step: int) -> None:
        """Right after the state's `save`. Refuses what cannot be stored."""
        snapshot = self._state._snapshot()
        self._first_ranks.clear()
        self._first_ranks.update(snapshot.state_dicts | snapshot.values)
        self._first_ranks[_OWN + " state_dicts"] = list(snapshot.state_dicts)
        described = super().describe(step, rank(), size())
        own = self._own_part(snapshot) if rank() else {}
        outline = json.loads(described.outline)
        outline["dict"].append([_OWN, trees.flatten(own, "state", described.tensors)])
        self._description = replace(described, outline=json.dumps(outline))

    def _own_part(self, snapshot: Snapshot) -> dict[str, Any]:
        attributes = self._state._attributes()
        alike = set[int]().union(*map(alike_on_all_ranks, attributes.values()))
        own = dict(snapshot.values)
        for name, state_dict in snapshot.state_dicts.items():
            if isinstance(thing := attributes[name], nn.Module):
                named = thing.named_parameters(remove_duplicate=False)
                common = {key for key, parameter in named if id(parameter) in alike}
                own[name] = {key: value for key, value in state_dict.items() if key not in common}
            elif id(thing) not in alike:
                own[name] = state_dict
        return own

    def describe(self, step: int, rank: int, ranks: int) -> Description:
        assert self._description
        return self._description

    def restore(self, common: dict[str, Any], own: dict[str, Any] | None) -> None:
        assert own  # the number of ranks is the same
        values, models = dict(common["state"]), self.models
        names = values.pop(_OWN + " state_dicts")
        for name, value in own[_OWN].items():
            if name in models:
                values[name].update(value)
            else:
                values[name] = value
        state_dicts = {name: values.pop(name) for name in names}
        snapshots.put_back(self._state, Snapshot(state_dicts, values))
        super().restore({"state": {}}, own)  # the random generators
