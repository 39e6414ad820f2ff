"""At the end of `join`, every rank takes the state of one that made every step."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ddp.sync import replicas, sharded
from ddp.sync.join_announcements import JoinState
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer

Key = tuple[object, ...]


def catch_up(join_state: JoinState) -> None:
    """Copy the models, optimizers and followers of a rank that worked to the end. Collective."""
    world = join_state.world
    root = join_state.working[0]
    names = _copy_models(join_state, root)
    stepped = {
        _key(optimizer, names): optimizer
        for optimizer in join_state.stepped
        if _is_plain(optimizer) and any(_parameter_names(optimizer, names))
    }
    state = _take_state(join_state, stepped) if world.rank == root else None
    optimizers, rates, followers = world.broadcast_object(state, root, "state after join")
    if world.rank == root:
        return
    for key, saved in optimizers:
        matching = [stepped[key]] if key in stepped else _find_unseen(key, names)
        for optimizer in matching:
            optimizer.load_state_dict(saved)
    for number, options in rates.items():
        sharded.by_number[number]._set_options(options)
    for follower, saved in zip(join_state.followers, followers, strict=True):
        follower.load_state_dict(saved)


def _copy_models(join_state: JoinState, root: int) -> dict[int, str]:
    """Copy the weights and buffers of `root`, and return the names of the parameters, by id."""
    names: dict[int, str] = {}
    for reducer in Reducer.active:
        if reducer.group.name in join_state.models and (module := reducer.module) is not None:
            tensors = [*module.named_parameters(), *module.named_buffers()]
            replicas.copy_from(join_state.world, root, tensors)
            reducer.check.postpone()
            names |= {id(p): f"{reducer.group.name} {n}" for n, p in module.named_parameters()}
    return names


def _take_state(join_state: JoinState, stepped: Mapping[Key, Optimizer]) -> Any:
    optimizers = [(key, optimizer.state_dict()) for key, optimizer in stepped.items()]
    # A sharded optimizer has made every step, but a scheduler may have acted after the last.
    rates = {o._number: o._options() for o in join_state.stepped if isinstance(o, ShardedOptimizer)}
    followers = [follower.state_dict() for follower in join_state.followers]
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (optimizers, rates, followers))


def _key(optimizer: Optimizer, names: Mapping[int, str]) -> Key:
    """Identify an optimizer across ranks, by its class and the names of its parameters."""
    return type(optimizer).__name__, *_parameter_names(optimizer, names)


def _parameter_names(optimizer: Optimizer, names: Mapping[int, str]) -> list[str | None]:
    return [names.get(id(p)) for group in optimizer.param_groups for p in group["params"]]


def _find_unseen(key: Key, names: Mapping[int, str]) -> list[Optimizer]:
    """Search memory for an optimizer that has never stepped, as on a rank that had no batch."""
    return [o for o in gc.get_objects() if _is_plain(o) and _key(o, names) == key]


def _is_plain(thing: object) -> bool:
    """Whether it is an optimizer that is not sharded."""
    kind = type(thing)  # isinstance would make a lazy proxy load its object
    is_optimizer = issubclass(kind, Optimizer) and hasattr(thing, "param_groups")
    return is_optimizer and not issubclass(kind, ShardedOptimizer)
