"""Ranks whose data has run out answer the others' collectives, and catch up at the end."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ddp.comm import collectives
from ddp.sync import replicas, sharded
from ddp.sync.attendance import GRADIENTS, SHARDED_STEP, STATISTICS, Attendance
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer


@contextlib.contextmanager
def joining(
    reducers: list[Reducer], followers: Sequence[Any], divide_by_all: bool
) -> Iterator[None]:
    outer = Attendance.current  # it already stands in for every model
    attendance = Attendance.current = outer or Attendance(divide_by_all)
    attendance.followers += [f for f in followers if not isinstance(f, torch.optim.Optimizer)]
    attendance.models.update(reducer.group.name for reducer in reducers)
    try:
        yield
        if not outer:
            while announcement := attendance.listen():
                _stand_in(attendance, *announcement)
    finally:
        Attendance.current = outer
    if not outer and not attendance.is_full:
        _catch_up(attendance)


def _stand_in(attendance: Attendance, kind: str, detail: Any) -> None:
    if kind == GRADIENTS:
        next(r for r in Reducer.active if r.group.name == detail).stand_in(attendance)
    elif kind == SHARDED_STEP:
        sharded.by_number[detail]._step_without_data(attendance)
    else:
        zeros = torch.zeros(detail, dtype=torch.float64)
        collectives.allreduce(attendance.world, zeros, "sum", STATISTICS)


def _catch_up(attendance: Attendance) -> None:
    """Everyone takes the state of a rank that made every step."""
    world, root = attendance.world, attendance.working[0]
    names: dict[int, str] = {}
    for reducer in list(Reducer.active):
        if reducer.group.name in attendance.models and (module := reducer.module) is not None:
            replicas.copy_from(world, root, [*module.named_parameters(), *module.named_buffers()])
            names |= {id(p): f"{reducer.group.name} {n}" for n, p in module.named_parameters()}

    def key(optimizer: torch.optim.Optimizer) -> tuple[object, ...]:
        groups = optimizer.param_groups
        return type(optimizer).__name__, *(names.get(id(p)) for g in groups for p in g["params"])

    stepped = {key(o): o for o in attendance.stepped if _is_plain(o) and any(key(o)[1:])}
    state = None
    if world.rank == root:
        # A sharded optimizer has made every step, but a scheduler may have acted after the last.
        rates = {
            o._number: o._options() for o in attendance.stepped if isinstance(o, ShardedOptimizer)
        }
        optimizers = [(name, optimizer.state_dict()) for name, optimizer in stepped.items()]
        followers = [follower.state_dict() for follower in attendance.followers]
        state = tree_map_only(torch.Tensor, torch.Tensor.cpu, (optimizers, followers, rates))
    optimizers, followers, rates = world.broadcast_object(state, root, "state after join")
    if world.rank == root:
        return
    for name, saved in optimizers:
        # A rank with no batch at all has never shown us its optimizer.
        unseen = (o for o in ([] if name in stepped else gc.get_objects()) if _is_plain(o))
        for optimizer in [stepped[name]] if name in stepped else unseen:
            if key(optimizer) == name:
                optimizer.load_state_dict(saved)
    for number, options in rates.items():
        sharded.by_number[number]._set_options(options)
    for follower, saved in zip(attendance.followers, followers, strict=True):
        follower.load_state_dict(saved)


def _is_plain(thing: object) -> bool:
    kind = type(thing)  # isinstance would wake lazy objects
    is_optimizer = issubclass(kind, torch.optim.Optimizer) and hasattr(thing, "param_groups")
    return is_optimizer and not issubclass(kind, ShardedOptimizer)
