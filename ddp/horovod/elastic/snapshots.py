"""Copies of the attributes of a state, and putting them back."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ddp.horovod.objects import load_optimizer_state
from ddp_watchdog.model.errors import UsageError


class Snapshot(NamedTuple):
    """Copies of a state's attributes, by their names."""

    state_dicts: dict[str, Any]  # of the objects that are loaded in place
    values: dict[str, Any]  # which replace their attributes


def has_state_dict(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def take(attributes: Mapping[str, Any]) -> Snapshot:
    snapshot = Snapshot({}, {})
    for name, thing in attributes.items():
        if has_state_dict(thing):
            snapshot.state_dicts[name] = copy.deepcopy(thing.state_dict())
        elif isinstance(thing, torch.Tensor):  # such as a loss, whose graph cannot be copied
            snapshot.values[name] = thing.detach().clone()
        else:
            snapshot.values[name] = copy.deepcopy(thing)
    return snapshot


def put_back(holder: object, snapshot: Snapshot) -> None:
    """Set the attributes of `holder` from the snapshot, with which they may then share memory."""
    for name, state_dict in snapshot.state_dicts.items():
        thing: Any = getattr(holder, name, None)
        if isinstance(thing, torch.optim.Optimizer):
            load_optimizer_state(thing, state_dict)
        elif has_state_dict(thing):
            thing.load_state_dict(state_dict)
        else:
            raise UsageError(
                f"state.{name} was committed with a state_dict, and is current a "
                f"{type(thing).__name__}.\nMake that object first, and give it to the state."
            )
    for name, value in snapshot.values.items():
        current = getattr(holder, name, None)
        if not (isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor)):
            setattr(holder, name, value)
        elif isinstance(current, nn.Parameter) or (current.is_leaf and current.requires_grad):
            current.detach().copy_(value)  # an optimizer may hold it
        else:
            setattr(holder, name, value.to(current.device))
