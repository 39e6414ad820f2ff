"""`join`: ranks whose data has run out take part in the others' collectives, with zeros."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddp.comm.ops.allreduce import allreduce
from ddp.sync import sharded
from ddp.sync.join_announcements import GRADIENTS, SHARDED_STEP, STATISTICS, JoinState
from ddp.sync.join_state_copy import catch_up
from ddp.sync.reducer import Reducer


@contextlib.contextmanager
def joining(
    reducers: list[Reducer], followers: Sequence[Any], divide_by_all: bool
) -> Iterator[None]:
    """After the body, stand in for this rank until all have finished, and then copy their state."""
    outer = JoinState.current  # an enclosing `join` will stand in for every model
    join_state = JoinState.current = outer or JoinState(divide_by_all)
    join_state.followers += [f for f in followers if not isinstance(f, torch.optim.Optimizer)]
    join_state.models.update(reducer.group.name for reducer in reducers)
    try:
        yield
        if not outer:
            while announcement := join_state.listen():
                _stand_in(join_state, *announcement)
    finally:
        JoinState.current = outer
    if not outer and not join_state.is_full:
        catch_up(join_state)


def _stand_in(join_state: JoinState, kind: str, detail: Any) -> None:
    """Make the collective that the working ranks have announced."""
    if kind == GRADIENTS:
        next(r for r in Reducer.active if r.group.name == detail).stand_in(join_state)
    elif kind == SHARDED_STEP:
        sharded.by_number[detail]._step_without_data(join_state)
    else:
        zeros = torch.zeros(detail, dtype=torch.float64, device="cpu")
        allreduce(join_state.world, zeros, "sum", STATISTICS)
