"""At the end of `join`, every rank takes the state of one that made every step."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ddp.sync import replicas, sharded
from ddp.sync.attendance import Attendance
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer

# Hands out what the function returns on the rank that made every step. That rank gets nothing.
Share = Callable[[Callable[[], list[Any]]], list[Any]]


def catch_up(attendance: Attendance) -> None:
    """Collective."""
    world, root = attendance.world, attendance.working[0]

    def share(take: Callable[[], list[Any]]) -> list[Any]:
        mine = tree_map_only(torch.Tensor, torch.Tensor.cpu, take()) if world.rank == root else []
        theirs: list[Any] = world.broadcast_object(mine, root, "state after join")
        return [] if world.rank == root else theirs

    names: dict[int, str] = {}
    for reducer in list(Reducer.active):
        if reducer.group.name in attendance.models and (module := reducer.module) is not None:
            replicas.copy_from(world, root, [*module.named_parameters(), *module.named_buffers()])
            names |= {id(p): f"{reducer.group.name} {n}" for n, p in module.named_parameters()}
    _share_plain_optimizers(share, list(filter(_is_plain, attendance.stepped)), names)
    # A sharded optimizer has made every step, but a scheduler may have acted after the last.
    stepped = [o for o in attendance.stepped if isinstance(o, ShardedOptimizer)]
    for number, options in share(lambda: [(o._number, o._options()) for o in stepped]):
        sharded.by_number[number]._set_options(options)
    for place, state in share(
        lambda: list(enumerate(f.state_dict() for f in attendance.followers))
    ):
        attendance.followers[place].load_state_dict(state)


def _share_plain_optimizers(
    share: Share, stepped: list[Optimizer], names: Mapping[int, str]
) -> None:
    """Ranks know an optimizer by its class and the `names` of its parameters, which are by id."""

    def key(optimizer: Optimizer) -> tuple[object, ...]:
        groups = optimizer.param_groups
        return type(optimizer).__name__, *(names.get(id(p)) for g in groups for p in g["params"])

    known = {key(optimizer): optimizer for optimizer in stepped if any(key(optimizer)[1:])}
    for wanted, state in share(lambda: [(name, o.state_dict()) for name, o in known.items()]):
        # A rank with no batch at all has never shown us its optimizer.
        for optimizer in (
            [known[wanted]] if wanted in known else filter(_is_plain, gc.get_objects())
        ):
            if key(optimizer) == wanted:
                optimizer.load_state_dict(state)


def _is_plain(thing: object) -> bool:
    kind = type(thing)  # isinstance would wake lazy objects
    is_optimizer = issubclass(kind, Optimizer) and hasattr(thing, "param_groups")
    return is_optimizer and not issubclass(kind, ShardedOptimizer)
