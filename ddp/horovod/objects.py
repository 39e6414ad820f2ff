"""Broadcasts and gathers models, optimizer states and any objects that can be pickled."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ddp.horovod.basics import rank
from ddp.horovod.handles import synchronize
from ddp.horovod.operations import broadcast_async_, place_of_root
from ddp.horovod.process_sets import ProcessSet, global_process_set, negotiator_of
from ddp.horovod.terms import Terms
from ddp_watchdog.model.errors import UsageError


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the object of `root_rank` on every rank."""
    negotiator = negotiator_of(process_set)
    root = place_of_root(negotiator, root_rank, "broadcast_object")
    label = name or "an object"
    packed = pickle.dumps(obj) if rank() == root_rank else None
    terms = Terms("bcast", f"(an object from rank {root_rank})")
    received = negotiator.call(
        label, terms, lambda: negotiator.group.broadcast_object(packed, root, label)
    )
    return obj if rank() == root_rank else pickle.loads(received)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return a list of every rank's object."""
    negotiator = negotiator_of(process_set)
    label = name or "an object"
    packed = pickle.dumps(obj)
    terms = Terms("allgather", "(an object)")
    received = negotiator.call(
        label, terms, lambda: negotiator.group.allgather_objects(packed, label)
    )
    return list(map(pickle.loads, received))


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite the parameters with those of `root_rank`.

    `params` is a `state_dict()`, `named_parameters()` or `parameters()`.
    """
    entries = params.items() if isinstance(params, Mapping) else params
    named = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    for name, value in named:
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"broadcast_parameters got a {type(value).__name__} for {name}.\n"
                "Send that with hvd.broadcast_object."
            )
    handles = [broadcast_async_(value, root_rank, name, process_set) for name, value in named]
    for handle in handles:
        synchronize(handle)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: object = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give the optimizer the state that it has on `root_rank`. `model` is not needed here."""
    state = None
    if rank() == root_rank:
        state = tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
    state = broadcast_object(state, root_rank, "optimizer state", process_set)
    if rank() != root_rank:
        load_optimizer_state(optimizer, state)


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load a state, but keep the optimizer's list of parameter groups and the dicts in it.

    torch would replace them, and a scheduler of the unwrapped optimizer still refers to them.
    """
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups = groups
